"""A PyTorch user's process, which cannot import kimijax or JAX. It answers one call per line."""

import importlib
import json
import os
import runpy
import sys
import traceback
import types
from pathlib import Path

sys.modules.update(dict.fromkeys(["kimijax", "pallas_kernels", "jax"]))
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from torch.testing import assert_close  # noqa: E402

torch.set_num_threads(1)
check = runpy.run_path(Path(__file__).parents[2] / "kimijax/export/pytorch/check.py")["check"]


def load(folder, dtype=torch.float32):
    trust = any(Path(folder).glob("*.py"))
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=trust
    )


def tokens_for(model, *shape):
    return torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def logits(folder, tokens, out):
    with torch.no_grad():
        np.save(out, load(folder)(torch.tensor(tokens)).logits.numpy())


def save_gradients(folder, tokens, out):
    """Save a model whose weights are the gradients of the mean next-token loss."""
    model, tokens = load(folder), torch.tensor(tokens)
    model(tokens, labels=tokens).loss.backward()
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(out)


def resave(folder, out):
    load(folder).save_pretrained(out, max_shard_size="20KB")


def logit_scale(folder):
    return load(folder).model.layers[0].self_attn.scaling


def float32_in_bfloat16(folder):
    """The tensors that stay float32 when loaded as saved, after showing that the model runs."""
    model, exact = load(folder, "auto"), load(folder)
    tokens = tokens_for(model, 2, 40)
    output = model(tokens, labels=tokens)
    output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.grad is not None)
    assert (output.logits - exact(tokens).logits).abs().median() < 0.05
    model.generate(tokens, max_new_tokens=3)
    return {k: v.flatten().tolist() for k, v in model.state_dict().items() if v.itemsize == 4}


def runs_in_bfloat16(folder):
    model, exact = load(folder, torch.bfloat16), load(folder)
    tokens = tokens_for(model, 2, 40)
    (output := model(tokens, labels=tokens)).loss.backward()
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.grad is not None)
    assert (output.logits - exact(tokens).logits).abs().median() < 0.05
    return model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (2, 43)


def checkpointing(folder):
    """Gradient checkpointing of either kind changes no gradient."""
    model = load(folder).train()
    tokens, found = tokens_for(model, 2, 35), []
    for reentrant in (None, True, False):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        found.append([weight.grad for weight in model.parameters()])
        assert_close(found[-1], found[0])
    return True


@torch.no_grad()
def greedy_with_offloading(folder, scratch):
    """Greedy tokens with all in memory, and with every layer on disk."""
    places = {
        "model.embed_tokens": "cpu",
        "model.norm": "cpu",
        "lm_head": "cpu",
        "model.layers": "disk",
    }
    places |= {f"model.output_attn_res_{name}": "cpu" for name in ("proj", "norm")}
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, device_map=places, offload_folder=scratch
    )
    prompt, options = tokens_for(offloaded, 2, 9), {"max_new_tokens": 8, "min_new_tokens": 8}
    return [model.generate(prompt, **options).tolist() for model in (load(folder), offloaded)]


def float64_error(folder):
    model, wide = load(folder), load(folder, torch.float64)
    tokens = wide.generate(tokens_for(model, 2, 9), max_new_tokens=2)
    return (model(tokens).logits - wide(tokens).logits).abs().max().item()


def bfloat16_error(folder, length):
    """In the first mixer's output, as a share of its size."""
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        model = load(folder, dtype)
        model.model.layers[0].self_attn.register_forward_hook(lambda *call: found.append(call[2]))
        model(tokens_for(model, 1, length))
    return ((found[0] - found[1]).abs().max() / found[0].abs().max()).item()


