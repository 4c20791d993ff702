"""Bounds on input. Each stands beside the code that it guards, and in docs/limits.md."""

import dataclasses

from kimijax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Limit:
    """The most that an input may hold. Check it before the work that the input would cause."""

    what: str
    """What is counted, as the table in the docs names it, such as "Runs in a study"."""
    most: int
    advice: str

    def check(self, found: float, where: object) -> None:
        if found > self.most:
            raise self.refusal(where)

    def within(self, found: float) -> float:
        """As a config's validator, whose caller names the setting."""
        if found > self.most:
            raise ValueError(str(self.refusal(f"got {found:,}")))
        return found

    def refusal(self, where: object) -> UserError:
        what = self.what[0].lower() + self.what[1:]
        return UserError(f"{where}: the limit on {what} is {self.most:,}. {self.advice}")
