"""Frozen configs, the registry of kinds, and changes by dotted path."""

import hashlib
import json
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import pydantic
from pydantic_core import to_jsonable_python

from kimijax.config.sources import remember_source
from kimijax.errors import UserError, suggest

Raw = dict[str, Any]
"""A config as written, before validation."""

# When a section changes kind, this key lists the settings it inherited. The new kind keeps those
# it knows and drops the rest, so `optimizer.kind=adamw` keeps the learning rate.
INHERITED = "_inherited"

_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxstring = _BRIEFLY.maxother = 200


class Config(pydantic.BaseModel):
    """Base of every config: immutable, and with no unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        known = cls.model_fields
        unknown = raw.keys() - known.keys() - {INHERITED, *raw.get(INHERITED, ())}
        for key in sorted(map(str, unknown)):
            raise _UnknownKeyError(key, cls._advice_on(key))
        settings = {key: value for key, value in raw.items() if key in known}
        for key, value in settings.items():
            if isinstance(value, Mapping) and isinstance(default := known[key].default, Component):
                settings[key] = {"kind": default.kind, **value}
        return settings

    @classmethod
    def _advice_on(cls, key: str) -> str:
        return suggest(key, cls.model_fields)

    def __hash__(self) -> int:
        return hash(digest(self.to_raw()))

    def to_raw(self) -> Raw:
        """Return every setting, defaults included, as plain JSON values."""
        return self.model_dump(mode="json")

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with changes by dotted path, such as `{"train.steps": 10}`."""
        return validate(type(self), merge(self.to_raw(), changes))


def added(default: Any, **constraints: Any) -> Any:
    """Declare a setting that dumps omit at its default, so that stored runs keep their names."""
    return pydantic.Field(default, exclude_if=lambda value: value == default, **constraints)


def spelled_out(config: Config) -> Raw:
    """Return `config.to_raw()` with the `added` settings too, at any depth."""

    def complete(value: Any, raw: Any) -> Any:
        if isinstance(value, Config) and isinstance(raw, Mapping):
            fields = type(value).model_fields.items()
            omitted = {name: getattr(value, name) for name, field in fields if field.exclude_if}
            raw, value = to_jsonable_python(omitted) | raw, dict(value)
        if isinstance(value, Mapping) and isinstance(raw, Mapping):
            return {key: complete(value.get(key), item) for key, item in raw.items()}
        return raw

    return complete(config, config.to_raw())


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
        remember_source(cls)

    @classmethod
    def _advice_on(cls, key: str) -> str:
        """A section that never stated its kind passes all its settings on to a new one."""
        advice = super()._advice_on(key)
        if any(key in other.model_fields for other in cls.kinds.values()):
            return (
                f"{advice} If it is left from another kind, first set the whole section to the "
                f"bare name {cls.model_fields['kind'].default}, and then its keys."
            )
        return advice

    @property
    def is_built_in(self) -> bool:
        """A subclass of a built-in kind is not, as it may compute anything."""
        return type(self).__module__.startswith("kimijax.")

    @classmethod
    def ancestry(cls) -> list[str]:
        """Name this kind and its parents in its family. One without a kind goes by its class."""
        members = (c for c in cls.__mro__ if issubclass(c, Component) and c is not Component)
        kinds = {c: c.model_fields["kind"].default for c in members if Component not in c.__bases__}
        return [kind if isinstance(kind, str) else c.__name__ for c, kind in kinds.items()]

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
        message = f"{problem['msg']}, but got {_BRIEFLY.repr(problem['input'])}."
    elif isinstance(cause := problem["ctx"]["error"], _UnknownKeyError):
        path.append(cause.args[0])
        message = f"unknown key. {cause.args[1]}"
    else:
        message = str(cause)
    return f"{'.'.join(path)}: {message}" if path else message


def is_off(value: Any) -> bool:
    """Whether this leaves a section out. YAML 1.2 reads `no` and `off` as text."""
    return value is False or (isinstance(value, str) and value.lower() in ("no", "off"))


def leaves(raw: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting with its dotted path."""
    for key, value in raw.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parts(value: Any) -> Iterator[Config]:
    """Yield every config in a value, at any depth."""
    if isinstance(value, Config):
        yield value
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from parts(item)


def digest(raw: Any) -> str:
    """Hash a JSON value, ignoring the order of keys."""
    return hashlib.sha256(json.dumps(raw, sort_keys=True).encode()).hexdigest()[:12]


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Raw:
    """Lay changes over a config. Mappings merge, other values replace, and keys may be dotted."""
    merged = dict(base)
    for path, value in changes.items():
        key, _, rest = str(path).partition(".")
        merged[key] = _merge_value(key, merged.get(key), {rest: value} if rest else value)
        if key != INHERITED and isinstance(merged.get(INHERITED), list):
            merged[INHERITED] = [name for name in merged[INHERITED] if name != key]
    return merged


def _merge_value(key: str, old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and is_off(new):
        return False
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
        old = {"kind": old} if isinstance(old, str) and not is_off(old) else {}
    if "kind" in new and new["kind"] != old.get("kind", new["kind"]):
        old = {**old, INHERITED: list(old)}
    return merge(old, new)
