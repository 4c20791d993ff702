"""Each idea against a plain statement of its paper's equations, or against transformers."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit, log_softmax, softmax

from kimijax import layers, optim, params
from kimijax.errors import UserError
from kimijax.models import LanguageModel
from kimijax.plan.counts import count_parameters
from tests.ideas import zoo

LENGTH, CUT = 37, 19
TOKENS = np.random.default_rng(0).integers(260, size=(2, LENGTH), dtype=np.int32)
SEGMENTS = np.broadcast_to(np.arange(LENGTH, dtype=np.int32) // CUT, TOKENS.shape)
DOCUMENTS = [(row, part) for row in range(2) for part in (slice(0, CUT), slice(CUT, None))]
X = np.random.default_rng(1).standard_normal((2, LENGTH, 16), np.float32)


def norm(x, gain=1.0):
    return gain * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)


def silu(x):
    return x * expit(x)


def mlp(w, x):
    return (silu(x @ w["ffn.gate"]) * (x @ w["ffn.up"])) @ w["ffn.down"]


def attention(w, x, values=None):
    """Four heads of four channels. RoPE turns a head's two halves as complex numbers."""
    turns = np.exp(1j * np.arange(len(x))[:, None] * [1, 0.01])
    q, k, v = (np.split(x @ w[f"mixer.{name}"], 4, 1) for name in "qkv")
    heads = []
    for query, key, value in zip(q, k, v if values is None else np.split(values, 4, 1)):  # noqa: B905
        query, key = (turns * (z[:, :2] + 1j * z[:, 2:]) for z in (query, key))
        logits = (query @ key.conj().T).real / 2
        heads.append(softmax(np.where(np.tri(len(x)), logits, -np.inf), 1) @ value)
    return np.hstack(heads) @ w["mixer.out"]


def under(weights, prefix):
    return {k.removeprefix(prefix): x for k, x in weights.items() if k.startswith(prefix)}


class Plain:
    """A model on one document, in float64. Each idea replaces a method."""

    def __init__(self, model, tokens):
        self.tokens = tokens
        self.w = {path: np.asarray(x, np.float64) for path, x in params.arrays(model).items()}

    def hidden(self):
        stack, h = under(self.w, "spans.0.layers.0."), self.embed()
        for depth in range(3):
            w = {name: x[depth] for name, x in stack.items()}
            h = self.add(h, 2 * depth, lambda x, w=w: self.mix(w, self.norm(w, "mixer_norm", x)))
            h = self.add(h, 2 * depth + 1, lambda x, w=w: mlp(w, self.norm(w, "ffn_norm", x)))
        return self.norm(self.w, "final_norm", self.output(h))

    def embed(self):
        return self.w["embedding"][self.tokens]

    def norm(self, w, name, x):
        return norm(x, w[name])

    def mix(self, w, x):
        return attention(w, x)

    def add(self, h, index, sublayer):
        return h + sublayer(h)

    def output(self, h):
        return h


class ValueResidual(Plain):
    first = None

    def mix(self, w, x):
        own = x @ w["mixer.v"]
        if self.first is None:
            self.first = own
            return attention(w, x)
        return attention(w, x, w["mixer.lambdas"][0] * self.first + w["mixer.lambdas"][1] * own)


class ValueEmbeddings(Plain):
    def mix(self, w, x):
        of_table, of_own = w["mixer.lambdas"]
        return attention(w, x, of_table * w["mixer.table"][self.tokens] + of_own * x @ w["mixer.v"])


class GLA(Plain):
    def mix(self, w, x):
        w, states, outputs = under(w, "mixer."), np.zeros((2, 4, 8)), []
        for token in x:
            q, k, v = ((token @ w[name]).reshape(2, -1) for name in "qkv")
            alpha = expit(token @ w["decay_down"] @ w["decay_up"] + w["decay_bias"]) ** (1 / 16)
            for head, decay in enumerate(alpha.reshape(2, 4)):
                states[head] = np.diag(decay) @ states[head] + np.outer(k[head], v[head])
            read = [norm(q[head] / 2 @ states[head], w["out_norm"]) for head in range(2)]
            outputs.append((silu(token @ w["gate"]) * np.hstack(read)) @ w["out"])
        return np.array(outputs)


class HyperConnections(Plain):
    def embed(self):
        return np.stack([super().embed()] * 4, 1)

    def add(self, h, index, sublayer):
        w = {name: x[index] for name, x in under(self.w, "residual.").items()}
        dynamic, (s_alpha, s_beta) = np.tanh(norm(h) @ w["dynamic"].T), w["scales"]
        alpha = np.column_stack([w["static_read"], w["static_mix"]]) + s_alpha * dynamic[..., :5]
        beta = w["static_write"] + s_beta * dynamic[..., 5]
        mixed = alpha.mT @ h
        return mixed[:, 1:] + beta[:, :, None] * sublayer(mixed[:, 0])[:, None]

    def output(self, h):
        return h.sum(1)


