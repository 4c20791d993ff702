"""Configs as YAML: presets, files with `extends:`, and dotted overrides."""

import importlib.resources
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeRepresenter, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError

from kimijax.config.base import Raw, merge
from kimijax.config.plugins import Plugin
from kimijax.errors import Limit, UserError, suggest
from kimijax.storage.files import absolute, as_path, is_remote, is_url
from kimijax.storage.gcs import explain_errors, local_copy
from kimijax.storage.text import read_text

CONFIG_BYTES = Limit(
    "Bytes in a config, with its aliases written out",
    2**21,
    "Check the path and the aliases. Name many files by their folder or a glob.",
)
NESTING = Limit("Levels of nesting in a config", 64, "Check its brackets, dots and aliases.")
EXTENDS = Limit("Files in a chain of `extends`", 64, "Merge some of them.")

_PRESETS = Path(str(importlib.resources.files("kimijax") / "presets"))
_TAG = "tag:yaml.org,2002:"
_JSON_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null")}


def parse_yaml(text: str, source: str | Path) -> Any:
    """Parse YAML 1.2 to JSON values. Keys, dates and zero-padded numbers stay as written."""
    CONFIG_BYTES.check(len(text), source)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = NESTING.most
    try:
        if (root := yaml.compose(text)) is None:
            return None
        for node in _nodes(root, source):
            _retag(node, source)
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError:
        raise NESTING.refusal(source) from None
    # The rest are what it raises for a bad directive or escape, or a value that belies its tag.
    except (YAMLError, ValueError, LookupError, AssertionError, OverflowError) as error:
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(
            f"{_place(source, getattr(error, 'problem_mark', None))}: not valid YAML: {problem}. "
            "Indent with spaces, and close every bracket."
        ) from None


def _place(source: str | Path, mark: Any) -> str:
    return f"{source}, line {mark.line + 1}" if mark else str(source)


def _nodes(root: Node, source: str | Path) -> Iterator[Node]:
    """Yield each node once. Aliases and dotted keys count towards the limits as if written out."""
    size, seen, pending = 0, set(), [(root, 1)]
    while pending:
        node, depth = pending.pop()
        NESTING.check(depth, source)
        if id(node) not in seen:
            seen.add(id(node))
            yield node
        if isinstance(node, SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, MappingNode):
            pending += [(value, depth + 1 + key.value.count(".")) for key, value in node.value]
            size += sum(len(key.value) for key, _ in node.value)
        size += len(node.value) + 1
        CONFIG_BYTES.check(size, source)


def _retag(node: Node, source: str | Path) -> None:
    """Keep as text what only looks like something else, and refuse what would be misread."""

    def refuse(at: Node, problem: str) -> UserError:
        return UserError(f"{_place(source, at.start_mark)}: {problem}")

    if isinstance(node, MappingNode):
        names = set()
        for key, _ in node.value:
            if not isinstance(key, ScalarNode):
                raise refuse(key, "a key must be a name. Put text that holds braces in quotes.")
            if key.value in names:
                raise refuse(key, f"{key.value!r} is given twice. Keep one.")
            names.add(key.value)
            if key.value != "<<":
                key.tag = _TAG + "str"
    if isinstance(node, ScalarNode):
        padded = node.tag == _TAG + "int" and re.match(r"[-+]?0[\d_o]", node.value)
        if padded or node.tag in (_TAG + "timestamp", _TAG + "value"):
            node.tag = _TAG + "str"
    elif getattr(node, "flow_style", False) and (split := _split_number(node)):
        raise refuse(
            node,
            f"{','.join(split)} would be read as two entries. Write {''.join(split)} for one "
            "number, or put a space after the comma.",
        )
    if node.tag not in _JSON_TAGS:
        raise refuse(node, f"not valid YAML for a config: it has the tag {node.tag}. Remove it.")


