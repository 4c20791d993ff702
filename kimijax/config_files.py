"""Configs as YAML: presets, files with `extends:`, and dotted overrides."""

import importlib.resources
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from kimijax.config import Raw, merge
from kimijax.errors import UserError, suggest
from kimijax.files import is_url
from kimijax.text import read_text

_PRESETS = Path(str(importlib.resources.files("kimijax") / "presets"))


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, as YAML 1.2 does, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(
                        None, None, problem, key.start_mark, note="Keep one."
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 would read the duration 4:00:00 as 14400."""
        return node.value if ":" in node.value else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e5`, which `_Loader` would read back as a number."""


for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def parse_yaml(text: str, source: str | Path) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", error)
        advice = getattr(error, "note", None) or "Indent with spaces, and close every bracket."
        raise UserError(f"{where}: not valid YAML: {problem}. {advice}") from None


def to_yaml(raw: Mapping[str, Any]) -> str:
    return yaml.dump(dict(raw), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_overrides(settings: Iterable[str]) -> Raw:
    """Turn `path=value` strings into changes for `merge`. Values are YAML."""
    changes: Raw = {}
    for setting in settings:
        path, equals, value = setting.partition("=")
        if not equals or not path.strip():
            raise UserError(f"--set {setting}: write it as path=value, such as train.steps=100.")
        changes.pop(path.strip(), None)
        changes[path.strip()] = parse_yaml(value, f"--set {setting}")
    return changes


def presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def locate(name: str | Path, near: Path = Path()) -> Path:
    """The file behind a preset's name, or behind a path that is relative to `near`."""
    if (path := near / Path(name).expanduser()).is_file():
        return path
    if str(name) in presets():
        return _PRESETS / f"{name}.yaml"
    raise UserError(f"{name} is neither a YAML file nor a preset. {suggest(str(name), presets())}")


def read_config(
    name: str | Path,
    near: Path = Path(),
    _children: tuple[Path, ...] = (),
    *,
    lay: Callable[[Raw, Raw], Raw] = merge,
) -> Raw:
    """Read a preset or a YAML file over whatever it `extends`.

    `extends`, `plugins` and `init` are relative to the file that names them.
    """
    path = locate(name, near)
    if path.resolve() in _children:
        raise UserError(f"{path} extends itself. Remove the loop from `extends`.")
    raw = parse_yaml(read_text(path), path)
    if not isinstance(raw, dict):
        raise UserError(f"{path} holds no settings. Write `key: value` lines, or `extends: tiny`.")
    if plugins := raw.get("plugins"):
        names = plugins if isinstance(plugins, list) else [plugins]
        raw["plugins"] = [str((path.parent / str(name)).resolve()) for name in names]
    if isinstance(raw.get("init"), str) and not is_url(raw["init"]):
        raw["init"] = str((path.parent / Path(raw["init"]).expanduser()).resolve())
    parent = raw.pop("extends", None)
    children = (*_children, path.resolve())
    return lay(read_config(str(parent), path.parent, children, lay=lay) if parent else {}, raw)