class DynamicTanh(Plain):
    def embed(self):
        return self.w["embedding_layer.scale"] * super().embed()

    def norm(self, w, name, x):
        return w[name] * np.tanh(w[f"{name}_layer.alpha"] * x) + w[f"{name}_layer.bias"]


REFERENCES = {
    "value_residual": ValueResidual,
    "value_embeddings": ValueEmbeddings,
    "gla": GLA,
    "hyper_connections": HyperConnections,
    "dynamic_tanh": DynamicTanh,
}


@pytest.mark.parametrize("scan", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_packed_pass_follows_the_equations_in_each_document(name, scan):
    model = zoo.model(name, scan=scan)
    found = np.asarray(model(TOKENS, SEGMENTS).hidden)
    for place in DOCUMENTS:
        expected = REFERENCES[name](model, TOKENS[place]).hidden()
        np.testing.assert_allclose(found[place], expected, atol=1e-4)


@pytest.mark.slow
def test_hyper_connections_start_as_a_plain_residual_connection():
    configs = (zoo.model_config(name, norm_eps=1e-12) for name in ("hyper_connections", None))
    np.testing.assert_allclose(
        *(LanguageModel.create(c)(TOKENS).hidden for c in configs), atol=1e-4
    )


def test_gla_stays_finite_where_a_quotient_of_decays_would_overflow():
    gla = sys.modules[type(zoo.model_config("gla").mixers["gla"]).__module__]
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 20, 1, 4), np.float32)

    def total(log_decay):
        scan = layers.chunked(gla.one_chunk, gla.CHUNK)
        y = scan(jnp.zeros((1, 1, 4, 4)), q, k, v, log_decay, np.zeros((1, 20), bool))[1]
        return y.sum(), y

    gradient, y = jax.jit(jax.grad(total, has_aux=True))(np.full_like(q, -200))
    np.testing.assert_allclose(y, (q * k).sum(-1, keepdims=True) * v / 2, atol=1e-5)
    assert np.isfinite(gradient).all()


def test_multi_token_prediction_scores_the_token_after_the_next():
    model, rng = zoo.model("multi_token_prediction"), np.random.default_rng(2)
    targets, weights = np.roll(TOKENS, -1, 1), rng.random(TOKENS.shape, np.float32)
    loss, stats = jax.jit(lambda m: m.training_loss(m(TOKENS, SEGMENTS), targets, weights))(model)
    first = second = 0
    for place in DOCUMENTS:
        plain, wanted, counted = Plain(model, TOKENS[place]), targets[place], weights[place]
        h, w, head = plain.hidden(), under(plain.w, "loss."), plain.w["head"]
        x = [norm(h, w["hidden_norm"]), norm(plain.w["embedding"][wanted], w["token_norm"])]
        x = np.hstack(x) @ w["join"]
        x += attention(w, norm(x, w["mixer_norm"]))
        x += mlp(w, norm(x, w["ffn_norm"]))
        near, far = (log_softmax(z @ head, 1) for z in (h, norm(x, w["final_norm"])))
        first -= sum(counted[t] * near[t, wanted[t]] for t in range(len(h)))
        second -= sum(counted[t + 1] * far[t, wanted[t + 1]] for t in range(len(h) - 1))
    np.testing.assert_allclose(
        [loss, stats["loss.second_token"].value], [first, 0.3 * second], 1e-5
    )


def one_layer(name, pick, depth=0, **changes):
    """Return one layer's weights, and what it makes of `X`."""
    model = zoo.model(name, **changes)
    layer = jax.tree.map(lambda x: x[0], pick(model.spans[-1].layers[0]))
    with model.mesh_context():
        results = jax.jit(lambda m: m(X, layers.Context.of(0 * SEGMENTS).at(depth, {})))(layer)
    return jax.device_get(params.arrays(layer)), jax.device_get(results)


@pytest.mark.slow
def test_differential_attention_matches_diffllama():
    torch = pytest.importorskip("torch")
    from transformers.models.diffllama import modeling_diffllama as hf

    w, (found, _, _) = one_layer("differential_attention", lambda layer: layer.mixer, depth=2)
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = hf.DiffLlamaConfig(**sizes, rms_norm_eps=1e-5, attn_implementation="eager")
    # DiffLlama pairs head i with head i + 2, and its norm has no gain.
    order = np.arange(16).reshape(4, 4)[[0, 2, 1, 3]].ravel()
    theirs = {f"{name}_proj.weight": w[name][:, order].T for name in "qkv"}
    theirs["o_proj.weight"] = w["out"].T * np.tile(w["out_norm"], 2)
    for number in (1, 2):
        theirs[f"lambda_q{number}"] = w["lambda_a"][number - 1]
        theirs[f"lambda_k{number}"] = w["lambda_b"][number - 1]
    layer, x = hf.DiffLlamaAttention(config, layer_idx=2), torch.tensor(X)
    layer.load_state_dict({name: torch.tensor(value) for name, value in theirs.items()})
    rotation = hf.DiffLlamaRotaryEmbedding(config)(x, torch.arange(LENGTH)[None])
    mask = torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    np.testing.assert_allclose(found, layer(x, rotation, mask)[0].detach(), atol=1e-4)


