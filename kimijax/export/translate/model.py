"""Translating a model: which parts need it, and what each may find shared by those before it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from kimijax import sharding
from kimijax.config.base import Component, leaves
from kimijax.errors import UserError
from kimijax.export.hf.families.kimijax import settings_of
from kimijax.export.hf.weight_map import MoENames, Tensor, tensors_of
from kimijax.export.translate.classes import Class, files_of
from kimijax.export.translate.methods import Method, UntraceableError
from kimijax.export.translate.parts import Part, Sizes
from kimijax.export.translate.supplied import Supplied, read_supplied, supplied_by
from kimijax.layers.base import Norm, takes_cache
from kimijax.models import ModelConfig
from kimijax.models.stack import init_of, places

logger = logging.getLogger(__name__)

_MULTIPLES = {2**power for power in range(9)}
_LARGEST_MULTIPLE = 4096
_IN_JAX = {"forward": "__call__", "decode": "__call__ with a cache"}
_ADVICE = (
    "Write that in another way, or supply the layer's PyTorch methods, as the manual's page on "
    "translation shows."
)


class Site(NamedTuple):
    """Where a part is: its name in PyTorch, its path in JAX, and the width that it reads."""

    name: str
    path: str
    config: Component
    width: int


def translate(
    config: ModelConfig, pytorch: Sequence[str | Path] = (), decoding_fault: str | None = None
) -> dict[str, str]:
    """Return the source files of the parts that the shipped code lacks, by their names.

    A class in one of the files `pytorch` supplies methods for the JAX class of the same name. With
    a `decoding_fault`, the layers' caches are not used.
    """
    with jax.set_mesh(sharding.single_device()):
        return _Translation(config, read_supplied(pytorch)).files(decoding_fault)


def _sites(config: ModelConfig) -> Iterator[Site]:
    """Yield the parts in the order in which they run, and the residual connection first."""
    width, table_width = config.width, config.embedding.table_width(config.width)
    if not config.residual.is_built_in:
        yield Site("model.residual", "residual", config.residual, width)
    yield Site("model.embedding", "embedding_layer", config.embedding, table_width)
    for number, (spec, place) in enumerate(zip(config.layer_specs(), places(config), strict=True)):
        name, path = f"model.layers.{number}", place.path
        yield Site(f"{name}.input_layernorm", f"{path}.mixer_norm_layer", config.norm, width)
        yield Site(f"{name}.self_attn", f"{path}.mixer", spec.mixer, width)
        yield Site(f"{name}.post_attention_layernorm", f"{path}.ffn_norm_layer", config.norm, width)
        if not spec.ffn.is_built_in:
            yield Site(f"{name}.mlp", f"{path}.ffn", spec.ffn, width)
    yield Site("model.norm", "final_norm_layer", config.norm, width)
    yield Site("head", "head_layer", config.head, width)


class _Translation:
    def __init__(self, config: ModelConfig, supplied: Mapping[str, Supplied]) -> None:
        self._config, self._constants = config, list[str]()
        self._tensors = tensors_of(config, MoENames())
        self._methods: dict[Any, Method] = {}
        self._forwards: dict[Site, Method | None] = {}
        by_config: dict[Component, Part | None] = {}
        for site in _sites(config):
            if site.config not in by_config:
                by_config[site.config] = self._part(site)
        self._parts = {site: part for site in _sites(config) if (part := by_config[site.config])}
        parts = {part: type(part.module).__name__ for part in self._parts.values()}
        for name in supplied.keys() if supplied.keys().isdisjoint(parts.values()) else ():
            known = ", ".join(dict.fromkeys(parts.values()))
            raise UserError(
                f"--pytorch: the model has no layer {name}. Name the class as one of {known}."
            )
        self._supplied = {
            p: supplied.get(name) or supplied_by(p.config) for p, name in parts.items()
        }

    def _part(self, site: Site) -> Part | None:
        c, kind = self._config, site.config
        third = 2 * c.layers if site.path == "residual" else init_of(c)
        if (module := kind.build(c.width, c.norm_eps, third)) is None:  # type: ignore[attr-defined]
            return None

        def own(tensor: Tensor) -> tuple[str, Tensor]:
            path = tensor.path.partition(f"{site.path}.")[2]
            return path, dataclasses.replace(tensor, name=tensor.name.removeprefix(f"{site.name}."))

        tensors = dict(own(t) for t in self._tensors if t.name.startswith(f"{site.name}."))
        return Part(kind, settings_of(kind), module, tensors, c, self._constants)

    def files(self, decoding_fault: str | None) -> dict[str, str]:
        (multiple, methods), decoding = self._with_some_multiple(self._forward), None
        if not decoding_fault:
            try:
                decoding, more = self._with_some_multiple(self._decode)
                methods = {site: own | more.get(site, {}) for site, own in methods.items()}
            except UserError as error:
                decoding_fault = str(error)
        if decoding_fault:
            logger.warning(
                "warning: in PyTorch, generate will compute all of the text again for each token, "
                "which is slow. %s",
                decoding_fault,
            )
        classes = {
            site.name: Class(part, tuple(methods[site].values()), self._supplied[part])
            for site, part in self._parts.items()
        }
        exact = (t.name.split(".")[-2:] for t in self._tensors if t.dtype("bfloat16") == "float32")
        float32 = sorted({".".join(name) for name in exact if name[-1] != "weight"})
        multiples = {"forward": multiple, "decode": decoding}
        return files_of(classes, multiples, float32, self._constants, self._config.norm_eps)

    def _with_some_multiple(self, attempt: Callable[[Sizes], Any]) -> tuple[int, Any]:
        """Code that works in chunks may need a length that is known to divide into them."""
        settings = (x for part in self._config.plugin_layers() for _, x in leaves(part.to_raw()))
        stated = {x for x in settings if type(x) is int and 0 < x <= _LARGEST_MULTIPLE}
        failures = []
        for multiple in sorted(_MULTIPLES | stated):
            try:
                return multiple, attempt(_sizes(multiple))
            except UserError as error:
                if not isinstance(error.__cause__, UntraceableError):
                    raise
                failures.append(error)
        raise failures[-1]

    def _translated(self, part: Part, name: str, key: Any, trace: Callable[[], Method]) -> Method:
        """Trace a method once. A supplied one has no source, and is traced only for its shapes."""
        if (key := (part, name, str(key))) not in self._methods:
            self._methods[key] = trace()
        method, supplied = self._methods[key], self._supplied[part]
        if supplied and name in supplied.methods:
            return method._replace(source="")
        if method.error:
            cause, origin = method.error.args
            what = f"{type(part.module).__name__}.{_IN_JAX.get(name, name)} ({part.config.kind})"
            where = f" See {origin}" if origin else ""
            message = f"{what} cannot be translated to PyTorch: {cause}.{where}\n{_ADVICE}"
            raise UserError(message) from method.error
        return method

    def _whole(self, site: Site, size: Sizes, shared: Any) -> Method:
        trace = functools.partial((part := self._parts[site]).forward, size, site.width, shared)
        return self._translated(part, "forward", (size.multiple, shared), trace)

    def _forward(self, size: Sizes) -> dict[Site, dict[str, str]]:
        found: dict[Site, dict[str, Method]] = {}
        shared: Any = {}
        for site, part in self._parts.items():
            if site.name in ("model.residual", "head"):
                traces = part.of_head() if site.name == "head" else part.of_residual()
                found[site] = {n: self._translated(part, n, (), t) for n, t in traces.items()}
            else:
                found[site] = {"forward": (method := self._whole(site, size, shared))}
                shared = shared if method.shapes is None else method.shapes
        self._forwards = {site: own.get("forward") for site, own in found.items()}
        return _sources(found)

    def _decode(self, size: Sizes) -> dict[Site, dict[str, str]]:
        """A part without a cache decodes by its `forward`, if that would be written the same."""
        found: dict[Site, dict[str, Method]] = {}
        shared: Any = {}
        for site, part in self._parts.items():
            if site.name in ("model.residual", "head"):
                continue
            own, cache = found.setdefault(site, {}), None
            if not isinstance(part.module, Norm) and takes_cache(part.module):
                trace = functools.partial(part.init_cache, size)
                own["init_cache"] = self._translated(part, "init_cache", size.multiple, trace)
                cache = own["init_cache"].shapes
            method = None if own else self._whole(site, size, shared)
            if not method or method.source != getattr(self._forwards[site], "source", None):
                trace = functools.partial(part.decode, size, site.width, shared, cache)
                method = own["decode"] = self._translated(
                    part, "decode", (size.multiple, shared), trace
                )
            shared = shared if method.shapes is None else method.shapes
        return _sources(found)


_sizes = functools.cache(Sizes)


def _sources(found: Mapping[Site, Mapping[str, Method]]) -> dict[Site, dict[str, str]]:
    return {site: {n: m.source for n, m in own.items() if m.source} for site, own in found.items()}
