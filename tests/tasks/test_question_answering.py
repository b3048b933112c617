import json

import numpy as np
import pytest

import transformer_jax as tj
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.questions import read_questions
from transformer_jax.tasks.text import question_answering
from transformer_jax.tasks.text.question_answering import answer_scores

MODEL = FIXTURES / "distilbert-spans"


def test_the_answer_is_the_best_span_of_transformers_logits():
    job, expected = compare.stored("distilbert-spans")
    context = job["seconds"][2]
    tokens = [(0, 3), *((i, i + 1) for i in range(4, len(context)) if context[i] != " ")]
    starts, ends = expected["logits"][2, 8 : 8 + len(tokens)].T  # after [CLS] w e g o o n [SEP]
    _, first, last = max(
        (starts[i] + ends[j], i, j) for j in range(len(tokens)) for i in range(j + 1)
    )
    found = tj.load(MODEL)({"question": job["texts"][2], "context": context})
    assert found["answer"] == context[tokens[first][0] : tokens[last][1]]


def test_fine_tuning_finds_an_answer_far_beyond_the_first_window(tmp_path):
    def row(place):
        return {
            "question": "who",
            "context": "a b " * place + "Zoé " + "c d " * 20,
            "answer": "Zoé",
        }

    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row(n)) for n in range(40)))
    settings = {"model.pretrained": MODEL, "data.train": tmp_path / "a.jsonl", "model.dropout": 0}
    settings |= {"train.steps": 100, "train.batch_tokens": 512, "optimizer.learning_rate": 0.01}
    run = tj.train("question-answering", tmp_path / "run", settings)
    answer = tj.load(run)
    assert answer.evaluate()["exact_match"] == 1
    found = answer(("who", row(500)["context"]))
    assert (found["answer"], found["start"]) == ("Zoé", 2000)


def test_every_layout_gives_the_same_question(tmp_path):
    asked = {"question": "Who?", "answers": [{"text": "Al", "answer_start": 7}]}
    flat = {
        "context": "Al met Al",
        "question": "Who?",
        "answers": {"text": ["Al"], "answer_start": [7]},
    }
    (tmp_path / "a.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": "Al met Al", "qas": [asked]}]}]}, indent=1)
    )
    (tmp_path / "a.jsonl").write_text(json.dumps(flat))
    (tmp_path / "a.csv").write_text("context,question,answer\nAl met Al,Who?,Al\n")
    found = [
        read_questions(str(tmp_path / f"a.{kind}"), DataConfig())
        for kind in ("json", "jsonl", "csv")
    ]
    assert found == [[("Al met Al", "Who?", ("Al",), start)] for start in (7, 7, 0)]
    (tmp_path / "a.csv").write_text("context,question,answer\nAl met Al,Who?,Bo\n")
    with pytest.raises(tj.UserError, match="line 2: its context does not hold its answer"):
        read_questions(str(tmp_path / "a.csv"), DataConfig())


@pytest.mark.parametrize(
    "unanswered",
    [{"answers": [], "is_impossible": True}, {"answers": {"text": [], "answer_start": []}}],
)
def test_a_question_without_an_answer_points_at_the_first_token(unanswered, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"context": "a b", "question": "who"} | unanswered)
    )
    examples, task = read_questions(str(tmp_path / "a.jsonl"), DataConfig()), tj.load(MODEL).task
    assert [(row["starts"], row["ends"]) for row in task.encode(examples)] == [(0, 0)]
    assert task.learn(examples, {}) == {"unanswerable": True}


def test_no_answer_wins_if_every_window_prefers_it(monkeypatch):
    def logits(model, mesh, rows):
        """The first token has 2, and a `z` 3."""
        return [np.tile(np.r_[2, 3 * np.equal(r["ids"][1:], z)][:, None], 2) for r in rows]

    answer = tj.load(MODEL, {"decode.allow_no_answer": True})
    (z,) = answer.tokenizer.encode("z")
    monkeypatch.setattr(question_answering, "head_logits", logits)
    pairs = [("who", "a b " * 80), ("who", "a b " * 80 + "z")]
    assert [result["answer"] for result in answer(pairs)] == ["", "z"]
    assert answer(pairs[0], allow_no_answer=False)["answer"]


def test_scores_ignore_case_articles_and_punctuation():
    scores = answer_scores([["x", "The Cat!"], ["big red dog"]], ["cat", "red dog"])
    assert scores == pytest.approx({"exact_match": 0.5, "f1": np.mean([1, 0.8])})
