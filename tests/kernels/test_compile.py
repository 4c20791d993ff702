"""Every Pallas kernel, forward and backward, through the real compilers."""

import dataclasses
import functools

import pytest

from pallas_kernels import backends, targets
from pallas_kernels.sizes import MODELS, SMALL_RUNG
from tests.kernels import suite

HARDWARE = {
    "tpu-v5e": "v5e-4",
    "tpu-v5p": "v5p-8",
    "tpu-v6e": "v6e-4",
    "tpu-7x": "tpu7x-8",
    "gpu-h100": "h100-1",
}


def named(problems, suffix="", **changes):
    return {
        f"{problem.op}-{name.replace(' ', '-')}{suffix}": dataclasses.replace(problem, **changes)
        for name, problem in problems.items()
    }


def pick(*names):
    return {name: MODELS[name] for name in names}


PROBLEMS = suite.cases(
    quick={},
    slow=named(SMALL_RUNG)
    | named(MODELS)
    | named(pick("kimi-linear kda", "kimi-linear mla"), "-packed", packed=True)
    | named(pick("kimi-linear experts up"), "-256", groups=256)
    | named(
        pick("kimi-linear kda", "kimi-linear mla", "kimi-linear experts up"),
        "-fp32",
        dtype="float32",
    ),
)


@pytest.mark.parametrize("hardware", HARDWARE.values(), ids=HARDWARE)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_compiles(problem, hardware):
    backend = targets.chip(hardware).platform
    suite.require_backend(backend)
    suite.require_compiler(hardware)
    both_passes = functools.partial(problem.both_passes, backends.load(problem.op, backend))
    text = targets.compile_for(hardware, both_passes, problem.shapes()).as_text()
    assert text.count({"tpu": '"tpu_custom_call"', "gpu": '"mosaic_gpu'}[backend]) >= 2
