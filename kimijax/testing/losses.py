"""The check of a training loss."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from kimijax import layers, params, sharding
from kimijax.layers import Context, Output, Stats, stats
from kimijax.layers.head import SoftCappedHead
from kimijax.params import Init, Role
from kimijax.testing import reports
from kimijax.testing.assertions import (
    FOR_BFLOAT16,
    FOR_FINITE,
    assert_close,
    check_meshes,
    difference,
    error_context,
    finite,
    warn,
)
from kimijax.testing.subject import VOCABULARY, first_document, jit_once, run, sizes, splittable

_NAME = "The loss"


def check_loss(config: layers.LossConfig, width: int = 32, length: int = 37) -> None:
    """A loss and its further terms must be sums over tokens, with finite gradients.

    They must ignore tokens of weight 0, keep packed documents apart, and work in bfloat16.
    """
    loss, text = config.build(*sizes(width)), _Text.random(splittable(length))
    plain, capped = _StandIn(loss, width), _StandIn(loss, width, head=SoftCappedHead(1.0))
    check_training_loss(plain, _StandIn(loss, width, "bfloat16"), length)
    if not difference(_sums(capped, text), _sums(plain, text)):
        warn(
            f"{_NAME} bypasses the model's head, and so a soft cap or a head of your own. Form "
            "logits with summed_loss or map_logits."
        )


def check_training_loss(declared: Any, in_bfloat16: Any, length: int) -> None:
    """Check the `training_loss` of a model, or of a stand-in for one."""
    text = _Text.random(splittable(length))
    with error_context(f"{_NAME} fails"):
        results = run(_with_gradients, declared, text)
    if not finite(results):
        raise AssertionError(f"{_NAME} has values or gradients that are not finite. {FOR_FINITE}")
    reports.check_sums(_NAME, functools.partial(_sums, declared), text)
    reports.check_sizes(_NAME, results["stats"], run(_scored, declared, text.cut(1, None))[1])
    _check_no_weight(declared, text)
    _check_documents(declared, text)
    _check_unweighted_tokens(declared, text)
    with error_context(f"{_NAME} fails in bfloat16", FOR_BFLOAT16):
        rounded = run(_with_gradients, in_bfloat16, text)
    if not finite(rounded):
        raise AssertionError(f"{_NAME} is not finite in bfloat16. {FOR_BFLOAT16}")
    fault = f"{_NAME} loses its precision in bfloat16"
    assert_close(rounded["sums"], results["sums"], fault, FOR_BFLOAT16, tolerance=0.1)
    fix = "Use summed_loss, map_logits, shift, lookup and linear, which work on any mesh."
    on = functools.partial(run, _with_gradients, declared, text)
    check_meshes(_NAME, lambda mesh: on(mesh=mesh), results, fix=fix)


class _Text(NamedTuple):
    tokens: Any
    targets: Any
    segment_ids: Any
    weights: Any

    @classmethod
    def random(cls, length: int, seed: int = 0) -> Self:
        """Two rows of two documents each."""
        ids = np.random.default_rng(seed).integers(VOCABULARY, size=(2, length + 1), dtype=np.int32)
        segment_ids = np.tile(np.arange(length) >= first_document(length), (2, 1)).astype(np.int32)
        return cls(ids[:, :-1], ids[:, 1:], segment_ids, np.ones((2, length), np.float32))

    def cut(self, rows: int | None, length: int | None) -> Self:
        return jax.tree.map(lambda x: x[:rows, :length], self)

    def without(self, mask: np.ndarray) -> Self:
        """Give these places a weight of 0."""
        return self._replace(weights=np.where(mask, np.float32(0), self.weights))

    def redrawn(self, tokens: Any, targets: Any) -> Self:
        """Put other ids wherever these masks are true."""
        other = self.random(self.tokens.shape[1], seed=1)
        return self._replace(
            tokens=np.where(tokens, other.tokens, self.tokens),
            targets=np.where(targets, other.targets, self.targets),
        )


def _check_no_weight(declared: Any, text: _Text) -> None:
    results = run(_with_gradients, declared, text._replace(weights=0 * text.weights))
    if not finite([results["sums"], results["gradients"]]):
        raise AssertionError(
            f"{_NAME} is not finite when all weights are 0, as a microbatch's may be. Do not "
            "divide by their sum."
        )
    for name, value in results["sums"].items():
        if np.any(value):
            raise AssertionError(
                f"{_NAME} counts tokens of weight 0 in {name!r}. Multiply each token's share by "
                "its weight."
            )


def _check_documents(declared: Any, text: _Text) -> None:
    first, second = (
        _sums(declared, text.without(other).redrawn(other, other))
        for other in (text.segment_ids == 1, text.segment_ids == 0)
    )
    assert_close(
        jax.tree.map(np.add, first, second),
        _sums(declared, text),
        f"{_NAME} reaches across packed documents, or is no sum over them",
        "Move targets and weights with layers.shift, which stops at a document's end.",
    )
    assert_close(
        _sums(declared, text.cut(None, first_document(text.tokens.shape[1]))),
        first,
        f"{_NAME} is no sum over tokens, since it changes with the length of the sequence",
        "Sum over time, and do not average.",
    )


def _check_unweighted_tokens(declared: Any, text: _Text) -> None:
    """A loss may read a prompt's tokens through an embedding, so those tell it nothing here."""
    time = np.arange(text.tokens.shape[1])
    prompt, end = time < first_document(len(time)), time >= len(time) - 4
    text = text._replace(segment_ids=0 * text.segment_ids).without(prompt | end)

    def sums(model: Any, text: _Text) -> dict[str, Any]:
        weights, roles = params.arrays(model), params.roles(model)
        tables = {name: weights[name] for name, role in roles.items() if role.kind == "embedding"}
        flat = {name: jnp.broadcast_to(x[..., :1, :], x.shape) for name, x in tables.items()}
        return _scored(params.with_arrays(model, flat), text)[0]

    assert_close(
        run(sums, declared, text.redrawn(False, prompt | end)),
        run(sums, declared, text),
        f"{_NAME} trains on targets of weight 0, such as a prompt's",
        "Weigh each prediction by the weight of its own target: shift the two together.",
    )


