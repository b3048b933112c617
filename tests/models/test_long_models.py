import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware.compute import Compute

run = jax.jit(lambda model, *inputs: model(*inputs))
extend = jax.jit(lambda model, *inputs: model.extend(*inputs))
SMALL = {"window": 3, "global_tokens": 2, "compression": 3, "kv_heads": 2}


@tj.register_attention
def by_hand(query, key, value, mask):
    scores = query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
    return weights @ value, weights


@pytest.mark.parametrize(
    ("attention", "positions"),
    [
        ("window,full", "alibi"),
        ("longformer,compressed", "relative"),
        ("linear,by_hand", "rotary"),
        ("compressed,window", "rotary"),
    ],
)
def test_the_cache_equals_the_full_pass_with_a_length_for_each_row(attention, positions):
    model, ids = tiny.model(attention=attention, positions=positions, **SMALL), tiny.ids(3, 21)
    expected, cache = run(model, ids), model.empty_cache(3, 1, 16)
    for counts in np.array([[7, 1, 4], [0, 7, 1], [1, 1, 1], [6, 5, 7]]):
        columns = np.asarray(cache.lengths)[:, None] + np.arange(7)
        hidden, cache = extend(model, np.take_along_axis(ids, columns, 1), counts, cache)
        real, rows = np.arange(7) < counts[:, None], np.arange(3)[:, None]
        np.testing.assert_allclose(
            model.logits(hidden)[real], expected[rows, columns][real], atol=2e-4
        )


@pytest.mark.parametrize(("attention", "shape"), [("linear", (4, 5)), ("compressed", (10, 4))])
def test_a_cache_has_the_mechanisms_own_size(attention, shape):
    model = tiny.model(attention=attention, **SMALL)
    cache = jax.eval_shape(lambda: model.empty_cache(1, 1, 30))
    assert jax.tree.leaves(cache.layers[0])[0].shape == (1, 1, 2, *shape)


@pytest.mark.parametrize(
    ("attention", "capacity", "entries"),
    [("window", 30, 30), ("window", 9000, 3 + 512), ("longformer", 9000, 2 + 3 + 512)],
)
def test_a_windows_cache_does_not_grow_with_a_long_sequence(attention, capacity, entries):
    model = tiny.model(attention=attention, **SMALL)
    cache = jax.eval_shape(lambda: model.empty_cache(1, 1, capacity))
    assert cache.layers[0].values.shape == (1, 2, entries, 4)


def test_a_window_reads_a_chunk_without_a_loop_over_its_tokens():
    model = tiny.model(attention="window", positions="none", **SMALL)
    cache = jax.eval_shape(lambda: model.empty_cache(1, 1, 9000))
    program = str(jax.make_jaxpr(model.extend)(tiny.ids(1, 128), np.array([128]), cache))
    assert "scan" not in program and "while" not in program


@pytest.fixture
def small_rings(monkeypatch):
    for module in ("kv_cache", "mechanisms.window"):
        monkeypatch.setattr(f"transformer_jax.layers.attention.{module}.SPARE_ENTRIES", 4)


def test_rings_that_wrap_equal_the_full_pass_also_after_taking_tokens_back(small_rings):
    model, ids = (
        tiny.model(attention="window,longformer", positions="alibi", **SMALL),
        tiny.ids(2, 40),
    )
    expected, cache = run(model, ids), model.empty_cache(2, 1, 32)
    extend = jax.jit(lambda *inputs: model.extend(*inputs))
    for counts in np.array([[9, 2], [1, 9], [9, 0], [7, 9]]):
        columns = np.asarray(cache.lengths)[:, None] + np.arange(9)
        wrong = extend(tiny.ids(2, 9, seed=1), np.array([4, 3]), cache)[1]
        cache = dataclasses.replace(wrong, lengths=cache.lengths)
        hidden, cache = extend(np.take_along_axis(ids, columns, 1), counts, cache)
        real, rows = np.arange(9) < counts[:, None], np.arange(2)[:, None]
        np.testing.assert_allclose(
            model.logits(hidden)[real], expected[rows, columns][real], atol=2e-4
        )


def test_beams_in_a_ring_that_wraps_read_their_own_ancestors(small_rings):
    model, ids = tiny.model(attention="longformer", layers=1, **SMALL), tiny.ids(20, 1, 3)
    cache, beams = model.empty_cache(1, 3, 20), np.zeros((3, 0), np.int32)
    step = jax.jit(
        lambda ids, cache, parents: model.extend(ids, np.ones(1, int), cache.follow(parents))
    )
    for new, parents in zip(ids, tiny.ids(20, 1, 3, seed=1, vocabulary=3), strict=True):
        hidden, cache = step(new, cache, parents)
        beams = np.hstack([beams[parents[0]], new.T])
    np.testing.assert_allclose(model.logits(hidden)[0], run(model, beams)[:, -1], atol=2e-4)


def test_a_registered_function_takes_the_place_of_full_attention():
    ids, segments = tiny.ids(2, 6), np.array([[1, 1, 2, 2, 2, 0], [0] * 6])
    own, full = (
        run(tiny.model(attention=a, kv_heads=2), ids, segments) for a in ("by_hand", "full")
    )
    np.testing.assert_allclose(own[segments > 0], full[segments > 0], atol=1e-4)
    assert np.isfinite(own).all()


def test_layers_that_take_turns_can_be_scanned():
    settings, ids = {"layers": 4, "attention": "window,linear", "window": 2}, tiny.ids(2, 6)
    scanned = tiny.model(compute=Compute(scan=True), **settings)
    np.testing.assert_allclose(run(scanned, ids), run(tiny.model(**settings), ids), atol=1e-4)


def test_a_translator_with_every_mechanism_trains_and_searches(tmp_path, pairs_file):
    changes = {"model.layers": 3, "model.attention": "longformer,linear,compressed"}
    trained = tiny.train("translation", tmp_path, pairs_file, changes | {"decode.beams": 2})
    assert trained.metrics[-1]["loss"] < trained.metrics[0]["loss"] - 0.3


def test_without_residuals_and_norms_a_block_is_its_parts_in_turn():
    block = tj.EncoderBlock(8, 2, residual=False, norm="none", rngs=tj.Rngs(0))
    x = tiny.normal(1, 4, 8)
    np.testing.assert_allclose(block(x), block.feed_forward(block.mixer(x)), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": "windw"}, "Did you mean window"),
        ({"attention": "linear", "positions": "alibi"}, "no scores"),
        ({"attention": "full,window", "layers": 1}, "names more than"),
        ({"residual": False, "zero_outputs": True}, "nothing would pass"),
        ({"recurrent": "gru", "attention": "window"}, "model.alignment"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.ModelConfig(**settings)
