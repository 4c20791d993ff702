"""A token mixer from outside the package: a gated short convolution. See docs/extending.md."""

from kimijax.layers import Activations, Cache, Context, Mixer, MixerConfig, Stats, short_conv
from kimijax.params import Init, Role, linear


class ShortConvConfig(MixerConfig):
    kind: str = "short_conv"
    taps: int = 4

    def build(self, width: int, norm_eps: float, init: Init) -> "ShortConv":
        return ShortConv(width, self.taps, init)

    def flops_per_token(self, width: int, seq_len: int) -> float:
        return 2 * width * (2 * width + self.taps)


class ShortConv(Mixer):
    def __init__(self, width: int, taps: int, init: Init) -> None:
        self.taps = init.normal((taps, width), Role("filter"))
        self.gate = init.matrix((width, width), "embed _")
        self.out = init.matrix((width, width), "_ embed")

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        mixed = short_conv(x, self.taps[...], context.positions)
        return linear(mixed * linear(x, self.gate), self.out), cache, {}
