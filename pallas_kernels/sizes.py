"""The problems that real models pose, at 8,192 tokens to a device."""

from pallas_kernels.problems import KDA, Attention, GroupedMatmul, Problem

TOKENS = 8192
_ROUTED = 8 * TOKENS  # each token visits eight experts

# A device holds 32 of Kimi Linear's 256 experts, or 12 of K2's 384.
MODELS: dict[str, Problem] = {
    "kimi-linear kda": KDA(length=TOKENS, heads=32, key_dim=128, value_dim=128),
    "bounded kda": KDA(length=TOKENS, heads=32, key_dim=128, value_dim=128, g_min=-5.0),
    "kimi-linear mla": Attention(length=TOKENS, heads=32, key_dim=192, value_dim=128),
    "kimi-k2 mla": Attention(length=TOKENS, heads=64, key_dim=192, value_dim=128),
    "grouped queries": Attention(
        length=TOKENS, heads=32, queries_per_key=4, key_dim=128, value_dim=128
    ),
    "kimi-linear experts up": GroupedMatmul(rows=_ROUTED, groups=32, in_dim=2304, out_dim=2048),
    "kimi-linear experts down": GroupedMatmul(rows=_ROUTED, groups=32, in_dim=1024, out_dim=2304),
    "kimi-k2 experts up": GroupedMatmul(rows=_ROUTED, groups=12, in_dim=7168, out_dim=4096),
    "kimi-k2 experts down": GroupedMatmul(rows=_ROUTED, groups=12, in_dim=2048, out_dim=7168),
}

SMALL_RUNG: dict[str, Problem] = {
    "small kda": KDA(batch=4, length=256, heads=4, key_dim=32, value_dim=32),
    "small mla": Attention(batch=4, length=256, heads=4, key_dim=24, value_dim=16),
    "small experts": GroupedMatmul(rows=2048, groups=8, in_dim=64, out_dim=96),
}

# Small enough for an interpreter.
TINY: dict[str, Problem] = {
    "tiny kda": KDA(length=100, heads=1, key_dim=32, value_dim=32, packed=True),
    "tiny attention": Attention(length=150, heads=1, key_dim=24, value_dim=16, packed=True),
    "tiny experts": GroupedMatmul(rows=150, groups=3, in_dim=64, out_dim=96),
}
