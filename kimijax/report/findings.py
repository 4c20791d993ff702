"""The parts of verdict.json that the report shows."""

from typing import Any, Literal

from pydantic import BaseModel

from kimijax.fit import Share, Verdict
from kimijax.fit.scores import Standing


class Band(BaseModel):
    flops: list[float]
    loss: list[float | None]
    low: list[float | None]
    high: list[float | None]


class Curve(BaseModel):
    exponent: float
    floor: float | None


class Difference(BaseModel):
    baseline: Any
    arm: Any


class Flag(BaseModel):
    message: str


class Fairness(BaseModel):
    differences: dict[str, dict[str, Difference]] = {}
    findings: list[Flag] = []


class TuningCurve(BaseModel):
    arm: str
    rung: str
    best: float | None


class Rate(BaseModel):
    lr: float
    params: float | None = None
    exponent: float | None = None


class Tuning(BaseModel):
    sentence: str = ""
    rates: dict[str, Rate] = {}
    curves: list[TuningCurve] = []


class HeldOut(BaseModel):
    arm: str
    rung: str
    budget: str
    loss: float
    low: float
    high: float
    blind: bool
    actual: float | None
    inside: bool | None
    sentence: str


class Law(BaseModel):
    """`fit` is what `kimijax fit` gives. Without one, the sentence says why."""

    sentence: str
    fit: dict[str, Any] | None


class Findings(BaseModel):
    """The defaults describe a study that has written no verdict yet."""

    verdicts: dict[str, Verdict] = {}
    curve: Curve | None = None
    bands: dict[str, Band] = {}
    warnings: list[str] = []
    no_fit: str | None = None
    metric: Literal["loss", "bits_per_byte"] = "loss"
    fairness: Fairness | None = None
    tuning: Tuning = Tuning()
    shares: list[Share] = []
    held_out: list[HeldOut] = []
    laws: dict[str, Law] = {}
    isoflop: dict[str, Law] = {}
    standings: list[Standing] = []
