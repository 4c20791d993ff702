"""Which plugins a run needs, so that editing or adding one redoes only the runs that use it."""

from collections.abc import Iterator

from kimijax.config.base import Component, parts
from kimijax.config.plugins import Plugin, plugin_at
from kimijax.runs.config import RunConfig


def without_unused_plugins(config: RunConfig) -> RunConfig:
    """Leave out each plugin that defines kinds, if the config uses none of them."""
    plugins = {file: plugin_at(file) for file in config.plugins}
    if not plugins:
        return config
    # By name, since a plugin that the user has also imported defines each class twice.
    in_use = parts([config, config.stage_configs()])
    used = {cls.__qualname__ for part in in_use for cls in type(part).__mro__}
    used_from_modules = used.difference(*(_classes(each.module) for each in plugins.values()))

    def is_needed(plugin: Plugin) -> bool:
        own = _classes(plugin.module)
        return not own or bool(own & used or _classes(plugin.package) & used_from_modules)

    return config.override({"plugins": [file for file in plugins if is_needed(plugins[file])]})


def _classes(module: str) -> set[str]:
    return {cls.__qualname__ for cls in _subclasses(Component) if cls.__module__.startswith(module)}


def _subclasses(cls: type[Component]) -> Iterator[type[Component]]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)
