"""Every Pallas kernel, forward and backward, through the real compilers."""

import dataclasses
import functools

import pytest

from pallas_kernels import backends, budgets, targets
from pallas_kernels.problems import GroupedMatmul
from pallas_kernels.sizes import MODELS, SMALL_RUNG
from tests.kernels import suite

HARDWARE = ("v5e-4", "v5p-8", "v6e-4", "tpu7x-8", "h100-1")
ONE_OF_EACH = ("kimi-linear kda", "kimi-linear mla", "kimi-linear experts up")
# In CI, these near twins of other shapes are compiled for one TPU and the GPU only.
TWINS = ("bounded kda", "grouped queries", "kimi-linear experts down", "kimi-k2 experts down")


def as_in_training(name, **changes):
    problem = (MODELS | SMALL_RUNG)[name]
    packed = {} if isinstance(problem, GroupedMatmul) else {"packed": True}
    return dataclasses.replace(problem, **packed, **changes)


def cases():
    for hardware in HARDWARE:
        for name in MODELS | SMALL_RUNG:
            extra = name in TWINS and hardware not in ("v6e-4", "h100-1")
            marks = pytest.mark.exhaustive if extra else pytest.mark.slow
            yield pytest.param(hardware, name, marks=marks, id=f"{hardware}-{name}")


def compiled(hardware, problem, tiles=None):
    backend = targets.chip(hardware).platform
    suite.require(backends.unavailable(backend))
    suite.require_compiler(hardware)
    kernel = backends.load(problem.op, backend, tiles=tiles)
    program = targets.compile_for(
        hardware, functools.partial(problem.both_passes, kernel), problem.shapes()
    )
    assert program.as_text().count({"tpu": '"tpu_custom_call"', "gpu": '"mosaic_gpu'}[backend]) >= 2
    return program


@pytest.mark.parametrize(("hardware", "name"), list(cases()))
def test_compiles_and_keeps_to_its_budget(hardware, name):
    problem = as_in_training(name)
    temporaries = compiled(hardware, problem).memory_analysis().temp_size_in_bytes
    if name in MODELS:
        assert temporaries <= 1.5 * budgets.temporaries(problem, targets.chip(hardware).platform)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("hardware", HARDWARE)
def test_float32_compiles(hardware, name):
    compiled(hardware, as_in_training(name, dtype="float32"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("hardware", HARDWARE)
def test_every_candidate_compiles(hardware, name):
    problem, backend = as_in_training(name), targets.chip(hardware).platform
    suite.require(backends.unavailable(backend))
    for tiles in backends.module(problem.op, backend).CANDIDATES[1:]:
        compiled(hardware, problem, tiles)
