"""The schemas of a study's files, for their writers and readers; see docs/formats/studies.md.

A field has a default where the first release did not write it, or where a study may lack it.
"""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ValidationError

from kimijax.errors import DamagedError
from kimijax.fit import DifferenceVerdict, Share, Verdict
from kimijax.fit.intervals import Mean
from kimijax.storage.integrity import read_record, write_record

FORMAT_VERSION = 1
BEFORE = "before_"
"""The prefix of a score's name for its value before RL."""

Band = dict[str, list[float | None]]
"""A band has the lists `flops`, `loss`, `low` and `high`."""
Purpose = Literal["tuning", "ladder", "held_out"]
Status = Literal["finished", "diverged", "failed", "running", "queued", "waiting"]


class StudyFile(BaseModel):
    """A JSON file in a study's folder, with a checksum and a format version."""

    FILE: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_record(folder / cls.FILE, version=FORMAT_VERSION))
        except ValidationError as error:
            first = error.errors()[0]
            raise DamagedError(
                f"{folder / cls.FILE}: {'.'.join(map(str, first['loc']))}: {first['msg']}. "
                "Restore the file from a copy, or repeat the study's `kimijax ladder` command."
            ) from None

    def to_raw(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def write(self, folder: Path) -> None:
        write_record(folder / self.FILE, self.to_raw(), version=FORMAT_VERSION)


class RunEntry(BaseModel):
    """One run of a study. Runs whose configs coincide share a folder."""

    arm: str
    rung: str
    seed: int
    budget: str
    purpose: Purpose
    folder: str | None
    status: Status
    reason: str | None
    steps: int
    tokens: int
    flops: float
    params: int
    params_total: int
    lr: float | None
    batch_size: int | None = None
    weight_decay: float | None = None
    searches: str | None = None
    tuning_regret: float | None = None
    eval_set: str | None = None
    trunk: str | None
    loss: float | None
    bits_per_byte: float | None
    accuracy: float | None = None
    scores: dict[str, int | float | None] = {}
    seconds: float | None

    @property
    def varied(self) -> str:
        """The setting that a tuning run tries a value of."""
        return self.searches or "lr"

    def measured(self, metric: str) -> float | None:
        return self.scores[metric] if metric in self.scores else getattr(self, metric, None)


class Manifest(StudyFile):
    """The manifest lists every planned run of a study."""

    FILE = "study.json"

    name: str
    notes: str | None
    baseline: str
    arms: list[str]
    rungs: list[str]
    held_out: str | None
    has_rl: bool = False
    runs: list[RunEntry]
    config: dict[str, Any]


class HeldOutPrediction(BaseModel):
    """The mean `loss` that some held-out runs should reach, with its 95% interval.

    It is not `blind` if one of them had begun. Without a `metric`, it is of the runs' own data.
    """

    arm: str
    rung: str
    budget: str
    runs: list[str]
    flops: float
    loss: float
    low: float
    high: float
    written: str
    blind: bool
    metric: str | None = None


class Predictions(StudyFile):
    FILE = "predictions.json"

    predictions: list[HeldOutPrediction]


class HeldOutCheck(HeldOutPrediction):
    actual: float | None
    inside: bool | None
    sentence: str


class Finding(BaseModel):
    """A finding is a reason to distrust the comparison."""

    kind: str
    message: str


class Fairness(BaseModel):
    """`differences` maps an arm and a setting to its value in the `baseline` and in the `arm`."""

    differences: dict[str, dict[str, dict[Literal["baseline", "arm"], Any]]]
    findings: list[Finding]


class TuningCurve(BaseModel, extra="allow"):
    """One arm's search at one rung. The values that it tried are under the name of `setting`."""

    arm: str
    rung: str
    setting: str = "lr"
    params: int
    loss: list[float | None]
    diverged: list[int | float]
    best: int | float | None
    optimum: int | float | None
    on_edge: bool


class TuningRecord(BaseModel):
    """The searches of a study, and each arm's rules as its config would state them."""

    searched: bool = False
    sentence: str = ""
    origins: list[str] = []
    rates: dict[str, dict[str, Any]] = {}
    batch_sizes: dict[str, dict[str, Any]] = {}
    weight_decays: dict[str, dict[str, Any]] = {}
    curves: list[TuningCurve] = []


class FittedLaw(BaseModel):
    """`fit` is the law as `kimijax fit` gives it. Without one, the sentence says why."""

    sentence: str
    fit: dict[str, Any] | None


class Standing(BaseModel):
    """The scores of one arm after RL, what RL added, and their differences from the baseline's."""

    arm: str
    rung: str
    budget: str
    scores: dict[str, Mean]
    gains: dict[str, Mean]
    differences: dict[str, Mean]


class MetricVerdicts(BaseModel):
    """The verdicts on all arms by one metric, which are all multipliers or all differences."""

    verdicts: dict[str, Verdict | DifferenceVerdict] = {}
    warnings: list[str] = []
    higher_is_better: bool = False
    no_fit: str | None = None

    @property
    def multipliers(self) -> dict[str, Verdict]:
        return {arm: v for arm, v in self.verdicts.items() if isinstance(v, Verdict)}

    @property
    def differences(self) -> dict[str, DifferenceVerdict]:
        return {arm: v for arm, v in self.verdicts.items() if isinstance(v, DifferenceVerdict)}


class StudyVerdict(StudyFile, MetricVerdicts):
    """All that a study has found. The defaults describe one that has written no verdict yet."""

    FILE = "verdict.json"

    study: str = ""
    notes: str | None = ""
    baseline: str = ""
    complete: bool = False
    curve: dict[Literal["exponent", "floor"], float | None] = {}
    bands: dict[str, Band] = {}
    noise: dict[str, float | None] = {}
    metric: str = "loss"
    common_text: str | None = None
    metrics: dict[str, MetricVerdicts] = {}
    fairness: Fairness | None = None
    tuning: TuningRecord = TuningRecord()
    shares: list[Share] = []
    held_out: list[HeldOutCheck] = []
    laws: dict[str, FittedLaw] = {}
    isoflop: dict[str, FittedLaw] = {}
    standings: list[Standing] = []
    failures: list[str] = []

    @property
    def findings(self) -> list[str]:
        return [finding.message for finding in self.fairness.findings] if self.fairness else []
