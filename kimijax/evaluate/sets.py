"""The evaluation sets of a run, and the same ones for all the arms of a study."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from kimijax.config.base import digest
from kimijax.config.model import ModelConfig
from kimijax.data import CommonText, DataConfig, Tokenizer, common_text
from kimijax.data.chat import Chat
from kimijax.data.config import EvalSetConfig, TaskSetConfig, TextConfig, TextSetConfig, texts_of
from kimijax.data.eval_text import eval_text
from kimijax.data.sources.files import files_fingerprint
from kimijax.data.splits.overlap import runs
from kimijax.errors import UserError, error_context, require, warn_once
from kimijax.evaluate.windows import Window, rolling_windows
from kimijax.runs.config import RunConfig, TrainConfig
from kimijax.runs.folder import RunFolder, Scores
from kimijax.runs.stages import stages_of
from kimijax.storage.files import is_url

if TYPE_CHECKING:
    from kimijax.evaluate.perplexity import Score, Scorer

COMMON = "common"  # the name of the set that a study adds

# Raise this with any change to how a text is scored.
_VERSION = 1


class EvalSet(Protocol):
    contents: str  # a digest of the text or the task alone
    fingerprint: str  # a digest of that, and of the settings that decide a score
    metrics: dict[str, bool]  # whether higher is better, for each; the main one is first
    is_text: bool

    def check(self, model: ModelConfig, tokenizer: Tokenizer) -> None:
        """Refuse a model that cannot be scored, before any training is spent."""

    def score(self, scorer: "Scorer") -> dict[str, float]:
        """Return the metrics. With several processes, each makes this call and gets them all."""


EvalSets = Mapping[str, EvalSet]


class TextSet:
    """Each document begins as in training, and each of its tokens is scored once."""

    is_text = True

    def __init__(self, documents: list[str], seq_len: int) -> None:
        self.documents, self.contents = documents, digest(documents)
        self.fingerprint = digest([_VERSION, self.contents, seq_len])
        self.metrics = {"loss": False, "bits_per_byte": False}

    def check(self, model: ModelConfig, tokenizer: Tokenizer) -> None:
        pass

    def score(self, scorer: "Scorer") -> dict[str, float]:
        score = scorer.score(self._windows(scorer.tokenizer, scorer.seq_len, scorer.start_id))
        return {"loss": score.loss, "bits_per_byte": self._bits_per_byte(score)}

    def _windows(self, tokenizer: Tokenizer, seq_len: int, start: int) -> Iterator[Window]:
        for ids in tokenizer.encode_batch(self.documents):
            yield from rolling_windows(np.append(np.int32(start), ids), seq_len)

    def _bits_per_byte(self, score: "Score") -> float:
        """Divide by the text's own bytes, which not every vocabulary's tokens add up to."""
        size = sum(len(document.encode()) for document in self.documents)
        return score.over(size).bits_per_byte


class ChatSet(TextSet):
    """The documents are conversations, of which the replies are scored."""

    def check(self, model: ModelConfig, tokenizer: Tokenizer) -> None:
        if not any(True for _ in self._windows(tokenizer, 2**20, tokenizer.eos_id)):
            raise UserError("data.eval: a set has no reply to score. Add assistant messages.")

    def _windows(self, tokenizer: Tokenizer, seq_len: int, start: int) -> Iterator[Window]:
        chat = Chat(tokenizer)
        for record in map(json.loads, self.documents):
            messages, tools = record["messages"], record["tools"]
            for ids, scored in chat.examples(messages, tools, thinking=record["thinking"]):
                for reply in runs(np.array(scored, bool)):
                    tokens = np.array(ids[: reply.stop])
                    yield from rolling_windows(tokens, seq_len, max(reply.start, 1))

    def _bits_per_byte(self, score: "Score") -> float:
        return score.bits_per_byte


def eval_sets(config: RunConfig) -> dict[str, EvalSet]:
    """Open and check a run's sets. This may run the code of a task, so give it no stored config."""
    if not config.data.eval:
        return {}
    settings = stages_of(config)[-1].config.train
    trained_on = texts_of([*_pretrained_on(config), *_stage_datas(config)])
    sets = {}
    for name, each in config.data.eval.items():
        with error_context(f"data.eval.{name}"):
            sets[name] = _open(each, trained_on, settings)
    return sets


def columns(scores: Scores) -> dict[str, float]:
    return {f"{name}_{key}": x for name, metrics in scores.items() for key, x in metrics.items()}


def on_one_yardstick(
    configs: Sequence[RunConfig], *, common: bool = True
) -> tuple[list[RunConfig], CommonText | None]:
    """Change the configs, of which the baseline's is first, to be scored on the same text.

    Their sets of text leave out what any of them trains on. With `common`, they gain a set of
    that name, unless they have one. It is also returned.
    """
    pretrained = [data for config in configs for data in _pretrained_on(config)]
    max_bytes, found = stages_of(configs[0])[-1].config.train.eval_tokens, None
    if common and COMMON not in configs[0].data.eval:
        datas = list(map(_stage_datas, configs))
        lasts, earlier = [each[-1] for each in datas], [each[:-1] for each in datas]
        found = common_text(lasts, max_bytes=max_bytes, earlier=earlier, pretrained=pretrained)
    if found:
        configs = [
            config.override({"data.also_held_out": data.also_held_out})
            for config, data in zip(configs, found.datas, strict=True)
        ]
    everything = texts_of(itertools.chain(pretrained, *map(_stage_datas, configs)))

    def shared(each: EvalSetConfig) -> EvalSetConfig:
        if not isinstance(each, TextSetConfig):
            return each
        unseen_by = tuple(dict.fromkeys([*each.unseen_by, *everything])) * each.decontaminate
        changes = {"unseen_by": unseen_by, "max_bytes": each.max_bytes or max_bytes}
        return each.model_copy(update=changes)

    def changed(config: RunConfig) -> RunConfig:
        sets = {name: shared(each) for name, each in config.data.eval.items()}
        sets |= {COMMON: found.config} if found else {}
        return config.model_copy(update={"data": config.data.model_copy(update={"eval": sets})})

    return list(map(changed, configs)), found


def _open(config: EvalSetConfig, trained_on: list[TextConfig], settings: TrainConfig) -> EvalSet:
    if isinstance(config, TaskSetConfig):
        require("lm_eval.evaluator", extra="lm-eval", purpose="A task")
        from kimijax.evaluate.lm_eval_tasks import TaskSet

        return TaskSet(config, trained_on, settings.seq_len)
    assert isinstance(config, TextSetConfig)
    kind = ChatSet if config.format == "chat" else TextSet
    return kind(eval_text(config, trained_on, settings.eval_tokens), settings.seq_len)


def _stage_datas(config: RunConfig) -> list[DataConfig]:
    return [stage.config.data for stage in stages_of(config)]


def _pretrained_on(config: RunConfig) -> list[DataConfig]:
    """Return the data behind its starting weights, as far back as their runs are at hand."""
    own = {source.path for data in _stage_datas(config) for source in data.sources}
    found, visited = [], set()
    try:
        while (init := config.init) and init not in visited:
            visited.add(init)
            if not (record := RunFolder(init).record()) or record.status == "imported":
                break
            for data in _stage_datas(config := RunFolder(init).config()):
                for path in filter(is_url, {source.path for source in data.sources} - own):
                    raise UserError(f"{path} is not downloaded unasked. List it under unseen_by.")
                files_fingerprint(data.sources)
                found.append(data)
    except UserError as error:
        warn_once(f"warning: data.eval is not checked against what {init} trained on: {error}")
    return found
