"""The schema of each JSON file in a run folder, for its writer and its readers."""

import dataclasses
from typing import Any, Literal

from pydantic import BaseModel, Field

from kimijax.config.base import Raw
from kimijax.storage.integrity import Record

STAT_PREFIXES = ("mixer/", "ffn/", "residual/", "norm/", "embedding/", "loss/")
"""In metrics.jsonl, the name of a layer's own statistic begins with one of these."""
BY_LAYER = "by_layer/"
"""In front of that name, this gives the key of its values by layer."""


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of run.json.

    Attributes:
        tokens, flops, epochs: of the whole run, as planned.
        loss, bits_per_byte: on held-out text, once the run has finished.
        accuracy: likewise, from 0 to 1, if the run is on a task.
        seconds: spent on training steps, without compiling, evaluating or saving.
        reason: why the run diverged.
        versions, hardware: of its libraries, and the kind of its chips. If they changed when it
            was resumed, each reads "OLD, then NEW".
    """

    status: Literal["running", "finished", "diverged", "imported"]
    params: int
    params_active: int
    flops_per_token: float
    step: int = 0
    steps: int = 0
    tokens: int = 0
    flops: float = 0.0
    epochs: float = 0.0
    loss: float | None = None
    bits_per_byte: float | None = None
    seconds: float = 0.0
    data_fingerprint: str | None = None
    device: str | None = None
    reason: str | None = None
    accuracy: float | None = None
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    hardware: str | None = None

    def fingerprints(self) -> list[str]:
        """Return the fingerprint of each stage's data."""
        return (self.data_fingerprint or "").split("+")

    def scores(self) -> str:
        """Format a finished run's scores."""
        if self.accuracy is not None:
            return f"loss {self.loss:.4f}, accuracy {self.accuracy:.1%}"
        return f"loss {self.loss:.4f}, {self.bits_per_byte:.3f} bits per byte"


class Origin(Record):
    """The schema of origin.json: how an imported model is used, kept for exporting it again."""

    name: str
    max_positions: int
    token_ids: Raw
    generation: Raw


class ScoresFile(Record):
    """The schema of scores.json: metrics by evaluation set. One that was not finite is null."""

    scores: dict[str, dict[str, float | None]]


class StatSummary(BaseModel):
    """A layer's own statistic, combined by its reduction. What is not finite is stored as null.

    Attributes:
        by_layer: null for a layer that does not report it, and empty if none does.
    """

    reduction: str
    value: float | None
    by_layer: list[float | None]


class Diagnostics(Record):
    """The schema of diagnostics.json: the statistics of each sublayer, and of the model's ends.

    Attributes:
        output: those of the final read of the residual stream, and of the final norm.
        stats: all but the built-in ones, by their names in metrics.jsonl.
    """

    step: int
    sublayers: list[Raw]
    output: Raw
    embedding: Raw = Field(default_factory=dict)
    loss: Raw = Field(default_factory=dict)
    stats: dict[str, StatSummary] = Field(default_factory=dict)


class InputsFile(Record):
    """The schema of inputs.json: the fingerprints of the weights and code that settings name."""

    inputs: dict[str, str]


class KindsFile(Record):
    """The schema of kinds.json: for each of the model's own kinds, those that it descends from."""

    ancestry: dict[str, list[str]]


class InitReport(Record):
    """The schema of init.json: what became of each tensor of the model and of its starting weights.

    A tensor of a layer is named as in `layers.3.mixer.q`, wherever it is stored.

    Attributes:
        adapted: those of `loaded` that were changed on the way, and how.
        fresh: those that were drawn afresh, and why.
        unused: those of the starting weights that went nowhere.
    """

    loaded: list[str]
    adapted: dict[str, str]
    fresh: dict[str, str]
    unused: list[str]


class StoredEpisode(BaseModel):
    """An episode of an evaluation, as its transcript stores it."""

    environment: str
    task: Any = None
    status: str
    error: str | None
    reward: float
    messages: list[Raw]


class Transcripts(Record):
    """The schema of transcripts/STEP.json."""

    step: int
    episodes: list[StoredEpisode]
