import json
import math

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from transformer_jax.runs.experiment import without_secrets
from transformer_jax.tasks import corpora


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def two_corpora(folder, row):
    files = [lines(folder / f"{x}.jsonl", (row(f"{x * 3} {n}") for n in range(80))) for x in "aü"]
    return {"data.train": files[0], "data.corpora.other": files[1], "data.corpora.other.weight": 3}


def turns(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("language-model", lambda text: {"text": text}),
        ("masked-lm", lambda text: {"text": text}),
        ("prompt-answer", lambda text: {"prompt": text, "answer": "yes"}),
        ("conversation", lambda text: {"messages": turns(text)}),
        ("summarisation", lambda text: {"article": text, "summary": "yes"}),
        ("classification", lambda text: {"text": text, "label": "xy"[len(text) % 2]}),
        ("tagging", lambda text: {"tokens": text.split(), "ner_tags": ["B-X", "O"]}),
    ],
)
def test_every_text_task_mixes_corpora_by_weight_and_validates_on_each(task, row, tmp_path):
    settings = two_corpora(tmp_path, row) | {"task": task, "train.epochs": 4}
    experiment = tj.prepare(
        tj.Config(), settings | {"model.context": 32, "train.batch_tokens": 256}
    )
    ids = [batch.get("source", batch["inputs"]).ravel() for batch in experiment.batches()]
    text = experiment.tokenizer.decode(np.concatenate(ids))
    assert text.count("üüü") / text.count("aaa") == pytest.approx(3, rel=0.25)
    validated = corpora.validation_corpora(experiment.task, experiment.data)
    assert [(x.name, x.weight) for x in validated] == [("main", 1), ("other", 3)]
    assert ["üüü" in str(x.task.as_row(x.examples[0])) for x in validated] == [False, True]


@pytest.mark.parametrize("weight", [0, -1])
def test_a_weight_of_zero_or_less_names_its_setting(weight):
    with pytest.raises(tj.UserError, match=rf"data\.corpora\.news\.weight={weight} is not valid"):
        tj.load_config(
            "translation", {"data.corpora.news": "a", "data.corpora.news.weight": weight}
        )


def test_documents_are_not_mixed_with_answers(tmp_path):
    answers = lines(tmp_path / "b.jsonl", [{"prompt": "a", "answer": "b"}])
    settings = two_corpora(tmp_path, lambda text: {"text": text}) | {"data.corpora.b": answers}
    with pytest.raises(tj.UserError, match=r"data\.corpora\.b\.train holds answers"):
        tj.prepare("language-model", settings)


def test_a_task_that_reads_one_corpus_refuses_several():
    with pytest.raises(tj.UserError, match="trains on one corpus"):
        tj.prepare("forecasting", {"data.train": "a.csv", "data.corpora.b": "b.csv"})


def test_a_run_stores_no_secret_of_any_corpus():
    url = "https://me:hunter2@example.org/a.tsv?token=hunter2"
    config = tj.load_config("translation", {"data.corpora.a": {"train": url, "valid": url}})
    assert "hunter2" not in str(without_secrets(config))


def test_scores_are_averaged_by_weight_and_counts_are_added():
    weighted = [corpora.ScoredCorpus("a", None, [], 1), corpora.ScoredCorpus("b", None, [], 3)]
    first = {
        "tokens": 10,
        "loss": 4.0,
        "perplexity": math.exp(4),
        "signature": "s",
        "language": "x",
    }
    second = first | {"loss": 2.0, "perplexity": math.exp(2), "language": "y"}
    scores = corpora.combined_scores(weighted, [first, second])
    overall = {name: value for name, value in scores.items() if "/" not in name}
    assert overall == {
        "tokens": 20,
        "loss": 2.5,
        "perplexity": pytest.approx(math.exp(2.5)),
        "signature": "s",
    }
    assert (scores["loss/a"], scores["language/b"]) == (4.0, "y")


SCHEDULE = {"optimizer.warmup": 2, "optimizer.schedule": "constant", "train.patience": 0}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    settings = two_corpora(folder, lambda text: {"text": text}) | SCHEDULE
    return tiny.train("language-model", folder / "run", None, settings), settings


def test_bits_per_byte_equal_a_count_by_hand(mixture):
    run = mixture[0]
    with open(f"{run.path}/held-out.other.jsonl", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    model, bits = tj.load(run), 0.0
    for text in texts:
        ids = np.array([model.tokenizer.start, *model.tokenizer.encode(text), model.tokenizer.end])
        logits = np.float64(compare.run(model.model, np.pad(ids, (0, 16 - len(ids)))[None])[0])
        probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        bits -= np.log2(probabilities[np.arange(len(ids) - 1), ids[1:]]).sum()
    expected = pytest.approx(
        bits / sum(len(text) + 3 for text in texts), rel=1e-4
    )  # ü has 2 bytes.
    assert model.evaluate()["bits_per_byte/other"] == expected
    assert run.scores["bits_per_byte/other"] == expected
    (best,) = (row for row in run.metrics if row["step"] == run.scores["step"])
    assert best["valid_bits_per_byte/other"] == expected


def test_a_resumed_mixture_equals_the_unbroken_one(mixture, tmp_path):
    unbroken, settings = mixture
    tiny.train("language-model", tmp_path, None, settings | {"train.steps": 6})
    resumed = tiny.train("language-model", tmp_path, None, settings)
    assert tiny.losses(resumed) == tiny.losses(unbroken)
    assert tiny.state_bits(resumed) == tiny.state_bits(unbroken)


def test_a_mixture_resumes_only_with_the_same_corpora_and_weights(mixture, tmp_path):
    run, settings = mixture
    other = lines(tmp_path / "a.jsonl", ({"text": f"new {n}"} for n in range(9)))
    for change, message in [
        ({"data.corpora.other": other}, r"data\.corpora\.other\.train does not hold"),
        ({"data.corpora.other.weight": 2}, r"other\.weight \(3\.0 there, 2\.0 here\)"),
        ({"data.corpora.new": other}, r"data\.corpora\.new\.train \(None there"),
    ]:
        with pytest.raises(tj.UserError, match=message):
            tiny.train("language-model", run.path, None, settings | change)
