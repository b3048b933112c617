"""Each mechanism beside a plain version that builds the whole square."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Scoring
from transformer_jax.layers.attention.mechanisms.compressed import Compressed
from transformer_jax.layers.attention.mechanisms.linear import LinearAttention
from transformer_jax.layers.attention.mechanisms.window import Window

HEADS, DEPTH, SCALE = 4, 4, 0.5
SLOPES = 2.0 ** -np.array([2, 4, 6, 8])
# Texts that cross blocks, a text of one token, and padding on both sides.
SEGMENTS = np.stack([np.repeat([1, 2, 3, 0], [5, 130, 1, 4]), np.repeat([0, 1, 2], [3, 100, 37])])


def softmax(xp, scores, allowed):
    powers = xp.exp(scores) * allowed
    return powers / powers.sum(axis=-1, keepdims=True)


def dense_weights(xp, mechanism, q, k, causal, slopes):
    """For one text, [heads, length, depth] each. `xp` is NumPy, or JAX's for a gradient."""
    n = q.shape[1]
    i, j = np.indices((n, n))
    seen = (j <= i) | (not causal)
    if isinstance(mechanism, LinearAttention):
        fq, fk = (xp.where(x > 0, x + 1, xp.exp(x)) for x in (q, k))
        scores = fq @ fk.swapaxes(1, 2) * seen
        return scores / scores.sum(axis=-1, keepdims=True)
    scores = q @ k.swapaxes(1, 2) * SCALE
    if isinstance(mechanism, Window):
        near = (abs(i - j) < mechanism.size) | (np.minimum(i, j) < mechanism.global_tokens)
        return softmax(xp, scores - slopes[:, None, None] * abs(i - j), near & seen)
    # member[query, run, token]: the tokens of each run that the query may see
    member = (
        j[:, None] // mechanism.factor == np.arange(-(-n // mechanism.factor))[:, None]
    ) & seen[:, None]
    mean = member / np.maximum(member.sum(axis=-1, keepdims=True), 1)
    distance = abs((member * np.arange(n)).max(axis=-1) - np.arange(n)[:, None])
    scores = xp.einsum("hqt,qrt->hqr", scores, mean) - slopes[:, None, None] * distance
    return xp.einsum("hqr,qrt->hqt", softmax(xp, scores, member.any(axis=-1)), mean)


def dense(xp, mechanism, q, k, v, causal, slopes):
    """The outputs of the real tokens."""
    outputs = []
    for row, segments in enumerate(SEGMENTS):
        for text in range(1, segments.max() + 1):
            own = [x[row, segments == text].swapaxes(0, 1) for x in (q, k, v)]
            key, value = (xp.repeat(x, 2, axis=0) for x in own[1:])
            weights = dense_weights(xp, mechanism, own[0], key, causal, slopes)
            outputs.append((weights @ value).swapaxes(0, 1))
    return xp.concatenate(outputs)


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "two-sided"])
@pytest.mark.parametrize(
    "mechanism", [Window(33), Window(5, 3), LinearAttention(), Compressed(3)], ids=str
)
def test_outputs_and_gradients_equal_the_dense_version(mechanism, causal):
    biased = not isinstance(mechanism, LinearAttention)
    mask = tj.segment_mask(jnp.asarray(SEGMENTS), causal=causal)
    layout = Layout(mask, by_distance=(lambda ahead: tj.alibi(ahead, HEADS)) if biased else None)
    inputs = [tiny.normal(2, 140, heads, DEPTH, seed=i) for i, heads in enumerate([4, 2, 2])]
    expected = dense(np, mechanism, *inputs, causal, SLOPES)

    def with_gradients(function):
        output, pull = jax.vjp(function, *inputs)
        return output, pull(tiny.normal(*expected.shape, seed=9))

    def ours(*x):
        return mechanism.attend(*x, Scoring(SCALE, mask), layout)[SEGMENTS > 0]

    found, gradients = jax.jit(lambda: with_gradients(ours))()
    wanted = jax.jit(lambda: with_gradients(lambda *x: dense(jnp, mechanism, *x, causal, SLOPES)))()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    for a, b in zip(gradients, wanted[1], strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize("mechanism", [Window(3, 1), LinearAttention(), Compressed(2)], ids=str)
def test_the_weights_that_are_shown_are_the_dense_ones(mechanism):
    q, k = (tiny.normal(1, 7, HEADS, DEPTH, seed=seed) for seed in range(2))
    found = jax.jit(lambda: mechanism.weights(q, k, Scoring(SCALE), Layout()))()[0]
    expected = dense_weights(
        np, mechanism, *(x[0].swapaxes(0, 1) for x in (q, k)), False, 0 * SLOPES
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("attention", ["window", "longformer", "linear"])
def test_no_array_of_a_step_grows_with_the_square_of_the_length(attention, causal):
    kind = tj.LanguageModel if causal else tj.TextEncoder
    positions = "rotary" if attention == "linear" else "alibi"
    model = tiny.model(kind, layers=1, attention=attention, positions=positions)

    def largest(jaxpr):
        sizes = [getattr(x.aval, "size", 0) for equation in jaxpr.eqns for x in equation.outvars]
        return max([0, *sizes, *map(largest, jax.extend.core.subjaxprs(jaxpr))])

    def at(length):
        ids = jax.ShapeDtypeStruct((1, length), "int32")
        return largest(jax.make_jaxpr(jax.grad(lambda m, x: m(x, x).sum()))(model, ids).jaxpr)

    assert at(32_768) <= 2.01 * at(16_384)


def test_alibis_slopes_are_the_papers():
    np.testing.assert_allclose(tj.alibi(jnp.array(-1), 8), -(0.5 ** np.arange(1, 9)))
    np.testing.assert_allclose(tj.alibi(jnp.array(2), 6), -2 * 0.5 ** np.array([2, 4, 6, 8, 1, 3]))
