"""The types in the kernels' signatures.

Shapes are written as in jaxtyping, whose annotations are `Annotated` to a type checker. Using
`Annotated` itself keeps JAX the only dependency.
"""

from collections.abc import Callable
from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Annotated as Shaped
from typing import Any

from jax import Array

__all__ = ["Array", "Bool", "Float", "Int", "Interpret", "Kernel", "Ref", "Shaped"]

Kernel = Callable[..., Any]
Ref = Any  # a kernel's view of a buffer
# True, or the parameters of a strict interpreter: `InterpretParams` or `InterpretGPUParams`.
Interpret = Any
