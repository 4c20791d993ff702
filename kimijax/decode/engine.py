"""Continuous batching: at every step, requests join, move on by a token or a chunk, and leave."""

import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from kimijax.decode.kv_cache import KVCache
from kimijax.decode.media import check_media, keyed
from kimijax.decode.prefix_cache import Block, PrefixCache
from kimijax.decode.requests import Completion, Request, check_count, check_type
from kimijax.decode.runner import ActiveRequest, ModelRunner
from kimijax.errors import UserError
from kimijax.models import LanguageModel


class Engine:
    """Decodes on the model's own mesh, from its own copy of the weights. Use it from one thread.

    Args:
        max_length: of a prompt and its completion together.
        slots: requests at a time. Each has a cache of `max_length`; the others wait.
        chunk: how many tokens of a prompt are taken in at once, and the prefix cache's grain.
        prefix_bytes: the limit of the prefix cache. 0 turns it off.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        max_length: int = 4096,
        slots: int = 16,
        chunk: int = 128,
        prefix_bytes: int = 2**28,
    ) -> None:
        check_type(model, LanguageModel, "kimijax.load(path)")
        check_count("max_length", max_length, 2)
        check_count("slots", slots)
        check_count("chunk", chunk)
        check_count("prefix_bytes", prefix_bytes, 0)
        self.max_length, self._vocabulary = max_length, model.config.vocabulary
        self.vision, chunk = model.config.vision, min(chunk, max_length)
        self._slots = ModelRunner(model, slots, max_length, chunk)
        self._prefixes = PrefixCache(chunk, prefix_bytes)
        histories, states = self._slots.pool
        self._block_bytes = sum(x.nbytes // len(x) // x.shape[2] * chunk for x in histories)
        self._snapshot_bytes = sum(x.nbytes // len(x) for x in states)
        self._waiting: dict[Completion, None] = {}
        self._running: dict[Completion, ActiveRequest] = {}
        self._passed: dict[
            ActiveRequest, Block
        ] = {}  # the last whole block that each job has in the tree

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> Completion:
        """Queue a request. One that cannot be served raises UserError, and disturbs nothing."""
        check_type(request, Request, "Request(tokens)")
        request.check(self._vocabulary, self.max_length)
        check_media(request.media, len(request.prompt), self.vision)
        completion = Completion(request)
        self._waiting[completion] = None
        return completion

    def step(self) -> list[Completion]:
        """Give each request a chunk of its prompt or a new token. Returns those that changed.

        A long prompt thus holds up the others for one chunk at a time.
        """
        self._admit()
        for group in self._slots.rounds([job for job in self._running.values() if job.behind]):
            self._prefill(group)
        ready = [job for job in self._running.values() if not job.behind]
        going = [job for job in ready if not job.completion.request.allowed or self._narrow(job)]
        for job, chosen in zip(going, self._slots.decode(going) if going else (), strict=True):
            self._extend(job, *chosen)
        return [job.completion for job in ready]

    def cancel(self, completion: Completion) -> None:
        """End a request now. It keeps the tokens that it has."""
        self._waiting.pop(completion, None)
        if job := self._running.get(completion):
            self._release(job, remember=True)
        completion.finish = completion.finish or "cancelled"

    def generate(self, requests: Iterable[Request]) -> list[Completion]:
        """Complete them all, in their order. One that cannot be served ends as an "error"."""

        def submitted(request: Request) -> Completion:
            try:
                return self.submit(request)
            except UserError as error:
                return Completion(request, finish="error", error=str(error))

        completions = list(map(submitted, requests))
        for completion in completions:
            while not completion.finish:
                self.step()
        return completions

    def stream(self, request: Request) -> Iterator[Completion]:
        """Yield the completion each time it changes. Closing the iterator cancels it."""
        completion = self.submit(request)
        try:
            while not completion.finish:
                if completion in self.step():
                    yield completion
        finally:
            self.cancel(completion)

    def set_model(self, model: LanguageModel) -> None:
        """Take new weights, and drop every cache. Running requests read their tokens again."""
        self._slots.set_model(model)
        self._prefixes.clear()
        for job in self._running.values():
            self._restart(job)

    def _admit(self) -> None:
        if not self._waiting:
            return
        free = set(range(self._slots.count)) - {job.slot for job in self._running.values()}
        for slot, completion in list(zip(sorted(free), self._waiting, strict=False)):
            del self._waiting[completion]
            request = completion.request
            tokens, rng = keyed(request.prompt, request.media), np.random.default_rng(request.seed)
            self._running[completion] = ActiveRequest(completion, tokens, rng, slot)
            self._restart(self._running[completion])

    def _restart(self, job: ActiveRequest) -> None:
        self._slots.restart(job)
        self._passed[job] = self._prefixes.root

    def _prefill(self, jobs: list[ActiveRequest]) -> None:
        """Looking before every chunk lets prompts that arrive together share their work too."""
        for job in jobs:
            self._recall(job)
        if jobs := [job for job in jobs if job.behind]:
            self._slots.prefill(jobs)
            jax.block_until_ready(self._slots.pool)  # or a long prompt queues all its chunks
        for job in jobs:
            self._remember(job)

    def _narrow(self, job: ActiveRequest) -> bool:
        """Ask a request which tokens it allows next. Gives whether it can go on."""
        completion, size = job.completion, self._vocabulary
        assert completion.request.allowed
        try:
            job.allowed = np.asarray(completion.request.allowed(completion.tokens), bool)
            if job.allowed.shape != (size,) or not job.allowed.any():
                raise UserError(f"allowed must give {size:,} flags, of which one or more are true.")
        except Exception as error:  # The caller's code must not stop the other requests.
            completion.finish, completion.error = "error", str(error) or repr(error)
            self._release(job, remember=True)
        return not completion.finish

    def _extend(self, job: ActiveRequest, token: int, logprob: float) -> None:
        completion, request = job.completion, job.completion.request
        if not math.isfinite(logprob):
            completion.finish = "error"
            completion.error = "The model's logits are not finite. Check whether its run diverged."
            return self._release(job, remember=False)
        job.tokens.append(token)
        completion.tokens.append(token)
        completion.logprobs.append(logprob)
        if token in request.stop:
            completion.finish = "stop"
        elif len(completion.tokens) == request.max_tokens or len(job.tokens) == self.max_length:
            completion.finish = "length"
        if completion.finish:
            self._release(job, remember=True)

    def _release(self, job: ActiveRequest, *, remember: bool) -> None:
        """What is remembered here serves a dialogue's next turn."""
        if remember:
            self._remember(job)
        del self._running[job.completion], self._passed[job]

    def _recall(self, job: ActiveRequest) -> None:
        if self._passed[job] not in self._prefixes:
            return
        blocks = self._prefixes.longest(self._passed[job], job.tokens, len(job.tokens) - 1)
        if not blocks or blocks[-1].end <= job.fed:
            return
        for block in blocks:
            self._slots.copy_in(job.slot, block.start, KVCache(block.histories, blocks[-1].states))
            self._pass(job, block)
        if not job.completion.tokens:
            job.completion.cached += blocks[-1].end - job.fed
        job.fed = blocks[-1].end

    def _remember(self, job: ActiveRequest) -> None:
        size, whole = self._prefixes.block_size, self._block_bytes + self._snapshot_bytes
        for start in range(self._passed[job].end, job.fed, size):
            parent, end = self._passed[job], min(start + size, job.fed)
            if not self._prefixes.has_room(parent, whole):
                return
            tokens = tuple(job.tokens[start:end])
            block = parent.children.get(tokens)
            snapshot = end == job.fed or not self._snapshot_bytes
            if block is None or (snapshot and block.states is None):
                histories, states = self._slots.copy_out(job.slot, start)
                kept = (states, whole) if snapshot else (None, self._block_bytes)
                block = self._prefixes.add(parent, tokens, histories, *kept)
            self._pass(job, block)

    def _pass(self, job: ActiveRequest, block: Block) -> None:
        if len(block.tokens) == self._prefixes.block_size:
            self._passed[job] = block
