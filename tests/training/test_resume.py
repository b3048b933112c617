import shutil
from pathlib import Path

import pytest

import transformer_jax as tj
from tests import tiny


@pytest.fixture
def copy(translation_run, tmp_path):
    return shutil.copytree(translation_run, tmp_path / "run")


def test_a_continued_run_equals_the_unbroken_one_bit_for_bit(tmp_path, pairs_file):
    changes = {"optimizer.schedule": "constant", "train.average": 0.9, "train.steps": 30}
    whole = tiny.train("translation", tmp_path / "whole", pairs_file, changes)
    tiny.train("translation", tmp_path / "parts", pairs_file, changes | {"train.steps": 12})
    moved = tmp_path / "moved.tsv"
    moved.write_bytes(pairs_file.read_bytes().replace(b"\n", b"\r\n"))
    parts = tiny.train("translation", tmp_path / "parts", moved, changes)
    assert tiny.losses(parts) == tiny.losses(whole)
    assert tiny.state_bits(parts) == tiny.state_bits(whole)


def test_a_longer_run_takes_the_longer_schedule_from_where_it_is(copy):
    changes = {"train.steps": 40, "train.accumulate": 2, "compute.scan": True}
    rates = {
        r["step"]: r["learning_rate"] for r in tj.train(copy / "config.yaml", copy, changes).metrics
    }
    assert rates[12] < 0.001
    assert rates[14] == pytest.approx(0.006)


def test_a_finished_run_trains_no_further(copy, translation_run, pairs_file):
    assert tiny.train("translation", copy, pairs_file).metrics == translation_run.metrics


@pytest.mark.parametrize(
    "change", [{"model.width": 32}, {"train.seed": 1}, {"optimizer.learning_rate": 0.1}]
)
def test_another_setting_is_refused_by_name_and_nothing_is_touched(copy, pairs_file, change):
    before = tiny.contents(copy)
    with pytest.raises(tj.UserError, match=next(iter(change))):
        tiny.train("translation", copy, pairs_file, change)
    assert tiny.contents(copy) == before


def test_other_data_is_refused_and_nothing_is_touched(copy, pairs_file, tmp_path):
    (tmp_path / "more.tsv").write_bytes(pairs_file.read_bytes() + b"one\tmore\n")
    before = tiny.contents(copy)
    with pytest.raises(tj.UserError, match=r"data\.train does not hold"):
        tiny.train("translation", copy, tmp_path / "more.tsv")
    assert tiny.contents(copy) == before


def test_a_users_own_files_are_never_overwritten(tmp_path, pairs_file):
    (tmp_path / "config.yaml").write_text("mine: true")
    with pytest.raises(tj.UserError, match=r"not a run, but has a config\.yaml"):
        tiny.train("translation", tmp_path, pairs_file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine: true"]


def test_missing_checkpoints_are_an_error_and_never_fresh_weights(copy, pairs_file):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(tj.UserError, match="missing"):
        tj.load(copy)
    with pytest.raises(tj.UserError, match="missing"):
        tiny.train("translation", copy, pairs_file)


def test_a_damaged_checkpoint_is_an_error(copy):
    for path in (copy / "checkpoints").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(tj.UserError, match="damaged"):
        tj.load(copy)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gated: false", "gated: true", "gate.kernel is missing"),
        ("qk_norm: true", "qk_norm: false", "unexpected in the model"),
        ("format_version: 1", "format_version: 99", "Upgrade transformer-jax"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(copy, old, new, message):
    config = Path(copy, "config.yaml")
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(tj.UserError, match=message):
        tj.load(copy)


def test_half_written_files_are_never_picked(copy, pairs_file):
    (copy / "checkpoints" / "14.orbax-checkpoint-tmp" / "state").mkdir(parents=True)
    with open(copy / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 14, "loss": 0}\n{"step": 16, "lo')
    run = tiny.train("translation", copy, pairs_file, {"train.steps": 16})
    assert [row["step"] for row in run.metrics if row["loss"]] == list(range(2, 17, 2))
    assert not list((copy / "checkpoints").glob("*tmp*"))
