"""The further sums that a task returns in `Loss.metrics`."""

import math

import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.training.metrics import TRAINER_COLUMNS, task_columns


def test_metrics_are_logged_per_unit_of_weight_and_resume_between_two_rows(
    tmp_path, documents_file, monkeypatch
):
    task = type(tj.prepare("language-model", {"data.train": documents_file}).task)

    def loss(*args, real=task.loss, **kwargs):
        sums = real(*args, **kwargs)
        return sums._replace(metrics={"bits": sums.total / math.log(2), "half": sums.weight / 2})

    monkeypatch.setattr(task, "loss", loss)
    changes = {"train.accumulate": 2, "train.log_every": 3, "train.checkpoint_every": 1}
    run = tiny.train("language-model", tmp_path, documents_file, changes)
    rows = run.metrics
    for prefix, count in (("", 4), ("valid_", 2)):
        logged = [row for row in rows if f"{prefix}loss" in row]
        assert [row[f"{prefix}half"] for row in logged] == [0.5] * count
        bits = [row[f"{prefix}loss"] / math.log(2) for row in logged]
        assert [row[f"{prefix}bits"] for row in logged] == pytest.approx(bits, rel=1e-5)
    assert rows[0].keys() - TRAINER_COLUMNS == {"bits", "half"}

    # Step 11 is left, whose record holds the sums of two of the last row's three steps.
    (tmp_path / "checkpoints/12").rename(tmp_path / "lost")
    resumed = tiny.train("language-model", tmp_path, documents_file, changes).metrics
    assert resumed[-1]["tokens_per_second"] != rows[-1]["tokens_per_second"]
    assert [row["bits"] for row in resumed] == [row["bits"] for row in rows]


@pytest.mark.parametrize("name", ["loss", "step", "valid_loss"])
def test_a_metric_cannot_overwrite_one_of_the_trainers(name):
    with pytest.raises(tj.UserError, match=f"logs {name} itself"):
        task_columns({name: 1.0}, 2.0)


def test_a_metric_that_is_not_finite_is_left_out_of_the_json():
    assert task_columns({"a": math.nan, "b": 3.0}, 2.0) == {"b": 1.5}
