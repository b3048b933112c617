"""Classifiers on decoders and on BART, and those that give a text several labels."""

import json

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.data.config import DataConfig
from transformer_jax.models.blueprint import weights_of
from transformer_jax.tasks.labels import multi_label_scores
from transformer_jax.tasks.text.classification import Classification


def inputs_of(job):
    return list(zip(job["texts"], job["seconds"], strict=True)) if job["seconds"] else job["texts"]


@pytest.mark.parametrize("name", ["gpt2-classes", "bart-classes"])
def test_packed_texts_get_the_labels_of_transformers_logits(name):
    job, expected = compare.stored(name)
    chances = np.exp(expected["logits"]) / np.exp(expected["logits"]).sum(-1, keepdims=True)
    found = tj.load(FIXTURES / name)(inputs_of(job))
    assert [result["label"] for result in found] == [f"LABEL_{i}" for i in chances.argmax(-1)]
    assert [result["score"] for result in found] == pytest.approx(chances.max(-1), abs=1e-4)


def test_several_labels_and_their_loss_are_those_of_transformers_logits(tmp_path):
    job, expected = compare.stored("modernbert-classes")
    chances = 1 / (1 + np.exp(-expected["logits"]))
    rows = zip(job["texts"], job["seconds"], ["[a, c]", "b", "[]"], strict=True)
    (tmp_path / "a.tsv").write_text(
        "sentence1\tsentence2\tlabel\n" + "".join("\t".join(row) + "\n" for row in rows)
    )
    classify = tj.load(FIXTURES / "modernbert-classes", {"data.test": tmp_path / "a.tsv"})
    for result, row in zip(classify(inputs_of(job)), chances, strict=True):
        assert result["scores"] == pytest.approx(dict(zip("abcd", row, strict=True)), abs=1e-4)
        assert result["labels"] == ["abcd"[i] for i in np.argsort(-row) if row[i] >= 0.5]
    applies = np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    loss = -np.log(np.where(applies, chances, 1 - chances)).mean()
    assert classify.evaluate()["loss"] == pytest.approx(loss, 1e-4)


def test_a_decoder_learns_several_labels_with_lora_and_exports_them(tmp_path):
    rows = {"a cat": ["pet"], "a hen": ["bird"], "a cat or hen": ["pet", "bird"], "no": []}
    lines = (json.dumps({"text": text, "labels": labels}) for text, labels in rows.items())
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    settings = dict.fromkeys(("data.train", "data.valid"), tmp_path / "a.jsonl")
    settings |= {"model.pretrained": FIXTURES / "mistral", "model.lora_rank": 2, "train.steps": 60}
    settings |= {"train.batch_tokens": 64, "optimizer.learning_rate": 0.03}
    run = tj.train("classification", tmp_path / "run", settings)
    assert run.scores["accuracy"] == 1
    tj.export(run, tmp_path / "out")
    found = tj.load(tmp_path / "out")(list(rows))
    assert [set(result["labels"]) for result in found] == list(map(set, rows.values()))


def test_a_language_model_trained_here_starts_a_classifier(language_run, tmp_path):
    (tmp_path / "a.tsv").write_text("A dog.\tyes\nA cat.\tno\nThe dog.\tyes\n")
    start = {"model.pretrained": language_run.path, "data.train": tmp_path / "a.tsv"}
    new = weights_of(tj.prepare("classification", start).model())
    old = weights_of(tj.load(language_run).model)
    assert new.keys() - old.keys() == {"head.classes.labels.kernel"}
    assert all(np.array_equal(new[name], old[name]) for name in new.keys() & old.keys())


@pytest.mark.parametrize(
    ("name", "message"), [("gpt2", "Fine-tune it for this task"), ("t5", "cannot do this task")]
)
def test_a_generator_never_classifies_with_a_random_head(name, message):
    with pytest.raises(tj.UserError, match=message):
        tj.load(FIXTURES / name, {"task": "classification"})


def test_a_decoders_vectors_do_not_depend_on_the_side_of_the_padding():
    config, ids = {"backbone": "decoder", "layers": 1}, np.array([[3, 4, 0], [0, 3, 4]])
    model = tiny.model(lambda c, n, **how: tj.TextEncoder(c, n, "classes", **how), **config)
    right, left = compare.run(model, ids, (ids > 0).astype(np.int32))
    np.testing.assert_allclose(right, left, atol=1e-5)


@pytest.mark.parametrize(
    "cell", ["x|Y", '"x, y"', "x;y", "\"['x', 'y']\"", "['x' 'y']", '"[""x"", ""y""]"']
)
def test_several_labels_are_read_however_they_are_listed(cell, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\nA,x\nB,y\nC,Y\nD,y\nE,{cell}\n")
    rows = Classification.read(str(tmp_path / "a.csv"), DataConfig())
    assert [json.loads(row.label) for row in rows] == [["x"], ["y"], ["y"], ["y"], ["x", "y"]]


def test_a_list_of_three_numbers_shows_that_two_are_no_fraction(tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\nA\t1,2\nB\t1,4,7\n")
    rows = Classification.read(str(tmp_path / "a.tsv"), DataConfig())
    assert Classification.learn(rows, {})["classes"] == ["1", "2", "4", "7"]


def test_scores_of_several_labels_count_each_label_and_each_decision():
    truth, found = np.array([[1, 1, 0], [1, 0, 0]], bool), np.array([[1, 0, 0], [1, 0, 0]], bool)
    expected = {"accuracy": 0.5, "f1": 0.5, "micro_f1": 0.8}
    assert multi_label_scores(truth, found) == pytest.approx(expected)
