"""The maximal update parametrisation (muP, arXiv 2203.03466), without multipliers.

Only initial scales and learning rates follow the width, so the forward pass does not change.
The scales are set here. Each optimizer derives its own from the `Growth` left in the roles.
"""

import dataclasses
import math

from flax import nnx

from kimijax import params
from kimijax.params import Growth, ParamSpec, Role


def reparametrise(model: nnx.Module, wider: nnx.Module, ratio: float) -> None:
    """Change, in place, the declarations of a model that is `ratio` times its base width.

    `wider` is the same model at a greater width, which shows the axes that grow. The base model
    would not do: its sizes may round to something else, or be invalid.
    """
    own, others = params.specs(model), params.specs(wider)
    for path, weight in params.variables(model, nnx.Param).items():
        sizes = zip(own[path].shape, others[path].shape, strict=True)
        growth = _growth(weight.role, [1.0 if size == other else ratio for size, other in sizes])
        weight.set_metadata(role=dataclasses.replace(weight.role, growth=growth))
        weight.set_value(_scaled(own[path], _initial_scale(growth)))


def _growth(role: Role, axes: list[float]) -> Growth:
    """Embeddings, norm scales, filters and biases sum over nothing that grows."""
    if not axes:
        return Growth()
    if role.kind in ("matrix", "head"):
        return Growth(*axes[-2:])
    return Growth(fan_in=axes[-1]) if role.readout else Growth(fan_out=axes[-1])


def _initial_scale(growth: Growth) -> float:
    """1/sqrt(fan-in) for a hidden matrix, and 1/fan-in where the outputs are fixed in number."""
    return 1.0 if growth.fan_in == 1 else math.sqrt(growth.fan_out) / growth.fan_in


def _scaled(spec: ParamSpec, scale: float) -> ParamSpec:
    return dataclasses.replace(
        spec, initializer=lambda rng, shape: scale * spec.initializer(rng, shape)
    )
