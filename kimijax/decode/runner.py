"""The sequences that the devices are working on, and their caches."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from kimijax import sharding
from kimijax.decode import kv_cache
from kimijax.decode.decoder import Decoder
from kimijax.decode.kv_cache import KVCache, StepBatch
from kimijax.decode.requests import Completion
from kimijax.errors import UserError
from kimijax.models import LanguageModel
from kimijax.patches import pack
from kimijax.runtime import distributed
from kimijax.runtime.memory import free_memory

_lay_out = jax.jit(Decoder)


@dataclasses.dataclass(eq=False)
class ActiveRequest:
    """A request under way. `tokens` is its prompt and completion, of which its cache has `fed`."""

    completion: Completion
    tokens: list[int]
    rng: np.random.Generator
    slot: int
    fed: int = 0
    seen: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # by an item's position
    allowed: np.ndarray | None = None  # flags for the next token

    @property
    def behind(self) -> bool:
        """The last token is left to the step that samples the next."""
        return self.fed < len(self.tokens) - 1


class ModelRunner:
    """Holds the weights and the pool, and turns jobs into lanes. They are dealt out to devices."""

    def __init__(self, model: LanguageModel, count: int, length: int, chunk: int) -> None:
        self.mesh: Mesh = model.final_norm.get_value().sharding.mesh
        self._chunk, self._length = chunk, math.ceil(length / chunk) * chunk
        with jax.set_mesh(self.mesh):
            if sharding.shard_count("time") > 1:
                raise UserError("One token cannot be split along mesh.context. Use another axis.")
            self._devices = sharding.shard_count("batch")
            self._each = math.ceil(count / self._devices)
            self._weights, self._structure = jax.tree.flatten(_lay_out(model))
            self._programs = kv_cache.programs_for(self._structure)
            sizes = self._weights, self._devices * self._each, self._length
            _check_room(self._programs.empty.eval_shape(*sizes), self.mesh, count, length)
            self.pool: KVCache = self._programs.empty(*sizes)
        self.count = count
        self._blank = self.copy_out(0, 0)

    def restart(self, job: ActiveRequest) -> None:
        self.copy_in(job.slot, 0, self._blank)
        job.fed, job.seen = 0, {}

    def set_model(self, model: LanguageModel) -> None:
        with jax.set_mesh(self.mesh):
            same_mesh = model.final_norm.get_value().sharding.mesh == self.mesh
            structure: object = same_mesh and jax.tree.structure(_lay_out.eval_shape(model))
            if structure != self._structure:
                raise UserError("This model has another config or mesh. Give it a new Engine.")
            self._weights = jax.tree.leaves(_lay_out(model))

    def prefill(self, jobs: Sequence[ActiveRequest]) -> None:
        """Feed one job on each device up to the next multiple of the chunk size."""
        ends = [min((j.fed // self._chunk + 1) * self._chunk, len(j.tokens) - 1) for j in jobs]
        lanes, _ = self._feed(jobs, ends, self._chunk)
        with jax.set_mesh(self.mesh):
            self.pool = self._programs.prefill(self._weights, self.pool, lanes, self._length)

    def decode(self, jobs: Sequence[ActiveRequest]) -> list[tuple[int, float]]:
        """Feed each job its last token. Gives the next, and its log-probability."""
        lanes, places = self._feed(jobs, [job.fed + 1 for job in jobs], 1)
        choice = np.zeros((4, np.size(lanes.slots)), np.float32)
        choice[2], allowed = 1, None
        for job, place in zip(jobs, places, strict=True):
            r = job.completion.request
            choice[:, place] = r.temperature, r.top_k or 0, r.top_p, job.rng.random()
            if job.allowed is not None:
                if allowed is None:
                    allowed = np.ones((choice.shape[1], len(job.allowed)), bool)
                allowed[place] = job.allowed
        with jax.set_mesh(self.mesh):
            arguments = self._weights, self.pool, lanes, self._length, choice, allowed
            chosen, self.pool = self._programs.decode(*arguments)
        tokens, logprobs = (np.asarray(x)[places].tolist() for x in chosen)
        return list(zip(tokens, logprobs, strict=True))

    def copy_out(self, slot: int, start: int) -> KVCache:
        with jax.set_mesh(self.mesh):
            return kv_cache.copy_out(
                self.pool, self._alone(slot), np.int32(start), size=self._chunk
            )

    def copy_in(self, slot: int, start: int, copy: KVCache) -> None:
        with jax.set_mesh(self.mesh):
            self.pool = kv_cache.copy_in(self.pool, self._alone(slot), np.int32(start), copy)

    def rounds(self, jobs: Sequence[ActiveRequest]) -> list[list[ActiveRequest]]:
        """In groups that have at most one job on any device."""
        groups = collections.defaultdict(list)
        for job, rank in zip(jobs, self._ranks(jobs), strict=True):
            groups[rank].append(job)
        return list(groups.values())

    def _ranks(self, jobs: Sequence[ActiveRequest]) -> list[int]:
        """How many jobs come before each on its device."""
        seen, ranks = [0] * self._devices, []
        for job in jobs:
            ranks.append(seen[job.slot % self._devices])
            seen[job.slot % self._devices] += 1
        return ranks

    def _feed(
        self, jobs: Sequence[ActiveRequest], ends: list[int], time: int
    ) -> tuple[StepBatch, list[int]]:
        """Lanes that bring the jobs to these ends, and which is whose."""
        ranks, each = self._ranks(jobs), 1
        while each <= max(ranks):  # a few sizes, so that few programs are ever compiled
            each = min(4 * each, self._each)
        slots = np.full(self._devices * each, self._each, np.int32)
        starts, counts = np.zeros((2, len(slots)), np.int32)
        tokens, places = np.zeros((len(slots), time), np.int32), []
        embeddings = None
        for job, rank, end in zip(jobs, ranks, ends, strict=True):
            slot, device = divmod(job.slot, self._devices)
            places.append(lane := device * each + (slot if each == self._each else rank))
            slots[lane], starts[lane], counts[lane] = slot, job.fed, end - job.fed
            tokens[lane, : end - job.fed] = [max(t, -1) for t in job.tokens[job.fed : end]]
            for offsets, seen in self._media(job, end):
                if embeddings is None:
                    embeddings = np.zeros((*tokens.shape, seen.shape[1]), seen.dtype)
                embeddings[lane, offsets] = seen
            job.fed = end
        return StepBatch(slots, starts, counts, tokens, embeddings), places

    def _media(self, job: ActiveRequest, end: int) -> Iterator[tuple[slice, np.ndarray]]:
        """The embeddings among a job's next tokens. The tower sees an item when it is reached."""
        for place, item in job.completion.request.media:
            first, stop = max(place, job.fed), min(place + item.tokens, end)
            if first >= stop:
                continue
            if place not in job.seen:
                model = jax.tree.unflatten(self._structure, self._weights).ends
                patches = pack([[(0, item)], *[[]] * (self._devices - 1)], model.config.vision)
                job.seen = {place: np.asarray(distributed.replicate(model.see(patches)))[0]}
            yield (
                slice(first - job.fed, stop - job.fed),
                job.seen[place][first - place : stop - place],
            )

    def _alone(self, slot: int) -> np.ndarray:
        slot, device = divmod(slot, self._devices)
        return np.where(np.arange(self._devices) == device, slot, self._each).astype(np.int32)


def _check_room(pool: KVCache, mesh: Mesh, slots: int, length: int) -> None:
    shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(pool))
    needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        free = free_memory() / len(mesh.local_devices)
    else:
        usage = device.memory_stats() or {}
        free = usage.get("bytes_limit", math.inf) - usage.get("bytes_in_use", 0)
    if needed > free:
        also = " or fewer slots" if slots > 1 else ""
        raise UserError(
            f"The cache for {slots:,} x {length:,} tokens needs {needed / 1e9:,.1f} GB on each "
            f"device, and {free / 1e9:,.1f} GB are free. Ask for fewer tokens{also}, or "
            "split the model over more devices."
        )
