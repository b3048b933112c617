import itertools

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import options_for
from transformer_jax.inference.sampling import choose
from transformer_jax.layers.dropout import fold

END = 2
run = jax.jit(lambda model, *inputs: jax.nn.log_softmax(model(*inputs)))


def lists(found):
    return [row[:length].tolist() for row, length in zip(*map(np.asarray, found), strict=True)]


def test_greedy_decoding_equals_a_plain_loop_of_full_passes():
    model, ids = tiny.model(tie_embeddings=False), tiny.ids(3, 9)
    for place in range(3, 9):
        ids[:, place] = run(model, ids)[:, place - 1].argmax(-1)
    assert lists(tj.generate(model, ids[:, :3], max_new_tokens=6)) == ids[:, 3:].tolist()


def test_generation_stops_at_the_end_token():
    model, ids = tiny.model(tie_embeddings=False), tiny.ids(3, 3)
    endless = lists(tj.generate(model, ids, max_new_tokens=6))
    end = endless[0][2]
    expected = [row[: row.index(end) + 1] if end in row else row for row in endless]
    assert lists(tj.generate(model, ids, end_tokens=end, max_new_tokens=6)) == expected


@pytest.mark.parametrize("penalty", [0.0, 0.6, 2.0, -1.0])
@pytest.mark.parametrize("kind", [tj.LanguageModel, tj.EncoderDecoder])
def test_a_wide_beam_finds_what_exhaustive_search_finds(kind, penalty):
    model, inputs = (
        tiny.model(kind, 4, layers=1, tie_embeddings=False),
        tiny.ids(6, 3, vocabulary=4),
    )
    every = np.array(list(itertools.product(range(4), repeat=4)))
    lengths = np.where((every == END).any(1), (every == END).argmax(1) + 1, 4)
    expected = []
    for given in inputs:
        given = np.tile(given, (len(every), 1))
        if kind is tj.LanguageModel:
            scores = run(model, np.hstack([given, every]))[:, 2:-1]
        else:
            scores = run(model, given, np.hstack([np.ones((len(every), 1), int), every[:, :-1]]))
        chosen = np.take_along_axis(np.asarray(scores), every[..., None], -1)[..., 0]
        totals = np.where(np.arange(4) < lengths[:, None], chosen, 0).sum(1)
        best = np.argmax(totals / lengths**penalty)
        expected.append(every[best, : lengths[best]].tolist())
    options = {"beams": 128, "length_penalty": penalty, "max_new_tokens": 4}
    assert lists(tj.generate(model, inputs, start=1, end_tokens=END, **options)) == expected


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary"])
@pytest.mark.parametrize("kind", [tj.LanguageModel, tj.EncoderDecoder])
def test_output_does_not_depend_on_the_batch_or_the_side_of_padding(kind, positions, beams):
    model = tiny.model(kind, layers=1, positions=positions, tie_embeddings=False)
    prompt, ids = tiny.ids(1, 3, seed=5), tiny.ids(3, 6)
    real = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1]])
    ids[0, :3] = ids[1, 3:] = prompt[0]
    options = {"end_tokens": END, "beams": beams, "max_new_tokens": 6}
    alone = lists(tj.generate(model, prompt, **options))
    assert lists(tj.generate(model, ids, real, **options))[:2] == alone * 2


def test_max_length_counts_each_rows_own_prompt():
    real = np.array([[1, 1, 1], [0, 0, 1]])
    assert tj.generate(tiny.model(), tiny.ids(2, 3), real, max_length=5).lengths.tolist() == [2, 4]


def frequencies(**options):
    logits = np.tile(np.log([0.1, 0.5, 0.15, 0.25]), (20_000, 1))
    zeros = np.zeros(20_000, int)
    each = options_for([DecodeConfig(**options)] * 20_000, zeros, zeros, zeros, zeros)
    keys = jax.vmap(fold, (None, 0))(np.zeros(2, np.uint32), np.arange(20_000))
    tokens = jax.jit(choose)(logits, keys, each)
    return np.bincount(tokens, minlength=4) / 20_000


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 5, "top_k": 1}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "top_k": 99}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(options, expected):
    found = frequencies(**options)
    np.testing.assert_allclose(found, np.divide(expected, sum(expected)), atol=0.012)
    assert np.array_equal(found == 0, np.equal(expected, 0))


def test_an_unknown_option_is_an_error():
    with pytest.raises(tj.UserError, match="Did you mean beams"):
        tj.generate(tiny.model(), tiny.ids(1, 3), beam=2)


def test_asking_for_one_method_turns_the_other_off():
    assert DecodeConfig(beams=4).updated(temperature=0.7).beams == 1
    assert DecodeConfig(beams=4).updated(top_p=0.9).temperature == 1
    assert DecodeConfig(temperature=0.8).updated(beams=4).temperature == 0
    with pytest.raises(tj.UserError, match="samples"):
        DecodeConfig().updated(beams=2, temperature=1)
