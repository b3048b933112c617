"""Weights & Biases runs offline here, and MLflow on a local file. Neither sends telemetry."""

import shutil
import sys
from pathlib import Path

import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.training import trackers

RUN = trackers.TrackedRun("abc123", "project", "name", {"model.width": 16, "a (digest)": "f0"})


@pytest.fixture
def service(monkeypatch):
    class Recording:
        runs, rows, ends = [], [], []

        def __init__(self, run):
            self.runs.append(run)

        def send(self, row):
            self.rows.append(row)

        def finish(self, has_ended):
            self.ends.append(has_ended)

    monkeypatch.setitem(trackers.SERVICES, "wandb", Recording)
    monkeypatch.setattr(trackers, "library", lambda name: None)
    return Recording


def test_a_tracker_gets_every_row_once_under_one_key_and_no_place_of_data(
    service, language_run, documents_file, tmp_path
):
    copy = shutil.copytree(language_run, tmp_path / "run")
    for _ in range(2):
        run = tj.train(copy / "config.yaml", copy, {"train.tracker": "wandb", "train.steps": 14})
    assert [row for row in service.rows if "loss" in row] == run.metrics
    assert service.rows[-1]["best_loss"] == run.scores["loss"]
    assert service.runs[0].key == service.runs[1].key
    assert service.ends == [True, True]
    assert str(documents_file) not in str(service.runs)


@pytest.mark.parametrize("method", ["__init__", "send", "finish"])
def test_a_failing_tracker_gives_one_warning_without_its_password(service, caplog, method):
    def fail(self, argument):
        raise ConnectionError("https://me:secret@tracker.example is down")

    setattr(service, method, fail)
    with trackers.Tracker("wandb", RUN) as tracker:
        tracker.add({"step": 1})
        tracker.add({"step": 2})
    assert caplog.text.count("Could not log to wandb") == 1
    assert "secret" not in caplog.text


def test_a_missing_extra_is_named_before_anything_is_written(tmp_path, documents_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(tj.UserError, match="extra `mlflow`"):
        tiny.train("language-model", tmp_path / "run", documents_file, {"train.tracker": "mlflow"})
    assert not (tmp_path / "run").exists()


def send_in_two_sessions(name):
    for step in (1, 2):
        with trackers.Tracker(name, RUN) as tracker:
            tracker.add({"step": step, "valid_bleu/news": 10.0 * step})


@pytest.mark.tracker
def test_mlflow_has_one_run_with_the_rows_of_both_sessions(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client = trackers.library("mlflow").MlflowClient()
    send_in_two_sessions("mlflow")
    assert "Could not log" not in caplog.text
    (run,) = client.search_runs([client.get_experiment_by_name("project").experiment_id])
    history = client.get_metric_history(run.info.run_id, "valid_bleu/news")
    assert [(x.step, x.value) for x in history] == [(1, 10), (2, 20)]
    assert (run.info.status, run.data.params["model.width"]) == ("FINISHED", "16")


@pytest.mark.tracker
def test_wandb_has_one_id_for_both_sessions_and_not_the_command_line(tmp_path, monkeypatch, caplog):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("sys.argv", ["train.py", "data.train=https://me:hunter2@data.example/a"])
    send_in_two_sessions("wandb")
    trackers.library("wandb").teardown()
    assert "Could not log" not in caplog.text
    logs = list(Path(tmp_path).glob("wandb/offline-run-*/run-*.wandb"))
    assert {path.name for path in logs} == {"run-abc123.wandb"}
    assert all(b"valid_bleu/news" in path.read_bytes() for path in logs)
    files = (path for path in Path(tmp_path).rglob("*") if path.is_file())
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == []
