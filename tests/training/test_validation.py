"""The task's scores at each validation, and the checkpoints that they keep."""

import math

import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.runs import comparison
from transformer_jax.tasks.base import find_task
from transformer_jax.training import validation
from transformer_jax.training.run_folder import RunFolder

Translation = find_task("translation")


def test_a_validation_logs_the_scores_that_its_checkpoint_has(translation_run):
    row = next(row for row in translation_run.metrics if row["step"] == 6)
    scores = tj.evaluate(translation_run.checkpoints[6])
    for name in ("loss", "bleu", "chrf"):
        assert row[f"valid_{name}"] == pytest.approx(scores[name], rel=1e-4)
    assert scores["loss"] != pytest.approx(translation_run.scores["loss"], rel=1e-3)


def test_a_checkpoint_that_is_not_kept_is_refused_with_those_that_are(translation_run):
    with pytest.raises(tj.UserError, match="no checkpoint of step 7, only of 6, 12"):
        tj.load(f"{translation_run.path}/checkpoints/7")


@pytest.fixture
def scripted(monkeypatch):
    """Makes the validations give the listed BLEU scores, and records how they were asked for."""
    bleus, calls = [], []

    def assess(self, model, mesh, examples, loss):
        calls.append((len(examples), self.setup.decode.beams))
        rows = [{"source": "a", "output": "b", "reference": "c"}] * len(examples)
        return {"bleu": bleus[len(calls) - 1], "signature": "text"}, rows

    monkeypatch.setattr(Translation, "assess", assess)
    return bleus, calls


def test_a_score_picks_the_kept_checkpoints_and_stops_early_and_is_not_computed_again(
    scripted, tmp_path, pairs_file, caplog
):
    bleus, calls = scripted
    bleus += [7, 9, 1, 2, 3]
    changes = {"train.select_by": "bleu", "train.eval_every": 2, "train.patience": 3}
    changes |= {"train.keep_best": 2, "train.keep_every": 3}
    run = tiny.train("translation", tmp_path, pairs_file, changes)
    assert (run.scores["step"], run.scores["bleu"], len(calls)) == (4, 9, 5)
    assert list(run.checkpoints) == [2, 3, 4, 6, 9, 10]
    assert comparison.summary(RunFolder(run)).scores == run.scores
    assert "bleu 9.0" in caplog.text


def test_validations_decode_greedily_and_few_examples_and_the_end_with_beams(
    scripted, tmp_path, pairs_file, caplog
):
    bleus, calls = scripted
    bleus += [1, 2, 3]
    changes = {"decode.beams": 3, "train.scored_examples": 4}
    run = tiny.train("translation", tmp_path, pairs_file, changes)
    assert calls == [(4, 1), (4, 1), (run.scores["examples"], 3)]
    assert "(greedy decoding)" in caplog.text


@pytest.mark.parametrize(
    ("task", "name", "best"),
    [("translation", "chrf", 3), ("translation", "loss", 1), ("speech-recognition", "wer", 1)],
)
def test_each_score_is_ranked_in_its_own_direction(task, name, best):
    rows = [{"valid_loss": 9}] * (name != "loss")  # A score that is NaN is left out of its row.
    rows += [{"valid_loss": 2, f"valid_{name}": value} for value in (2, 1, 3)]
    chosen = min(rows, key=lambda row: validation.rank(find_task(task), name, row))
    assert chosen[f"valid_{name}"] == best


def test_the_loss_decides_while_every_bleu_is_zero():
    first, later = ({"valid_bleu": 0.0, "valid_loss": loss} for loss in (5, math.pi))
    assert validation.rank(Translation, "bleu", later) < validation.rank(Translation, "bleu", first)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.select_by": "BLEU"}, "Did you mean bleu"),
        ({"train.select_by": "accuracy"}, "Choose from: bleu, chrf, loss"),
        ({"train.select_by": "bleu", "train.scored_examples": 0}, "above 0"),
    ],
)
def test_a_score_that_would_not_be_there_is_refused_first(tmp_path, pairs_file, changes, message):
    with pytest.raises(tj.UserError, match=message):
        tiny.train("translation", tmp_path / "run", pairs_file, changes)
    assert not (tmp_path / "run").exists()


def test_the_scoring_that_ranks_a_run_s_steps_cannot_change(tmp_path, pairs_file):
    run = tiny.train("translation", tmp_path / "run", pairs_file, {"train.select_by": "bleu"})
    with pytest.raises(tj.UserError, match=r"other settings: data\.bleu_tokenizer"):
        tiny.train("translation", run, pairs_file, {"data.bleu_tokenizer": "char"})


def test_a_missing_glossary_is_refused_before_anything_is_written(tmp_path, pairs_file):
    with pytest.raises(tj.UserError, match=r"terms\.tsv"):
        tiny.train("translation", tmp_path / "run", pairs_file, {"decode.glossary": "terms.tsv"})
    assert not (tmp_path / "run").exists()
