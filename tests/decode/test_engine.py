"""Whatever the engine does with its slots and caches, it computes the plain forward pass."""

import dataclasses
import functools
import re

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from kimijax import params
from kimijax.config.mesh import MeshConfig
from kimijax.decode import Engine, Request
from kimijax.errors import UserError
from kimijax.models import cache_size
from kimijax.train import load_run_config
from tests.decode.conftest import MODELS, assert_as_forward, named_model, prompt, random_model

# Not a multiple of attention's blocks of 64, so that the last of those overlaps.
engine_for = functools.partial(Engine, max_length=96, slots=3, chunk=16)


def mixed_requests():
    lengths = 1, 2, 16, 17, 33, 50, 80
    return [Request(prompt(n), 3 + n % 7, temperature=n % 3 / 2, seed=n) for n in lengths]


@pytest.mark.parametrize("name", ["everything", pytest.param("stacked", marks=pytest.mark.slow)])
def test_more_requests_than_slots_match_the_forward_pass(name):
    model = named_model(name)
    for completion in engine_for(model).generate(mixed_requests()):
        assert (completion.finish, len(completion.tokens)) == (
            "length",
            completion.request.max_tokens,
        )
        assert_as_forward(model, completion)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(model):
    together = engine_for(model).generate(mixed_requests())
    for completion in together:
        assert engine_for(model).generate([completion.request])[0].tokens == completion.tokens
    unseeded = engine_for(model).generate([Request(prompt(5), 12)] * 2)
    assert unseeded[0].tokens != unseeded[1].tokens


def test_new_lengths_and_settings_compile_nothing(model):
    engine = engine_for(model)
    engine.generate(mixed_requests() * 2)
    engine.generate([Request(prompt(3), 2)])
    with jax.no_tracing():
        engine.generate([Request(prompt(n, 1), n % 5 + 1, 0.7, n, 0.9) for n in range(1, 90, 7)])


def test_after_a_warm_up_no_batch_size_compiles():
    engine = engine_for(named_model("attention"), slots=5)
    engine.warm_up()
    with jax.no_tracing():
        engine.generate([Request(prompt(n), n) for n in range(1, 6)])


def test_a_completion_ends_at_a_stop_token_or_at_the_limit(model):
    engine = engine_for(model)
    [free] = engine.generate([Request(prompt(85), temperature=0)])
    assert (len(free.tokens), free.finish) == (11, "length")
    [stopped] = engine.generate([dataclasses.replace(free.request, stop=[free.tokens[4]])])
    assert stopped.finish == "stop"
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[4]) + 1]


def test_a_long_prompt_does_not_hold_up_a_short_one(model):
    engine = engine_for(model)
    long, short = engine.submit(Request(prompt(90), 1)), engine.submit(Request(prompt(2), 3))
    assert [engine.step() for _ in range(3)] == [[short]] * 3
    assert short.finish and not long.tokens


@pytest.mark.parametrize(("name", "anywhere"), [("everything", False), ("attention", True)])
def test_prefixes_are_reused_up_to_the_last_snapshot(name, anywhere):
    model, shared = named_model(name), prompt(40)
    engine = engine_for(model)

    def cached(tokens):
        [completion] = engine.generate([Request(tokens, 5, seed=0)])
        assert_as_forward(model, completion)
        return completion.cached

    [first] = engine.generate([Request(shared, 30, seed=1)])
    assert first.cached == 0
    assert cached(shared) == 39
    assert cached(shared[:37] + prompt(9)) == 32
    assert cached(shared + first.tokens + prompt(9)) == 69  # the next turn of a dialogue
    assert cached(shared + first.tokens[:20] + prompt(3)) == (48 if anywhere else 39)
    assert cached(shared[1:]) == 0


def test_a_group_that_arrives_together_reads_its_prompt_once(model):
    group = engine_for(model).generate([Request(prompt(70), 4, seed=seed) for seed in range(3)])
    assert sum(69 - completion.cached for completion in group) == 69
    for completion in group:
        assert_as_forward(model, completion)


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.sampled_from([0, 10_000, 40_000, 2**20]),
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(1, 60), st.integers(0, 9), st.integers(0, 4)),
        min_size=1,
        max_size=8,
    ),
)
def test_any_traffic_under_any_prefix_limit(limit, arrivals):
    model, completions = named_model("everything"), []
    engine = engine_for(model, prefix_bytes=limit)
    for number, (text, shared, own, pause) in enumerate(arrivals):
        tokens = prompt(60, text)[:shared] + prompt(own, number)
        completions.append(engine.submit(Request(tokens, 20, seed=number)))
        for _ in range(pause**2):
            engine.step()
        if own == 9:
            engine.cancel(completions[-1])
    while engine.busy:
        engine.step()
        held = [(block.histories, block.states) for block in engine.prefix_cache.blocks]
        assert sum(x.nbytes for x in jax.tree.leaves(held)) == engine.prefix_cache.bytes <= limit
    for completion in completions:
        assert completion.finish == "cancelled" or len(completion.tokens) == 20
        if completion.tokens:
            assert_as_forward(model, completion)


