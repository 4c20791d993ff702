"""The fields of a record that a table can hold only as text."""

import json
from typing import Any

from kimijax.data.sources.readers import is_blank


def from_cell(value: Any) -> Any:
    """For a field that holds a list, an object, a boolean or a number. An empty cell is None."""
    if not isinstance(value, str) or is_blank(value):
        return None if is_blank(value) else value
    try:
        return json.loads(value.lower() if value.isalpha() else value, strict=False)
    except (ValueError, RecursionError):
        return value
