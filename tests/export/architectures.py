"""A hypothesis strategy for models that use any setting of the basic kinds."""

from hypothesis import strategies as st

from kimijax.config.base import validate
from kimijax.models import ModelConfig


def _section(kind, **fields):
    return st.fixed_dictionaries({"kind": st.just(kind), **fields})


_size = st.integers(2, 12)
_even = st.integers(1, 6).map(lambda half: 2 * half)
_theta = st.sampled_from([30.0, 1e4])
_stretch = {
    "theta": _theta,
    "factor": st.sampled_from([1, 2.5, 32]),
    "original_length": st.just(48),
}
_rope = st.one_of(
    _section("rope", theta=_theta),
    st.none(),
    _section("llama3", **_stretch),
    _section(
        "yarn",
        **_stretch,
        beta_fast=st.sampled_from([1, 4, 32]),
        mscale=st.sampled_from([1, 0.707]),
        mscale_all_dim=st.sampled_from([1, 0, 0.707]),
    ),
)
_mixer = st.one_of(
    # Narrower heads often cancel to almost 0 before their norm. There float32 is itself off by
    # nearly 1e-4 from float64, in JAX and PyTorch alike.
    _section(
        "kda", heads=st.integers(1, 3), head_dim=st.integers(4, 12), conv_size=st.integers(1, 4)
    ),
    _section(
        "mla",
        heads=st.integers(1, 3),
        q_rank=st.none() | _size,
        kv_rank=_size,
        content_dim=_size,
        shared_dim=_even,
        value_dim=_size,
        rope=_rope,
    ),
    _section(
        "gqa",
        heads=st.sampled_from([2, 4]),
        group_size=st.integers(1, 2),
        head_dim=_even,
        rope=_rope,
    ),
)
_mlp = _section("mlp", hidden=_size)
_routing = st.sampled_from([(4, 2, 1, 1), (6, 3, 3, 2), (6, 1, 2, 1), (3, 3, 1, 1), (1, 1, 1, 1)])
_moe = st.builds(
    lambda routing, rest: (
        dict(zip(("experts", "top_k", "groups", "top_groups"), routing, strict=True)) | rest
    ),
    _routing,
    _section("moe", hidden=_size, shared=st.integers(0, 2), scale=st.sampled_from([1, 2.446])),
)
_residual = st.one_of(
    st.just("plain"),
    st.sampled_from(["plain", "full_attnres"]),
    _section("block_attnres", block_size=st.integers(1, 7)),
)


@st.composite
def architectures(draw, most_layers):
    mixers = dict(zip("abc", draw(st.lists(_mixer, min_size=1, max_size=3)), strict=False))
    raw = {
        "vocab_size": draw(st.integers(257, 270)),
        "width": draw(st.sampled_from([16, 20, 21])),
        "layers": draw(st.integers(1, most_layers)),
        "pattern": list(mixers),
        "last_mixer": draw(st.sampled_from([None, "a"])),
        "mixers": mixers,
        "dense_layers": draw(st.integers(0, 2)),
        "mlp": draw(_mlp | _moe),
        "moe": draw(_moe | st.none() | _mlp),
        "residual": draw(_residual),
        "tie_embeddings": draw(st.booleans()),
        "norm_eps": draw(st.sampled_from([1e-5, 1e-2])),
    }
    return validate(ModelConfig, raw)
