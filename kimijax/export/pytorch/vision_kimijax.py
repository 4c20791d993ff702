"""MoonViT-3D on the decoder of modeling_kimijax.py. Its inputs are Kimi K2.5's processor's.

An item is an image or a clip: `frames` x `rows` x `columns` patches, in that order.
"""

from dataclasses import field
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers import initialization as init

from .modeling_kimijax import KimijaxConfig, KimijaxForCausalLM


class KimijaxVisionConfig(KimijaxConfig):
    model_type = "kimijax_vision"

    vision_config: dict = field(default_factory=dict)
    image_token_id: int = -1
    video_token_id: int = -2


class Positions(nn.Module):
    """A learned table, resampled to an item's grid, and fixed sinusoids of a clip's frames."""

    def __init__(self, c: SimpleNamespace) -> None:
        super().__init__()
        self.timed = c.time_embedding
        self.weight = nn.Parameter(torch.empty(c.pos_emb_height, c.pos_emb_width, c.hidden_size))

    def forward(self, frames: int, rows: int, columns: int) -> Tensor:
        table, width = self.weight.float().permute(2, 0, 1)[None], self.weight.shape[-1]
        where = F.interpolate(table, (rows, columns), mode="bicubic").flatten(2).mT
        if self.timed and frames > 1:
            channels = torch.arange(0, width, 2, device=table.device)
            angles = torch.arange(frames, device=table.device)[:, None] / 1e4 ** (channels / width)
            where = where + torch.cat([angles.sin(), angles.cos()], 1)[:, None]
        return where.expand(frames, -1, -1).flatten(0, 1)


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    """Apply RoPE, where adjacent channels are the parts of one complex number."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)


class Block(nn.Module):
    def __init__(self, c: SimpleNamespace) -> None:
        super().__init__()
        width, hidden, self.heads = c.hidden_size, c.intermediate_size, c.num_attention_heads
        self.norm0, self.norm1 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.wqkv, self.wo = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.ModuleDict({"fc0": nn.Linear(width, hidden), "fc1": nn.Linear(hidden, width)})

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        q, k, v = self.wqkv(self.norm0(x)).view(1, len(x), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(rotate(q, rotations), rotate(k, rotations), v)
        x = x + self.wo(y[0].transpose(0, 1).flatten(1))
        return x + self.mlp["fc1"](F.gelu(self.mlp["fc0"](self.norm1(x)), approximate="tanh"))


class Tower(nn.Module):
    def __init__(self, c: SimpleNamespace) -> None:
        super().__init__()
        self.theta = c.rope_parameters["rope_theta"]
        self.head_dim = c.hidden_size // c.num_attention_heads
        patches = nn.Conv2d(3, c.hidden_size, c.patch_size)
        blocks = nn.ModuleList(Block(c) for _ in range(c.num_hidden_layers))
        self.patch_embed: Any = nn.ModuleDict({"proj": patches, "pos_emb": Positions(c)})
        self.encoder: Any = nn.ModuleDict(
            {"blocks": blocks, "final_layernorm": nn.LayerNorm(c.hidden_size)}
        )

    def forward(self, pixels: Tensor, frames: int, rows: int, columns: int) -> Tensor:
        """Encode one item, averaged over time and in squares of four: [tokens, 4, width]."""
        x = self.patch_embed.proj(pixels).flatten(1)
        x = x + self.patch_embed.pos_emb(frames, rows, columns).to(x.dtype)
        patch = torch.arange(len(x), device=x.device)
        place = torch.stack([patch % columns, patch // columns % rows], 1)
        channels = torch.arange(0, self.head_dim, 4, device=x.device)
        angles = (place[:, None] / self.theta ** (channels[:, None] / self.head_dim)).flatten(1)
        for block in self.encoder.blocks:
            x = block(x, torch.exp(1j * angles))
        x = self.encoder.final_layernorm(x).view(frames, rows // 2, 2, columns // 2, 2, -1)
        return x.mean(0).transpose(1, 2).reshape(-1, 4, x.shape[-1])


class Projector(nn.Module):
    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.pre_norm = nn.LayerNorm(width)
        self.proj = nn.Sequential(
            nn.Linear(4 * width, 4 * width), nn.GELU(), nn.Linear(4 * width, text_width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.pre_norm(x).flatten(1))


class KimijaxForConditionalGeneration(KimijaxForCausalLM):
    config: KimijaxVisionConfig

    def __init__(self, config: KimijaxVisionConfig) -> None:
        super().__init__(config)
        tower = SimpleNamespace(**config.vision_config)
        self.vision_tower = Tower(tower)
        self.mm_projector = Projector(tower.hidden_size, self.model.embed_tokens.embedding_dim)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Positions):
            init.normal_(module.weight, std=self.config.initializer_range)

    def embed_media(self, pixels: Tensor, grids: Tensor) -> Tensor:
        sizes = grids.prod(1).tolist()
        items = zip(pixels.to(self.dtype).split(sizes), grids.tolist(), strict=True)
        return self.mm_projector(torch.cat([self.vision_tower(x, *grid) for x, grid in items]))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        x = inputs_embeds
        if input_ids is not None:
            is_image = input_ids == self.config.image_token_id
            is_video = input_ids == self.config.video_token_id
            input_ids = input_ids.masked_fill(is_image | is_video, 0)
            x = self.model.embed_tokens(input_ids)
            for places, pixels, grids in (
                (is_image, pixel_values, image_grid_thw),
                (is_video, pixel_values_videos, video_grid_thw),
            ):
                if pixels is not None and grids is not None:
                    x = x.index_put((places,), self.embed_media(pixels, grids).to(x.dtype))
        kwargs |= {"labels": labels, "use_cache": use_cache, "logits_to_keep": logits_to_keep}
        return super().forward(input_ids, attention_mask, position_ids, cache, x, **kwargs)
