import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.data.config import DataConfig
from transformer_jax.data.pipeline.batches import BatchSize
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.report import bar_chart, pictures
from transformer_jax.tasks.base import find_task
from transformer_jax.tasks.labels import choose_labels, class_scores
from transformer_jax.tasks.text.classification import Classification

SENTENCES = [english for english, _ in sentence_pairs(200)]
LONGER = {
    "train.steps": 80,
    "train.eval_every": 80,
    "optimizer.learning_rate": 0.01,
    "data.holdout": 0.2,
}


def test_pairs_get_the_labels_of_transformers_logits():
    job, expected = compare.stored("bert-classes")
    chances = np.exp(expected["logits"]) / np.exp(expected["logits"]).sum(-1, keepdims=True)
    classify, pairs = (
        tj.load(FIXTURES / "bert-classes"),
        list(zip(job["texts"], job["seconds"], strict=True)),
    )
    found = classify(pairs)
    assert [result["label"] for result in found] == [f"LABEL_{i}" for i in chances.argmax(-1)]
    assert [result["score"] for result in found] == pytest.approx(chances.max(-1), abs=1e-4)
    assert classify("\t".join(pairs[0])) == classify(pairs[0])


def test_the_packed_loss_is_that_of_transformers_logits(tmp_path):
    job, expected = compare.stored("bert-classes")
    rows = zip(job["texts"], job["seconds"], "012", strict=True)
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    scores, logits = (
        tj.evaluate(FIXTURES / "bert-classes", {"data.test": tmp_path / "a.tsv"}),
        expected["logits"],
    )
    assert scores["loss"] == pytest.approx(
        np.mean(np.log(np.exp(logits).sum(-1)) - logits.diagonal()), 1e-4
    )
    assert scores["accuracy"] == np.mean(logits.argmax(-1) == [0, 1, 2])


def test_a_classifier_learns_from_scratch(tmp_path):
    rows = "".join(
        f"{i},{text},{'why' if 'because' in text else 'what'}\n" for i, text in enumerate(SENTENCES)
    )
    (tmp_path / "a.csv").write_text("id,Text,Label\n" + rows)
    run = tiny.train("classification", tmp_path / "run", tmp_path / "a.csv", LONGER)
    assert tj.evaluate(run)["accuracy"] > 0.95
    assert tj.load(run)("A dog sees a cat.")["label"] == "what"


def test_labels_that_are_fractions_are_a_regression(tmp_path):
    rows = "".join(f"{text}\tA cat.\t{0.5 + ('because' in text)}\n" for text in SENTENCES)
    (tmp_path / "a.tsv").write_text("sentence1\tsentence2\tscore\n" + rows)
    run = tiny.train("classification", tmp_path / "run", tmp_path / "a.tsv", LONGER)
    assert run.scores["pearson"] > 0.9


