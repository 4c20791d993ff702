"""Time the translated sliding window against handwritten PyTorch, with the same weights."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import kimijax
from kimijax.config.base import validate
from kimijax.config.plugins import load_plugins
from kimijax.export import export_model
from kimijax.models import LanguageModel, ModelConfig

HERE = Path(__file__).parent
HEAD_DIM = 64
# The width, the window, the batch size and the length.
SHAPES = [(128, 32, 1, 64), (256, 64, 8, 256), (512, 128, 2, 1024), (768, 256, 1, 2048)]


class Handwritten(nn.Module):
    """The layer as a PyTorch user writes it: a band as the mask of PyTorch's fused attention."""

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.window, self.frequencies = window, 1e4 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)

    def forward(self, x: Tensor, context: Any) -> Tensor:
        q, k, v = (
            w(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for w in (self.q, self.k, self.v)
        )
        index = torch.arange(x.shape[1])
        angles = index[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        halves = (z.chunk(2, -1) for z in (q, k))
        q, k = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves)
        band = torch.ones(len(index), len(index), dtype=torch.bool).tril().triu(1 - self.window)
        return self.out(F.scaled_dot_product_attention(q, k, v, band).transpose(1, 2).flatten(2))


def translated(width: int, window: int, folder: Path) -> Any:
    mixer = {"window": window, "heads": width // HEAD_DIM, "head_dim": HEAD_DIM}
    settings = {"vocab_size": 257, "width": width, "layers": 1, "mlp": {"hidden": 8}}
    settings |= {"pattern": ["sliding_window"], "mixers": {"sliding_window": mixer}}
    kimijax.save(
        LanguageModel.create(validate(ModelConfig, settings)), folder / "run", tokenizer="bytes"
    )
    export_model(folder / "run", out := folder / f"window_{window}", verified=False)
    return AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)


def speed_ratio(ours: Callable[[], Any], theirs: Callable[[], Any], seconds: float) -> dict:
    """The two take turns, so that a change in the machine's speed affects both."""
    pairs, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(pairs) < 8:
        marks = [time.perf_counter()]
        for function in (ours, theirs):
            function()
            marks.append(time.perf_counter())
        pairs.append((marks[1] - marks[0], marks[2] - marks[1]))
    milliseconds = [
        round(1e3 * statistics.median(each), 2) for each in zip(*pairs[1:], strict=True)
    ]
    ratio = round(statistics.median(b / a for a, b in pairs[1:]), 2)
    return dict(
        zip(("translated_ms", "handwritten_ms", "ratio"), (*milliseconds, ratio), strict=True)
    )


def measure(width: int, window: int, batch: int, length: int, seconds: float) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        model = translated(width, window, Path(scratch))
    layer, other, calls = model.model.layers[0].self_attn, Handwritten(width, window), []
    other.load_state_dict(layer.state_dict())
    with layer.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        model(torch.randint(257, (batch, length)), use_cache=False)
    x, context = calls[0][0].detach().requires_grad_(), calls[0][1]
    torch.testing.assert_close(layer(x, context), other(x, context), atol=1e-5, rtol=1e-3)
    with torch.no_grad():
        forward = speed_ratio(lambda: layer(x, context), lambda: other(x, context), seconds)
    steps = (lambda m=m: m(x, context).sum().backward() for m in (layer, other))
    shape = {"width": width, "window": window, "batch": batch, "length": length}
    return shape | {"forward": forward, "forward_and_backward": speed_ratio(*steps, seconds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each comparison")
    seconds = parser.parse_args().seconds
    load_plugins([HERE.parents[1] / "configs/ideas/sliding_window.py"])
    results = {"torch": torch.__version__, "threads": torch.get_num_threads()}
    results["shapes"] = [measure(*shape, seconds) for shape in SHAPES]
    (HERE / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(*results["shapes"], sep="\n")
