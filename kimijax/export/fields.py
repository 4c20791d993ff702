"""Reading a Hugging Face config.json, with errors that name the field."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.storage.text import read_text


def read_json(path: Path) -> Raw:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Download it again.")
    return content


class Fields:
    """Settings in transformers' words. A field with several spellings is asked for by them all."""

    def __init__(self, raw: Mapping[str, Any], source: str | Path, prefix: str = "") -> None:
        self.raw, self.source, self._prefix = raw, source, prefix

    def get(self, *names: str, default: Any = None) -> Any:
        return next((self.raw[name] for name in names if self.raw.get(name) is not None), default)

    def need(self, *names: str) -> Any:
        """For a field whose default would be a guess at the model."""
        if not any(name in self.raw for name in names):
            raise UserError(f"{self.source} lacks {self._prefix}{names[0]}. Add it.")
        return self.get(*names)

    def size(self, *names: str, default: int | None = None) -> int:
        value = self.need(*names) if default is None else self.get(*names, default=default)
        if type(value) is not int or value < 1:
            self.refuse(names[0], "it must be a positive whole number")
        return value

    def section(self, *names: str) -> "Fields":
        name = next((name for name in names if self.raw.get(name)), names[0])
        if not isinstance(content := self.get(name, default={}), Mapping):
            self.refuse(name, "it must be an object")
        return Fields(content, self.source, f"{self._prefix}{name}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        return Fields({**defaults, **self.raw}, self.source, self._prefix)

    def expect(self, **supported: Any) -> None:
        """Refuse any of these fields that is present with another value."""
        for name, value in supported.items():
            found = self.raw.get(name, value)
            if found != value and (found or value):
                self.refuse(name, f"kimijax computes only {json.dumps(value)}")

    def refuse(self, name: str, reason: str) -> NoReturn:
        found = json.dumps(self.raw.get(name))[:80]
        raise UserError(
            f"{self.source}: {self._prefix}{name} is {found}, but {reason}. "
            "Correct the file if that is a mistake; otherwise this model cannot be imported."
        )
