import hypothesis
import jax
import numpy as np
import torch
import transformers
from hypothesis import strategies as st

from kimijax.data import load_tokenizer
from kimijax.decode.sampling import SamplingParams, sample
from kimijax.decode.text import TextStream

DRAWS = 2000
sampled = jax.jit(sample)


def evenly_drawn(logits, *settings):
    draws = np.linspace(0, 1, DRAWS, dtype=np.float32)
    choice = SamplingParams(*(np.full(DRAWS, value, np.float32) for value in settings), draws)
    return map(np.asarray, sampled(np.tile(logits, (DRAWS, 1)), choice))


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.integers(0, 99),
    st.sampled_from([0.2, 1.0, 3.0]),
    st.sampled_from([0, 1, 5, 99]),
    st.sampled_from([1e-6, 0.5, 0.9, 1.0]),
)
def test_tokens_come_as_often_as_transformers_would_draw_them(seed, temperature, top_k, top_p):
    logits = 2 * np.random.default_rng(seed).standard_normal(30, np.float32)
    tokens, logprobs = evenly_drawn(logits, temperature, top_k, top_p)
    scores = torch.tensor(logits)[None] / temperature
    np.testing.assert_allclose(logprobs, scores.log_softmax(-1)[0].numpy()[tokens], atol=1e-5)
    scores = transformers.TopKLogitsWarper(top_k or 30)(None, scores)
    chances = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    np.testing.assert_allclose(np.bincount(tokens, minlength=30) / DRAWS, chances, atol=2 / DRAWS)
    assert chances[tokens].all()


def test_temperatures_of_zero_and_nearly_zero_take_the_likeliest_token():
    logits = 50 * np.random.default_rng(0).standard_normal(30, np.float32)
    for temperature in 0, 1e-37:
        tokens, logprobs = evenly_drawn(logits, temperature, 0, 1)
        assert set(tokens) == {logits.argmax()} and np.isfinite(logprobs).all()


@hypothesis.given(st.text(max_size=12), st.binary(max_size=12) | st.text().map(str.encode))
def test_streamed_pieces_add_up_to_the_whole_text(prompt, continuation):
    tokenizer = load_tokenizer("bytes")
    stream = TextStream(tokenizer.decode, tokenizer.encode(prompt))
    pieces = [*map(stream.add, continuation), stream.end()]
    assert "".join(pieces) == continuation.decode(errors="replace")


@hypothesis.given(st.text("aé", max_size=12), st.lists(st.text("aé", min_size=1, max_size=4)))
def test_no_part_of_a_stop_text_is_ever_shown(text, stops):
    stream = TextStream(load_tokenizer("bytes").decode, stops=stops)
    shown = "".join([*map(stream.add, text.encode()), stream.end()])
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert (shown, stream.stopped) == (text[: min(found)[1]] if found else text, bool(found))
