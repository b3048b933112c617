"""A run's length in tokens and in minutes."""

import shutil

import jax
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.training import length
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.loop import Loop
from transformer_jax.training.optimizer import OptimizerConfig, Phases, make_schedule


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(length, "time", clock)
    monkeypatch.setattr("transformer_jax.training.loop.time", clock)
    return clock


@pytest.mark.parametrize(
    ("written", "count"),
    [("1e4", 10**4), ("10k", 10**4), ("30M", 3 * 10**7), ("2.5B", 25 * 10**8), ("4.1M", 4_100_000)],
)
def test_a_count_may_be_written_short(written, count):
    assert TrainConfig(tokens=written).tokens == count


def test_every_count_takes_the_short_form_and_no_text_does():
    changes = {"data.vocabulary": "8k", "train.accumulate": "1e1", "data.prefix": "1e4"}
    config = tj.load_config("translation", changes)
    assert (config.data.vocabulary, config.train.accumulate) == (8000, 10)
    assert config.data.prefix == "1e4"


@pytest.mark.parametrize("written", ["1.0005k", "1e-1", "k", "3B", "1e99"])
def test_a_count_that_is_no_whole_number_in_range_is_refused(written):
    with pytest.raises(tj.UserError, match=r"steps=.* is not valid"):
        TrainConfig(steps=written)


@pytest.mark.parametrize("batch", [{}, {"train.batch_size": 8}])
def test_the_batches_of_a_run_hold_the_tokens_asked_for(pairs_file, batch):
    settings = {"data.train": pairs_file, **tiny.SETTINGS, **batch, "train.tokens": "20k"}
    batches = tj.prepare("translation", settings).batches()
    assert sum(batch["targets"].size for batch in batches) == pytest.approx(20_000, rel=0.03)


def test_plan_gives_the_steps_of_some_tokens_or_minutes():
    small = {"model.layers": 1, "train.batch_tokens": 4096}
    assert tj.plan("language-model", small | {"train.tokens": 40_960})["steps"] == 10
    plan = tj.plan("language-model", small | {"train.minutes": 30}, device="v5e")
    assert plan["hours"] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("name", ["trapezoid", "cosine", "inverse_sqrt"])
def test_a_schedule_is_the_same_with_its_length_as_an_argument(name):
    config = OptimizerConfig(schedule=name, floor=0.1)
    traced = jax.jit(lambda phases, step: make_schedule(config, phases)(step))
    for step in (0, 30, 300, 499):
        expected = float(make_schedule(config, 500)(step))
        assert float(traced(Phases.of(config, 500), step)) == pytest.approx(expected, rel=1e-6)


def simulate(clock, config, progress, step_seconds, validation_seconds):
    """A run in which compiling takes 20 seconds."""
    pacer = length.Pacer(config, progress, 4000, clock.now)
    clock.now += 20
    while progress.step < progress.steps:
        progress.step += 1
        clock.now += step_seconds
        if pacer.validation_is_due:
            with pacer.validating():
                clock.now += validation_seconds
        if pacer.estimate_is_due:
            pacer.estimate()
    progress.seconds = pacer.seconds


@pytest.mark.parametrize(
    ("minutes", "step_seconds", "validation_seconds", "eval_every"),
    [(2, 0.3, 3, None), (3, 0.01, 4, None), (600, 5, 60, None), (5, 0.2, 2, 20), (5, 1, 9, 10**6)],
)
def test_a_run_takes_its_minutes(clock, minutes, step_seconds, validation_seconds, eval_every):
    config = TrainConfig(minutes=minutes, eval_every=eval_every)
    simulate(clock, config, Progress(), step_seconds, validation_seconds)
    assert clock.now == pytest.approx(60 * minutes, rel=0.02)


def test_more_minutes_continue_a_run_and_fewer_do_not(clock):
    progress = Progress()
    for minutes in (2, 6, 1):
        simulate(clock, TrainConfig(minutes=minutes), progress, 0.1, 1)
    assert clock.now == pytest.approx(6 * 60 + 20, rel=0.02)


def test_a_run_whose_time_goes_on_compiling_ends_after_a_few_steps(clock):
    progress = Progress()
    simulate(clock, TrainConfig(minutes=0.1), progress, 0.1, 1)
    assert 0 < progress.step < 5


def test_a_timed_run_ends_with_its_schedule_and_resumes_exactly_at_another_speed(
    clock, tmp_path, documents_file, monkeypatch, caplog
):
    def step(self, batch, real=Loop._step):
        clock.now += step_seconds
        real(self, batch)

    monkeypatch.setattr(Loop, "_step", step)
    step_seconds, changes = 2, {"train.minutes": 1, "train.log_every": 1, "train.eval_every": 25}
    whole = tiny.train("language-model", tmp_path / "whole", documents_file, changes)
    assert "comes to 30 steps" in caplog.text
    assert whole.metrics[-1]["step"] == 30
    assert whole.metrics[-1]["learning_rate"] == pytest.approx(0.006 / 18, rel=1e-4)

    step_seconds, parts = 7, shutil.copytree(whole, tmp_path / "parts")
    shutil.rmtree(parts / "checkpoints/30")
    tiny.train("language-model", parts, documents_file, changes)
    assert tiny.state_bits(parts) == tiny.state_bits(whole)