class Adapter(torch.nn.Module):
    """Wraps a linear layer as LoRA does, and shows the wrapped layer's weight as its own."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.in_features = base, base.weight, base.in_features

    def forward(self, x):
        return self.base(x) + 0.1 * x[..., :1]


@torch.no_grad()
def decoding_error_with_adapters(folder):
    model = load(folder)
    for layer in model.model.layers:
        for name, child in list(layer.self_attn.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(layer.self_attn, name, Adapter(child))
    tokens = tokens_for(model, 2, 9)
    decoded = model(tokens, cache=transformers.DynamicCache()).logits
    return float((decoded - model(tokens, use_cache=False).logits).abs().max())


def greedy(folder, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    tokens = load(folder).generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return {"tokens": tokens.tolist(), "text": tokenizer.decode(tokens, skip_special_tokens=True)}


def generation(folder):
    """Cached decoding of a left-padded batch gives what each prompt gives alone, uncached."""
    model = load(folder)
    prompts = [tokens_for(model, 37), tokens_for(model, 39)[-2:]]
    batch = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left")
    for strategy in ({}, {"num_beams": 3}):
        options = {"max_new_tokens": 5, "min_new_tokens": 5, **strategy}
        together = model.generate(batch.clamp(min=0), attention_mask=(batch >= 0).long(), **options)
        for prompt, row in zip(prompts, together, strict=True):
            alone = model.generate(prompt[None], use_cache=False, **options)
            assert row[-5:].tolist() == alone[0, -5:].tolist()
    options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    sampled = model.generate(prompts[1][None], max_new_tokens=6, min_new_tokens=6, **options)
    whole = model(sampled.sequences, use_cache=False).logits[:, 1:-1]
    assert_close(torch.stack(sampled.logits, 1), whole, atol=1e-4, rtol=0)
    return True


@torch.no_grad()
def other_ways_to_call(folder):
    """Prompt lookup proposes tokens and takes them back; `return_dict=False` gives a tuple."""
    model = load(folder)
    prompt = torch.arange(model.config.vocab_size).repeat(2)[None, :-3]  # every token has a sequel
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    guessed = model.generate(prompt, prompt_lookup_num_tokens=3, **options)
    assert guessed.tolist() == model.generate(prompt, **options).tolist()
    loss, _ = model(prompt, labels=prompt, return_dict=False, use_cache=False)
    return bool(loss == model(prompt, labels=prompt).loss)


@torch.no_grad()
def padding_and_packing(folder):
    model = load(folder)
    long, short = tokens_for(model, 61).split([40, 21])
    wanted = [model(tokens[None]).logits[0] for tokens in (long, short)]
    found = []
    for side in ("left", "right"):
        batch = torch.nn.utils.rnn.pad_sequence([long, short], True, -1, side)
        for positions in (None, torch.arange(40)[None]):
            out = model(batch.clamp(min=0), (batch >= 0).long(), positions).logits
            assert out.isfinite().all()
            found.append(out[batch >= 0])
    restarting = torch.cat([torch.arange(40), torch.arange(21)])[None]
    found.append(model(torch.cat([long, short])[None], position_ids=restarting).logits[0])
    first = model(long[None, :3], use_cache=True)
    rest = model(long[None, 3:], cache=first.cache)
    found.append(torch.cat([first.logits[0], rest.logits[0], wanted[1]]))
    return [float((out - torch.cat(wanted)).abs().max()) for out in found]


@torch.no_grad()
def finite_around_a_nan(folder):
    """Which tokens of three packed documents have finite logits, if the 26th is NaN."""
    model = load(folder)
    x = model.model.embed_tokens(tokens_for(model, 1, 60))
    x[0, 25] = torch.nan
    out = model(inputs_embeds=x, position_ids=torch.arange(60)[None] % 20).logits
    return out[0].isfinite().all(-1).tolist()


def router_gradients(folder, logit):
    """The norm of the gradient of a router whose logits all lie near `logit`."""
    moe = load(folder).model.layers[-1].mlp
    x = torch.randn(1, 9, moe.gate.weight.shape[1], generator=torch.Generator().manual_seed(0))
    x[..., 0], moe.gate.weight.data[:, 0] = 1, logit
    moe(x).square().sum().backward()
    return float(moe.gate.weight.grad.norm())


def fine_tuning(folder, out):
    """The loss before and after a few steps, and that of the saved result."""
    model = load(folder).train()
    model.gradient_checkpointing_enable()
    tokens = tokens_for(model, 2, 35)
    before = model(tokens, labels=tokens).loss.item()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(out)
    return before, *(each(tokens, labels=tokens).loss.item() for each in (model, load(out)))


def from_config(folder):
    """The loss over a guess's and each tensor's mean, which is NaN if nothing initialized it."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # This fills new memory with NaN.
    try:
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    finally:
        torch.use_deterministic_algorithms(False)
    tokens = tokens_for(model, 2, 35)
    excess = model(tokens, labels=tokens).loss.item() - np.log(config.vocab_size)
    return excess, {name: x.mean().item() for name, x in model.state_dict().items()}


