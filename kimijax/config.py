"""Frozen configs, the registry of kinds, and YAML with `extends:` and dotted overrides."""

import hashlib
import importlib.resources
import importlib.util
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import pydantic
import yaml

from kimijax.errors import UserError, suggest
from kimijax.files import is_url
from kimijax.text import read_text

Raw = dict[str, Any]
"""A config as written, before validation."""

_PRESETS = Path(str(importlib.resources.files("kimijax") / "presets"))

# When a section changes kind, this key lists the settings it inherited. The new kind keeps those
# it knows and drops the rest, so `optimizer.kind=adamw` keeps the learning rate.
INHERITED = "_inherited"


class Config(pydantic.BaseModel):
    """Base of every config: immutable, and with no unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        known = cls.model_fields
        for key in raw.keys() - known.keys() - {INHERITED, *raw.get(INHERITED, ())}:
            raise _UnknownKeyError(str(key), suggest(str(key), known))
        settings = {key: value for key, value in raw.items() if key in known}
        for key, value in settings.items():
            if isinstance(value, Mapping) and isinstance(default := known[key].default, Component):
                settings[key] = {"kind": default.kind, **value}
        return settings

    def __hash__(self) -> int:
        return hash(digest(self.to_raw()))

    def to_raw(self) -> Raw:
        """Every setting, defaults included, as plain JSON values."""
        return self.model_dump(mode="json")

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with changes by dotted path, such as `{"train.steps": 10}`."""
        return validate(type(self), merge(self.to_raw(), changes))


class _UnknownKeyError(ValueError):
    """Its arguments are the key and the advice."""


class Component(Config):
    """A config chosen by its `kind`.

    A direct subclass starts a family, such as token mixers. Its subclasses join that family by
    giving `kind` a default. A field of the family's type accepts any of them, as a mapping or,
    with default settings, as the bare name of the kind.
    """

    kinds: ClassVar[dict[str, type["Component"]]]
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if Component in cls.__bases__:
            cls.kinds = {}
        kind = cls.model_fields["kind"].default
        if not isinstance(kind, str):
            return
        # A plugin that is loaded again, from a run folder's copy say, replaces itself.
        if cls.kinds.get(kind, cls).__qualname__ != cls.__qualname__:
            raise UserError(
                f"{cls.__name__} uses the kind {kind!r}, which {cls.kinds[kind].__name__} "
                'already has. Give it its own: kind: str = "..."'
            )
        cls.kinds[kind] = cls

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _choose_kind(cls, raw: Any, handler: Any) -> Any:
        if isinstance(raw, str):
            raw = {"kind": raw}
        if not isinstance(raw, Mapping) or Component not in cls.__bases__:
            return handler(raw)
        if "kind" not in raw:
            raise ValueError(f"needs a kind. Choose from: {', '.join(sorted(cls.kinds))}.")
        kind = str(raw["kind"])
        if kind not in cls.kinds:
            raise ValueError(
                f"unknown kind {kind!r}. {suggest(kind, cls.kinds)} "
                "A kind of your own needs its file listed under `plugins`."
            )
        return cls.kinds[kind].model_validate(raw)


C = TypeVar("C", bound=Config)


def validate(cls: type[C], raw: Mapping[str, Any], source: str | Path | None = None) -> C:
    """Build a config, or raise one error that gives the full path of each bad field."""
    try:
        return cls.model_validate(raw)
    except pydantic.ValidationError as error:
        problems = "\n".join(_describe(problem) for problem in error.errors())
        raise UserError(f"{source}: {problems}" if source else problems) from None


def _describe(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    if problem["type"] == "missing":
        message = "is required. Add it."
    elif problem["type"] == "too_short":
        message = f"needs at least {problem['ctx']['min_length']} valid entries. Add one."
    elif problem["type"] != "value_error":
        message = f"{problem['msg']}, but got {problem['input']!r}."
    elif isinstance(cause := problem["ctx"]["error"], _UnknownKeyError):
        path.append(cause.args[0])
        message = f"unknown key. {cause.args[1]}"
    else:
        message = str(cause)
    return f"{'.'.join(path)}: {message}" if path else message


def leaves(raw: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting with its dotted path."""
    for key, value in raw.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def digest(raw: Any) -> str:
    """A short name for a JSON value that ignores the order of keys."""
    return hashlib.sha256(json.dumps(raw, sort_keys=True).encode()).hexdigest()[:12]


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Raw:
    """Lay changes over a config. Mappings merge, other values replace, and keys may be dotted."""
    merged = dict(base)
    for path, value in changes.items():
        key, _, rest = str(path).partition(".")
        merged[key] = _merge_value(key, merged.get(key), {rest: value} if rest else value)
        if key != INHERITED and INHERITED in merged:
            merged[INHERITED] = [name for name in merged[INHERITED] if name != key]
    return merged


def _merge_value(key: str, old: Any, new: Any) -> Any:
    if isinstance(new, str) and isinstance(old, Mapping) and "kind" in old:
        new = {"kind": new}
    if not isinstance(new, Mapping):
        return new
    if isinstance(old, list | tuple):
        items = merge({str(index): item for index, item in enumerate(old)}, new)
        if len(items) != len(old):
            raise UserError(f"{key} is a list of {len(old)}. Index it from 0, or set all of it.")
        return list(items.values())
    if not isinstance(old, Mapping):
        old = {"kind": old} if isinstance(old, str) else {}
    if "kind" in new and new["kind"] != old.get("kind", new["kind"]):
        old = {**old, INHERITED: list(old)}
    return merge(old, new)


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


def plugin_module(path: str | Path) -> str:
    return f"kimijax_plugin_{digest(read_text(Path(path)))}"


def plugin_is_loaded(path: str | Path) -> bool:
    """Whether this process has already run a file with the same content."""
    return plugin_module(path) in sys.modules


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Run the Python files that define a user's own kinds, each at most once."""
    for path in map(Path, paths):
        name = plugin_module(path)
        if name in sys.modules:
            continue
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UserError(f"plugins: {path} is not a Python file. List .py files.")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == spec.origin]
            raise UserError(
                f"plugins: {path}{''.join(lines[-1:])}: {type(error).__name__}: {error}. "
                "Correct the plugin."
            ) from error
