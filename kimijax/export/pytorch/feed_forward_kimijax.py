"""Dense feed-forwards and mixtures of experts, for modeling_kimijax.py."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common_kimijax import RMSNorm, linear


class Projection(nn.Linear):
    """A linear layer that casts its weight, as compressed-tensors unpacks MXFP4 to bfloat16."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


def glu(gate: Tensor, up: Tensor, caps: tuple[float, float] | None) -> Tensor:
    """SwiGLU or, given the caps c, SiTU-GLU (arXiv 2607.24653, equation 12):

    SwiGLU(a, u)   = a sigmoid(a) u
    SiTU-GLU(a, u) = c_a tanh(a / c_a) sigmoid(a) c_u tanh(u / c_u)
    """
    if caps is None:
        return F.silu(gate) * up
    a, u = gate.float(), up.float()
    y = caps[0] * (a / caps[0]).tanh() * a.sigmoid() * caps[1] * (u / caps[1]).tanh()
    return y.to(up.dtype)


def grouped_matmul(x: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
    """Multiply each run of rows by its own matrix. Rows past the last run give 0."""
    *groups, rest = x.tensor_split(sizes.cumsum(0).tolist())
    y = torch.cat([group @ w for group, w in zip(groups, matrices.unbind(), strict=True)])
    return F.pad(y, (0, 0, 0, len(rest))).to(x.dtype)


def routed_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    weights: Tensor,
    choices: Tensor,
    caps: tuple[float, float] | None,
) -> Tensor:
    """Sum each token's chosen experts by their weights. A choice that names none adds nothing."""
    experts = choices.flatten().where(choices.flatten() >= 0, len(gate))
    order, sizes = experts.argsort(), experts.bincount(minlength=len(gate))[: len(gate)]
    rows = x[order // choices.shape[1]]
    hidden = glu(grouped_matmul(rows, gate, sizes), grouped_matmul(rows, up, sizes), caps)
    y = grouped_matmul(hidden, down, sizes)
    return (y[order.argsort()].unflatten(0, choices.shape) * weights[..., None]).sum(1)


class MLP(nn.Module):
    """A gated linear unit, y = W_down(GLU(W_gate x, W_up x))."""

    def __init__(self, width: int, eps: float, settings: SimpleNamespace, copies: int = 1) -> None:
        super().__init__()
        self.settings, hidden = settings, copies * settings.hidden
        self.gate_proj, self.up_proj = Projection(width, hidden), Projection(width, hidden)
        self.down_proj = Projection(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        s = self.settings
        caps = (s.gate_cap, s.up_cap) if hasattr(s, "gate_cap") else None
        return self.down_proj(glu(self.gate_proj(x), self.up_proj(x), caps))


class Router(nn.Module):
    """Sigmoid routing (arXiv 2412.19437), whose bias steers the choice but not the weights."""

    def __init__(self, width: int, settings: SimpleNamespace) -> None:
        super().__init__()
        self.settings = settings
        self.weight = nn.Parameter(torch.empty(settings.experts, width))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(settings.experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits [N, experts], and the weights and the choices [N, top_k]."""
        s = self.settings
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight.float())
        biased = logits.detach().sigmoid() + self.e_score_correction_bias
        if s.groups > 1:
            grouped = biased.unflatten(-1, (s.groups, -1))
            group_scores = grouped.topk(2).values.sum(-1)
            kept = F.one_hot(group_scores.topk(s.top_groups).indices, s.groups).any(-2)
            biased = grouped.masked_fill(~kept[..., None], -math.inf).flatten(1)
        choices = biased.topk(s.top_k).indices
        weights = logits.sigmoid().gather(1, choices)
        total = weights.sum(-1, keepdim=True) + 1e-20 if s.normalize else 1
        return logits, s.scale * weights / total, choices


class MoE(nn.Module):
    """A mixture of experts, with s = sigmoid(W_router x) and chosen = TopK(s + bias):

        y = Shared(x) + scale * sum over chosen e of s_e / sum(s_chosen) * Expert_e(x)

    With a `latent` width, the routed sum is W_up RMSNorm(sum of experts of W_down x) instead
    (arXiv 2607.24653, equation 11).
    """

    def __init__(self, width: int, eps: float, settings: SimpleNamespace) -> None:
        super().__init__()
        s, self.latent = settings, getattr(settings, "latent", None)
        self.gate = Router(width, s)
        self.experts = nn.ModuleList(MLP(self.latent or width, eps, s) for _ in range(s.experts))
        self.shared_experts = MLP(width, eps, s, s.shared) if s.shared else None
        if self.latent:
            self.routed_expert_down_proj = linear(width, self.latent)
            self.routed_expert_norm = RMSNorm(self.latent, eps)
            self.routed_expert_up_proj = linear(self.latent, width)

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
        x = self.routed_expert_down_proj(tokens) if self.latent else tokens
        order = choices.flatten().argsort()
        loads = choices.flatten().bincount(minlength=len(self.experts)).tolist()
        pairs = zip(self.experts, x[order // choices.shape[1]].split(loads), strict=True)
        # In training an idle expert still runs, since data parallelism expects every gradient.
        y = torch.cat([expert(group) for expert, group in pairs if len(group) or self.training])
        y = (y[order.argsort()].unflatten(0, choices.shape) * weights[..., None]).sum(1)
        if self.latent:
            y = self.routed_expert_up_proj(self.routed_expert_norm(y).to(tokens.dtype))
        return y


# Kinds of mixture that differ in how training moved the bias compute the same here.
MIXTURES = ("moe", "situ_moe", "latent_moe", "quantile_moe", "stable_latent_moe")
FEED_FORWARDS = {"mlp": MLP, "situ_mlp": MLP} | dict.fromkeys(MIXTURES, MoE)
