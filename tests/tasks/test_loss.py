import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.embedding import OutputLayer
from transformer_jax.tasks.loss import cross_entropy, token_loss
from transformer_jax.tasks.r_drop import r_drop_loss


def test_the_objective_is_smoothed_and_the_reported_loss_is_not():
    logits, targets, weights = tiny.normal(6, 11), tiny.ids(6), np.array([1, 1, 0, 1, 0, 1.0])
    logs = np.log(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))
    exact = np.eye(11)[targets]
    expected = [-(weights @ (p * logs).sum(-1)) for p in (0.9 * exact + 0.1 / 11, exact)]
    loss = cross_entropy(logits, targets, weights, 0.1)
    np.testing.assert_allclose([loss.objective, loss.total, loss.weight], [*expected, 4], 1e-5)


def test_the_loss_is_float32_for_narrow_logits():
    loss = cross_entropy(jnp.zeros((1, 1000), jnp.bfloat16), np.zeros(1, int), np.ones(1))
    assert loss.total == pytest.approx(np.log(1000), rel=1e-6)


@pytest.mark.parametrize("target", [-1, 11])
def test_a_target_out_of_range_is_never_clamped(target):
    assert np.isnan(cross_entropy(tiny.normal(1, 11), np.array([target]), np.ones(1)).total)


def objective(hidden, table, bias, max_logits, compute=DEFAULT, cap=None):
    rows, length, _ = hidden.shape
    targets, weights = tiny.ids(rows, length), np.float32(tiny.ids(rows, length, seed=1) > 2)
    output = OutputLayer(hidden, table, bias, compute, cap)
    return token_loss(output, targets, weights, 0.1, max_logits).objective


@pytest.mark.parametrize("arithmetic", ["cpu", "gpu"])  # A GPU's pads the vocabulary.
def test_the_sliced_loss_has_the_whole_ones_value_and_gradient(arithmetic):
    inputs, compute = (
        (tiny.normal(3, 7, 8), tiny.normal(11, 8), tiny.normal(11)),
        Compute(arithmetic=arithmetic),
    )
    both = jax.jit(jax.value_and_grad(objective, (0, 1, 2)), static_argnums=(3, 4))
    whole, sliced = both(*inputs, 10**6, DEFAULT), both(*inputs, 80, compute)
    for found, expected in zip(jax.tree.leaves(sliced), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert objective(*inputs, 80, compute) == pytest.approx(float(whole[0]), abs=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.03)])
def test_the_sliced_loss_of_capped_logits_has_the_plain_formulas_value_and_gradient(dtype, error):
    inputs = tiny.normal(3, 7, 8), tiny.normal(11, 8) / 2 + 0.5, tiny.normal(11)

    def plain(hidden, table, bias):
        logits = 3 * jnp.tanh((hidden @ table.T + bias) / 3)
        weights = np.float32(tiny.ids(3, 7, seed=1) > 2)
        return cross_entropy(logits, tiny.ids(3, 7), weights, 0.1).objective

    def sliced(*inputs):
        return objective(*inputs, 80, Compute(dtype, arithmetic="gpu"), 3.0)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (sliced, plain))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) < error * np.linalg.norm(b)
    assert jax.jit(sliced)(*inputs) == pytest.approx(float(expected[0]), rel=error)


def test_logits_far_from_zero_keep_their_differences_in_bfloat16():
    hidden, table = tiny.normal(4, 64, 8) + 2, tiny.normal(11, 8) / 4 - 8  # logits around -128
    narrow = Compute(jnp.bfloat16, arithmetic="gpu")
    exact, found = (jax.grad(objective, 1)(hidden, table, None, None, c) for c in (DEFAULT, narrow))
    assert np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)


def test_the_sliced_loss_never_holds_all_logits():
    gradient = jax.jit(jax.grad(objective, (0, 1)), static_argnums=3)
    compiled = gradient.lower(tiny.normal(4, 512, 8), tiny.normal(5000, 8), None, 100_000).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (4 * 512 * 5000) / 10


def test_r_drop_adds_the_symmetric_divergence_of_two_passes():
    logits, targets = (tiny.normal(2, 3, 5), tiny.normal(2, 3, 5, seed=1)), tiny.ids(2, 3) % 5
    weights = np.array([[1, 1, 0], [1, 0, 0]], np.float32)
    p, q = (scipy.special.softmax(x, axis=-1) for x in logits)
    entropies = [-np.log(np.take_along_axis(x, targets[..., None], -1))[..., 0] for x in (p, q)]
    divergence = (scipy.special.rel_entr(p, q) + scipy.special.rel_entr(q, p)).sum(axis=-1) / 2
    loss = r_drop_loss(logits, targets, weights, 0.0, 3.0)
    total = (weights * (entropies[0] + entropies[1]) / 2).sum()
    assert (loss.total, loss.weight) == pytest.approx((total, 3), rel=1e-5)
    assert loss.objective == pytest.approx(total + 3 * (weights * divergence).sum(), rel=1e-5)


def test_r_drop_changes_training_and_not_validation(pairs_file):
    settings = tiny.settings_for("translation") | {"data.train": pairs_file, "model.dropout": 0.3}
    experiment = tj.prepare(
        "translation", settings | {"model.r_drop": 1, "train.label_smoothing": 0}
    )
    model = tiny.model(tj.EncoderDecoder, experiment.tokenizer.size, layers=1, dropout=0.3)
    batch, loss = next(experiment.batches()), jax.jit(experiment.loss)
    training, validation = loss(model, batch, np.zeros(2, "uint32")), loss(model, batch)
    assert training.objective > 1.01 * training.total
    assert validation.objective == validation.total
