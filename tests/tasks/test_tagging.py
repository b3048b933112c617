import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.tagged import read_tagged
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.tasks.text.tagging import entities, entity_scores


def test_entities_are_read_as_conlls_scorer_reads_them():
    tags = ["B-A", "I-A", "B-A", "O", "I-A", "I-B", "S-B", "B-C", "E-C", "NOUN"]
    assert entities(tags) == [
        ("A", 0, 1),
        ("A", 2, 2),
        ("A", 4, 4),
        ("B", 5, 5),
        ("B", 6, 6),
        ("C", 7, 8),
        ("NOUN", 9, 9),
    ]


def test_an_entity_counts_only_with_both_ends_right():
    scores = entity_scores([["B-A", "I-A", "B-B"], ["O"]], [["B-A", "O", "B-B"], ["B-A"]])
    assert scores == pytest.approx(
        {"precision": 1 / 3, "recall": 1 / 2, "f1": 0.4, "accuracy": 0.5}
    )


def test_conll_and_json_lines_give_the_same(tmp_path):
    (tmp_path / "a.conll").write_text("-DOCSTART- -X- O\n\nNew NN B-LOC\nYork NN I-LOC\n\t\nHi\tO")
    lines = '{"tokens": ["New", "York"], "ner_tags": ["B-LOC", "I-LOC"]}\n'
    lines += '{"tokens": ["Hi"], "tags": ["O"]}'
    (tmp_path / "a.jsonl").write_text(lines)
    for name in ("a.conll", "a.jsonl"):
        found = read_tagged(str(tmp_path / name), DataConfig())
        assert found == [(("New", "York"), ("B-LOC", "I-LOC")), (("Hi",), ("O",))]


def test_a_tagger_learns_and_finds_entities_in_text_of_any_length(tmp_path):
    def tag(word):
        return "B-PET" if word in ("dog", "wild-cat") else "O"

    sentences = [en[:-1].replace("cat", "wild-cat").split() for en, _ in sentence_pairs(200)]
    (tmp_path / "a.txt").write_text(
        "\n".join("".join(f"{w}\t{tag(w)}\n" for w in s) for s in sentences)
        + "\nhot\tB-PET\nhound\tI-PET"
    )
    changes = {
        "train.steps": 120,
        "train.eval_every": 120,
        "optimizer.learning_rate": 0.01,
        "data.holdout": 0.2,
    }
    run = tiny.train("tagging", tmp_path / "run", tmp_path / "a.txt", changes)
    assert tj.evaluate(run)["f1"] > 0.9
    text = "The king sees a dog because the man hears a wild-cat " * 8
    found = tj.load(run)(text)
    assert [text[e["start"] : e["end"]] for e in found] == ["dog", "wild-cat"] * 8