def _sums(declared: Any, text: _Text) -> dict[str, Any]:
    return run(_scored, declared, text)[0]


@jax.jit
def _scored(model: Any, text: _Text) -> tuple[dict[str, Array], Stats]:
    """Return the loss with its further terms, and its stats."""
    text = _Text(*(sharding.place(x, "batch time") for x in text))
    output = model(text.tokens, text.segment_ids)
    summed, reported = model.training_loss(output, text.targets, text.weights)
    if jnp.shape(summed):
        raise AssertionError(f"{_NAME} has the shape {summed.shape}. Sum it to one number.")
    own = stats.for_logs(stats.combinable(stats.of(reported, "loss"), probes=True))
    return {"loss": summed} | reports.terms(own), own


@jit_once
def _with_gradients(model: Any, text: _Text) -> dict[str, Any]:
    def objective(weights: dict[str, Array]) -> tuple[Any, Any]:
        sums, own = _scored(params.with_arrays(model, weights), text)
        return sum(map(jnp.sum, sums.values())), {"sums": sums, "stats": own}

    gradients, results = jax.grad(objective, has_aux=True)(params.arrays(model, nnx.Param))
    return results | {"gradients": gradients}


class _StandIn(nnx.Module):
    """Stands in for a model. A token's hidden state is its row of a second table."""

    def __init__(
        self, loss: layers.Loss, width: int, dtype: str = "float32", head: layers.Head | None = None
    ) -> None:
        init = Init(width**-0.5)
        self.loss, self.head_layer, self.dtype = loss, head, dtype
        self.states = Init(1.0).normal((VOCABULARY, width), Role("other", "_ embed"))
        self.embedding = init.embedding(width)
        self.head = init.normal((width, VOCABULARY), Role("head", "embed _"))

    def __call__(self, tokens: Array, segment_ids: Array) -> Output:
        context = Context.of(segment_ids, tokens)
        hidden = layers.lookup(self.states[...], context.tokens).astype(self.dtype)
        return Output(hidden, self.head[...].astype(self.dtype), {}, self.head_layer, context)

    def training_loss(self, output: Output, targets: Array, weights: Array) -> tuple[Array, Stats]:
        results = self.loss(output, targets, weights, self.embedding[...])
        if not isinstance(results, tuple | list) or len(results) != 2:
            raise AssertionError(f"{_NAME} must return a tuple of the summed loss and its stats.")
        reports.check_stats(_NAME, results[1])
        return results[0], stats.under("loss", results[1])
