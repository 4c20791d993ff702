"""A run folder: what it holds, and how it is read."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kimijax.config.base import Component, merge, validate
from kimijax.config.loading import to_yaml
from kimijax.config.plugins import plugin_at, require_plugins
from kimijax.data import Tokenizer, load_tokenizer
from kimijax.errors import DamagedError, UserError, warn_once
from kimijax.runs.config import RunConfig
from kimijax.runs.inputs import read_inputs, weights_among, write_inputs
from kimijax.runs.record import SPARE_CONFIG, StoredRun
from kimijax.runs.schema import Diagnostics, KindsFile, Origin, ScoresFile, Transcripts
from kimijax.runs.stages import Stage, stages_of, up_to
from kimijax.storage import gcs
from kimijax.storage.files import write_atomic
from kimijax.storage.integrity import CHECKSUMS, seal, steps_in

if TYPE_CHECKING:
    from kimijax.models import LanguageModel

ORIGIN = "origin.json"
INIT_REPORT = "init.json"
_KINDS = "kinds.json"
WITHOUT_CODE = (
    "The folder opens only in a Python process that has defined this. To have one that stands "
    "alone, move the code to a file, import that, and then load the model and kimijax.save it."
)

Scores = dict[str, dict[str, float]]
"""Scores by evaluation set, and then by metric."""


class RunFolder(StoredRun):
    """A run's folder, on a file system or at gs://BUCKET/PATH."""

    def config(self, *, trust_plugins: bool = False) -> RunConfig:
        raw = self.raw_config()
        require_plugins(raw["plugins"], self.path, is_trusted=trust_plugins)
        try:
            return validate(RunConfig, raw, self.path / "config.yaml")
        except UserError:
            defined = {kind for family in Component.__subclasses__() for kind in family.kinds}
            if not (missing := sorted(self.ancestry().keys() - defined)):
                raise
        raise UserError(
            f"{self.path} has no copy of the code for {', '.join(missing)}, which was defined "
            f"outside its plugins, as in a notebook or a script. {WITHOUT_CODE}"
        )

    def split_version(self) -> int:
        return int(self.raw_config()["data"]["split_version"])

    def origin(self) -> Origin | None:
        return Origin.read(path) if (path := self.path / ORIGIN).exists() else None

    def ancestry(self) -> dict[str, list[str]]:
        """Say which kinds its model's own kinds descend from, without running their code."""
        return KindsFile.read(path).ancestry if (path := self.path / _KINDS).exists() else {}

    def start_token(self) -> int | None:
        """Return the token that began its documents, if that was not eos."""
        if not self.record():
            return None
        start = self.raw_config()["data"].get("start_token")
        if start is None and (origin := self.origin()):
            start = origin.token_ids.get("bos_token_id")
        if not isinstance(start, int) or not (tokenizer := self.tokenizer()):
            return None
        return start if 0 <= start < tokenizer.vocab_size and start != tokenizer.eos_id else None

    def tokenizer(self) -> Tokenizer | None:
        self._verify("tokenizer/")
        folder = self.path / "tokenizer"
        return load_tokenizer(folder) if folder.is_dir() else None

    def scores(self) -> Scores:
        """Read the last checkpoint's scores on evaluation sets, by each set's fingerprint."""
        if not (path := self.path / "scores.json").exists():
            return {}
        try:
            stored = ScoresFile.read(path).scores
        except DamagedError:
            warn_once(f"warning: {path} is damaged, so the run counts as not yet scored.")
            return {}
        return {
            key: {metric: math.nan if value is None else value for metric, value in each.items()}
            for key, each in stored.items()
        }

    def checkpoint_steps(self) -> list[int]:
        return steps_in(self.checkpoints)

    def latest_checkpoint(self) -> Path:
        if not (steps := self.checkpoint_steps()):
            raise UserError(f"{self.path} has no checkpoint. Train it first, or check the path.")
        return self.checkpoints / str(steps[-1])

    def checkpoint_at(self, step: int | None) -> Path:
        """Return a step's checkpoint, or the latest for None."""
        if step is None:
            return self.latest_checkpoint()
        if step not in (steps := self.checkpoint_steps()):
            raise UserError(f"{self.path} has checkpoints at {steps}, not at {step}. Choose one.")
        return self.checkpoints / str(step)

    def stages_to(self, checkpoint: Path, *, trust_plugins: bool = False) -> list[Stage]:
        """Return the stages that led to a checkpoint, whose settings are those of the last."""
        return up_to(stages_of(self.config(trust_plugins=trust_plugins)), int(checkpoint.name))

    def model(self, mesh: Any = None, *, trust_plugins: bool = False) -> "LanguageModel":
        """Load the model at the latest checkpoint, onto one device or onto a `jax.Mesh`."""
        from kimijax import checkpoint, params
        from kimijax.models import LanguageModel

        latest = self.latest_checkpoint()
        settings = self.stages_to(latest, trust_plugins=trust_plugins)[-1].config.model
        model = LanguageModel.outline(settings, mesh)
        weights = checkpoint.restore(latest, "weights", params.arrays(model))
        return params.with_arrays(model, weights)

    def write_scores(self, scores: Scores) -> None:
        """Add to the scores that it has."""
        ScoresFile(scores=self.scores() | scores).write(self.path / "scores.json")

    def write_diagnostics(self, diagnostics: dict[str, Any]) -> None:
        Diagnostics(**diagnostics).write(self.path / "diagnostics.json")

    def write_transcripts(self, step: int, episodes: list[dict[str, Any]]) -> None:
        Transcripts(step=step, episodes=episodes).write(self.path / f"transcripts/{step}.json")

    def write_setup(self, config: RunConfig, tokenizer: Tokenizer | None) -> None:
        """Store the config with copies of its plugins and tokenizer. Repeating this is safe."""
        plugins = enumerate(map(plugin_at, config.plugins))
        copies = [f"plugins/{p.copy_to(self.path / 'plugins', str(n))}" for n, p in plugins]
        began_with = read_inputs(self.path) if self.checkpoint_steps() else None
        write_inputs(self.path, config.inputs | weights_among(began_with or {}))
        own = [part for stage in stages_of(config) for part in stage.config.model.plugin_parts()]
        if own:
            KindsFile(ancestry={p.kind: p.ancestry() for p in own}).write(self.path / _KINDS)
        if tokenizer:
            self._write_tokenizer(tokenizer)
        stated = {"plugins": copies, "data.split_version": config.data.split_version}
        self._seal_with(to_yaml(merge(config.to_raw(), stated)))

    def _write_tokenizer(self, tokenizer: Tokenizer) -> None:
        with tempfile.TemporaryDirectory() as local:
            tokenizer.save(Path(local))
            for file in gcs.files_under(Path(local)):
                name = file.relative_to(local).as_posix()
                write_atomic(self.path / "tokenizer" / name, file.read_bytes())

    def _seal_with(self, settings: str) -> None:
        """The old checksums go first, so that a kill cannot leave them beside new settings."""
        (self.path / CHECKSUMS).unlink(missing_ok=True)
        configs = ["config.yaml", SPARE_CONFIG]
        for name in configs:
            write_atomic(self.path / name, settings)
        folders = (self.path / name for name in ("tokenizer", "plugins"))
        files = (file for folder in folders for file in gcs.files_under(folder))
        copies = [file.relative_to(self.path).as_posix() for file in files if file.suffix != ".pyc"]
        seal(self.path, [*configs, *copies])
