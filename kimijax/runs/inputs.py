"""What a run's settings only name: the weights behind a path, and the code behind a kind."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kimijax.config.base import Component, Config, digest
from kimijax.config.code_digest import code_digest
from kimijax.config.plugins import plugin_at
from kimijax.errors import UserError
from kimijax.runs.schema import InputsFile
from kimijax.storage import gcs
from kimijax.storage.files import as_path, cache_dir, is_remote
from kimijax.storage.integrity import Record, file_checksum, steps_in
from kimijax.swarm.players import Checkpoint

Inputs = dict[str, str]
"""From a setting's last key and its value, as in `init: /runs/a`, to what that stands for."""

FILE = "inputs.json"
UNFINISHED = "unfinished "

_compiled_with: dict[type, str] = {}


def inputs_of(init: str | None, plugins: Iterable[str], parts: Iterable[Config]) -> Inputs:
    """Weights that are not at hand are left out, and so count by their path."""
    parts = list(parts)
    found = {key: _weights(path) for key, path in weights_named(init, parts).items()}
    for plugin in map(plugin_at, plugins):
        if plugin.modules:
            key = f"plugins: {digest(plugin.text)}"
            found[key] = digest([found.get(key), plugin.digest])
    for cls, kind in {type(p): p.kind for p in parts if isinstance(p, Component)}.items():
        if code := code_digest(cls):
            found[f"kind: {kind}"] = f"{found.get(f'kind: {kind}') or kind} with code {code}"
            _forget_stale_programs(cls, code)
    return {key: value for key, value in found.items() if value}


def weights_named(init: str | None, parts: Iterable[Config]) -> dict[str, str]:
    """Return the paths of the starting weights and of frozen models, by their keys in `Inputs`."""
    frozen = {f"path: {part.path}": part.path for part in parts if isinstance(part, Checkpoint)}
    return frozen | {f"init: {init}": init} if init else frozen


def _forget_stale_programs(cls: type, code: str) -> None:
    """JAX does not notice that a function which it has traced calls one that was redefined."""
    if _compiled_with and _compiled_with.get(cls) != code and (jax := sys.modules.get("jax")):
        jax.clear_caches()
    _compiled_with[cls] = code


def _weights(path: str) -> str | None:
    """Fingerprint a run's last checkpoint, one checkpoint, or a Hugging Face folder."""
    folder, state = as_path(path), ""
    with gcs.explain_errors(folder):
        if steps := steps_in(folder / "checkpoints"):
            record = folder / "run.json"
            state = UNFINISHED * (record.exists() and b'"status": "running"' in record.read_bytes())
            folder = folder / "checkpoints" / str(steps[-1])
        files = _identifying_files(folder)
        return f"{state}weights {_checksum(files)}" if files else None


def _identifying_files(model: Path) -> list[Path]:
    """A trained checkpoint's manifest differs with each save, so it stands for all its bytes."""
    weights = model / "weights"
    if (model / "config.json").exists():
        return sorted(f for f in model.glob("[!.]*") if f.suffix != ".md" and not f.is_dir())
    for name in ("manifest.ocdbt", *["_CHECKPOINT_METADATA"] * is_remote(model)):
        if (weights / name).exists():
            return [weights / name]
    return [] if is_remote(model) else sorted(f for f in weights.glob("*/**/*") if f.is_file())


class _Memo(Record):
    digest: str


def _checksum(files: list[Path]) -> str:
    """Many files are read once, and then known by their sizes and times."""
    if len(files) == 1:
        return digest([file_checksum(files[0])])
    stamps = [(str(f.resolve()), (s := f.stat()).st_size, s.st_ctime_ns) for f in files]
    memo = cache_dir() / "weights" / f"{digest(stamps)}.json"
    with contextlib.suppress(UserError):
        return _Memo.read(memo).digest
    found = digest(list(map(file_checksum, files)))
    _Memo(digest=found).write(memo)
    return found


def resolved(settings: Any, inputs: Inputs, key: str = "") -> Any:
    """Replace the names of weights and code by their fingerprints."""
    if isinstance(settings, Mapping):
        return {k: resolved(value, inputs, k.rpartition(".")[2]) for k, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [resolved(item, inputs, key) for item in settings]
    return inputs.get(f"{key}: {settings}", settings) if isinstance(settings, str) else settings


def weights_among(inputs: Inputs) -> Inputs:
    return {key: value for key, value in inputs.items() if key.startswith(("init: ", "path: "))}


def agree(stored: Inputs | None, present: Inputs) -> bool:
    """Whether a run has had these, by whatever names. One that does not say is believed."""
    return stored is None or set(present.values()) <= set(stored.values())


def read_inputs(folder: Path) -> Inputs | None:
    """Return None for a folder of the first release, which compared only names."""
    return InputsFile.read(folder / FILE).inputs if (folder / FILE).exists() else None


def write_inputs(folder: Path, inputs: Inputs) -> None:
    InputsFile(inputs=inputs).write(folder / FILE)
