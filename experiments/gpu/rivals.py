"""The implementations that `pallas_kernels.doctor` does not time: PyTorch's, and JAX's own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels.autotune.workloads import Arrays, Attention, GroupedMatmul, Workload
from pallas_kernels.doctor import timing
from pallas_kernels.doctor.peers import Call
from pallas_kernels.doctor.timing import Work


def _tensors(workload: Workload, *names: str) -> list[Any]:
    import torch

    arrays = (timing.inputs(workload)[name].view(np.int16) for name in names)
    return [torch.from_numpy(x).cuda().view(torch.bfloat16) for x in arrays]


def _passes(function: Callable[..., Any], *tensors: Any) -> tuple[Work, Work]:
    """Return the forward pass and both passes. The last tensor is the cotangent."""
    import torch

    inputs = [x.requires_grad_() for x in tensors[:-1]]

    def forward(times: int) -> None:
        with torch.no_grad():
            for _ in range(times):
                function(*inputs)
        torch.cuda.synchronize()

    def both(times: int) -> None:
        for _ in range(times):
            torch.autograd.grad(function(*inputs), inputs, tensors[-1])
        torch.cuda.synchronize()

    return forward, both


def torch_cudnn(workload: Attention) -> tuple[Work, Work]:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    def attend(*qkv: Any) -> Any:
        grouped = workload.queries_per_key > 1
        return scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=grouped)

    return _passes(attend, *(x.transpose(1, 2) for x in _tensors(workload, *"qkv", "d_out")))


def torch_grouped_mm(workload: GroupedMatmul) -> tuple[Work, Work]:
    import torch

    ends = torch.tensor(timing.inputs(workload)["group_sizes"]).cumsum(0).int().cuda()
    return _passes(lambda x, w: torch._grouped_mm(x, w, ends), *_tensors(workload, "x", "w", "d_y"))


def jax_cudnn(workload: Attention) -> Call:
    """cuDNN through JAX's public function, with the log-sum-exp. Packing is a dense mask.

    That function wants values as wide as the keys, so narrower ones are padded.
    """

    def forward(inputs: Arrays) -> Arrays:
        q, k, v, ids = workload.positional(inputs)
        v = jax.numpy.pad(v, [(0, 0)] * 3 + [(0, workload.key_dim - workload.value_dim)])
        mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
        out, _ = jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, implementation="cudnn", return_residual=True
        )
        return {"out": out[..., : workload.value_dim]}

    return Call(forward)


def jax_cudnn_offsets(workload: Attention) -> Call:
    """cuDNN's packed layout, which JAX offers only privately, and only from Hopper on."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def arrange(inputs: Arrays) -> Arrays:
        ids = inputs["segment_ids"]
        sizes = [np.unique_counts(row).counts for row in ids]
        lengths = np.full((len(ids), max(map(len, sizes))), -1, np.int32)
        offsets = np.full((len(ids), lengths.shape[1] + 1), -1, np.int32)
        for row, counts in enumerate(sizes):
            lengths[row, : len(counts)] = counts
            offsets[row, : len(counts)] = np.cumsum(counts) - counts
        return inputs | {"lengths": lengths, "offsets": offsets}

    def forward(inputs: Arrays) -> Arrays:
        out, _ = cudnn.dot_product_attention(
            *(inputs[name] for name in "qkv"),
            q_seqlen=inputs["lengths"],
            kv_seqlen=inputs["lengths"],
            q_offsets=inputs["offsets"],
            kv_offsets=inputs["offsets"],
            scale=workload.options()["scale"],
            mask_type=cudnn.MaskType.PADDING_CAUSAL,
            return_residual=True,
        )
        return {"out": out}

    return Call(forward, arrange)


def jax_triton_attention(workload: Attention) -> Call:
    """JAX's example kernel in Pallas Triton, which needs heads of one size and number."""
    from jax.experimental.pallas.ops.gpu.attention import BlockSizes, mha

    blocks = BlockSizes(128, 64, 64, 64, 64, 64)
    options = {"sm_scale": workload.options()["scale"], "causal": True, "block_sizes": blocks}
    return Call(lambda inputs: {"out": mha(*workload.positional(inputs), **options)})


def ragged_dot(workload: GroupedMatmul) -> Call:
    return Call(lambda inputs: {"y": jax.lax.ragged_dot(*workload.positional(inputs))})
