import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from transformer_jax.tasks.loss import cross_entropy, token_loss


def test_the_objective_is_smoothed_and_the_reported_loss_is_not():
    logits, targets, weights = tiny.normal(6, 11), tiny.ids(6), np.array([1, 1, 0, 1, 0, 1.0])
    logs = np.log(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))
    exact = np.eye(11)[targets]
    expected = [-(weights @ (p * logs).sum(-1)) for p in (0.9 * exact + 0.1 / 11, exact)]
    np.testing.assert_allclose(cross_entropy(logits, targets, weights, 0.1), [*expected, 4], 1e-5)


def test_the_loss_is_float32_for_narrow_logits():
    loss = cross_entropy(jnp.zeros((1, 1000), jnp.bfloat16), np.zeros(1, int), np.ones(1))
    assert loss.total == pytest.approx(np.log(1000), rel=1e-6)


@pytest.mark.parametrize("target", [-1, 11])
def test_a_target_out_of_range_is_never_clamped(target):
    assert np.isnan(cross_entropy(tiny.normal(1, 11), np.array([target]), np.ones(1)).total)


def objective(hidden, table, most_logits):
    rows, length, _ = hidden.shape
    targets, weights = tiny.ids(rows, length), np.float32(tiny.ids(rows, length, seed=1) > 2)
    loss = token_loss(lambda x: x @ table.T, len(table), hidden, targets, weights, 0.1, most_logits)
    return loss.objective


def test_the_sliced_loss_has_the_whole_ones_value_and_gradient():
    inputs = tiny.normal(3, 7, 8), tiny.normal(11, 8)
    whole, sliced = (jax.value_and_grad(objective, (0, 1))(*inputs, most) for most in (10**6, 80))
    for found, expected in zip(jax.tree.leaves(sliced), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_sliced_loss_never_holds_all_logits():
    gradient = jax.jit(jax.grad(objective, (0, 1)), static_argnums=2)
    compiled = gradient.lower(tiny.normal(4, 512, 8), tiny.normal(5000, 8), 100_000).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (4 * 512 * 5000) / 10