def test_new_weights_leave_nothing_of_the_old(model):
    engine, newer = engine_for(model), named_model("everything", 1)
    engine.generate([Request(prompt(40), 2)])
    running = engine.submit(Request(prompt(20), 9, temperature=0))
    while len(running.tokens) < 4:
        engine.step()
    engine.set_model(newer)
    [again] = engine.generate([Request(prompt(40), 9)])
    assert again.cached == 0
    assert_as_forward(newer, again)
    rest = Request(prompt(20) + running.tokens[:4], temperature=0)
    tail = {"tokens": running.tokens[4:], "logprobs": running.logprobs[4:]}
    assert_as_forward(newer, dataclasses.replace(running, request=rest, **tail))
    with pytest.raises(UserError, match="Engine"):
        engine.set_model(named_model("attention"))


def test_a_request_that_goes_wrong_harms_no_other():
    sound = named_model("attention")
    table = params.arrays(sound)["embedding"]
    model = params.with_arrays(sound, {"embedding": table.at[260].set(np.nan)})
    requests = {
        "logits": Request([*prompt(30), 260, 1]),
        "prompt.*eos": Request([]),
        "96.*max_length": Request(prompt(96)),
        r"max_tokens\D*6": Request(prompt(90), 7),
        "263": Request([263]),
        "-1": Request([5, -1]),
        "prompt.*tokenizer": Request("text"),
        "max_tokens.*0": Request([1], 0),
        "temperature.*nan": Request([1], temperature=np.nan),
        "top_p.*0": Request([1], top_p=0),
        "stop.*7": Request([1], stop=7),
    }
    *bad, good = engine_for(model, slots=1).generate([*requests.values(), Request(prompt(5), 4)])
    for named, completion in zip(requests, bad, strict=True):
        assert completion.finish == "error" and re.search(named, completion.error)
    assert_as_forward(sound, good)


def test_a_cache_that_will_not_fit_is_refused_before_it_is_made():
    with pytest.raises(UserError, match=r"87,960\.9 GB.*slots"):
        Engine(named_model("attention"), max_length=2**30, slots=1024)


def test_a_request_gets_only_allowed_tokens_and_the_models_own_logprobs():
    model = named_model("attention")
    ids = np.arange(model.config.vocabulary)

    def constrained(allowed, temperature=1.0):
        return Request(prompt(5), 6, temperature, allowed=allowed)

    requests = [
        free := Request(prompt(9), 6, seed=1),
        constrained(lambda tokens: ids % 7 == len(tokens)),
        constrained(lambda tokens: ids == 3 + len(tokens), temperature=1e-3),
        constrained(lambda tokens: ids < 2 - len(tokens)),
        constrained(lambda tokens: 1 / 0),
    ]
    beside, some, one, none, broken = engine_for(model).generate(requests)
    assert [token % 7 for token in some.tokens] == [*range(6)] and one.tokens == [*range(3, 9)]
    assert_as_forward(model, some)
    assert beside.tokens == engine_for(model).generate([free])[0].tokens
    assert (none.finish, len(none.tokens), broken.error) == ("error", 2, "division by zero")


def test_a_request_keeps_the_prompt_that_it_was_given(model):
    engine, tokens = engine_for(model), prompt(9)
    first = engine.submit(Request(tokens, 4, temperature=0))
    tokens += prompt(5)
    [second] = engine.generate([Request(jax.numpy.array(prompt(9)), 4, temperature=0)])
    assert first.tokens == second.tokens
    assert "Request(tokens)" in engine.generate([tokens])[0].error
    with pytest.raises(UserError, match=r"kimijax\.load"):
        Engine("runs/tiny")


def test_a_stream_that_is_closed_frees_its_slot(model):
    engine = engine_for(model)
    stream = engine.stream(Request(prompt(5)))
    completion = next(stream)
    stream.close()
    assert (len(completion.tokens), completion.finish, engine.busy) == (1, "cancelled", False)


def test_kimi_linears_cache_has_its_published_size():
    size = cache_size(load_run_config("kimi-linear").model)
    assert size.per_token == 7 * 576 * 2
    assert size.fixed == 20 * (524_288 * 4 + 3 * 3 * 4096 * 2)


@pytest.mark.slow
def test_bfloat16_stays_near_its_own_forward_pass():
    model = random_model(MODELS["everything"] | {"dtype": "bfloat16", "moe": None})
    [completion] = engine_for(model).generate([Request(prompt(40), 20, seed=0)])
    logits = model(np.array([prompt(40) + completion.tokens])).logits[0, 39:-1]
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(20), completion.tokens]
    assert np.abs(expected - completion.logprobs).mean() < 0.05


@pytest.mark.slow
@pytest.mark.four_devices
def test_on_meshes(model):
    for sizes in {"expert": 2, "tensor": 2}, {"data": 2, "fsdp": 2}:
        split = random_model(MODELS["everything"], mesh=MeshConfig(**sizes).build())
        engine = engine_for(split, slots=4)
        completions = engine.generate(mixed_requests() + mixed_requests()[::-1])
        assert completions[-4].cached == 16
        for completion in completions:
            assert_as_forward(model, completion)
    with pytest.raises(UserError, match=r"mesh\.context"):
        engine_for(random_model(MODELS["attention"], mesh=MeshConfig(context=2).build()))
