"""The checks of mixers, feed-forwards, embeddings, norms and heads."""

from typing import Any

from kimijax import layers, params
from kimijax.config.base import Component
from kimijax.layers import Activations, Context, Mixer, Stats
from kimijax.layers.base import TokenWise, takes_cache
from kimijax.params import Init, Role
from kimijax.testing.assertions import warn
from kimijax.testing.decoding import check_decoding
from kimijax.testing.models import check_scan, small_model
from kimijax.testing.sequences import check_sequences, reads_other_tokens
from kimijax.testing.stacked import Stacked, stacked
from kimijax.testing.subject import NORM_EPS, VOCABULARY, Inputs, sizes, splittable


def check_mixer(config: layers.MixerConfig, width: int = 32, length: int = 37) -> None:
    """A token mixer must keep its input's shape, be causal and keep packed documents apart.

    So must what it shares. It must have finite gradients and well-formed stats, and work in
    bfloat16 and in a scan. If it has an `init_cache`, decoding must give what a whole pass gives.
    """
    mixer, inputs = config.build(*sizes(width)), Inputs.random(width, splittable(length))
    subject = _check_in_stack("The mixer", config, mixer, inputs)
    if type(mixer).init_cache is Mixer.init_cache:
        warn("The mixer has no init_cache, so it can train but not decode.")
    else:
        check_decoding(subject, width, length)


def check_feed_forward(config: layers.FeedForwardConfig, width: int = 32, length: int = 37) -> None:
    """A feed-forward makes a mixer's promises. It needs a cache only if it reads other tokens."""
    layer, inputs = config.build(*sizes(width)), Inputs.random(width, splittable(length))
    _check_it_decodes(_check_in_stack("The feed-forward", config, layer, inputs), inputs)


def check_embedding(config: layers.EmbeddingConfig, width: int = 32, length: int = 37) -> None:
    """An embedding makes a feed-forward's promises, and turns the table's rows into the width."""
    layer = config.build(*sizes(width)) or _Unchanged()
    inputs = Inputs.random(config.table_width(width), splittable(length))
    subject = Stacked("The embedding", layer, width)
    check_sequences(subject.name, subject, inputs)
    _check_it_decodes(subject, inputs)


def check_norm(config: layers.NormConfig, width: int = 32, length: int = 37) -> None:
    """A norm makes a feed-forward's promises, and must work on each token alone."""
    layer = _Normed(config.build(*sizes(width)), width)
    inputs = Inputs.random(width, splittable(length))
    _check_alone(_check_in_stack("The norm", config, layer, inputs), inputs)


def check_head(config: layers.HeadConfig, width: int = 32, length: int = 37) -> None:
    """A head must give a logit for each word of the vocabulary, from each token alone."""
    _, _, init = arguments = sizes(width)
    subject = Stacked("The head", _Headed(config.build(*arguments), width, init), VOCABULARY)
    inputs = Inputs.random(width, splittable(length))
    _check_alone(subject, inputs)
    check_sequences(subject.name, subject, inputs)


def _check_in_stack(name: str, config: Component, layer: Any, inputs: Inputs) -> Stacked:
    subject = stacked(name, layer, width := inputs.x.shape[-1], inputs)
    check_sequences(name, subject, inputs)
    if subject.count > 1:
        check_scan(name, small_model(config, width), inputs)
    return subject


def _check_it_decodes(subject: Stacked, inputs: Inputs) -> None:
    _, length, width = inputs.x.shape
    if takes_cache(subject.layer):
        check_decoding(subject, width, length, subject.name)
    elif reads_other_tokens(subject.name, subject, inputs):
        warn(
            f"{subject.name} reads other tokens and has no init_cache, so it can train but not "
            "decode. Give it one, and take and return a cache as a mixer does."
        )


def _check_alone(subject: Stacked, inputs: Inputs) -> None:
    if reads_other_tokens(subject.name, subject, inputs):
        raise AssertionError(
            f"{subject.name} reads other tokens, but must work on each alone. Reduce over the "
            "last axis only."
        )


class _Unchanged(TokenWise):
    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        return x, {}


class _Normed(TokenWise):
    def __init__(self, norm: layers.Norm | None, width: int) -> None:
        self.norm = norm
        self.gain = params.gain(width)

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        if self.norm is None:
            return layers.rms_norm(x, self.gain, NORM_EPS), {}
        return self.norm(x, self.gain[...], context)


class _Headed(TokenWise):
    def __init__(self, head: layers.Head | None, width: int, init: Init) -> None:
        self.head = head
        self.matrix = init.normal((width, VOCABULARY), Role("head", "embed _"))

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        return layers.Output(x, self.matrix[...].astype(x.dtype), {}, self.head).logits, {}