def delta_rule_error(folder, decay):
    """Of the chunked rule against the recurrence, in values and in gradients."""
    code = sys.modules[type(load(folder)).__module__.replace("modeling", "delta")]
    torch.manual_seed(0)
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, 2, 70, 4), dim=-1)
    g = torch.where(torch.rand(1, 2, 70, 4) < 0.3, decay, -0.01)
    inputs = [x.requires_grad_() for x in (q, k, v, g, torch.rand(1, 2, 70, 1))]
    state, steps = torch.zeros(1, 2, 4, 4), []
    chunked = code.delta_rule(state, *inputs)[0]
    for q, k, v, g, beta in zip(*(x.split(1, 2) for x in inputs), strict=True):
        state = g.exp().mT * state
        state = state + beta * k.mT @ (v - k @ state)
        steps.append(q @ state)
    ours, theirs = (
        (out, *torch.autograd.grad(out.square().sum(), inputs))
        for out in (chunked, torch.cat(steps, 2))
    )
    return float(
        torch.stack([(a - b).abs().max() for a, b in zip(ours, theirs, strict=True)]).max()
    )


def translated(folder, x, n):
    """The results of a translated function, and the gradient of the sum of their sines."""
    sys.path.insert(0, str(Path(folder).parent))
    layer = importlib.import_module(f"{Path(folder).name}.translated").Layer()
    x = torch.tensor(x, requires_grad=True)
    results = layer.forward(x, types.SimpleNamespace(positions=torch.tensor(n).int()))
    (sum(y.float().sin().sum() for y in results) + 0 * x.sum()).backward()
    return [y.tolist() for y in results], x.grad.tolist()


def tokenize(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return dict(tokenizer(texts, padding=True)) | {"bos": tokenizer.bos_token_id}


def run_card(folder):
    os.chdir(folder)
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0], scope := {})
    os.chdir("/")
    return type(scope["model"]).__name__


def meta_shapes(folder):
    """A weightless model's tensors, under the names that transformers gives them on disk."""
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
    on_disk = revert_weight_conversion(model, model.state_dict())
    return {name: list(tensor.shape) for name, tensor in on_disk.items()}


def harness(folder, text_file, scratch):
    """Bits per byte by lm-evaluation-harness, in the windows that it chooses by itself."""
    import lm_eval

    task = {
        "task": "local_text",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": text_file}, "cache_dir": scratch},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    results = lm_eval.simple_evaluate(
        "hf",
        # Its logits cache misaligns two windows of a batch that hold the same text.
        {"pretrained": folder, "trust_remote_code": True, "logits_cache": False},
        tasks=[task],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        device="cpu",
        batch_size=4,
        bootstrap_iters=0,
    )
    return results["results"]["local_text"]["bits_per_byte,none"]


def decompressed(folder, out):
    """Save each packed matrix as the compressed-tensors library unpacks it."""
    from compressed_tensors import BaseCompressor, QuantizationConfig
    from safetensors.torch import load_file

    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    [scheme] = QuantizationConfig.model_validate(settings).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    stored, weights = load_file(Path(folder, "model.safetensors")), {}
    for name in (key.removesuffix("_packed") for key in stored if key.endswith("_packed")):
        parts = {key.rpartition(".")[2]: x for key, x in stored.items() if key.startswith(name)}
        weights[name] = compressor.decompress(parts, scheme)["weight"].float().numpy()
    np.savez(out, **weights)


def compress(folder, out, preset, dtype, targets, group_size):
    """Quantise by the compressed-tensors library's own rules, and save as it does."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = load(folder, getattr(torch, dtype))
    scheme = quantization.preset_name_to_scheme(preset, targets)
    scheme.weights.group_size = group_size
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config)
    for module in filter(lambda m: hasattr(m, "quantization_scheme"), model.modules()):
        groups = module.weight.detach().unflatten(1, (-1, group_size))
        scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        module.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)


for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        answer = {"value": globals()[name](*arguments)}
    except Exception:
        answer = {"error": traceback.format_exc(-6)}
    print(json.dumps(answer), file=answers, flush=True)
