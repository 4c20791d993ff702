"""The dense feed-forward."""

from typing import ClassVar

from pydantic import PositiveInt

from kimijax.layers.base import Activations, Context, FeedForward, FeedForwardConfig
from kimijax.layers.ffn.glu import GLU, WithSiTU, swiglu
from kimijax.layers.stats import Stats
from kimijax.params import Init, linear


class MLPConfig(FeedForwardConfig):
    kind: str = "mlp"
    hidden: PositiveInt

    grows_with_width: ClassVar = ("hidden",)

    def glu(self) -> GLU:
        return swiglu

    def build(self, width: int, norm_eps: float, init: Init) -> "MLP":
        return MLP(width, self.hidden, init, self.glu())

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * 3 * width * self.hidden


class SiTUMLPConfig(WithSiTU, MLPConfig):
    kind: str = "situ_mlp"


class MLP(FeedForward):
    def __init__(self, width: int, hidden: int, init: Init, glu: GLU = swiglu) -> None:
        self.glu = glu
        self.gate = init.matrix((width, hidden), "embed hidden")
        self.up = init.matrix((width, hidden), "embed hidden")
        self.down = init.matrix((hidden, width), "hidden embed")

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        return linear(self.glu(linear(x, self.gate), linear(x, self.up)), self.down), {}
