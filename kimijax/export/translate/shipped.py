"""The handwritten PyTorch files that go into an export beside the translated one."""

import re
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "pytorch"

FUNCTIONS = {
    name: f"{part}_kimijax"
    for part in ("attention", "common", "delta", "feed_forward", "lax")
    for name in re.findall(
        r"(?m)^(?:def|class) ([^\W_]\w*)", (FOLDER / f"{part}_kimijax.py").read_text()
    )
}
"""The module of each function and class that translated code may call."""
