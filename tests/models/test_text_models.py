import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware.compute import Compute
from transformer_jax.layers import auxiliary

POSITIONS = ["none", "sinusoidal", "learned", "rotary", "rotary+sinusoidal", "alibi", "relative"]
VARIANTS = [
    {"positions": "sinusoidal", "norm": "layer", "norm_place": "post", "attention_bias": True},
    {"positions": "learned", "tie_embeddings": False, "kv_heads": 1},
    {"positions": "rotary", "kv_heads": 2, "qk_norm": True, "gated": True, "head_size": 6},
    {"embedding_skip": True, "value_embeddings": 2, "logit_cap": 2.0, "kv_heads": 2},
]
run = jax.jit(lambda model, *inputs, **options: model(*inputs, **options))
extend = jax.jit(lambda model, *inputs: model.extend(*inputs))


def logits_in_chunks(model, ids, cuts, sources=()):
    cache, found = dataclasses.replace(model.empty_cache(2, 1, 8), sources=sources), []
    for chunk in np.split(ids, cuts, axis=1):
        hidden, cache = extend(model, chunk, np.full(2, chunk.shape[1]), cache)
        found.append(hidden)
    return model.logits(np.hstack(found))


@pytest.mark.parametrize("cross", [False, True])
def test_no_output_of_a_decoder_has_a_gradient_to_a_later_input(cross):
    decoder = tj.Decoder(2, 8, 2, cross=cross, rngs=tj.Rngs(0))
    encoded = tiny.normal(1, 3, 8) if cross else None
    jacobian = jax.jit(jax.jacrev(lambda x: decoder(x[None], encoded=encoded)[0]))
    influence = np.abs(jacobian(tiny.normal(5, 8))).sum(axis=(1, 3))
    assert np.array_equal(influence > 0, np.tri(5, dtype=bool))


def test_every_output_of_an_encoder_has_a_gradient_to_every_input():
    encoder = tj.Encoder(1, 8, 2, rngs=tj.Rngs(0))
    jacobian = jax.jit(jax.jacrev(lambda x: encoder(x[None])[0]))(tiny.normal(5, 8))
    assert (np.abs(jacobian).sum(axis=(1, 3)) > 0).all()


@pytest.mark.parametrize("settings", VARIANTS)
def test_a_language_models_cache_equals_the_full_pass(settings):
    model, ids = tiny.model(**settings), tiny.ids(2, 8)
    np.testing.assert_allclose(logits_in_chunks(model, ids, [3, 4, 7]), run(model, ids), atol=1e-4)


@pytest.mark.parametrize("settings", VARIANTS)
def test_an_encoder_decoders_cache_equals_the_full_pass(settings):
    model, source, ids = tiny.model(tj.EncoderDecoder, **settings), tiny.ids(2, 4), tiny.ids(2, 5)
    ids[:, 0], real = 1, np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    sources = jax.jit(lambda model: model.read_source(source, real > 0))(model)
    found = logits_in_chunks(model, ids, [1, 2, 3, 4], sources)
    np.testing.assert_allclose(found, run(model, source, ids, real), atol=1e-4)


@pytest.mark.parametrize("positions", POSITIONS)
def test_logits_do_not_depend_on_padding_its_side_or_packing(positions):
    model = tiny.model(tj.EncoderDecoder, positions=positions)
    source, target = tiny.ids(1, 3, seed=1), tiny.ids(1, 3, seed=2)
    segments = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 1, 2, 2, 2, 0]])
    own = segments == segments.max(axis=1, keepdims=True)
    sources, targets = tiny.ids(3, 6, seed=3), tiny.ids(3, 6, seed=4)
    sources[own], targets[own] = np.tile(source[0], 3), np.tile(target[0], 3)
    found = run(model, sources, targets, segments, segments)[own]
    np.testing.assert_allclose(found, np.tile(run(model, source, target)[0], (3, 1)), atol=1e-4)


def test_a_row_of_padding_gives_finite_outputs_and_gradients():
    model, ids, real = tiny.model(tj.EncoderDecoder), tiny.ids(2, 4), np.array([[1] * 4, [0] * 4])
    total, gradients = jax.jit(jax.value_and_grad(lambda m: m(ids, ids, real, real).sum()))(model)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((total, gradients)))


