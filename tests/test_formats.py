"""`formats/N` has a run that a release with format N saved. It is never written again."""

import json
import shutil

import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.training.run_folder import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def saved(request, tmp_path):
    return shutil.copytree(tiny.ROOT / f"tests/formats/{request.param}", tmp_path / "saved")


def test_a_saved_run_opens_predicts_and_resumes_by_its_old_command(saved):
    expected, run = json.loads((saved / "expected.json").read_text("utf-8")), saved / "run"
    translate, before = tj.load(run), tiny.losses(run)
    assert translate(list(expected["outputs"])) == list(expected["outputs"].values())
    assert translate.evaluate()["loss"] == pytest.approx(expected["loss"], rel=1e-4)

    longer = {"data.train": saved / "pairs.tsv", "train.steps": expected["later_step"]}
    later = tiny.losses(tj.train("translation", run, longer))
    assert later[: len(before)] == before
    assert later[-1][1] == pytest.approx(expected["later_loss"], rel=1e-3)


def test_a_saved_run_resumes_by_its_config(saved):
    run = saved / "run"
    step = tiny.latest_step(run)
    assert tj.train(run / "config.yaml", run, {"data.train": saved / "pairs.tsv"}).metrics
    assert tiny.latest_step(run) == step


@pytest.mark.parametrize("saved", [1], indirect=True)  # Later checkpoints have a copy of them.
def test_a_saved_run_without_the_digests_of_its_data_does_not_resume(saved):
    (saved / "run/run.json").unlink()
    with pytest.raises(tj.UserError, match=r"run\.json is missing"):
        tj.train("translation", saved / "run", {"data.train": saved / "pairs.tsv"})


def test_a_run_of_a_newer_version_is_refused_and_left_as_it_is(saved):
    config, newer = saved / "run/config.yaml", FORMAT_VERSION + 1
    config.write_text(f"format_version: {newer}\nsomething: new\n")
    before = tiny.contents(saved)
    for call in (tj.load, lambda run: tiny.train("translation", run, saved / "pairs.tsv")):
        with pytest.raises(tj.UserError, match=f"format version {newer}.* Upgrade"):
            call(saved / "run")
    assert tiny.contents(saved) == before
