"""The engine against plain loops of full passes, and against itself with one request at a time."""

import itertools

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware import compute
from transformer_jax.inference import guessing, session, shapes
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.engine import Engine
from transformer_jax.inference.requests import Request
from transformer_jax.inference.state import Method

END = 2
GREEDY = DecodeConfig()
logprobs_of = jax.jit(lambda model, *inputs: jax.nn.log_softmax(model(*inputs)))


@pytest.fixture(scope="module")
def model():
    return tiny.model(layers=1, context=64, tie_embeddings=False)


@pytest.fixture
def few_rows(monkeypatch):
    monkeypatch.setitem(compute.PLATFORMS, "cpu", compute.PLATFORMS["cpu"]._replace(decode_rows=8))


def engine_for(model, config=GREEDY, guesser=None):
    return Engine(model, tj.make_mesh(), Method.of(config), guesser)


def outputs(model, requests, guesser=None):
    engine_for(model, requests[0].config, guesser).run(requests)
    return [request.outputs[0] for request in requests]


def plain_loop(model, prompt, count):
    ids, logprobs = np.zeros((1, 64), int), []
    ids[0, : len(prompt)] = prompt
    for position in range(len(prompt), len(prompt) + count):
        row = np.asarray(logprobs_of(model, ids))[0, position - 1]
        ids[0, position] = row.argmax()
        logprobs.append(row.max())
    return ids[0, len(prompt) : len(prompt) + count].tolist(), logprobs


def test_two_engines_share_many_requests_and_a_failure_in_either_reaches_the_caller(model):
    def requests():
        return [Request(tiny.ids(1 + n % 5, seed=n).tolist(), 3, GREEDY) for n in range(130)]

    session.Session().run(model, tj.make_mesh(), shared := requests())
    assert [x.outputs[0].tokens for x in shared] == [x.tokens for x in outputs(model, requests())]
    for index in (0, 1):
        failing = requests()
        failing[index].on_token = lambda token: 1 / 0
        with pytest.raises(ZeroDivisionError):
            session.Session().run(model, tj.make_mesh(), failing)


def test_a_burst_of_short_prompts_does_not_keep_the_cache_size_of_a_long_one(model, monkeypatch):
    limit = 8 * 16 * shapes.token_bytes(model.config)
    monkeypatch.setitem(
        compute.PLATFORMS, "cpu", compute.PLATFORMS["cpu"]._replace(cache_bytes=limit)
    )
    engine = engine_for(model)
    engine.run([Request(tiny.ids(60).tolist(), 2, GREEDY)])
    engine.run([Request([3], 2, GREEDY) for _ in range(8)])
    assert engine._shape[:2] == (8, 16)


def test_a_windows_ring_is_reused_only_as_far_back_as_it_still_reaches(monkeypatch):
    for module in ("kv_cache", "mechanisms.window"):
        monkeypatch.setattr(f"transformer_jax.layers.attention.{module}.SPARE_ENTRIES", 16)
    model = tiny.model(layers=1, context=64, attention="window", window=5, tie_embeddings=False)
    engine, text, read = engine_for(model), tiny.ids(50).tolist(), []
    prefill = engine._prefill
    engine._prefill = lambda unread: (read.append(sum(map(len, unread.values()))), prefill(unread))
    for length in (50, 40, 30):  # Each goes back less than 16 tokens, but not both together.
        engine.run([request := Request(text[:length], 3, GREEDY)])
        logprobs = plain_loop(model, request.prompt, 3)[1]
        np.testing.assert_allclose(request.outputs[0].logprobs, logprobs, atol=1e-4)
    assert [count for count in read if count] == [49, 29]


def test_many_lengths_share_few_slots_and_few_programs(model, few_rows):
    lengths = np.random.default_rng(0).permutation(56) + 1
    requests = [Request(tiny.ids(n, seed=n).tolist(), 1 + n % 7, GREEDY) for n in lengths]
    engine = engine_for(model)
    before = [program._cache_size() for program in engine._programs]
    engine.run(requests)
    assert max(p._cache_size() - n for p, n in zip(engine._programs, before, strict=True)) <= 3
    for request in requests:
        tokens, logprobs = plain_loop(model, request.prompt, request.limit)
        assert request.outputs[0].tokens == tokens
        np.testing.assert_allclose(request.outputs[0].logprobs, logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (tj.LanguageModel, {"attention": "window", "window": 3}),
        (tj.EncoderDecoder, {"positions": "relative"}),
        (tj.RecurrentEncoderDecoder, {"recurrent": "gru"}),
    ],
)
def test_beams_in_reused_slots_equal_those_of_one_batch(kind, settings, few_rows):
    model = tiny.model(kind, layers=1, tie_embeddings=False, **settings)
    lengths = np.array([5, 0, 7, 2, 6, 1, 3, 4, 19, 3]) + 1
    ids, real = tiny.ids(10, 20), np.arange(20) < lengths[:, None]
    options = {"end_tokens": (END, 8), "beams": 2, "no_repeat_ngram_size": 2}
    tokens, counts = map(np.asarray, tj.generate(model, ids, real, max_new_tokens=11, **options))
    config, rows = DecodeConfig(**options), [row[:n] for row, n in zip(ids, lengths, strict=True)]
    requests = [
        Request([0], 11, config, source=row)
        if model.has_encoder
        else Request(list(row), 11, config)
        for row in rows
    ]
    found = [output.tokens for output in outputs(model, requests)]
    assert found == [row[:n].tolist() for row, n in zip(tokens, counts, strict=True)]
    assert len(set(counts)) > 1


