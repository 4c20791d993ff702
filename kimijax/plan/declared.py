"""The counts and checks that need a model's declared parameters, and therefore JAX."""

import math
from collections.abc import Sequence

from flax import nnx

from kimijax import params
from kimijax.errors import UserError
from kimijax.models import LanguageModel, ModelConfig
from kimijax.runs.stages import Stage


def count_declared(config: ModelConfig) -> tuple[int, int]:
    """Count all parameters, and those that a token skips. This works for plugins' layers too."""
    model = LanguageModel(config)
    total = sum(math.prod(spec.shape) for spec in params.specs(model, nnx.Param).values())
    layers = ((span.span.repeats, layer) for span in model.spans for layer in span.layers)
    return total, sum(repeats * layer.ffn.idle_parameters() for repeats, layer in layers)


def count_tables(config: ModelConfig) -> int:
    """Count the parameters of every embedding table and head, a plugin's included.

    A feed-forward that has idle parameters has already left out the rows that a token skips.
    """
    model = LanguageModel(config)
    sparse = (
        layer.ffn for span in model.spans for layer in span.layers if layer.ffn.idle_parameters()
    )
    counts = [
        sum(count_role(each, kind) for kind in ("embedding", "head")) for each in (model, *sparse)
    ]
    return counts[0] - sum(counts[1:])


def count_role(model: nnx.Module, kind: str) -> int:
    """Count a declared module's parameters with one kind of role, outside its vision tower."""
    paths = (path for path, role in params.roles(model).items() if role.kind == kind)
    vision, specs = ("vision.", "projector."), params.specs(model)
    return sum(math.prod(specs[path].shape) for path in paths if not path.startswith(vision))


def check_weights(stages: Sequence[Stage]) -> None:
    """Every stage must have the weights of the first, and train some of them."""
    first: dict[str, tuple[int, ...]] = {}
    for stage in stages:
        model = LanguageModel(stage.config.model)
        shapes = {path: spec.shape for path, spec in params.specs(model).items()}
        first = first or shapes
        for path in first | shapes:
            if first.get(path) != shapes.get(path):
                raise UserError(
                    f"stages.{stage.name} changes the model's weights: {path} is "
                    f"{first.get(path, 'absent')} before it and {shapes.get(path, 'absent')} in "
                    "it. Set what decides their shapes for the whole run."
                )
        stage.frozen(shapes, params.roles(model))