def _split_number(node: Node) -> tuple[str, str] | None:
    """Find a thousands separator in brackets, as in `[512, 1,024]`. `[128,256]` is two numbers."""
    is_mapping = isinstance(node, MappingNode)
    pairs = list(itertools.pairwise(itertools.chain(*node.value) if is_mapping else node.value))
    tight = [(a, b) for a, b in pairs if a.end_mark.index + 1 == b.start_mark.index]
    for a, b in tight:
        plain = all(isinstance(each, ScalarNode) and not each.style for each in (a, b))
        grouped = plain and re.fullmatch(r"\d{1,3},\d{3}", f"{a.value},{b.value}")
        if grouped and (len(tight) < len(pairs) or b.value.startswith("0")):
            return a.value, b.value
    return None


class _PortableFloats(SafeRepresenter):
    """Writes 1e-05 as 1.0e-05, which the YAML 1.1 of users' own scripts reads as a number too."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if tag == _TAG + "float" and "." not in value:
            value = value.replace("e", ".0e")
        return super().represent_scalar(tag, value, style, anchor)


def to_yaml(raw: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _PortableFloats
    yaml.default_flow_style = yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = CONFIG_BYTES.most
    yaml.dump(dict(raw), text)
    CONFIG_BYTES.check(text.tell(), "This config, with every default stated")
    return text.getvalue()


def read_mapping(path: Path) -> Raw:
    raw = parse_yaml(read_text(path, CONFIG_BYTES), path)
    if not isinstance(raw, dict):
        raise UserError(f"{path} holds no settings. Write `key: value` lines, or `extends: tiny`.")
    return raw


def parse_overrides(settings: Iterable[str]) -> Raw:
    """Turn `path=value` strings into changes for `merge`. Values are YAML."""
    changes: Raw = {}
    for setting in settings:
        path, equals, value = setting.partition("=")
        if not equals or not path.strip():
            raise UserError(f"--set {setting}: write it as path=value, such as train.steps=100.")
        NESTING.check(path.count(".") + 1, "--set")
        changes.pop(path.strip(), None)
        changes[path.strip()] = parse_yaml(value, f"--set {setting}")
    return changes


def presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def locate(name: str | Path, near: Path = Path()) -> Path:
    """Find the file behind a preset's name, or behind a path that is relative to `near`."""
    if is_remote(name):
        return as_path(name)
    if os.path.isfile(path := near / os.path.expanduser(name)):  # noqa: PTH111, PTH113 (never raise)
        return path
    if str(name) in presets():
        return _PRESETS / f"{name}.yaml"
    raise UserError(f"{name} is neither a YAML file nor a preset. {suggest(str(name), presets())}")


def pinned(path: object, near: Path) -> str:
    """Make a path that a config states absolute. The config may be in a bucket."""
    if is_url(name := str(path)):
        return name
    if is_remote(near):
        return name if name.startswith("/") else str(near / name)
    try:
        return str((near / Path(name).expanduser()).resolve())
    except (ValueError, RuntimeError, OSError) as error:
        raise UserError(f"{path!r} cannot be used as a path ({error}). Correct it.") from None


def _local_plugin(path: str) -> str:
    """Fetch a plugin and its modules if they are in a bucket. Nothing is run."""
    if not is_remote(path):
        return path
    with explain_errors(plugin := as_path(path)):
        files = [plugin.name, *Plugin.read(plugin).modules]
    return str(local_copy(plugin.parent, files) / plugin.name)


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
    if absolute(path) in _children:
        raise UserError(f"{path} extends itself. Remove the loop from `extends`.")
    EXTENDS.check(len(_children) + 1, path)
    with explain_errors(path):
        raw = read_mapping(path)
    if plugins := raw.get("plugins"):
        names = plugins if isinstance(plugins, list) else [plugins]
        raw["plugins"] = [pinned(name, path.parent) for name in names]
        if is_remote(path):
            raw["plugins"] = list(map(_local_plugin, raw["plugins"]))
    if isinstance(raw.get("init"), str):
        raw["init"] = pinned(raw["init"], path.parent)
    if not (parent := raw.pop("extends", None)):
        return lay({}, raw)
    if is_remote(path) and parent not in presets():
        parent = pinned(parent, path.parent)
    near = Path() if is_remote(path) else path.parent
    return lay(read_config(str(parent), near, (*_children, absolute(path)), lay=lay), raw)
