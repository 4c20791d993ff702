"""Which plugins a run needs, so that editing or adding one redoes only the runs that use it."""

from collections.abc import Iterator, Mapping
from typing import Any

from kimijax.config import Component, Config
from kimijax.plugins import plugin_module
from kimijax.train import RunConfig


def without_unused_plugins(config: RunConfig) -> RunConfig:
    """Leave out each plugin that defines kinds, if the config uses none of them."""
    # By name, since a plugin that the user has also imported defines each class twice.
    parts = _parts([config, config.stage_configs()])
    used_names = {cls.__qualname__ for part in parts for cls in type(part).__mro__}
    defining = {cls.__module__ for cls in _subclasses(Component)}
    used = {cls.__module__ for cls in _subclasses(Component) if cls.__qualname__ in used_names}
    needed = [file for file in config.plugins if plugin_module(file) not in defining - used]
    return config.override({"plugins": needed})


def _subclasses(cls: type[Component]) -> Iterator[type[Component]]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)


def _parts(value: Any) -> Iterator[Config]:
    if isinstance(value, Config):
        yield value
        value = vars(value)  # `dict` would call a setting that is named `keys`
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
