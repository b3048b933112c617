import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.tiny import normal
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.dropout import dropout, split
from transformer_jax.layers.linear import FEW_ROWS, product, project
from transformer_jax.layers.positions import positions_in


def test_sinusoids_follow_the_papers_formula():
    expected = [
        [(math.cos if i % 2 else math.sin)(p / 10000 ** (2 * (i // 2) / 6)) for i in range(6)]
        for p in range(50)
    ]
    np.testing.assert_allclose(tj.sinusoidal_positions(np.arange(50), 6), expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-3), (jnp.bfloat16, 3e-2)])
def test_rotary_positions_are_a_complex_rotation_with_float32_angles(dtype, tolerance):
    x, places = normal(1, 3, 2, 8), np.array([[0, 1, 3001]])
    angles = places[..., None, None] * 10000.0 ** (-np.arange(4) / 4)
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    found = tj.rotary_positions(places, 8)(jnp.asarray(x, dtype)).astype(jnp.float32)
    np.testing.assert_allclose(
        found, np.concatenate([turned.real, turned.imag], -1), atol=tolerance
    )


def test_positions_restart_in_each_segment_and_ignore_padding():
    found = positions_in(np.array([[1, 1, 2, 2, 2], [0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]))
    assert found.tolist() == [[0, 1, 0, 1, 2], [0, 1, 0, 1, 2], [0, 1, 2, 3, 4]]


def test_learned_positions_refuse_a_longer_sequence():
    with pytest.raises(tj.UserError, match="5 tokens"):
        tj.LearnedPositions(4, 8, rngs=tj.Rngs(0))(np.arange(5)[None])


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_feed_forward_equals_numpy(name, gated):
    layer, x = tj.FeedForward(4, 8, activation=name, gated=gated, rngs=tj.Rngs(0)), normal(3, 4)
    up = x @ np.asarray(layer.up.kernel[...]).T
    activate = ACTIVATIONS[name]
    inner = activate(x @ np.asarray(layer.gate.kernel[...]).T) * up if gated else activate(up)
    np.testing.assert_allclose(layer(x), inner @ np.asarray(layer.down.kernel[...]).T, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 2, FEW_ROWS, FEW_ROWS + 1])
def test_a_projection_and_its_gradient_equal_numpy_for_any_number_of_rows(rows):
    x, matrix, grad = normal(rows, 4), normal(3, 4, seed=1), normal(rows, 3, seed=2)
    y, back = jax.vjp(lambda x, matrix: project(x, matrix, DEFAULT), x, matrix)
    for found, expected in zip(
        (y, *back(grad)), (x @ matrix.T, grad @ matrix, grad.T @ x), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_norms_equal_numpy_where_float16_would_overflow():
    x = (1000 * normal(3, 8)).astype(np.float16)
    wide = x.astype(float)
    standard = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
    np.testing.assert_allclose(tj.LayerNorm(8)(x), standard, atol=1e-5)
    np.testing.assert_allclose(
        tj.RMSNorm(8)(x), wide / np.sqrt((wide**2).mean(-1, keepdims=True)), atol=1e-5
    )


@pytest.mark.parametrize("place", ["pre", "post"])
def test_a_block_has_its_norms_where_it_is_told(place):
    block, x = tj.EncoderBlock(8, 2, norm_place=place, rngs=tj.Rngs(0)), normal(2, 3, 8)
    norm, expected = tj.RMSNorm(8), x
    for part in (block.mixer, block.feed_forward):
        pre = place == "pre"
        expected = expected + part(norm(expected)) if pre else norm(expected + part(expected))
    np.testing.assert_allclose(block(x), expected, atol=1e-5)


def test_a_decoder_block_is_causal_unasked():
    block, x, encoded = tj.DecoderBlock(8, 2, rngs=tj.Rngs(0)), normal(1, 4, 8), normal(1, 3, 8)
    np.testing.assert_allclose(block(x, encoded)[:, :2], block(x[:, :2], encoded), atol=1e-5)


def test_dropout_keeps_the_mean_with_independent_masks():
    masks = [np.asarray(dropout(jnp.ones((400, 500)), 0.3, k)) for k in split(jax.random.key(0), 2)]
    assert abs((masks[0] == 0).mean() - 0.3) < 0.005
    assert abs(masks[0].mean() - 1) < 0.01
    for other in (masks[1], np.roll(masks[0], 1, 0), np.roll(masks[0], 1, 1)):
        assert abs(np.corrcoef(masks[0].ravel(), other.ravel())[0, 1]) < 0.01


def test_bfloat16_products_have_float32s_gradients_up_to_rounding():
    a, b = normal(2, 5, 8), normal(2, 6, 8, seed=1)

    def gradients(compute):
        return jax.grad(
            lambda *x: jnp.sin(product("...qd,...kd->...qk", *x, compute) / 8).sum(), (0, 1)
        )(a, b)

    for narrow, wide in zip(gradients(Compute(jnp.bfloat16)), gradients(Compute()), strict=True):
        assert narrow.dtype == jnp.float32
        np.testing.assert_allclose(narrow, wide, atol=0.02)
