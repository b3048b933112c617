import runpy
import sys

import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.tasks.base import TASKS, find_task


@pytest.fixture(autouse=True)
def _forget_new_tasks():
    before = dict(TASKS)
    yield
    TASKS.clear()
    TASKS.update(before)


def define_word_count():
    class WordCount(tj.Task):
        name, body = "word-count", "encoder"

        def build(self, rngs, compute):
            return tj.TextEncoder(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

        def predict(self, model, mesh, inputs, decode):
            return [{"text": len(text.split())} for text in inputs.values()]

    return WordCount


def test_a_task_that_only_predicts_needs_two_methods_and_refuses_to_train():
    define_word_count()
    assert tj.load(FIXTURES / "bert-vectors", {"task": "word-count"})("we go") == 2
    with pytest.raises(tj.UserError, match="word-count only predicts"):
        tj.prepare("classification", {"task": "word-count", "data.train": "synthetic"})


@pytest.mark.parametrize("task", ["embedding", "contacts"])
def test_scoring_a_task_that_only_predicts_says_so(task, pairs_file):
    with pytest.raises(tj.UserError, match=f"{task} only predicts"):
        tj.evaluate(FIXTURES / "esm-words", {"task": task, "data.test": pairs_file})


@pytest.mark.parametrize("taken", [{"name": "tagging"}, {"name": "mine", "aliases": ("ner",)}])
def test_a_name_of_another_task_is_refused_and_registers_nothing(taken):
    before = dict(TASKS)
    with pytest.raises(tj.UserError, match=r"belongs to .*\.Tagging"):
        type("Mine", (tj.Task,), taken)
    assert before == TASKS


def test_defining_the_same_class_again_replaces_it():
    first, second = define_word_count(), define_word_count()
    assert find_task("word-count") is second is not first


def test_the_example_of_the_first_release_still_learns(tmp_path, monkeypatch, capsys):
    """released/own_task.py is that release's examples/own_task.py, and is never edited."""
    rows = [(a, " ".join(x for x in ("cat", "dog", ".") if x in a)) for a, _ in sentence_pairs(300)]
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{topics}\n" for text, topics in rows))
    settings = {"task": "topics", "model.attention": "sigmoid", "optimizer.learning_rate": 0.02}
    settings |= {"train.steps": 400, "train.eval_every": 400, "train.log_every": 100}
    arguments = tiny.arguments("classification", tmp_path / "run", tmp_path / "a.tsv", settings)
    monkeypatch.setattr(sys, "argv", ["own_task.py", *arguments, "data.holdout=0.2"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(tiny.ROOT / "tests/tasks/released/own_task.py"))
    assert float(dict(map(str.split, capsys.readouterr().out.splitlines()))["accuracy"]) > 0.95
