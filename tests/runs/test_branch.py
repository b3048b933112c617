import shutil

import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax import cli


def test_a_branch_that_changes_nothing_ends_like_its_parent(language_run, tmp_path):
    before = tiny.contents(language_run)
    run = tj.branch(language_run.checkpoints[6], tmp_path, cooldown=False)
    assert tiny.state_bits(run) == tiny.state_bits(language_run)
    assert tiny.losses(run) == tiny.losses(language_run)[3:]
    assert tiny.contents(language_run) == before


def test_a_cooldown_falls_from_the_checkpoints_rate_and_resumes_without_its_parent(
    language_run, tmp_path
):
    parent, out = shutil.copytree(language_run, tmp_path / "parent"), tmp_path / "cooled"
    settings = "train.steps=10", "train.log_every=1", "train.keep_every=8"
    with pytest.raises(SystemExit, match="0"):
        cli.main(["branch", f"{parent}/checkpoints/6", "--out", str(out), *settings])
    # The parent's rate falls from 0.006 over the last 7 of its 12 steps.
    rates = {7 + n: 0.006 * 6 / 7 * (4 - n) / 4 for n in range(4)}
    assert {x["step"]: x["learning_rate"] for x in tiny.rows(out)} == pytest.approx(rates, rel=1e-5)

    adapted = tj.load_config("language-model", {"model.pretrained": out}).optimizer
    assert (adapted.name, adapted.cooldown_start, adapted.warmup) == ("muon", None, 100)

    whole = tiny.state_bits(out)
    shutil.rmtree(out / "checkpoints/10")
    shutil.rmtree(parent)
    assert tiny.state_bits(tj.train(out / "config.yaml", out)) == whole


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (12, {}, "has cooled down"),
        (6, {"train.steps": 4}, "would end at step 4"),
        (6, {"train.seed": 1}, "train.seed cannot change"),
        (6, {"optimizer.name": "adamw"}, "optimizer.name cannot change"),
        (5, {}, "only of 6, 12"),
    ],
)
def test_a_branch_that_makes_no_sense_is_refused(language_run, tmp_path, step, changes, message):
    with pytest.raises(tj.UserError, match=message):
        tj.branch(f"{language_run.path}/checkpoints/{step}", tmp_path / "out", changes)
    assert not (tmp_path / "out").exists()


def test_a_branch_never_goes_into_another_run(language_run):
    with pytest.raises(tj.UserError, match="holds another run"):
        tj.branch(language_run.checkpoints[6], language_run)
