import json
import shutil
from pathlib import Path

import pytest
import yaml

import transformer_jax as tj
from tests import tiny
from transformer_jax.config import presets
from transformer_jax.runs import resume
from transformer_jax.training.run_folder import RunFolder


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
    peak = tj.load_config(copy / "config.yaml").optimizer.learning_rate
    assert rates[12] < peak / 6
    assert rates[14] == pytest.approx(peak)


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
        ("format_version: 2", "format_version: 99", "Upgrade transformer-jax"),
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


def resumed(run, source="translation", overrides=None):
    """The config that a command would resume with."""
    folder = RunFolder(run)
    request = resume.read_request(source, overrides or {}, folder)
    return resume.resumed_config(request, resume.saved_config(folder), folder)


def edit(run, settings=None, **facts):
    config = tj.load_config(run / "config.yaml", settings)
    RunFolder(run).write_settings(config.model_dump())
    RunFolder(run).update_facts(**facts)


def test_the_old_command_resumes_after_its_preset_has_changed(copy, pairs_file, monkeypatch):
    changed = yaml.safe_load(presets.text("translation"))
    changed["model"] |= {"qk_norm": False, "dropout": 0.3}
    changed |= {"optimizer": {"name": "adamw"}, "decode": {"length_penalty": 2}}
    monkeypatch.setattr(presets, "text", lambda name: yaml.safe_dump(changed))
    before = tj.load_config(copy / "config.yaml")
    assert resumed(copy, overrides={"data.train": pairs_file, **tiny.SETTINGS}) == before


def test_what_the_user_leaves_out_comes_from_the_run(copy):
    edit(copy, {"decode.length_penalty": 2})
    config = resumed(copy, overrides={"train.epochs": 9, "decode.max_new_tokens": 5})
    assert (config.train.steps, config.train.epochs, config.model.width) == (None, 9, 16)
    assert (config.decode.length_penalty, config.decode.max_new_tokens) == (2, 5)


def test_a_changed_line_of_the_users_file_is_refused(copy, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: translation\nmodel: {width: 32}")
    with pytest.raises(tj.UserError, match=r"model.width \(16 there, 32 here\)"):
        resumed(copy, tmp_path / "mine.yaml")


@pytest.mark.parametrize("recorded", [True, False], ids=["new run", "first release's run"])
@pytest.mark.parametrize(("preset", "key"), [("rnn-luong", "recurrent"), ("shakespeare", "task")])
def test_another_preset_or_task_is_refused(copy, pairs_file, recorded, preset, key):
    if not recorded:
        facts = json.loads((copy / "run.json").read_text())
        (copy / "run.json").write_text(json.dumps({"fingerprints": facts["fingerprints"]}))
    with pytest.raises(tj.UserError, match=f"other settings: .*{key} "):
        resumed(copy, preset, {"data.train": pairs_file, **tiny.settings_for(preset)})


@pytest.mark.parametrize("source", ["translation", "config.yaml"])
def test_choices_made_for_other_devices_are_made_again(copy, source):
    choices = {
        "mesh.fsdp": 4,
        "mesh.tensor": 2,
        "train.accumulate": 4,
        "compute.attention": "cudnn",
    }
    edit(copy, choices, devices="8 x NVIDIA H100")
    config = resumed(copy, copy / source if "." in source else source)
    assert config.mesh.tensor == 1
    assert config.mesh.fsdp == config.train.accumulate == config.compute.attention == "auto"
    assert resumed(copy, overrides={"train.accumulate": 4}).train.accumulate == 4


def test_on_the_same_devices_an_automatic_choice_stays(copy):
    edit(copy, choices={"train.accumulate": 4})
    config = resumed(copy)
    assert resume.earlier_choices(config, config, RunFolder(copy)) == {"train.accumulate": 4}


def test_a_copied_config_does_not_make_a_folder_a_run(copy, tmp_path, pairs_file):
    (tmp_path / "mine").mkdir()
    shutil.copy(copy / "config.yaml", tmp_path / "mine")
    (tmp_path / "mine/tokenizer.json").write_text("my own")
    before = tiny.contents(tmp_path / "mine")
    with pytest.raises(tj.UserError, match="is not a run"):
        tiny.train("translation", tmp_path / "mine", pairs_file)
    assert tiny.contents(tmp_path / "mine") == before


@pytest.mark.parametrize("left", [None, b"", b'{"fingerprints": {"data.tr'])
def test_without_a_sound_run_json_other_data_is_still_refused(copy, pairs_file, tmp_path, left):
    (copy / "run.json").unlink() if left is None else (copy / "run.json").write_bytes(left)
    (tmp_path / "more.tsv").write_bytes(pairs_file.read_bytes() + b"one\tmore\n")
    with pytest.raises(tj.UserError, match=r"data\.train does not hold"):
        tiny.train("translation", copy, tmp_path / "more.tsv")


def test_cut_files_are_mended_by_resuming(copy, pairs_file):
    facts, lines = RunFolder(copy).facts, (copy / "metrics.jsonl").read_text().splitlines(True)
    (copy / "run.json").write_text("{")
    (copy / "metrics.jsonl").write_text("".join([lines[0][:20], "\0\0\n", *lines[1:]]))
    run = tiny.train("translation", copy, pairs_file, {"train.steps": 14})
    assert [row["step"] for row in run.metrics] == [4, 6, 8, 10, 12, 14]
    assert RunFolder(copy).facts["fingerprints"] == facts["fingerprints"]


@pytest.mark.parametrize("name", ["config.yaml", "task.json"])
def test_a_cut_file_that_a_model_needs_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[: 35 if "yaml" in name else 1])
    with pytest.raises(tj.UserError, match=f"{name} is (cut short|damaged)"):
        tj.load(copy)


def test_a_run_inside_its_data_folder_resumes(copy, pairs_file, tmp_path):
    shutil.copy(pairs_file, tmp_path)
    assert tiny.train("translation", copy, tmp_path).metrics[-1]["step"] == 12
