"""The data of each stage of a run, with nothing held out by one stage trained on by another."""

import collections
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kimijax.data import Corpus, open_corpus
from kimijax.data.chat.corpus import ChatCorpus
from kimijax.data.config import TextConfig, texts_of
from kimijax.data.media.corpus import MediaCorpus
from kimijax.data.splits.examples import NOTHING, Seen
from kimijax.data.splits.mixture import TrainedEarlierError
from kimijax.errors import UserError
from kimijax.rl.tasks import RlCorpus
from kimijax.runs.config import RunConfig
from kimijax.runs.folder import RunFolder
from kimijax.runs.inherited import with_start_token
from kimijax.runs.stages import stages_of
from kimijax.storage.integrity import read_progress


def open_corpora(config: RunConfig, open_one: Callable[..., Corpus] = open_corpus) -> list[Corpus]:
    """Open each stage's corpus, all in the tokens of the first.

    If a stage would have nothing to be scored on, those before it hold out what it does.
    """
    stages = stages_of(with_start_token(config))
    wanted = [stage.config.data_for_init() for stage in stages]
    opened = [open_one(wanted[0])]
    tokenizer = opened[0].tokenizer
    for place, (stage, data) in enumerate(zip(stages[1:], wanted[1:], strict=True)):
        if data == wanted[place]:
            opened.append(opened[-1])
            continue
        with tempfile.TemporaryDirectory(suffix="-first-stage-tokenizer") as folder:
            tokenizer.save(folder)
            try:
                earlier = tuple(texts_of(wanted[: place + 1]))
                opened.append(open_one(data.override({"tokenizer": folder}), earlier))
            except UserError as error:
                others = config.data.also_held_out
                own = TextConfig(sources=data.sources, held_out=data.held_out)
                if not isinstance(error, TrainedEarlierError) or own in others:
                    raise UserError(f"stages.{stage.name}: {error}") from None
                more = {"data.also_held_out": [each.to_raw() for each in (*others, own)]}
                return open_corpora(config.override(more), open_one)
        if opened[-1].tokenizer.fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"stages.{stage.name}: its data has other tokens than the first stage's. Keep to "
                "text in all stages, or to tasks with the same symbols."
            )
    corpora, seen = [], _seen_by_init(config)
    # No stage trains on what an earlier one holds out, or is scored on what one trains on.
    for settings, text in zip((stage.config for stage in stages), opened, strict=True):
        corpus = with_media(text, settings, seen)
        if rl := settings.rl:
            corpus = RlCorpus(corpus, rl, settings.data.held_out, seen_after(corpus, seen))
        corpora.append(corpus)
        seen = seen_after(corpus, seen)
    return corpora


def with_media(text: Corpus, config: RunConfig, before: Seen = NOTHING) -> Corpus:
    """Add a stage's media to its text, given what the stages before it have seen."""
    if isinstance(text, ChatCorpus):
        return text.with_vision(config.model.vision, before)
    if config.data.vision is None or config.model.vision is None:
        return text
    return MediaCorpus(text, config.data, config.model.vision, config.train.seq_len, before)


def seen_in(step: Path) -> Seen:
    """Return the prompts and images that a checkpoint's run has trained on, and has held out."""
    progress = read_progress(step) if (step / "progress").exists() else {}
    return Seen.from_raw((progress.get("objective") or {}).get("seen", {}))


def _seen_by_init(config: RunConfig) -> Seen:
    stages = (stage.config for stage in stages_of(config))
    if not any(each.rl or each.data.vision or each.data.format == "chat" for each in stages):
        return NOTHING
    if not config.init or not (source := RunFolder(config.init)).checkpoint_steps():
        return NOTHING
    return seen_in(source.latest_checkpoint())


def seen_after(corpus: Corpus, before: Seen) -> Seen:
    return corpus.seen if isinstance(corpus, ChatCorpus | MediaCorpus | RlCorpus) else before


def without_tasks(corpus: Corpus) -> Corpus:
    return corpus.text if isinstance(corpus, RlCorpus) else corpus


def fingerprint(corpora: Sequence[Corpus]) -> str:
    """Join the fingerprints of a run's data. `RunRecord.fingerprints` takes them apart again."""
    return "+".join(corpus.fingerprint for corpus in corpora)


def epochs(corpora: Sequence[Corpus], tokens: Sequence[int]) -> float:
    """Count the passes over the most repeated source, given each stage's corpus and tokens."""
    drawn: collections.Counter[str] = collections.Counter()
    corpora = list(map(without_tasks, corpora))
    for corpus, count in zip(corpora, tokens, strict=True):
        drawn[corpus.fingerprint] += count
    return max(corpus.epochs(drawn[corpus.fingerprint]) for corpus in corpora)
