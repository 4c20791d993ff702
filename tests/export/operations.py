"""Functions of x [B, T, 6] and integers n [B, T] that together use every rule of translation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import gelu as imported_gelu

import pallas_kernels
from kimijax import layers

MATRIX = np.random.default_rng(0).standard_normal((6, 6)).astype("f")
STACK = np.random.default_rng(1).standard_normal((3, 6, 6)).astype("f")


@jax.custom_vjp
def straight_through(x, levels):
    return jnp.round(x * levels) / levels


straight_through.defvjp(
    lambda x, levels: (straight_through(x, levels), x), lambda x, d: (d * (abs(x) < 1), None)
)


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvp(lambda p, t: (spike(p[0]), t[0] / (1 + p[0] ** 2)))


@jax.custom_vjp
def ramped(x):
    return x


ramped.defvjp(lambda x: (x, None), lambda _, d: (d * jnp.arange(6.0),))


def reused_name(x):
    w = jnp.arange(6.0)
    y = ramped(x + w)
    w = jnp.tanh(y[0, 0])
    return y * w + w


def unary(x, n):
    names = "abs asinh atan ceil cos cosh exp exp2 expm1 floor sign sin sinh square tanh round cbrt"
    inside = "acos asin atanh log1p tan"
    special = jax.scipy.special
    return [
        *(getattr(jnp, name)(x) for name in names.split()),
        *(getattr(jnp, name)(jnp.tanh(x) / 2) for name in inside.split()),
        *(f(abs(x) + 1.5) for f in (jnp.log, jnp.log2, jnp.sqrt, lax.rsqrt, jnp.acosh)),
        *(f(abs(x) + 1.5) for f in (special.digamma, special.gammaln, jnp.reciprocal)),
        *(special.erf(x), special.erfc(x), special.erfinv(jnp.tanh(x) / 2), lax.round(x), -x),
    ]


def activations(x, n):
    names = (
        "celu elu gelu hard_sigmoid hard_tanh leaky_relu log_sigmoid log_softmax mish relu relu6"
    )
    names += " selu sigmoid silu soft_sign softmax softplus squareplus standardize glu"
    return [
        *(getattr(jax.nn, name)(x) for name in names.split()),
        imported_gelu(x, approximate=False),
        jax.nn.softmax(x, 1, where=x > -1),
        jax.nn.logsumexp(x, 1, keepdims=True),
        jax.nn.logsumexp(x, (1, 2), b=x**2),
        jax.nn.one_hot(n, 5),
    ]


def binary(x, n):
    y = x[..., :1]
    return [
        *(
            2 - x,
            2 / (y**2 + 1),
            2**x,
            abs(x) ** y,
            x**-2 * x**3,
            x % 0.7,
            x // 0.7,
            x / x.shape[1],
        ),
        *(jnp.maximum(x, y), jnp.minimum(0.5, x), jnp.clip(x, -1, 1), lax.clamp(-1.0, x, 1.0)),
        *(jnp.atan2(x, y), jnp.logaddexp(x, y), jnp.logaddexp(x, 1), jnp.hypot(x, y)),
        *(jnp.where(y > 0, x, -jnp.inf).max(1).clip(-9), jnp.where(y < x, 1, 2), jnp.isfinite(x)),
        *(jnp.ones_like(x) + 1, lax.select_n(n % 3, n, -n, 2 * n), (x > 0) ^ ~(y >= 0) | (x == y)),
        lax.stop_gradient(x) * x,
        x.astype(jnp.bfloat16).astype(jnp.float32),
        lax.reduce_precision(x, 8, 7),
    ]


def integers(x, n):
    hashed = n.astype(jnp.uint32) * jnp.uint32(2654435761)
    hashed ^= hashed >> 13
    return [
        *(
            n % 3,
            -n % 3,
            n // -2,
            n % (n + 9),
            lax.div(n - 3, 2),
            lax.rem(n - 3, 2),
            n << 2,
            n >> 1,
        ),
        *(hashed % 101, (~hashed - 5) % 89, hashed.astype(jnp.int32) % 83),
        *(lax.shift_right_logical(-n, 20), n.sum(1), n.cumsum(1), n / 2),
        *(
            jnp.bitwise_xor.reduce(hashed, axis=1) % 101,
            jnp.bitwise_or.reduce(n),
            jnp.bitwise_and.reduce(n | 2, 1),
        ),
        *(
            jnp.logical_xor.reduce(x > 0, axis=2),
            lax.population_count(-n),
            lax.population_count(hashed),
        ),
        lax.bitcast_convert_type(x, jnp.int32) >> 23,
    ]


def reductions(x, n):
    return [
        *(x.sum(), x.mean((0, 1)), jnp.mean(x, -1, keepdims=True), x.var(-1), x.max(1), x.min(2)),
        *(x.prod(2), x.argmax(1), x.argmin(2), (x > 0).all(2), (x > 0).any(1), (x > 0).argmax(2)),
        *(x.cumsum(1), jnp.cumprod(x, 2), lax.cummax(x, 1), lax.cummin(x, 1, reverse=True)),
        *(lax.cumsum(x, 1, reverse=True), jnp.linalg.norm(x, axis=-1), jnp.median(x, -1)),
        *(jnp.sort(x, 1), jnp.argsort(n), *lax.sort([n, x[..., 0]], num_keys=2)),
        lax.approx_max_k(lax.stop_gradient(x), 2)[1],
        *lax.top_k(jax.nn.relu(x), 4),
        lax.cumlogsumexp(x, 1),
    ]


def layouts(x, n):
    return [
        *(x.T, x.swapaxes(0, 1), x.reshape(-1, 2, 3), x[:, ::-1], x[:, 1:], x[:, :-1], x[:, -3:]),
        *(x[0], x[:, -1], x[..., None, 1::2], x[:, ::2], x[..., 9], jnp.flip(x), x.ravel()),
        *(*jnp.split(x, [1, 4], 2), *jnp.unstack(x, axis=2), jnp.stack([x, -x], 1)),
        *(
            jnp.concatenate([x, x], 1),
            jnp.tile(x, (1, 2, 1)),
            jnp.repeat(x, 2, 1),
            jnp.roll(x, 2, 1),
        ),
        *(jnp.pad(x, ((0, 0), (2, 0), (0, 1))), jnp.pad(x, ((0, 0), (0, 0), (1, 2)), "edge")),
        lax.pad(x, x.sum(), [(0, 0, 0), (1, 1, 1), (-1, 2, 2)]),
        *(jnp.tril(x, 1), jnp.triu(x @ x.mT), jnp.diagonal(x @ x.mT, 0, 1, 2), jnp.diff(x, axis=1)),
        *(
            jnp.eye(len(x)),
            jnp.broadcast_to(n[:, None], (len(x), 2, x.shape[1])),
            jnp.tri(x.shape[1]),
        ),
        x[:, : min(4, x.shape[1])],
    ]


def indexing(x, n):
    rows, table = jnp.arange(len(x))[:, None], jnp.asarray(MATRIX)
    return [
        *(table[n], table[n - 9], table[n, n % 2], table[:, n], x[rows, n % 7], x[rows, :, n % 6]),
        *(jnp.take_along_axis(x, n[..., None] % 6, 2), jnp.take(table, n, 0, fill_value=7)),
        jax.vmap(lambda row, k: lax.dynamic_slice_in_dim(row, k, 2, 1))(x, n[:, 0]),
        lax.dynamic_slice_in_dim(x, n[0, 0], 3, 2),
        lax.dynamic_update_slice_in_dim(x, -x[..., :2], n[0, 0], 2),
        *(x.at[:, 0].set(1), x.at[..., 1:3].multiply(2), x.at[rows, n].add(x), x.at[0].subtract(1)),
        *(jnp.zeros((4, 6)).at[n].max(x), jnp.zeros((4, 6)).at[n].add(x, mode="clip")),
        *(x[np.int64(0), :, n[0] % 6], x[:, 9], x[:, x.shape[1] - 1]),
        *(jnp.take(n, n[0] - 9, 1), jnp.take(x, n % 6 - 3, 2), jnp.take_along_axis(n, n - 8, 1)),
        *(jnp.take_along_axis(x, n[:1, :, None] % 3, 0), *jnp.divmod(n - 3, 2)),
        jax.ops.segment_sum(x[0], n[0], 4),
        jnp.bincount(n.ravel(), length=5),
        jnp.searchsorted(jnp.array([1, 3, 4]), n),
    ]


def products(x, n):
    square = 0.1 * x.mT @ x + jnp.eye(6)
    return [
        *(x @ MATRIX, x @ MATRIX[0], jnp.einsum("btd,edf->betf", x, STACK), jnp.tensordot(x, x, 3)),
        *(jnp.matmul(x, x.mT, precision="highest"), jnp.einsum("...d,...e", x, x), x[0] @ x.mT),
        jax.scipy.linalg.solve_triangular(square, x.mT, lower=True),
        lax.linalg.triangular_solve(square, x, transpose_a=True, unit_diagonal=True),
        *(jnp.linalg.inv(square), jnp.linalg.solve(square, x.mT)),
        *((x > 0) @ (x < 0).mT, n @ n.T),
        *(jnp.linalg.cholesky(square), abs(jnp.linalg.qr(square)[1]), jnp.linalg.eigvalsh(square)),
        *(jnp.linalg.svdvals(square), (parts := jnp.linalg.svd(square + MATRIX))[0] @ parts[2]),
        jnp.fft.irfft(jnp.fft.rfft(x) * (1 + 2j)),
        abs(jnp.fft.fft(x, axis=1) + 1),
    ]


def windows(x, n):
    numbers = "NWC", "WIO", "NWC"
    return [
        lax.conv_general_dilated(x, STACK[:, :1], [1], [(2, 0)], None, None, numbers, 6),
        lax.conv_general_dilated(x, STACK, [2], [(4, 4)], [2], [2], numbers),
        lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 2), [(0, 0), (2, 0), (0, 0)]),
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID"),
    ]


def loops(x, n):
    def step(state, token):
        return (state := jnp.tanh(state @ MATRIX + token + x[:, 0])), state

    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    last, states = lax.scan(step, x[:, -1], x.swapaxes(0, 1), reverse=True)
    return [
        *(last, states, lax.map(jnp.sin, x), jax.checkpoint(jnp.cos)(x), jax.jit(imported_gelu)(x)),
        lax.fori_loop(0, 3, lambda i, z: z / z.sum(-1, keepdims=True) + i, jnp.exp(x)),
        lax.while_loop(lambda k: k.sum() < 500, lambda k: 2 * k + 1, n),
        jax.vmap(lambda k: lax.while_loop(lambda k: k < 20, lambda k: 2 * k + 1, k))(n[0]),
        *lax.scan(step, x[:, 0], x[:, 7:].swapaxes(0, 1)),
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
        lax.switch(n[0, 0], [jnp.sin, jnp.cos, jnp.tanh], x),
        *lax.associative_scan(combine, (jax.nn.sigmoid(x), x), axis=1),
        lax.associative_scan(jnp.add, x, reverse=True, axis=1),
    ]


def transformations(x, n):
    def inner(w, z):
        return jnp.sum(jax.nn.log_softmax(jax.nn.gelu(jnp.einsum("td,de->te", z, w)))[:, 0])

    return [
        *(straight_through(x, 4.0), spike(x), jax.vmap(jax.nn.softmax, 2)(x)),
        jax.vmap(jax.grad(inner), (None, 0))(jnp.asarray(MATRIX), x),
        x @ jax.random.normal(jax.random.key(0), (6, 4)),
        x @ jnp.linalg.qr(2 * jax.random.normal(jax.random.key(1), (6, 6)))[0],
        reused_name(x),
    ]


def attention(x, n):
    q = x.reshape(*n.shape, 2, 3)
    k, v, attend = jnp.sin(q[:, :, :1]), jnp.cos(q[:, :, 1:]), jax.nn.dot_product_attention
    mask, documents = (n[:, None, :, None] > n[:, None, None]), (n > 5).cumsum(1)
    return [
        attend(q, k, v, is_causal=True, scale=0.3),
        attend(q, k, v, (x @ x.mT)[:, None], mask),  # Some queries see nothing.
        attend(q, q, q, is_causal=True, local_window_size=(2, 0)),
        *pallas_kernels.attention(q, k, v, segment_ids=documents),
        pallas_kernels.attention(q, k, v, 0.4, causal=False)[0],
    ]


def kernels(x, n):
    q, beta, rows = jnp.tanh(x.reshape(*n.shape, 2, 3)) / 2, jax.nn.sigmoid(x[..., :2]), x[0]
    gate = {"a_log": MATRIX[0, :2], "dt_bias": MATRIX[:2, :3]}
    state = jnp.ones((len(x), 2, 3, 3))
    context = layers.Context((n > 5).cumsum(1), n)
    choices = jnp.stack([n[0] % 3, n[0] % 4 - 1], 1)
    return [
        *pallas_kernels.kda(q, q, q, -beta, beta, 0.7, state, (n > 5).cumsum(1), g_min=-0.6),
        *(layers.shift(x, -2, context), layers.shift(n, 1, context)),
        pallas_kernels.kda(q, q, q, q, beta, **gate)[0],
        pallas_kernels.grouped_matmul(rows, STACK, (n[0] % 5 == jnp.arange(3)[:, None]).sum(1)),
        pallas_kernels.routed_mlp(rows, STACK, -STACK, STACK, beta[0], choices, caps=(1.0, 2.0)),
        *pallas_kernels.fused(lambda z, w: (z * w / jnp.max(abs(z)), z.sum()), x, MATRIX[0]),
    ]


GROUPS = (unary, activations, binary, integers, reductions, layouts, indexing, products, windows)
GROUPS += (loops, transformations, attention, kernels)
