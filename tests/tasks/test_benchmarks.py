import json

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import benchmarks

GPT2 = FIXTURES / "gpt2"
CHOICES = ["a", "the cat sat on a mat", "we go", "no"]
QUESTIONS = [
    {"query": query, "choices": CHOICES, "gold": gold}
    for query, gold in (("the cat", 0), ("we go", 1), ("a mat", 0), ("the cat sat", 2), ("on", 1))
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_accuracies_follow_from_the_score_of_a_space_and_each_choice(tmp_path):
    scores = tj.evaluate(GPT2, {"data.test": write(tmp_path / "a.jsonl", QUESTIONS)})
    pairs = [(row["query"], f" {choice}") for row in QUESTIONS for choice in CHOICES]
    logprobs = np.reshape([x["logprob"] for x in tj.load(GPT2).score(pairs)], (-1, len(CHOICES)))
    gold, by_length = [row["gold"] for row in QUESTIONS], logprobs / list(map(len, CHOICES))
    assert scores == pytest.approx(
        {
            "examples": 5,
            "loss": -logprobs[range(5), gold].mean(),
            "accuracy": np.mean(logprobs.argmax(axis=1) == gold),
            "normalised_accuracy": np.mean(by_length.argmax(axis=1) == gold),
        },
        rel=1e-4,
    )


def test_training_logs_benchmarks_and_can_select_by_one(tmp_path):
    (tmp_path / "a.txt").write_text("one two three four " * 200)
    rows = [("one two", "three"), ("two three", " four"), ("one two", "four"), ("four one", "two")]
    words = write(tmp_path / "words.jsonl", [{"context": a, "continuation": b} for a, b in rows])
    quiz = [{"query": "one two", "choices": ["one", "three"], "gold": 1}]
    changes = {
        "train.benchmarks": [words, write(tmp_path / "quiz.jsonl", quiz)],
        "train.select_by": "loss/quiz",
        **{"train.steps": 60, "train.eval_every": 30, "model.dropout": 0},
    }
    run = tiny.train("language-model", tmp_path / "run", tmp_path / "a.txt", changes)
    best = min((x for x in run.metrics if "valid_loss" in x), key=lambda x: x["valid_loss/quiz"])
    assert (best["valid_accuracy/words"], best["valid_accuracy/quiz"]) == (0.75, 1)
    assert (run.scores["step"], run.scores["accuracy/words"]) == (best["step"], 0.75)
    scores = tj.evaluate(run, {"data.test": words})
    assert scores["perplexity"] == pytest.approx(np.exp(best["valid_loss/words"]), rel=1e-3)


def test_a_table_holds_its_choices_as_json(tmp_path):
    (tmp_path / "a.csv").write_text('gold,query,choices\n1,Two?,"[""one"", 2]"\n')
    found = benchmarks.read_questions(str(tmp_path / "a.csv"), DataConfig(), benchmarks.CHOICES)
    assert found == [("Two?", ("one", "2"), 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gold": 4}, "gold is '4'"),
        ({"gold": -1}, "gold is '-1'"),
        ({"gold": True}, "gold is 'True'"),
        ({"choices": ["a"]}, "choices must list two or more"),
        ({"choices": ["a", " "]}, "choice 1 is empty"),
        ({"query": None}, "the query is empty"),
    ],
)
def test_a_faulty_question_is_named_by_its_row(change, message, tmp_path):
    path = write(tmp_path / "a.jsonl", [QUESTIONS[0], QUESTIONS[0] | change])
    with pytest.raises(tj.UserError, match=f"a.jsonl, line 2: {message}"):
        benchmarks.read_questions(str(path), DataConfig(), benchmarks.CHOICES)


def test_rows_of_another_kind_are_refused(documents_file, tmp_path):
    path = write(tmp_path / "a.jsonl", QUESTIONS)
    with pytest.raises(tj.UserError, match="has rows for task=multiple-choice"):
        tj.evaluate(GPT2, {"data.test": path, "task": "last-word"})
    with pytest.raises(tj.UserError, match=r"in train\.benchmarks, needs the columns"):
        tj.prepare(
            "language-model", dict.fromkeys(["data.train", "train.benchmarks"], documents_file)
        )
