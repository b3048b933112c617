import shutil
from pathlib import Path

import pytest
import yaml
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import transformer_jax as tj
from tests import tiny
from tests.forking import Fork
from transformer_jax.training import evaluation


def test_a_run_folder_has_what_the_design_lists(translation_run):
    folder, rows = Path(translation_run), translation_run.metrics
    assert yaml.safe_load((folder / "config.yaml").read_text())["format_version"] == 2
    assert (folder / "tokenizer.json").is_file()
    assert not (folder / "lease.json").exists()
    assert b"valid_loss" in next(folder.glob("tensorboard/events.out.tfevents.*")).read_bytes()
    assert [row["step"] for row in rows if row["tokens_per_second"] > 0] == [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in rows if "valid_loss" in row] == [6, 12]


def test_a_moved_run_predicts_without_its_data(tmp_path, pairs_file, monkeypatch):
    data = shutil.copy(pairs_file, tmp_path / "pairs.tsv")
    run = tiny.train("translation", tmp_path / "run", data, {"data.cache": tmp_path / "cache"})
    expected = tj.load(run)("A dog sees the cat.")
    shutil.move(run, tmp_path / "moved here")
    shutil.rmtree(tmp_path / "cache")
    data.unlink()
    monkeypatch.chdir(tmp_path)
    assert tj.load("moved here")("A dog sees the cat.") == expected


def test_early_stopping_keeps_the_best_and_the_last_two(tmp_path, pairs_file, monkeypatch):
    real, seen = evaluation.Evaluator.sums, []

    def worse_after_two(self, weights, batches):
        total, weight, _ = real(self, weights, batches)
        seen.append(total / weight)
        return [5, 3, 4, 4][len(seen) - 1], 1, {}

    with monkeypatch.context() as patch:
        patch.setattr(evaluation.Evaluator, "sums", worse_after_two)
        changes = {"train.eval_every": 2, "train.patience": 2, "train.checkpoint_every": 1}
        run = tiny.train("translation", tmp_path, pairs_file, changes)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["4", "7", "8"]
    assert tj.evaluate(run)["loss"] == pytest.approx(seen[1], rel=1e-5)


def test_a_nan_stops_the_run_and_the_last_good_checkpoint_stays(tmp_path, pairs_file):
    # The rate climbs until the weights overflow.
    rate = {"learning_rate": 1e7, "schedule": "constant", "warmup": 100, "weight_decay": 1}
    changes = {"optimizer": rate, "train.checkpoint_every": 1, "train.eval_every": 1}
    with pytest.raises(tj.UserError, match="NaN"):
        tiny.train("translation", tmp_path, pairs_file, changes | {"train.patience": 0})
    assert tj.evaluate(tmp_path)["loss"] == pytest.approx(
        tiny.rows(tmp_path)[0]["valid_loss"], 1e-4
    )


def test_utilisation_and_a_profile_are_recorded_when_asked(tmp_path, pairs_file):
    changes = {"train.peak_teraflops": 2, "train.profile_step": 3}
    # XLA's profiler has crashed in a process that had run hundreds of other tests.
    tiny.finish(
        Fork("-m", "transformer_jax", *tiny.arguments("translation", tmp_path, pairs_file, changes))
    )
    row = tiny.rows(tmp_path)[0]
    assert row["utilisation"] == pytest.approx(row["flops_per_second"] / 2e12)
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_epochs_count_passes_over_the_data(pairs_file):
    settings = {"data.train": pairs_file, **tiny.SETTINGS, "model.context": 64, "data.copying": 0}
    once, thrice = (tj.prepare("translation", settings | {"train.epochs": n}) for n in (1, 3))
    examples = [sum(b["segments"].max(axis=1).sum() for b in e.batches()) for e in (once, thrice)]
    assert examples == [285, 3 * 285]


def test_the_final_scores_cover_the_whole_validation_split_up_to_a_cap(
    tmp_path, pairs_file, monkeypatch
):
    changes = {"data.valid": pairs_file}
    assert tiny.train("translation", tmp_path, pairs_file, changes).scores["examples"] == 300
    monkeypatch.setattr("transformer_jax.runs.finishing.MAX_SCORED_EXAMPLES", 7)
    assert tiny.train("translation", tmp_path, pairs_file, changes).scores["examples"] == 7


def test_an_event_file_has_the_framing_that_tensorboardx_writes(translation_run, tmp_path):
    content = next(Path(translation_run).glob("tensorboard/events.*")).read_bytes()
    writer, rest, steps = RecordWriter(str(tmp_path / "copy")), content, []
    while rest:
        end = 12 + int.from_bytes(rest[:8], "little")
        writer.write(rest[12:end])
        steps.append(Event.FromString(rest[12:end]).step)
        rest = rest[end + 4 :]
    writer.close()
    assert (tmp_path / "copy").read_bytes() == content
    assert steps == [0, 2, 4, 6, 8, 10, 12]
