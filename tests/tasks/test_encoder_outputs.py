"""Masked language modelling and sentence embeddings."""

import json
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.data.pipeline.examples import MaskedWindows
from transformer_jax.data.pipeline.store import MemoryStore
from transformer_jax.data.tokenizers import bpe


@pytest.mark.parametrize(("name", "place"), [("bert-words", 2), ("roberta-words", 4)])
def test_a_gap_gets_the_likeliest_tokens_at_its_place(name, place):
    fill = tj.load(FIXTURES / name)
    ids = np.array([fill.tokenizer.frame(fill.tokenizer.encode("the a b"))[0]])
    ids[0, place] = fill.tokenizer.role("mask_token")
    powers = np.exp(compare.run(fill.model, ids)[0, place])
    (result,) = fill.predict("the [MASK] b")
    scores = [candidate["score"] for candidate in result["candidates"][0]]
    assert scores == pytest.approx(np.sort(powers / powers.sum())[:-6:-1], abs=1e-5)
    assert result["text"] == f"the {result['candidates'][0][0]['token']} b"
    with pytest.raises(tj.UserError, match="no gap"):
        fill("the cat")


def test_masking_follows_berts_shares_and_changes_with_the_epoch():
    tokenizer = tj.Tokenizer(bpe.learn_characters(["ab"], None)).for_encoders()
    windows = MaskedWindows(MemoryStore([("ab" * 50_000,)], tokenizer), tokenizer, 102)
    first, second = (windows.read(np.arange(1000), epoch) for epoch in range(2))
    rows = {name: x.reshape(1000, 102) for name, x in first.items()}
    assert (rows["inputs"][:, [0, -1]] == [tokenizer.start, tokenizer.end]).all()
    inputs, targets, told = (rows[name][:, 1:-1] for name in ("inputs", "targets", "weights"))
    assert told.sum() == first["weights"].sum() == pytest.approx(15_000, rel=0.03)
    assert np.array_equal(inputs[told == 0], targets[told == 0])
    shares = [np.mean((inputs == x)[told == 1]) for x in (tokenizer.role("mask_token"), targets)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.015)
    assert not np.array_equal(first["weights"], second["weights"])


def test_embeddings_pool_transformers_vectors_as_the_checkpoint_says(tmp_path):
    job, expected = compare.stored("bert-vectors")
    vectors, real = expected["logits"], expected["attention_mask"][..., None]
    means = (vectors * real).sum(1) / real.sum(1)
    np.testing.assert_allclose(tj.load(FIXTURES / "bert-vectors")(job["texts"]), means, atol=1e-4)

    folder = shutil.copytree(FIXTURES / "bert-vectors", tmp_path / "model")
    steps = [{"type": f"models.{step}"} for step in ("Transformer", "Pooling", "Normalize")]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    units = vectors[:, 0] / np.linalg.norm(vectors[:, 0], axis=-1, keepdims=True)
    np.testing.assert_allclose(tj.load(folder)(job["texts"]), units, atol=1e-4)

    (folder / "modules.json").write_text(json.dumps([*steps, {"type": "models.Dense"}]))
    with pytest.raises(tj.UserError, match="uses Dense"):
        tj.load(folder)
