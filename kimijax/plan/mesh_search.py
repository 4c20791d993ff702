"""Choosing a mesh and a number of microbatches, and refusing those that cannot work."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
from jaxlib import xla_client

from kimijax import params, sharding
from kimijax.config.mesh import MeshConfig
from kimijax.config.vision import MERGE
from kimijax.display.formatting import in_bytes
from kimijax.errors import UserError, error_context
from kimijax.models import LanguageModel
from kimijax.plan.cost_model import CostModel, Sizes
from kimijax.runs.config import RunConfig
from kimijax.runs.stages import Stage, stages_of
from kimijax.runtime import distributed
from kimijax.runtime.process import free_memory
from pallas_kernels.hardware import chips

logger = logging.getLogger(__name__)

_AXES = tuple(MeshConfig.model_fields)
_SLOWDOWN = 8  # of the network between GPU nodes, against the links inside one
_MARGIN = 0.9  # the share of memory that an estimate may fill
_HOPELESS = 3  # times the memory, which no error of the estimate explains
_FIXED_POOL = 0.75  # of a GPU, before jaxlib 0.12.1
_GROWING_POOL = 0.95  # since then it may grow to all that CUDA and NCCL leave


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that a run can use.

    Attributes:
        memory: the bytes of one device that JAX may use. Infinite if that is not known.
        near: how many consecutive devices share fast links, if not all do.
    """

    devices: int
    memory: float = math.inf
    near: float = math.inf
    slices: int = 1

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> Self:
        """Describe them by the data sheet, so the devices need not be there."""
        first = devices[0]
        chip = chips.find(first.device_kind)
        memory = chip.memory if chip else math.inf
        if first.platform != "gpu":
            return cls(len(devices), memory, slices=sharding.count_slices(devices))
        return cls(len(devices), _gpu_share() * memory, near=8)

    @classmethod
    def here(cls) -> Self:
        """Describe them as they report. Every process calls this, so that all choose alike."""
        machine = cls.of(jax.devices())
        own = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
        reported = [limit for limits in distributed.all_gather(own) for limit in limits if limit]
        return dataclasses.replace(machine, memory=min(reported, default=machine.memory))


def _gpu_share() -> float:
    """Return the share of a GPU's memory that this JAX may use."""
    options: Any = xla_client.generate_pjrt_gpu_plugin_options()
    default = _GROWING_POOL if "memory_fraction_policy" in options else _FIXED_POOL
    return options.get("memory_fraction", default)


class Parallelism(NamedTuple):
    """The settings that change how a step is carried out, and not what it computes."""

    mesh: MeshConfig
    microbatches: int
    remat: str

    def settings(self) -> dict[str, Any]:
        mesh = {f"mesh.{axis}": size for axis, size in self.mesh.to_raw().items()}
        return mesh | {"train.microbatches": self.microbatches, "model.remat": self.remat}

    def flags(self) -> str:
        return " ".join(f"--set {key}={value}" for key, value in self.settings().items())


def choose(config: RunConfig, machine: Machine) -> Parallelism:
    """Fill in what the config leaves open. Nothing is compiled or allocated."""
    planner = Planner(config, machine)
    if config.mesh == MeshConfig():
        return planner.preferred()
    sizes = config.mesh.sizes(machine.devices)
    if fault := planner.why_invalid(sizes):
        raise UserError(f"{fault} {planner.advice()}")
    if (used := math.prod(sizes.values())) < machine.devices:
        logger.warning("warning: the mesh uses only %d of the %d devices.", used, machine.devices)
    return planner.parallelism(sizes)


def choose_for_stage(stage: Stage, machine: Machine) -> Parallelism:
    with error_context(f"stages.{stage.name}") if stage.name else contextlib.nullcontext():
        return choose(stage.config, machine)


def check_room(config: RunConfig, parallelism: Parallelism, machine: Machine) -> None:
    """Refuse at once a step that would fill the memory many times over."""
    needed = Planner(config, machine).memory(parallelism)
    memory = machine.memory if math.isfinite(machine.memory) else free_memory()
    if needed > _HOPELESS * memory:
        raise UserError(
            f"A step needs about {in_bytes(needed)} on each device, which has {in_bytes(memory)}. "
            "Shrink the model or train.seq_len, raise train.microbatches, or use more devices."
        )


def mesh_for(config: RunConfig, devices: int) -> MeshConfig:
    """Return the smallest mesh that a run takes on so many devices, or name valid ones."""
    meshes = [choose_for_stage(stage, Machine(devices)).mesh for stage in stages_of(config)]
    return min(meshes, key=lambda mesh: math.prod(mesh.to_raw().values()))


