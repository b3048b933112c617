import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.tiny import normal
from transformer_jax.hardware.compute import Compute


def numpy_attention(query, key, value, mask=None):
    scores = query.astype(float) @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1])
    powers = np.exp(scores) * (1 if mask is None else mask)
    weights = powers / powers.sum(-1, keepdims=True)
    return weights @ value, weights


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
@pytest.mark.parametrize("mask_type", [bool, int, float])
def test_attention_equals_numpy(batch, mask_type):
    query, key, value = normal(*batch, 4, 8), normal(*batch, 5, 8, seed=1), normal(*batch, 5, 6)
    mask = np.tri(4, 5).astype(mask_type)
    found = tj.scaled_dot_product_attention(query, key, value, mask)
    for ours, expected in zip(found, numpy_attention(query, key, value, mask), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert np.all(np.asarray(found[1])[..., mask == 0] == 0)


def test_gradient_equals_that_of_the_plain_formula():
    inputs, mask = [normal(4, 8, seed=seed) for seed in range(3)], np.tri(4)

    def plain(q, k, v):
        return jnp.sum((jax.nn.softmax(jnp.where(mask, q @ k.T / 8**0.5, -1e9)) @ v) ** 2)

    def ours(q, k, v):
        return jnp.sum(tj.scaled_dot_product_attention(q, k, v, mask)[0] ** 2)

    found, expected = (jax.grad(f, (0, 1, 2))(*inputs) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_query_with_every_key_blocked_gives_zeros_and_finite_gradients():
    x, mask = normal(3, 4), np.array([[1], [0], [1]])
    assert not tj.scaled_dot_product_attention(x, x, x, mask)[0][1].any()
    gradient = jax.grad(lambda x: tj.scaled_dot_product_attention(x, x, x, mask)[0].sum())(x)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_softmax_is_float32_under_any_precision(dtype):
    x = jnp.asarray(200 * normal(5, 8), dtype)  # The scores overflow float16.
    _, weights = tj.scaled_dot_product_attention(x, x, x, compute=Compute(dtype))
    assert weights.dtype == jnp.float32
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_multi_head_cross_attention_equals_numpy(kv_heads, qk_norm):
    layer = tj.MultiHeadAttention(16, 4, kv_heads=kv_heads, qk_norm=qk_norm, rngs=tj.Rngs(0))
    query, key, value = normal(2, 3, 16), normal(2, 5, 16, seed=1), normal(2, 5, 16, seed=2)
    real = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])

    def heads(x, linear, norm=False):
        x = (x @ np.asarray(linear.kernel[...]).T).reshape(2, x.shape[1], -1, 4).swapaxes(1, 2)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) if norm else x
        return x.repeat(4 // x.shape[1], axis=1)

    mixed, weights = numpy_attention(
        heads(query, layer.query, qk_norm),
        heads(key, layer.key, qk_norm),
        heads(value, layer.value),
        real[:, None, None],
    )
    expected = mixed.swapaxes(1, 2).reshape(2, 3, 16) @ np.asarray(layer.output.kernel[...]).T
    mask = tj.padding_mask(real)
    np.testing.assert_allclose(layer(query, key, value, mask=mask), expected, atol=1e-5)
    np.testing.assert_allclose(layer.weights(query, key, mask=mask), weights, atol=1e-5)


def test_a_plain_array_serves_as_a_layers_mask():
    layer, x = tj.MultiHeadAttention(16, 4, kv_heads=2, rngs=tj.Rngs(0)), normal(2, 5, 16)
    np.testing.assert_allclose(layer(x, mask=np.tri(5)), layer(x, mask=tj.causal_mask()), atol=1e-6)


def test_a_causal_segment_mask_is_block_triangular():
    allowed = tj.segment_mask(np.array([[1, 1, 2, 0]]), causal=True).dense(4, 4)
    assert allowed[0].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]


def test_heads_that_do_not_divide_the_width_are_refused_with_what_fits():
    with pytest.raises(tj.UserError, match=r"1, 2, 5, 10"):
        tj.MultiHeadAttention(10, 4, rngs=tj.Rngs(0))
