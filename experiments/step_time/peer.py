"""The PyTorch side: transformers' own classes at the presets' shapes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

COMMON = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "intermediate_size": 768,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "topk_group": 1,
    "tie_word_embeddings": False,
    "use_cache": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def deepseek_v3() -> torch.nn.Module:
    experts = {
        "n_routed_experts": 32,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "n_group": 1,
    }
    return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**COMMON, **experts))


def kimi_linear() -> torch.nn.Module:
    config = transformers.KimiLinearConfig(
        **COMMON,
        num_experts=32,
        num_experts_per_token=4,
        num_shared_experts=1,
        num_expert_group=1,
        linear_attn_config={
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "num_heads": 4,
            "head_dim": 64,
            "short_conv_kernel_size": 4,
        },
    )
    return transformers.KimiLinearForCausalLM(config)


def training_step(model: torch.nn.Module, tokens: np.ndarray) -> Callable[[], None]:
    """Forward, backward, gradient clipping and fused AdamW."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    ids = torch.from_numpy(tokens).long()

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def kda_gradient(inputs: Sequence[np.ndarray]) -> Callable[[], object]:
    tensors = [torch.from_numpy(x).requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(
        chunk_kimi_delta_attention(*tensors)[0].square().sum(), tensors
    )