class Planner:
    """Ranks the meshes of one machine for one run."""

    def __init__(self, config: RunConfig, machine: Machine) -> None:
        self.config, self.machine = config, machine
        model = LanguageModel(config.model.override({"vocab_size": config.model.vocab_size or 1}))
        self.cost_model = CostModel.of(config, model)
        self._to_split = _sizes_to_split(config, model)

    def why_invalid(self, sizes: Sizes) -> str | None:
        """Say why a mesh cannot work, if it cannot."""
        needed, machine = math.prod(sizes.values()), self.machine
        if needed > machine.devices:
            lack = f"{_format(sizes)} needs {needed} devices, but the run has {machine.devices}."
            hint = f" A CPU simulates them with JAX_NUM_CPU_DEVICES={needed}."
            return lack + hint * math.isinf(machine.memory)
        if machine.slices > 1 and (sizes["data"] % machine.slices or needed < machine.devices):
            return f"The mesh must fill all {machine.slices} slices, and only mesh.data spans them."
        for (size, axis), what in self._to_split.items():
            if fault := sharding.split_fault(what, size, axis, sizes):
                return fault
        return None

    def parallelism(self, sizes: Sizes) -> Parallelism:
        """Take the fewest microbatches that seem to fit, unless the config gives their number."""
        train, remat = self.config.train, self.config.model.remat
        rows = train.batch_size // math.prod(sizes[axis] for axis in sharding.MESH_AXES["batch"])
        counts = [train.microbatches] if train.microbatches else _divisors(rows)
        options = [Parallelism(MeshConfig(**sizes), count, remat) for count in counts]
        return next((option for option in options if not self.excess(option)), options[-1])

    def memory(self, parallelism: Parallelism) -> float:
        mesh, microbatches, remat = parallelism
        return self.cost_model.memory(mesh.to_raw(), microbatches, remat)

    def excess(self, parallelism: Parallelism) -> float:
        """Return the bytes by which the estimate is too large."""
        return max(self.memory(parallelism) - _MARGIN * self.machine.memory, 0)

    def ranked(self, devices: int) -> list[Parallelism]:
        """Rank every valid mesh of so many devices: those that fit first, then by their traffic."""
        meshes = (dict(zip(_AXES, sizes, strict=True)) for sizes in _factorings(devices))
        options = [self.parallelism(sizes) for sizes in meshes if not self.why_invalid(sizes)]
        return sorted(options, key=lambda option: (self.excess(option), self._delay(option)))

    def preferred(self) -> Parallelism:
        """Take data parallelism for a model that is small for its devices, or else the best."""
        plain = MeshConfig().sizes(self.machine.devices)
        if not self.why_invalid(plain) and self.cost_model.state(plain) < self.machine.memory / 8:
            return self.parallelism(plain)
        parallelism = self.best()
        if (used := math.prod(parallelism.mesh.to_raw().values())) < self.machine.devices:
            logger.warning(
                "warning: only %d devices will be used. %s", used, self.why_invalid(plain)
            )
        return parallelism

    def best(self) -> Parallelism:
        return self._widest()[1][0]

    def advice(self) -> str:
        devices, options = self._widest()
        listing = "".join(f"\n  {_format(option.mesh.to_raw())}" for option in options[:3])
        return f"Meshes that would work, on {devices} of {self.machine.devices} devices:{listing}"

    def _widest(self) -> tuple[int, list[Parallelism]]:
        """Return the most devices that some mesh can use, and those meshes."""
        for devices in range(self.machine.devices, 0, -1):
            if options := self.ranked(devices):
                return devices, options
        raise UserError(
            f"No mesh fills all {self.machine.slices} slices. Make train.batch_size a multiple of "
            f"the {self.machine.devices} devices."
        )

    def _delay(self, parallelism: Parallelism) -> float:
        """Count the bytes sent, with more weight on those that leave a node."""
        sizes = parallelism.mesh.to_raw()

        def slowdown(axes: tuple[str, ...]) -> int:
            outermost = min((_AXES.index(axis) for axis in axes if sizes[axis] > 1), default=-1)
            reach = math.prod(sizes[axis] for axis in _AXES[outermost:])
            return _SLOWDOWN if reach > self.machine.near else 1

        traffic = self.cost_model.traffic(sizes, parallelism.microbatches)
        return sum(slowdown(axes) * count for axes, count in traffic.items())


def _sizes_to_split(config: RunConfig, model: LanguageModel) -> dict[tuple[int, str], str]:
    """Name each `(size, logical axis)`. The model's come first, being harder to change."""
    found = {(config.model.width, "embed"): "model.width"}
    used = [spec.mixer for spec in config.model.layer_specs()]
    for name, mixer in config.model.mixers.items():
        if (heads := mixer.splittable_heads()) and mixer in used:
            found.setdefault((heads, "heads"), f"The number of heads in model.mixers.{name}")
    if tower := config.model.vision:
        found.setdefault((tower.heads, "heads"), "model.vision.heads")
    if media := config.data.vision:
        tokens = media.patch_capacity(config.train.seq_len) // MERGE**2
        found.setdefault((tokens, "time"), "A quarter of data.vision.patches")
    for name, spec in params.specs(model).items():
        for size, axis in zip(spec.shape, spec.layout.split(), strict=True):
            what = "The number of experts" if axis == "experts" else f"The {axis} axis of {name}"
            found.setdefault((size, axis), what)
    train, count = config.train, config.train.microbatches or 1
    rows = "train.batch_size" + " / train.microbatches" * (count > 1)
    found |= {(train.batch_size // count, "batch"): rows, (train.seq_len, "time"): "train.seq_len"}
    return {key: what for key, what in found.items() if sharding.MESH_AXES.get(key[1])}


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _factorings(number: int, factors: int = len(_AXES)) -> Iterator[tuple[int, ...]]:
    """Yield every way to write a product, with the larger first factors first."""
    if factors == 1:
        yield (number,)
        return
    for first in reversed(_divisors(number)):
        yield from ((first, *rest) for rest in _factorings(number // first, factors - 1))


def _format(sizes: Sizes) -> str:
    named = [f"mesh.{axis}={size}" for axis, size in sizes.items() if size > 1]
    return ", ".join(named) or "mesh.data=1"
