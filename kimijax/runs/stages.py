"""A run as a sequence of stages. One that states none is a single stage without a name."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Collection, Sequence

from kimijax.config.base import Raw, digest, leaves
from kimijax.errors import UserError, suggest
from kimijax.runs.config import RunConfig
from kimijax.runs.inputs import Inputs, resolved


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stage takes the run from `start` finished steps to `stop`.

    Attributes:
        config: the run's, with the changes of this stage and those before it, and no `stages`.
        schedule: the steps that its learning-rate schedule spans.
    """

    name: str | None
    config: RunConfig
    start: int
    stop: int
    schedule: range
    trains: tuple[str, ...] = ("*",)
    freezes: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.train.seq_len

    @property
    def data_rows(self) -> int:
        """The sequences that it takes from its corpus. In RL, the rest are episodes."""
        rl, size = self.config.rl, self.config.train.batch_size
        return self.steps * (size - rl.episodes(size) if rl else size)

    @property
    def flops_per_token(self) -> float:
        model, seq_len = self.config.model, self.config.train.seq_len
        flops = model.flops_per_token(seq_len)
        if self.config.rl:  # It has a loss of its own.
            flops -= 3 * model.loss.flops_per_token(model.width, model.vocabulary, seq_len)
        if (media := self.config.data.vision) and (tower := model.vision):
            patches = media.patch_capacity(seq_len)  # as if full of images of the largest size
            row = model.embedding.table_width(model.width)
            each = tower.flops_per_patch(min(patches, tower.image_patches), row)
            flops += 3 * media.share * patches * each / seq_len
        return flops

    def learning_rate(self, step: int) -> float:
        """Return that of the update that follows `step` finished updates of the run."""
        optimizer, span = self.config.optimizer, self.schedule
        return optimizer.lr * optimizer.schedule.factor(step - span.start, len(span))

    def frozen(self, paths: Collection[str], parameters: Collection[str]) -> set[str]:
        """Choose the frozen ones among the `paths` of a model's `parameters` and buffers."""
        trained = self._matching("trains", paths) - self._matching("freezes", paths)
        if self.config.rl:  # It never runs the model's loss, whose weights would only decay.
            trained -= set(fnmatch.filter(paths, "loss.*"))
        if trained.isdisjoint(parameters):
            raise UserError(f"stages.{self.name} trains no weight. Change `trains` or `freezes`.")
        return set(paths) - trained

    def _matching(self, key: str, paths: Collection[str]) -> set[str]:
        found: set[str] = set()
        for pattern in getattr(self, key):
            if not (some := fnmatch.filter(paths, pattern) + fnmatch.filter(paths, f"{pattern}.*")):
                raise UserError(
                    f"stages.{self.name}.{key}: {pattern!r} matches no weight. "
                    f"{suggest(pattern, paths)}"
                )
            found.update(some)
        return found


def stages_of(config: RunConfig) -> list[Stage]:
    total = config.train.steps
    if not config.stages:
        return [Stage(None, config, 0, total, range(total))]
    steps = config.stage_steps()
    stops = dict(zip(steps, itertools.accumulate(steps.values()), strict=True))
    rescheduled = (name for name, spec in config.stages.items() if "schedule" in spec.optimizer)
    restarts = {0, total, *(stops[name] - steps[name] for name in rescheduled)}
    stages = []
    for name, settings in config.stage_configs().items():
        spec, start, stop = config.stages[name], stops[name] - steps[name], stops[name]
        span = range(max(s for s in restarts if s <= start), min(s for s in restarts if s >= stop))
        stages.append(Stage(name, settings, start, stop, span, spec.trains, spec.freezes))
    return stages


def up_to(stages: Sequence[Stage], step: int) -> list[Stage]:
    """Return the stages that led to a checkpoint. The last is the one that it is from."""
    return [stage for stage in stages if stage.start < max(step, 1)]


def tokens_up_to(stages: Sequence[Stage], step: int) -> int:
    return sum(s.tokens_per_step * (min(s.stop, step) - s.start) for s in up_to(stages, step))


def history(config: RunConfig, fingerprints: Sequence[str], inputs: Inputs, step: int) -> Raw:
    """Return all that decides a run's state at a step, given each stage's data fingerprint."""
    found: Raw = {}
    rates: list[float] = []
    stages = up_to(stages_of(config), step)
    for number, (stage, fingerprint) in enumerate(zip(stages, fingerprints, strict=False), 1):
        own = {"data": fingerprint, "trains": stage.trains, "freezes": stage.freezes}
        identity = resolved(stage.config.identity(), inputs)
        settings = dict(leaves(identity | own | {"start": stage.start}))
        if (vision := stage.config.data.vision) and vision.is_scheduled:
            settings["steps, over which data.vision is scheduled,"] = stage.steps
        if stage.config.rl and stage.config.rl.final_temperature:
            settings["steps, over which rl's temperature falls,"] = stage.steps
        for free in ("train.steps", "optimizer.schedule.cooldown"):
            settings.pop(free, None)
        place = f" of stage {number}" if number > 1 else ""
        found |= {key + place: value for key, value in settings.items()}
        rates += map(stage.learning_rate, range(stage.start, min(stage.stop, step)))
    return found | {"rates": digest(rates)}
