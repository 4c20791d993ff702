"""A step's episodes as a batch of arrays, and the metrics that are logged about them."""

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
from kimijax.rollouts import Episode
from kimijax.rollouts.policies.base import Dialogue


class RlBatch(NamedTuple):
    """Each episode is one sequence, and those of PTX follow. Values align with `targets`."""

    tokens: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    segment_ids: Int[np.ndarray, "batch time"]
    weights: Float[np.ndarray, "batch time"]  # their sum divides the loss
    sampled: Bool[np.ndarray, "batch time"]
    old_logprobs: Float[np.ndarray, "batch time"]
    advantages: Float[np.ndarray, "batch time"]
    temperatures: Float[np.ndarray, "batch time"]
    supervised: Float[np.ndarray, "batch time"]  # the weights of the PTX cross-entropy
    media: Patches | None = None


class ImageCapacity(NamedTuple):
    vision: PatchConfig
    patches: int  # the most in one episode's sequence


def rl_batch(
    experiences: Sequence[Experience],
    config: RlConfig,
    seq_len: int,
    ptx: AnyBatch | None = None,
    capacity: ImageCapacity | None = None,
) -> RlBatch:
    contexts = [_contexts(e, seq_len, capacity.patches if capacity else 0) for e in experiences]
    sequences = [_sequence(own, e.episode) for own, e in zip(contexts, experiences, strict=True)]
    own, count = batch_of(sequences, seq_len), len(experiences)
    parts = [own, ptx] if ptx else [own]
    tokens, targets, segment_ids = (
        np.concatenate([getattr(part, field) for part in parts])
        for field in ("tokens", "targets", "segment_ids")
    )
    sampled = np.zeros(tokens.shape, bool)
    sampled[:count] = own.weights
    old_logprobs, advantages, supervised = np.zeros((3, *sampled.shape), np.float32)
    temperatures = np.ones_like(advantages)
    for index, (_, episode, advantage) in enumerate(experiences):
        logprobs = [logprob for dialogue in contexts[index] for logprob in dialogue.logprobs[1:]]
        old_logprobs[index, : len(logprobs)] = logprobs
        advantages[index], temperatures[index] = advantage, episode.temperature
    weights = np.asarray(config.loss.weights(sampled))  # type: ignore[arg-type]
    if ptx and config.ptx:
        supervised[count:] = config.ptx.weight * weights.sum() * ptx.weights / ptx.weights.sum()
    media = _media(sequences, ptx, capacity) if capacity else None
    rest = sampled, old_logprobs, advantages, temperatures, supervised, media
    return RlBatch(tokens, targets, segment_ids, weights, *rest)


def _contexts(experience: Experience, tokens: int, patches: int) -> list[Dialogue]:
    """Return the latest context, and then the earlier ones that the sequence has room for."""
    name, episode, _ = experience
    if episode.dialogue.patches > patches:
        raise UserError(
            f"rl.environments.{name}: an episode's images have {episode.dialogue.patches} "
            f"patches, and a sequence has room for {patches}. Set its max_patches."
        )
    kept = []
    for dialogue in (episode.dialogue, *reversed(episode.earlier)):
        fits = len(dialogue.ids) - 1 <= tokens and dialogue.patches <= patches
        if dialogue.ids and (fits or dialogue is episode.dialogue):
            tokens, patches = tokens - len(dialogue.ids) + 1, patches - dialogue.patches
            kept.append(dialogue)
    return kept


def _sequence(contexts: Sequence[Dialogue], episode: Episode) -> Segments:
    if not contexts:
        return [Segment(np.zeros(2, np.int32), np.zeros(2, bool))]
    segments = [Segment(np.array(d.ids), np.array(d.sampled, bool), d.media) for d in contexts]
    return unscored(segments) if episode.failed else segments


def _media(sequences: Sequence[Segments], ptx: AnyBatch | None, capacity: ImageCapacity) -> Patches:
    if isinstance(ptx, MediaBatch):
        return stacked([patches_of(sequences, *capacity), ptx.media], capacity.vision)
    return patches_of([*sequences, *[[]] * (len(ptx.tokens) if ptx else 0)], *capacity)


def episode_metrics(
    by_environment: Mapping[str, Sequence[Episode]], config: RlConfig, *, alone: bool = False
) -> dict[str, float]:
    """Return means over the episodes that did not fail, with their rewards before any shaping.

    `accuracy` is of all episodes, or else a policy would gain by failing where it does not know.
    `entropy` is the mean of -log p over sampled tokens, which estimates it without bias.
    An episode that was played `alone` has no reward if its judge only compares.
    """
    usable: list[Episode] = []
    values: dict[str, list[float]] = collections.defaultdict(list)
    for name, episodes in by_environment.items():
        for episode in episodes:
            own: dict[str, float] = {"failed": episode.failed}
            own["accuracy"] = not episode.failed and episode.reward > config.correct_above
            if not episode.failed:
                own |= {"reward": episode.reward, "length": episode.tokens}
                values["cut_short"].append(episode.status != "done")
                usable.append(episode)
            if alone and any(judge.compares for judge in episode.environment.judges):
                own = {key: own[key] for key in own if key not in {"reward", "accuracy"}}
            for key, value in own.items():
                values[key].append(value)
                if len(config.environments) > 1:
                    values[f"{key}_{name}"].append(value)
    metrics = {key: float(np.mean(each)) for key, each in values.items()}
    if tokens := sum(episode.tokens for episode in usable):
        dialogues = (d for episode in usable for d in (*episode.earlier, episode.dialogue))
        metrics["entropy"] = -sum(sum(dialogue.logprobs) for dialogue in dialogues) / tokens
    return metrics