def test_a_regression_is_exported_as_one(tmp_path):
    rows = "".join(f"{text}\t{0.5 + ('because' in text)}\n" for text in SENTENCES)
    (tmp_path / "a.tsv").write_text("sentence\tscore\n" + rows)
    settings = {"model.pretrained": FIXTURES / "bert-classes", "data.train": tmp_path / "a.tsv"}
    run = tj.train("classification", tmp_path / "run", settings | {"train.steps": 1})
    tj.export(run, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["problem_type"] == "regression"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", "sentence\tlabel\nhi \t1\n", ("hi ", "1")),
        ("a.tsv", "hi\tgood \r\n", ("hi", "good")),
        ("a.tsv", "index\tquestion\tsentence\tlabel\n7\tq\ts\tyes\n", ("q", "s", "yes")),
        ("a.jsonl", '{"label": 0, "idx": 3, "text": "hi"}', ("hi", "0")),
    ],
)
def test_usual_layouts_need_no_columns(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert Classification.read(str(tmp_path / name), DataConfig()) == [expected]


@pytest.mark.parametrize(
    ("found", "known", "expected"),
    [
        (["1", "0"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"]),
        (["positive", "negative"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"]),
        (["0", "1"], ["a", "b", "c"], ["0", "1"]),
        (["spam", "ham"], ["NEGATIVE", "POSITIVE"], ["ham", "spam"]),
        (["10", "9"], [], ["9", "10"]),
    ],
)
def test_a_head_is_kept_only_for_its_own_labels(found, known, expected):
    assert choose_labels(found, known) == expected


def test_a_label_out_of_range_is_an_error(tmp_path):
    (tmp_path / "a.tsv").write_text("no\t2\n")
    with pytest.raises(tj.UserError, match="label '2', and the model's are NEGATIVE, POSITIVE"):
        tj.evaluate(FIXTURES / "distilbert-classes", {"data.test": tmp_path / "a.tsv"})


def test_scores_equal_their_definitions():
    truth, told = np.array([1, 1, 1, 0, 0]), np.array([1, 1, 0, 0, 0])
    expected = {"accuracy": 0.8, "f1": 0.8, "matthews": np.corrcoef(truth, told)[0, 1]}
    assert class_scores(truth, told, 2) == pytest.approx(expected)


def test_a_text_beyond_the_context_is_cut_with_a_warning(caplog):
    classify = tj.load(FIXTURES / "distilbert-classes")
    assert classify("a " * 100) == classify("a " * 62)
    assert "cut to model.context=64" in caplog.text


def test_the_chart_has_a_bar_for_each_text_in_its_labels_colour(tmp_path):
    results = [{"label": "POSITIVE", "score": 0.9}, {"label": "NEGATIVE", "score": 0.6}]
    figure = bar_chart.draw([r"Up $5 \bad{ to $6", "Down"], results, ["NEGATIVE", "POSITIVE"])
    bars = figure.axes[0].patches
    assert [bar.get_width() for bar in bars] == [0.9, 0.6]
    assert [np.argmax(bar.get_facecolor()[:3]) for bar in bars] == [1, 0]  # green, then red
    pictures.save(figure, str(tmp_path / "a.png"))
    with pytest.raises(tj.UserError, match="this model is none"):
        tj.load(FIXTURES / "gpt2").plot(["a"], tmp_path / "b.png")


def test_labels_with_decimal_commas_are_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("Text;Label\ngood;1,5\nbad;0\n")
    rows = Classification.read(str(tmp_path / "a.csv"), DataConfig())
    assert [float(label) for _, label in rows] == [1.5, 0]


def test_the_context_grows_until_the_longest_text_is_read_whole(tmp_path):
    texts = [*(f"text {n}" for n in range(9)), "a" * 199 + "z"]
    (tmp_path / "a.tsv").write_text("".join(f"{x}\t{n % 2}\n" for n, x in enumerate(texts)))
    settings = {"data.train": tmp_path / "a.tsv", "data.units": "characters"}
    task = tj.prepare("classification", settings | {"model.max_context": 1024}).task
    (row,) = task.framed({0: texts[-1:]})
    assert (task.context, texts[-1] in task.tokenizer.decode(row["ids"])) == (256, True)


def test_texts_that_differ_only_in_unicode_form_are_on_one_side_of_the_split(tmp_path):
    rows = (f"{word} {n}\t{n % 2}\n" for n in range(20) for word in ("h\xf6rt", "ho\u0308rt"))
    (tmp_path / "a.tsv").write_text("".join(rows), "utf-8")
    settings = {"data.train": tmp_path / "a.tsv", "data.holdout": 0.2}
    numbers = [text.split()[1] for text, _ in tj.prepare("classification", settings).data.valid]
    assert {numbers.count(number) for number in numbers} == {2}


@pytest.mark.parametrize("name", ["classification", "question-answering"])
def test_the_loss_accepts_the_batch_that_a_plan_sketches(name):
    config = tj.Config(task=name, model=tj.ModelConfig(layers=1, width=16, heads=2))
    task, batch = find_task(name).sketch(config, BatchSize(examples=4))
    loss = jax.eval_shape(lambda x: task.loss(task.build(tj.Rngs(0), DEFAULT), x), batch)
    assert loss.total.shape == ()
