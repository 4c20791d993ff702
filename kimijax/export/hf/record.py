"""The schema of an export's kimijax.json."""

import dataclasses
from typing import Literal

import pydantic

from kimijax.config.base import Raw
from kimijax.storage.integrity import Record

EXPORT_RECORD = "kimijax.json"


@dataclasses.dataclass(frozen=True)
class Verification:
    """The result of comparing PyTorch with JAX. A routing is one token's experts in one layer."""

    status: Literal["verified", "partly verified", "not verified", "failed"]
    reason: str | None = None
    logit_error: float | None = None
    tolerance: float | None = None
    positions: int = 0
    routings: int = 0
    near_ties: int = 0
    versions: str | None = None

    def summary(self) -> str:
        if self.status in ("not verified", "failed"):
            outcome = "verification failed" if self.status == "failed" else self.status
            return f"{outcome}: {self.reason}"
        experts = f"; {self.routings} expert choices agree, near ties ({self.near_ties}) aside"
        part = f" ({self.reason})" if self.reason else ""
        return (
            f"{self.status}{part} with {self.versions}: float32 logits at {self.positions} "
            f"positions differ from JAX's by at most {self.logit_error:.1e}"
            f"{experts if self.routings else ''}"
        )


class ExportRecord(Record):
    """`model` is the kimijax config, and `files` has the checksum of each file of settings."""

    verification: Verification
    seq_len: int
    model: Raw
    files: dict[str, str] = pydantic.Field(default_factory=dict)
