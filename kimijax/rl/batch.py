"""A step's episodes as arrays, and as the figures that are logged about them."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from kimijax.config.vision import PatchConfig
from kimijax.data import AnyBatch, MediaBatch
from kimijax.data.chat.corpus import Segments, batch_of, patches_of, unscored
from kimijax.data.chat.examples import Segment
from kimijax.errors import UserError
from kimijax.patches import Patches, stacked
from kimijax.rl.collector import Experience
from kimijax.rl.config import RlConfig
from kimijax.rollouts import Dialogue, Episode


class RlBatch(NamedTuple):
    """An episode to a row, and then any rows of PTX. What is said of a token is said at its target.

    Attributes:
        weights: their sum divides the loss.
        supervised: each target's weight in the cross-entropy, before that division.
    """

    tokens: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    segment_ids: Int[np.ndarray, "batch time"]
    weights: Float[np.ndarray, "batch time"]
    sampled: Bool[np.ndarray, "batch time"]
    old_logprobs: Float[np.ndarray, "batch time"]
    advantages: Float[np.ndarray, "batch time"]
    temperatures: Float[np.ndarray, "batch time"]
    supervised: Float[np.ndarray, "batch time"]
    media: Patches | None = None


class ImageCapacity(NamedTuple):
    """How images are cut up, and the room for their patches in an episode's row."""

    vision: PatchConfig
    patches: int


def rl_batch(
    experiences: Sequence[Experience],
    config: RlConfig,
    seq_len: int,
    ptx: AnyBatch | None = None,
    capacity: ImageCapacity | None = None,
) -> RlBatch:
    contexts = [_contexts(e, seq_len, capacity.patches if capacity else 0) for e in experiences]
    rows = [_row(own, e.episode) for own, e in zip(contexts, experiences, strict=True)]
    own, count = batch_of(rows, seq_len), len(experiences)
    parts = [own, ptx] if ptx else [own]
    tokens, targets, segment_ids = (
        np.concatenate([getattr(part, field) for part in parts])
        for field in ("tokens", "targets", "segment_ids")
    )
    sampled = np.zeros(tokens.shape, bool)
    sampled[:count] = own.weights
    old_logprobs, advantages, supervised = np.zeros((3, *sampled.shape), np.float32)
    temperatures = np.ones_like(advantages)
    for row, (_, episode, advantage) in enumerate(experiences):
        logprobs = [logprob for dialogue in contexts[row] for logprob in dialogue.logprobs[1:]]
        old_logprobs[row, : len(logprobs)] = logprobs
        advantages[row], temperatures[row] = advantage, episode.temperature
    weights = np.asarray(config.loss.weights(sampled))  # type: ignore[arg-type]
    if ptx and config.ptx:
        supervised[count:] = config.ptx.weight * weights.sum() * ptx.weights / ptx.weights.sum()
    media = _media(rows, ptx, capacity) if capacity else None
    rest = sampled, old_logprobs, advantages, temperatures, supervised, media
    return RlBatch(tokens, targets, segment_ids, weights, *rest)


def _contexts(experience: Experience, tokens: int, patches: int) -> list[Dialogue]:
    """The latest, and then those before it that the row still has room for."""
    skill, episode, _ = experience
    if episode.dialogue.patches > patches:
        raise UserError(
            f"rl.environments.{skill}: an episode's images have {episode.dialogue.patches} "
            f"patches, and a row has room for {patches}. Set the environment's max_patches."
        )
    kept = []
    for dialogue in (episode.dialogue, *reversed(episode.earlier)):
        fits = len(dialogue.ids) - 1 <= tokens and dialogue.patches <= patches
        if dialogue.ids and (fits or dialogue is episode.dialogue):
            tokens, patches = tokens - len(dialogue.ids) + 1, patches - dialogue.patches
            kept.append(dialogue)
    return kept


def _row(contexts: Sequence[Dialogue], episode: Episode) -> Segments:
    if not contexts:
        return [Segment(np.zeros(2, np.int32), np.zeros(2, bool))]
    row = [Segment(np.array(d.ids), np.array(d.sampled, bool), d.media) for d in contexts]
    return unscored(row) if episode.failed else row


def _media(rows: Sequence[Segments], ptx: AnyBatch | None, capacity: ImageCapacity) -> Patches:
    if isinstance(ptx, MediaBatch):
        return stacked([patches_of(rows, *capacity), ptx.media], capacity.vision)
    return patches_of([*rows, *[[]] * (len(ptx.tokens) if ptx else 0)], *capacity)


def episode_metrics(
    by_skill: Mapping[str, Sequence[Episode]], config: RlConfig, *, alone: bool = False
) -> dict[str, float]:
    """Means over the episodes that did not fail, with rewards as they were before any shaping.

    `accuracy` is of all episodes, or else a policy would gain by failing where it does not know.
    `entropy` is the mean of -log p over sampled tokens, which estimates it without bias.
    An episode that was played `alone` has no reward if its judge only compares.
    """
    sound: list[Episode] = []
    values: dict[str, list[float]] = collections.defaultdict(list)
    for skill, episodes in by_skill.items():
        for episode in episodes:
            own: dict[str, float] = {"failed": episode.failed}
            own["accuracy"] = not episode.failed and episode.reward > config.correct_above
            if not episode.failed:
                own |= {"reward": episode.reward, "length": episode.tokens}
                values["cut_short"].append(episode.status != "done")
                sound.append(episode)
            if alone and any(judge.compares for judge in episode.environment.judges):
                own = {name: own[name] for name in own if name not in {"reward", "accuracy"}}
            for name, value in own.items():
                values[name].append(value)
                if len(config.environments) > 1:
                    values[f"{name}_{skill}"].append(value)
    figures = {name: float(np.mean(each)) for name, each in values.items()}
    if tokens := sum(episode.tokens for episode in sound):
        dialogues = (d for episode in sound for d in (*episode.earlier, episode.dialogue))
        figures["entropy"] = -sum(sum(dialogue.logprobs) for dialogue in dialogues) / tokens
    return figures