def test_a_model_runs_under_vmap_and_pmap():
    model, ids = tiny.model(), tiny.ids(3, 2, 5)
    expected = run(model, ids.reshape(6, 5)).reshape(3, 2, 5, -1)
    np.testing.assert_allclose(jax.jit(jax.vmap(model))(ids), expected, atol=1e-4)
    np.testing.assert_allclose(jax.pmap(model)(ids[:1]), expected[:1], atol=1e-4)


def test_scan_and_remat_change_neither_the_gradient_nor_the_dropout():
    ids = tiny.ids(2, 5)

    def gradient(compute):
        model = tiny.model(tj.EncoderDecoder, compute=compute, dropout=0.2)
        loss = lambda m: jnp.mean(m(ids, ids, dropout_key=jax.random.key(0)) ** 2)  # noqa: E731
        return np.concatenate([x.ravel() for x in jax.tree.leaves(jax.jit(jax.grad(loss))(model))])

    np.testing.assert_allclose(
        gradient(Compute(scan=True, remat=True)), gradient(Compute()), atol=1e-4
    )


def test_a_scan_leaves_out_an_odd_first_layer_and_those_after_its_whole_periods():
    settings = {"layers": 6, "attention": "window,full", "window": 2, "value_embeddings": 2}
    settings |= {"first_norm": False, "window_rotary_base": 5}
    scanned, plain = (
        run(tiny.model(compute=compute, embedding_skip=True, **settings), tiny.ids(2, 5))
        for compute in (Compute(scan=True, remat=True), Compute())
    )
    np.testing.assert_allclose(scanned, plain, atol=1e-4)


def test_a_block_whose_skip_takes_only_the_embedding_ignores_the_block_before_it():
    model, ids = tiny.model(embedding_skip=True), tiny.ids(2, 5)
    model.decoder.blocks[1].skip[...] = jnp.array([0.0, 1.0])
    alone = tiny.model(layers=1)
    alone.embedding, alone.decoder.norm = model.embedding, model.decoder.norm
    alone.decoder.blocks[0] = model.decoder.blocks[1]
    np.testing.assert_allclose(run(model, ids), run(alone, ids), atol=1e-4)


def test_value_embeddings_equal_the_value_projection_that_they_tabulate():
    model, ids = tiny.model(layers=1, value_embeddings=1, kv_heads=2), tiny.ids(2, 5)
    block, table = model.decoder.blocks[0], model.decoder.value_embeddings[0].table
    block.mixer.value_gate[...] = jnp.zeros(2)
    expected = run(model, ids)
    table[...] = block.mixer.value(block.mixer_norm(4 * model.embedding.table[...])) / 4 / 0.5
    block.mixer.value_gate[...], block.mixer.value.kernel[...] = (
        jnp.full(2, 0.5),
        jnp.zeros((8, 16)),
    )
    np.testing.assert_allclose(run(model, ids), expected, atol=1e-4)


def test_a_dropout_of_zero_turns_all_dropout_off():
    ids, key = tiny.ids(2, 5), jax.random.key(0)
    off, on = (tiny.model(dropout=rate, attention_dropout=0.5) for rate in (0.0, 0.1))
    assert np.array_equal(run(off, ids, dropout_key=key), run(off, ids))
    assert not np.allclose(run(on, ids, dropout_key=key), run(on, ids))


@pytest.mark.parametrize("wrong", [-1, tiny.VOCABULARY])
def test_an_id_out_of_range_is_an_error_or_when_traced_nan(wrong):
    model, ids = tiny.model(), np.array([[1, wrong]])
    with pytest.raises(tj.UserError, match=f"id {wrong} is out of range"):
        model(ids)
    assert np.isnan(run(model, ids)[0, 1]).all()


class Balanced(tj.FeedForward):
    def __call__(self, x):
        return super().__call__(x), {"balance": self.up.kernel[...].sum()}


@pytest.mark.parametrize("how", [{}, {"scan": True, "remat": True}, {"remat": "feed_forward"}])
def test_a_stack_reports_the_sum_of_its_blocks_auxiliary_losses(how):
    model = tiny.model(compute=Compute(**how))
    for block in model.decoder.blocks:
        block.feed_forward = Balanced(16, 8, rngs=tj.Rngs(0))

    def balance(model):
        with auxiliary.collect() as losses:
            model(tiny.ids(1, 4))
        return losses["balance"]

    value, gradient = jax.jit(jax.value_and_grad(balance))(model)
    assert value == pytest.approx(2 * np.sum(block.feed_forward.up.kernel[...]).item(), abs=1e-4)
    np.testing.assert_array_equal(gradient.decoder.blocks[0].feed_forward.up.kernel[...], 1)