@pytest.mark.slow
def test_the_softmax_mixture_and_its_loss_match_mixtral():
    torch = pytest.importorskip("torch")
    from transformers.models.mixtral import modeling_mixtral as hf

    w, (found, stats) = one_layer("softmax_moe", lambda layer: layer.ffn, dense_layers=0)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_local_experts": 4}
    layer = hf.MixtralSparseMoeBlock(hf.MixtralConfig(**sizes, experts_implementation="eager"))
    theirs = {
        "gate.weight": w["router"].T,
        "experts.gate_up_proj": np.concatenate([w["experts.gate"], w["experts.up"]], -1).mT,
        "experts.down_proj": w["experts.down"].mT,
    }
    layer.load_state_dict({name: torch.tensor(value) for name, value in theirs.items()})
    np.testing.assert_allclose(found, layer(torch.tensor(X)).detach(), atol=1e-5)
    logits = torch.tensor(X @ w["router"])
    # Its shares of the load sum to top_k, and not to one.
    losses = [hf.load_balancing_loss_func((row,), 4, 2) / 2 for row in logits]
    np.testing.assert_allclose(stats["aux_loss"].value, 0.01 * np.mean(losses), 1e-5)
    assert stats["expert_load"].value.tolist() == logits.topk(2)[1].ravel().bincount().tolist()


def test_normuon_normalizes_each_output_of_each_matrix():
    config = zoo.run_config("normuon", {"optimizer": {"kind": "normuon", "beta": 0.7}}).optimizer
    roles, rng = (
        {"stack": optim.Role("matrix"), "bias": optim.Role("other")},
        np.random.default_rng(0),
    )
    weights = {"stack": rng.standard_normal((2, 3, 8), "f"), "bias": np.ones(3, "f")}
    optimizers = config.build(0.1, roles, "float32"), optim.muon(1.0, roles, weight_decay=0.0)
    both = optax.GradientTransformation(*zip(*optimizers, strict=True))
    states, moments = [init(weights) for init in both.init], 0
    updates = [jax.jit(update) for update in both.update]
    for _ in range(3):
        grads = {name: rng.standard_normal(x.shape, "f") for name, x in weights.items()}
        found, states[0] = updates[0](grads, states[0], weights)
        muon, states[1] = updates[1](grads, states[1], weights)
        o = -np.asarray(muon["stack"]).mT  # The paper's rows are neurons.
        moments = 0.7 * moments + 0.3 * np.mean(o**2, -1, keepdims=True)
        o = o / np.sqrt(moments)
        rate = 0.2 * 0.1 * np.sqrt(3 * 8) / np.linalg.norm(o, axis=(1, 2), keepdims=True)
        expected = -0.1 * 0.1 * weights["stack"] - (rate * o).mT
        np.testing.assert_allclose(found["stack"], expected, atol=1e-6)
        np.testing.assert_allclose(found["bias"], 0.1 * muon["bias"], atol=1e-6)


ATTENTION = 2 * 16 * (24 + 1)  # The logits and the values each take half of that.
BEYOND_MATRICES = {
    "value_residual": 3 * ATTENTION,
    "value_embeddings": 3 * ATTENTION,
    "multi_token_prediction": 4 * ATTENTION + 2 * 16 * 260,
    "hyper_connections": 3 * ATTENTION + 6 * 2 * (2 * 16 * (4 + 4 * 4 + 4)),
    "differential_attention": 3 * 1.5 * ATTENTION,
    "gla": 3 * 2 * (2 * 2 * 4 * 8),
    "softmax_moe": 3 * ATTENTION,
    "dynamic_tanh": 3 * ATTENTION,
}


@pytest.mark.parametrize("name", BEYOND_MATRICES)
def test_flops_count_every_matrix_that_a_token_uses(name):
    config = zoo.model_config(name)
    model = LanguageModel(config)
    used = [path for path, role in params.roles(model).items() if role.kind in ("matrix", "head")]
    active = sum(np.prod(params.specs(model)[path].shape) for path in used)
    active -= count_parameters(config)[1]
    assert config.flops_per_token(24) == 3 * (2 * active + BEYOND_MATRICES[name])


@pytest.mark.parametrize("name", ["value_residual", "value_embeddings", "differential_attention"])
def test_attention_is_optimized_as_the_baselines_is(name):
    own, baseline = (params.roles(LanguageModel(zoo.model_config(n))) for n in (name, None))
    differing = {path.rpartition(".")[2] for path, role in baseline.items() if own[path] != role}
    assert differing == ({"v"} if name == "differential_attention" else set())  # by pairs of heads


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("differential_attention", "mixers.differential_attention.heads"),
        ("softmax_moe", "moe.top_k"),
    ],
)
def test_impossible_sizes_are_refused(name, key):
    with pytest.raises(UserError, match=key.rpartition(".")[2]):
        zoo.model_config(name, **{key: 5})
