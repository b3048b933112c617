import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.tiny import normal
from transformer_jax.hardware import Compute
from transformer_jax.layers import kernels
from transformer_jax.layers.kernels import Scoring
from transformer_jax.layers.masks import Mask

KERNELS = {
    "blockwise": kernels.blockwise,
    "splash": kernels.splash,  # in Pallas's interpreter
    "cudnn's arguments": functools.partial(kernels.cudnn, implementation="xla"),
}


def segments(length):
    row = np.repeat([1, 2, 0], [length // 3, length // 2, length - length // 3 - length // 2])
    return jnp.array([row, np.zeros(length)], jnp.int32)


CASES = {
    "causal": (256, 256, Mask(causal=True)),
    "open, of uneven length": (150, 150, Mask()),
    "packed and causal": (300, 300, tj.segment_mask(segments(300), causal=True)),
    "packed cross-attention": (130, 200, Mask(False, segments(130), segments(200))),
    "padded on the left": (140, 140, tj.padding_mask(segments(140)[:, ::-1], causal=True)),
}


def output_and_gradients(kernel, scoring, queries, keys):
    inputs = (
        normal(2, queries, 4, 16),
        normal(2, keys, 2, 16, seed=1),
        normal(2, keys, 2, 16, seed=2),
    )

    @jax.jit
    def run(*inputs):
        output, backward = jax.vjp(lambda *x: kernel(*x, scoring), *inputs)
        return output, *backward(normal(*output.shape, seed=3))

    return run(*inputs)


def assert_equals_dense(kernel, scoring, queries, keys):
    found = output_and_gradients(kernel, scoring, queries, keys)
    expected = output_and_gradients(lambda *x: kernels.dense(*x)[0], scoring, queries, keys)
    for ours, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, reference, atol=2e-4, equal_nan=False)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_equal_the_reference_with_gradients(name, case):
    queries, keys, mask = CASES[case]
    assert_equals_dense(KERNELS[name], Scoring(0.25, mask), queries, keys)


def test_blockwise_takes_a_bias():
    scoring = Scoring(0.25, Mask(causal=True), bias=jnp.asarray(normal(1, 4, 200, 200)))
    assert_equals_dense(kernels.blockwise, scoring, 200, 200)


def test_blockwise_buffers_are_linear_in_length_with_the_gradient():
    def buffers(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        gradient = jax.grad(lambda x: kernels.attend(x, x, x, Scoring(1.0, Mask(True))).sum())
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert buffers(8192) < 2.3 * buffers(4096)


GPU, TPU = Compute(jnp.bfloat16, target="gpu"), Compute(jnp.bfloat16, target="tpu")
DROPOUT = {"dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}


@pytest.mark.parametrize(
    ("length", "depth", "scoring", "name", "reason"),
    [
        (2048, 64, Scoring(1, compute=GPU), "cudnn", ""),
        (2048, 64, Scoring(1, compute=TPU), "splash", ""),
        (2048, 64, Scoring(1), "blockwise", "CPU"),
        (64, 64, Scoring(1), "dense", "CPU"),
        (64, 64, Scoring(1, compute=TPU), "dense", "pad"),
        (2048, 20, Scoring(1, compute=GPU), "blockwise", "multiple of 8"),
        (2048, 64, Scoring(1, compute=Compute(target="gpu")), "blockwise", "float32"),
        (2048, 64, Scoring(1, compute=TPU, **DROPOUT), "blockwise", "dropout"),
    ],
)
def test_the_choice_of_kernel_comes_with_its_reason(length, depth, scoring, name, reason):
    chosen = kernels.choose((1, length, 4, depth), length, scoring)
    assert chosen[0] == name
    assert reason in chosen[1]
    assert bool(reason) == bool(chosen[1])


def test_a_forced_kernel_that_cannot_serve_is_refused():
    scoring = Scoring(1, compute=dataclasses.replace(TPU, attention="splash"), **DROPOUT)
    with pytest.raises(tj.UserError, match="attention_dropout"):
        kernels.choose((1, 256, 4, 64), 256, scoring)
