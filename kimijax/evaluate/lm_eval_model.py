"""A JAX model as lm-evaluation-harness sees one. Importing this needs that package."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from kimijax import params, sharding
from kimijax.config.base import Raw
from kimijax.config.mesh import MeshConfig
from kimijax.decode import Engine, Request
from kimijax.decode.text import TextStream
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import Scorer, score_windows
from kimijax.evaluate.windows import rolling_windows
from kimijax.models import LanguageModel

_SAMPLING = ("temperature", "top_k", "top_p")


def generation_settings(asked: Raw, seq_len: int) -> tuple[list[str], Raw]:
    """Return the texts that end a task's generation, and the settings of its `Request`."""
    given: dict[str, Any] = dict(normalize_gen_kwargs(asked))
    for key in sorted(given.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING}):
        raise UserError(f"generation_kwargs: {key} is not supported. Remove it from the task.")
    if (length := given["max_gen_toks"]) >= seq_len:
        raise UserError(
            f"its replies of {length} tokens leave no room for a prompt in train.seq_len "
            f"({seq_len}). Give the set a lower generation_kwargs.max_gen_toks."
        )
    settings = {key: given[key] for key in _SAMPLING if given.get(key) is not None}
    settings = {"temperature": float(given["do_sample"]), **settings, "max_tokens": length}
    Request([0], **settings).check(vocabulary=1, max_length=seq_len)
    return given["until"], settings


class HarnessModel(TemplateLM):
    """Every process is given all the requests, and they share each batch as they do in training."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self._scorer, self._tokenizer = scorer, scorer.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._scorer.start_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        opening = [] if add_special_tokens is False else self._tokenizer.opening
        return [*opening, *self._tokenizer.encode(string)]

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        return self._continuations((context, rest) for _, context, rest in requests)

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        start = [self.prefix_token_id]
        pairs = ((start, self.tok_encode(each.args[0], False)) for each in requests)
        return [logprob for logprob, _ in self._continuations(pairs)]

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        seq_len, start, eos = self._scorer.seq_len, self.prefix_token_id, self.eot_token_id
        engine = Engine(_decodable(self._scorer.model), max_length=seq_len)
        streams, texts = {}, {}
        for seed, (context, asked) in enumerate(each.args for each in requests):
            stops, settings = generation_settings(asked, seq_len)
            prompt = self.tok_encode(context)[settings["max_tokens"] - seq_len :] or [start]
            completion = engine.submit(Request(prompt, stop={eos}, seed=seed, **settings))
            streams[completion] = TextStream(self._tokenizer.decode, prompt, stops)
            texts[completion] = ""
        while engine.busy:
            for completion in engine.step():
                if completion.error:
                    raise UserError(f"data.eval: {completion.error}")
                if completion.finish != "stop":
                    texts[completion] += streams[completion].add(completion.tokens[-1])
                if streams[completion].stopped:
                    engine.cancel(completion)
        return [text + streams[completion].end() for completion, text in texts.items()]

    def _continuations(
        self, pairs: Iterable[tuple[list[int], list[int]]]
    ) -> list[tuple[float, bool]]:
        """Return the log-probability of each after its context, and whether it is greedy."""
        model, _, batch_size, seq_len, _ = self._scorer
        groups = []
        for context, continuation in pairs:
            context = context or [self.prefix_token_id]
            tokens = np.array(context + continuation, np.int32)
            groups.append(list(rolling_windows(tokens, seq_len, len(context))))
        scores = score_windows(model, batch_size, seq_len, itertools.chain.from_iterable(groups))
        found = ([*itertools.islice(scores, len(windows))] for windows in groups)
        return [
            (-sum(float(m.losses.sum()) for m in own), all(m.correct.all() for m in own))
            for own in found
        ]


def _decodable(model: LanguageModel) -> LanguageModel:
    """Turn the context axis into data parallelism, since one token cannot be split."""
    if sharding.shard_count("time") == 1:
        return model
    sizes = dict(jax.sharding.get_mesh().shape)
    sizes["data"] *= sizes.pop("context")
    outline = LanguageModel.outline(model.config, MeshConfig(**sizes).build())
    placements = {path: x.sharding for path, x in params.arrays(outline).items()}
    return params.with_arrays(outline, jax.device_put(params.arrays(model), placements))


class DryRunModel(LM):
    """This gives every request the same answer, and records the distinct generation settings."""

    def __init__(self) -> None:
        super().__init__()
        self.generations: list[Raw] = []

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        for _, settings in (each.args for each in requests):
            if settings not in self.generations:
                self.generations.append(settings)
        return ["a"] * len(requests)
