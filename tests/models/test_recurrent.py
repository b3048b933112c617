import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.layers.attention import probe
from transformer_jax.models.blueprint import weights_of

KINDS = [
    ("gru", "none"),
    ("gru", "bahdanau"),
    ("lstm", "dot"),
    ("gru", "general"),
    ("lstm", "concat"),
]
run = jax.jit(lambda model, *inputs: model(*inputs))


def recurrent(cell, alignment, **settings):
    return tiny.model(tj.RecurrentEncoderDecoder, recurrent=cell, alignment=alignment, **settings)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def textbook(model, source, ids):
    """The papers' equations for one pair and one layer: the logits and the attention weights."""
    w = {name: np.asarray(x, np.float64) for name, x in weights_of(model).items()}
    kind, alignment, step = model.config.recurrent, model.config.alignment, "decoder.blocks"

    def linear(name, x):
        return x @ w[f"{name}.kernel"].T + w.get(f"{name}.bias", 0)

    def cell(name, x, h, memory, extra=0):
        a, b = linear(f"{name}.input", x) + extra, linear(f"{name}.hidden", h)
        if kind == "gru":
            (xr, xz, xn), (hr, hz, hn) = np.split(a, 3), np.split(b, 3)
            z = sigmoid(xz + hz)
            return z * h + (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn), memory
        i, f, g, o = np.split(a + b, 4)
        memory = sigmoid(f + 1) * memory + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(memory), memory

    def read(name, vectors):
        h = memory = np.zeros(8)
        for x in vectors:
            h, memory = cell(f"encoder.blocks.0.{name}", x, h, memory)
            yield h

    def attend(s):
        own = f"{step}.cross_attention"
        keys = encoded if alignment == "dot" else linear(f"{own}.key", encoded)
        additive = alignment in ("bahdanau", "concat")
        scores = (
            np.tanh(linear(f"{own}.query", s) + keys) @ w[f"{own}.vector"] if additive else keys @ s
        )
        weights.append(np.exp(scores) / np.exp(scores).sum())
        return weights[-1] @ encoded

    vectors = 4 * w["embedding.table"]
    forwards = list(read("forwards", vectors[source]))
    backwards = list(read("backwards", vectors[source[::-1]]))
    encoded = np.concatenate([forwards, backwards[::-1]], axis=1)
    summary = np.concatenate([forwards[-1], backwards[-1]])
    s, memory, output = np.tanh(linear(f"{step}.start", summary)), np.zeros(16), np.zeros(16)
    logits, weights = [], []
    for y in vectors[ids]:
        if alignment in ("none", "bahdanau"):
            c = summary if alignment == "none" else attend(s)
            s, memory = cell(f"{step}.cells.0", y, s, memory, linear(f"{step}.feed", c))
        else:
            s, memory = cell(f"{step}.cells.0", y, s, memory, linear(f"{step}.feed", output))
            c = attend(s)
        output = np.tanh(linear(f"{step}.combine", np.concatenate([c, s])))
        logits.append(w["embedding.table"] @ output)
    return logits, weights


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_packed_pair_gets_the_textbooks_logits_and_weights(kind):
    model, source, ids = recurrent(*kind, layers=1), tiny.ids(1, 8), tiny.ids(1, 7, seed=1)
    inputs = source, ids, np.array([[1, 1, 2, 2, 2, 2, 0, 0]]), np.array([[0, 1, 1, 2, 2, 2, 0]])
    logits, weights = textbook(model, source[0, 2:6], ids[0, 3:6])
    np.testing.assert_allclose(run(model, *inputs)[0, 3:6], logits, atol=1e-4)
    found = jax.jit(lambda m: probe.attention_weights(m, lambda m: m(*inputs)))(model)
    assert list(found) == ["cross"] * bool(weights)
    if weights:
        np.testing.assert_allclose(found["cross"][0][0, 0, 3:6, 2:6], weights, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS[:3], ids="-".join)
def test_a_wide_beam_finds_the_likeliest_target_of_the_full_pass(kind):
    model, source = recurrent(*kind, vocabulary=3), tiny.ids(2, 4, vocabulary=3)
    real, every = np.array([[1, 1, 1, 1], [0, 1, 1, 1]]), np.indices((3, 3, 3)).reshape(3, -1).T
    found = tj.generate(model, source, real, start=1, beams=9, max_new_tokens=3).tokens
    inputs = np.pad(every[:, :-1], ((0, 0), (1, 0)), constant_values=1)
    for row in range(2):
        logits = run(model, source[[row] * 27], inputs, real[[row] * 27])
        chances = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), every[..., None], 2)
        assert found[row].tolist() == every[chances.sum(axis=(1, 2)).argmax()].tolist()


def test_the_attention_layers_work_by_themselves():
    state, encoded, mask = tiny.normal(2, 6), tiny.normal(2, 3, 6, seed=1), [[1, 1, 0], [0, 0, 0]]
    context, weights = tj.LuongAttention(6, "dot", rngs=tj.Rngs(0))(state, encoded, mask)
    powers = np.exp(encoded[0, :2] @ state[0])
    np.testing.assert_allclose(weights, [[*powers / powers.sum(), 0], [0, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(context[0], weights[0] @ encoded[0], atol=1e-6)
    assert tj.BahdanauAttention(6, rngs=tj.Rngs(0))(encoded, encoded)[1].shape == (2, 3, 3)


def test_the_three_presets_are_of_like_size():
    names = ("rnn-plain", "rnn-bahdanau", "rnn-luong")
    sizes = [tj.plan(name, {"data.vocabulary": 4000})["parameters"] for name in names]
    assert max(sizes) < 1.1 * min(sizes)


def test_a_recurrent_run_learns_and_loads(tmp_path, pairs_file):
    trained = tiny.train("rnn-luong", tmp_path, pairs_file, {"train.steps": 24, "data.pack": True})
    assert trained.metrics[-1]["loss"] < trained.metrics[0]["loss"] - 0.3
    assert isinstance(tj.load(trained).model, tj.RecurrentEncoderDecoder)