def test_the_best_beams_are_those_of_an_exhaustive_search_with_their_logprobs():
    model = tiny.model(vocabulary=4, layers=1, tie_embeddings=False)
    every = np.array([[1, 3, *rest] for rest in itertools.product(range(4), repeat=3)])
    each = np.take_along_axis(np.asarray(logprobs_of(model, every))[:, 1:-1], every[:, 2:, None], 2)
    best = np.argsort(-each.sum(axis=(1, 2)))[:5]
    request = Request([1, 3], 3, DecodeConfig(beams=16, n_best=5))
    outputs(model, [request])
    assert [output.tokens for output in request.outputs] == every[best, 2:].tolist()
    np.testing.assert_allclose([x.logprobs for x in request.outputs], each[best, :, 0], atol=1e-4)


def test_a_sequence_outgrows_its_first_shape_unharmed(model, monkeypatch):
    monkeypatch.setattr("transformer_jax.inference.shapes.USUAL_OUTPUT", 8)
    (found,) = outputs(model, [Request([3, 4], 60, GREEDY)])
    assert found.tokens == plain_loop(model, [3, 4], 60)[0]


def test_each_slot_has_its_own_settings_and_new_values_compile_nothing(model):
    def requests(scale):
        configs = [
            GREEDY,
            DecodeConfig(temperature=scale, top_p=0.9 / scale, seed=1),
            DecodeConfig(temperature=1, top_k=3 * scale, repetition_penalty=scale),
        ]
        return [Request([3, 4], 8, config, number) for number, config in enumerate(configs)]

    alone = [outputs(model, [request])[0].tokens for request in requests(2)]
    outputs(model, requests(1))
    before = engine_for(model)._programs.advance._cache_size()
    assert [output.tokens for output in outputs(model, requests(2))] == alone
    assert engine_for(model)._programs.advance._cache_size() == before
    assert len(set(map(tuple, alone))) == 3


def test_a_listener_hears_each_token_and_can_end_the_output(model):
    heard = []
    stopping = Request([3, 4], 8, GREEDY, on_token=lambda t: heard.append(t) or len(heard) == 3)
    short, whole = outputs(model, [stopping, Request([3, 4], 8, GREEDY)])
    assert heard == short.tokens == whole.tokens[:3]
    assert whole.tokens == plain_loop(model, [3, 4], 8)[0]


def test_a_cancelled_request_frees_its_slot_and_leaves_the_others_alone(model):
    engine, requests = engine_for(model), [Request([3, n], 8, GREEDY) for n in (4, 5)]
    for request in requests:
        engine.submit(request)
    engine.step(2)
    engine.cancel(requests[0])
    assert engine.step() == [requests[1]]
    assert not engine.busy
    assert requests[1].outputs[0].tokens == plain_loop(model, [3, 5], 8)[0]


def test_a_prompt_that_goes_on_from_the_last_is_read_only_from_there(model, monkeypatch):
    engine, first = engine_for(model), Request(tiny.ids(9).tolist(), 5, GREEDY)
    engine.run([first])
    prompt, read = [*first.prompt, *first.outputs[0].tokens[:3], 7, 7, 7], []
    prefill = engine._prefill
    monkeypatch.setattr(engine, "_prefill", lambda unread: prefill(read.append(unread) or unread))
    engine.run([second := Request(prompt, 20, GREEDY)])
    assert sum(len(ids) for unread in read for ids in unread.values()) <= 2
    assert second.outputs[0].tokens == plain_loop(model, prompt, 20)[0]


@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("drafts", [False, True])
def test_guessing_ahead_takes_fewer_steps_to_the_same_output(
    model, drafts, temperature, monkeypatch
):
    monkeypatch.setattr(guessing, "MIN_WEIGHT_BYTES", 0)
    config = DecodeConfig(temperature=temperature, repetition_penalty=1.01, top_k=2)
    guesser = guessing.DraftGuesser(engine_for(model).run) if drafts else guessing.Guesser()
    engine, request, steps = engine_for(model, config, guesser), Request([3, 4], 58, config), []
    monkeypatch.setattr(engine._sizer, "count", steps.append)
    engine.run([request])
    (expected,) = outputs(model, [Request([3, 4], 58, config)])
    assert request.outputs[0].tokens == expected.tokens
    np.testing.assert_allclose(request.outputs[0].logprobs, expected.logprobs, atol=1e-4)
    assert sum(steps) < 50
