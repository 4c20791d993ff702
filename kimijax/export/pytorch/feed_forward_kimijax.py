"""Dense feed-forwards and mixtures of experts, for modeling_kimijax.py."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common_kimijax import RMSNorm, linear


class Projection(nn.Linear):
    """compressed-tensors unpacks MXFP4 to bfloat16, whatever the model's dtype."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class MLP(nn.Module):
    def __init__(self, width: int, eps: float, settings: SimpleNamespace, copies: int = 1) -> None:
        super().__init__()
        self.settings = settings
        hidden = copies * settings.hidden
        self.gate_proj, self.up_proj = Projection(width, hidden), Projection(width, hidden)
        self.down_proj = Projection(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.glu(self.gate_proj(x), self.up_proj(x)))

    def glu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


class SiTUMLP(MLP):
    """SwiGLU with both of its linear factors softly capped (arXiv 2607.24653, equation 12)."""

    def glu(self, gate: Tensor, up: Tensor) -> Tensor:
        s, a, u = self.settings, gate.float(), up.float()
        y = s.gate_cap * (a / s.gate_cap).tanh() * a.sigmoid() * s.up_cap * (u / s.up_cap).tanh()
        return y.to(up.dtype)


class Router(nn.Module):
    """Sigmoid scores (arXiv 2412.19437). The bias steers the choice but not the weights."""

    def __init__(self, width: int, settings: SimpleNamespace) -> None:
        super().__init__()
        self.settings = settings
        self.weight = nn.Parameter(torch.empty(settings.experts, width))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(settings.experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits [N, experts], then the weights and the choices [N, top_k]."""
        s = self.settings
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight.float())
        biased = logits.detach().sigmoid() + self.e_score_correction_bias
        if s.groups > 1:
            grouped = biased.unflatten(-1, (s.groups, -1))
            merit = grouped.topk(2).values.sum(-1)
            kept = F.one_hot(merit.topk(s.top_groups).indices, s.groups).any(-2)
            biased = grouped.masked_fill(~kept[..., None], -math.inf).flatten(1)
        choices = biased.topk(s.top_k).indices
        weights = logits.sigmoid().gather(1, choices)
        total = weights.sum(-1, keepdim=True) + 1e-20 if s.normalize else 1
        return logits, s.scale * weights / total, choices


class MoE(nn.Module):
    mlp: type[MLP] = MLP

    def __init__(self, width: int, eps: float, settings: SimpleNamespace) -> None:
        super().__init__()
        s, inner = settings, self.expert_width(width, settings)
        self.gate = Router(width, s)
        self.experts = nn.ModuleList(self.mlp(inner, eps, s) for _ in range(s.experts))
        self.shared_experts = self.mlp(width, eps, s, s.shared) if s.shared else None

    def expert_width(self, width: int, settings: SimpleNamespace) -> int:
        return width

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        _, weights, choices = self.gate(tokens)
        if (s := self.gate.settings).top_k > 1 or s.normalize:
            y = self.routed(tokens, weights, choices)
        else:  # The norm of a latent would cancel a lone score, so the score comes after it.
            y = self.routed(tokens, torch.full_like(weights, s.scale), choices) * weights / s.scale
        y = y.to(x.dtype).view_as(x)
        return y if self.shared_experts is None else y + self.shared_experts(x)

    def routed(self, tokens: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        order = choices.flatten().argsort()
        loads = choices.flatten().bincount(minlength=len(self.experts)).tolist()
        groups = tokens[order // choices.shape[1]].split(loads)
        # In training an idle expert still runs, since data parallelism expects every gradient.
        pairs = zip(self.experts, groups, strict=True)
        rows = torch.cat([expert(group) for expert, group in pairs if len(group) or self.training])
        return (rows[order.argsort()].unflatten(0, choices.shape) * weights[..., None]).sum(1)


class LatentMoE(MoE):
    """The routed experts work in fewer channels (arXiv 2607.24653, equation 11)."""

    def __init__(self, width: int, eps: float, settings: SimpleNamespace) -> None:
        super().__init__(width, eps, settings)
        self.routed_expert_down_proj = linear(width, settings.latent)
        self.routed_expert_norm = RMSNorm(settings.latent, eps)
        self.routed_expert_up_proj = linear(settings.latent, width)

    def expert_width(self, width: int, settings: SimpleNamespace) -> int:
        return settings.latent

    def routed(self, tokens: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        y = super().routed(self.routed_expert_down_proj(tokens), weights, choices)
        return self.routed_expert_up_proj(self.routed_expert_norm(y).to(tokens.dtype))


class SiTUMoE(MoE):
    mlp = SiTUMLP


class StableLatentMoE(LatentMoE):
    mlp = SiTUMLP


FEED_FORWARDS = {
    "mlp": MLP,
    "situ_mlp": SiTUMLP,
    "moe": MoE,
    "quantile_moe": MoE,  # it differs only in how training moved the bias
    "situ_moe": SiTUMoE,
    "latent_moe": LatentMoE,
    "stable_latent_moe": StableLatentMoE,
}
