"""Keeps every test on the CPU, off the user's cache, and repeatable."""

import os
import tempfile
from pathlib import Path

import hypothesis

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("KIMIJAX_CACHE", str(Path(tempfile.gettempdir()) / "kimijax-test-cache"))

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
