import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.tiny import ids, normal
from transformer_jax.hardware.compute import Compute
from transformer_jax.hardware.devices import DEVICES
from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.kernels import Scoring, cudnn, cudnn_packed, splash
from transformer_jax.layers.attention.masks import Mask

KERNELS = {
    "blockwise": kernels.blockwise,
    "splash": splash.attend,  # in Pallas's interpreter
    "cudnn": cudnn.attend,  # with the reference in cuDNN's place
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
    "a packed window": (256, 256, Mask(True, segments(256), segments(256), window=40)),
    "ids of any size and order, some without keys": (
        128,
        128,
        Mask(False, 1000 * ids(2, 128, vocabulary=200), 1000 * ids(2, 128, seed=1, vocabulary=200)),
    ),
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


@pytest.mark.parametrize("by_distance", [None, functools.partial(tj.alibi, heads=2)])
def test_blockwise_buffers_are_linear_in_length_with_the_gradient(by_distance):
    scoring = Scoring(1.0, Mask(True), by_distance=by_distance)

    def buffers(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        gradient = jax.grad(lambda x: kernels.attend(x, x, x, scoring).sum())
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert buffers(8192) < 2.3 * buffers(4096)


GPU, TPU = (Compute(jnp.bfloat16, target=DEVICES[name]) for name in ("h100", "v5e"))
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
        (2048, 64, Scoring(1, compute=Compute(target=GPU.target)), "blockwise", "float32"),
        (2048, 64, Scoring(1, compute=Compute(target=TPU.target)), "blockwise", "round float32"),
        (
            2048,
            64,
            Scoring(1, compute=Compute(jnp.float16, target=DEVICES["t4"])),
            "blockwise",
            "Ampere",
        ),
        (2048, 64, Scoring(1, compute=TPU, **DROPOUT), "blockwise", "dropout"),
        (2048, 64, Scoring(1, compute=GPU, cap=50), "blockwise", "model.score_cap"),
        (2048, 64, Scoring(1, compute=TPU, cap=50), "blockwise", "model.score_cap"),
    ],
)
def test_the_choice_of_kernel_comes_with_its_reason(length, depth, scoring, name, reason):
    heads = np.zeros((1, length, 4, depth))
    chosen = kernels.choose(heads, heads, scoring)
    assert chosen[0] == name
    assert reason in chosen[1]
    assert bool(reason) == bool(chosen[1])


def test_a_forced_kernel_that_cannot_serve_is_refused():
    scoring = Scoring(1, compute=dataclasses.replace(TPU, attention="splash"), **DROPOUT)
    with pytest.raises(tj.UserError, match="attention_dropout"):
        kernels.choose(np.zeros((1, 256, 4, 64)), np.zeros((1, 256, 4, 64)), scoring)


def test_splash_reads_a_window_on_both_sides():
    assert_equals_dense(splash.attend, Scoring(0.25, Mask(window=40)), 256, 256)


def test_packed_documents_stay_apart_in_cudnn_however_large_their_scores():
    query, value = 30 * normal(1, 64, 2, 16), normal(1, 64, 2, 16, seed=1)
    mask, changed = tj.segment_mask(np.repeat([[1, 2]], 32, axis=1)), value.copy()
    changed[:, 32:] += 1
    first, second = (cudnn.attend(query, -query, v, Scoring(1.0, mask)) for v in (value, changed))
    np.testing.assert_array_equal(first[:, :32], second[:, :32])


def alibi_scoring(mask):
    return Scoring(0.25, mask, by_distance=functools.partial(tj.alibi, heads=4))


def test_a_position_bias_in_blocks_equals_the_whole_square():
    ahead = np.arange(300) - np.arange(300)[:, None]
    square = -np.abs(ahead) * 2.0 ** (-2 * np.arange(1, 5))[None, :, None, None]
    found = output_and_gradients(kernels.blockwise, alibi_scoring(Mask()), 300, 300)
    whole = Scoring(0.25, bias=jnp.asarray(square))
    expected = output_and_gradients(lambda *x: kernels.dense(*x)[0], whole, 300, 300)
    for ours, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, reference, atol=2e-4)


def forgets_the_mask(query, key, value, scoring):
    return kernels.dense(query, key, value, dataclasses.replace(scoring, mask=Mask()))[0]


def is_missing(*_):
    raise RuntimeError("cuDNN is not detected.")


@pytest.mark.parametrize(
    ("kernel", "name", "message"),
    [
        (cudnn.attend, "cudnn", "Attention kernel: cudnn."),
        (forgets_the_mask, "dense", "off by"),
        (is_missing, "dense", "cuDNN is not detected"),
    ],
)
def test_on_a_real_device_a_kernel_serves_only_after_its_self_test(
    kernel, name, message, monkeypatch, caplog
):
    monkeypatch.setattr(kernels, "_on_a_real_device", lambda _: True)
    monkeypatch.setattr(cudnn, "attend", kernel)
    kernels._announce.cache_clear()
    caplog.set_level("DEBUG", "transformer_jax")
    mask = tj.segment_mask(segments(16), causal=True)
    scoring, x = (
        Scoring(0.25, mask, compute=Compute(jnp.bfloat16, arithmetic="gpu")),
        normal(2, 16, 2, 8),
    )
    found = jax.jit(lambda x: kernels.attend(x, x, x, scoring))(x)  # It runs inside a trace.
    assert kernels.choose(x, x, scoring)[0] == name
    assert message in caplog.text
    np.testing.assert_allclose(
        np.float32(found), kernels.dense(x, x, x, Scoring(0.25, mask))[0], atol=0.05
    )


def documents_one_by_one(query, key, value, *, q_seqlen, q_offsets, scale, **_):
    """What JAX documents for cuDNN's packed layout. What no document covers is left as NaN."""
    output = np.full(query.shape, np.nan, np.float32)
    for row, document in np.argwhere(np.asarray(q_seqlen) >= 0):
        start = int(q_offsets[row, document])
        span = slice(row, row + 1), slice(start, start + int(q_seqlen[row, document]))
        inputs = (x[span] for x in (query, key, value))
        output[span] = kernels.dense(*inputs, Scoring(scale, Mask(causal=True)))[0]
    return output


def test_cudnns_packed_layout_covers_each_document_and_the_padding(monkeypatch):
    private = "jax._src.cudnn.fused_attention_stablehlo.dot_product_attention"
    monkeypatch.setattr(private, documents_one_by_one)
    ids, x = segments(12), normal(2, 12, 2, 8)
    mask = Mask(True, ids, ids, segment_lengths=jnp.array([[0, 4, 6, 0], [0, 0, 0, 0]]))
    found = cudnn_packed.attend(x, x, x, Scoring(0.25, mask))
    assert np.isfinite(found).all()
    np.testing.assert_allclose(
        found[0, :10], kernels.dense(x, x, x, Scoring(0.25, mask))[0][0, :10], atol=1e-5
    )
