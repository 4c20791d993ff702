"""Multi-token prediction (DeepSeek-V3, arXiv 2412.19437, section 2.2), one token further ahead.

An extra layer reads the model's last hidden state and the next token, and predicts the one after:

    h' = Layer(M [RMSNorm(h_t); RMSNorm(Embedding(token_t+1))])
    loss = CrossEntropy(Head(h_t), token_t+1) + weight CrossEntropy(Head(RMSNorm(h')), token_t+2)

It shares the model's embedding and head, and serves only in training. Unlike the paper's, the layer
is always plain attention and an MLP, and `weight` stays constant. Switch it on with
`model.loss: multi_token_prediction`.
"""

import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat, PositiveInt

from kimijax import layers
from kimijax.params import Init, gain, linear


class MultiTokenPredictionConfig(layers.LossConfig):
    kind: str = "multi_token_prediction"
    weight: NonNegativeFloat = 0.3
    heads: PositiveInt = 4
    head_dim: PositiveInt = 16
    hidden: PositiveInt = 192

    grows_with_width = ("heads", "hidden")

    @property
    def sublayers(self) -> tuple[layers.GQAConfig, layers.MLPConfig]:
        attention = layers.GQAConfig(heads=self.heads, head_dim=self.head_dim)
        return attention, layers.MLPConfig(hidden=self.hidden)

    def build(self, width: int, norm_eps: float, init: Init) -> layers.Loss:
        return MultiTokenPrediction(self, width, norm_eps, init)

    def flops_per_token(self, width: int, vocabulary: int, seq_len: int) -> float:
        layer = sum(part.flops_per_token(width, seq_len) for part in self.sublayers)
        return layer + 2 * width * (2 * width + vocabulary)


class MultiTokenPrediction(layers.Loss):
    def __init__(
        self, config: MultiTokenPredictionConfig, width: int, norm_eps: float, init: Init
    ) -> None:
        self.weight, self.norm_eps = config.weight, norm_eps
        self.hidden_norm, self.token_norm = gain(width), gain(width)
        self.join = init.matrix((2 * width, width), "embed _")
        self.mixer, self.ffn = (part.build(width, norm_eps, init) for part in config.sublayers)
        self.mixer_norm, self.ffn_norm, self.final_norm = gain(width), gain(width), gain(width)

    def __call__(
        self, output: layers.Output, targets: jax.Array, weights: jax.Array, table: jax.Array
    ) -> tuple[jax.Array, layers.Stats]:
        context, eps = output.context, self.norm_eps
        hidden = layers.rms_norm(output.hidden, self.hidden_norm, eps)
        token = layers.rms_norm(layers.lookup(table, targets), self.token_norm, eps)
        x = linear(jnp.concatenate([hidden, token.astype(hidden.dtype)], axis=-1), self.join)
        y, _, of_mixer = self.mixer(layers.rms_norm(x, self.mixer_norm, eps), context)
        x += y
        x += self.ffn(layers.rms_norm(x, self.ffn_norm, eps), context)[0]

        ahead = output.at(layers.rms_norm(x, self.final_norm, eps))
        later = (layers.shift(z, 1, context) for z in (targets, weights))
        term = layers.Stat(self.weight * layers.summed_loss(ahead, *later), "loss")
        # QK-Clip looks for a mixer's logits under that mixer's path.
        stats = {"second_token": term, "mixer.max_logit": of_mixer["max_logit"]}
        return layers.summed_loss(output, targets, weights), stats
