"""A run's length in steps, from a number of passes, of tokens or of minutes."""

import bisect
import contextlib
import logging
import math
import statistics
import time
from collections.abc import Iterator

import numpy as np

from transformer_jax.data.pipeline.batches import Batches
from transformer_jax.tasks.base import Task
from transformer_jax.training import cluster
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.config import TrainConfig

log = logging.getLogger(__name__)

MAX_STEPS = 2**31 - 1
SAMPLED_BATCHES = 200
TIMED_SHARE = 1 / 3
"""The share of a run that is timed. The default trapezoid is still flat at its end."""
MAX_TIMED_SECONDS = 600


def planned_steps(config: TrainConfig, task: Task, batches: Batches) -> int:
    """The length that the settings give. Under `train.minutes` it is only a first guess."""
    if not config.tokens:
        return config.length(batches.per_epoch)

    def tokens_in(step: int) -> int:
        sizes = []

        def first_row(rows: int) -> np.ndarray:
            sizes.append(rows)
            return np.arange(1)

        return task.work(batches.get(step, first_row)).tokens * sizes[0]

    sampled = min(batches.per_epoch, SAMPLED_BATCHES) if len(batches.first_steps()) > 1 else 1
    per_step = statistics.fmean(map(tokens_in, range(sampled)))
    return min(math.ceil(config.tokens / per_step), MAX_STEPS)


class Pacer:
    """Keeps a run's clock, and turns `train.minutes` into `progress.steps` by timing the run.

    While it is `timing`, it revises the length now and then, and asks for a validation to time.
    Then it fixes the length for good. Everything must have been compiled before. The first host's
    clock decides for all hosts.
    """

    def __init__(self, config: TrainConfig, progress: Progress, steps: int, began: float) -> None:
        """`steps` is the planned length, and `began` the clock's reading when training began."""
        self._config, self._progress, self._first = config, progress, progress.step
        self._began = began - progress.seconds
        self._validation_seconds: float | None = None
        self._timed_from: tuple[int, float] | None = None
        self._paused = 0.0
        self._next_estimate, self._last_timed = progress.step + 1, MAX_STEPS
        if not config.minutes:
            progress.minutes = None
        elif config.minutes == progress.minutes:
            steps = progress.steps
        elif progress.seconds >= 60 * config.minutes:
            steps, progress.minutes = progress.step, config.minutes
        else:
            steps, progress.minutes = max(steps, progress.steps, 2 * progress.step, 1000), None
        if steps > progress.steps:
            progress.stale = 0  # Making a run longer resets early stopping.
        progress.steps = steps

    @property
    def timing(self) -> bool:
        return self._config.minutes != self._progress.minutes

    @property
    def seconds(self) -> float:
        """The time that the run has trained for, in this process and in earlier ones."""
        return time.monotonic() - self._began

    @property
    def validation_is_due(self) -> bool:
        step, steps = self._progress.step, self._progress.steps
        interval = self._config.validation_interval(steps)
        if step == steps or (step % interval == 0 and (self._config.eval_every or not self.timing)):
            return True
        is_halfway = step >= (self._first + self._last_timed) / 2
        return self.timing and is_halfway and self._validation_seconds is None

    @property
    def estimate_is_due(self) -> bool:
        due = min(self._next_estimate, self._last_timed)
        return self.timing and due <= self._progress.step < self._progress.steps

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        began = self.seconds
        yield
        self._validation_seconds = self.seconds - began
        self._paused += self._validation_seconds

    def estimate(self) -> None:
        """Revises the length, or fixes it. The devices must have finished their steps."""
        step = self._progress.step
        self._next_estimate = step + max((step - self._first) // 4, 2)
        if self._timed_from is None:  # The first step is slower than the others.
            self._timed_from, self._paused = (step, self.seconds), 0.0
            return
        first, began = self._timed_from
        step_seconds = (self.seconds - began - self._paused) / (step - first)
        steps = self._steps_that_fit(step_seconds)
        timed = min((steps - self._first) * TIMED_SHARE, MAX_TIMED_SECONDS / step_seconds)
        is_final = step >= self._last_timed and self._validation_seconds is not None
        self._progress.steps, self._last_timed = cluster.from_first_host(
            [steps, self._first + int(timed)]
        )
        if is_final:
            self.fix()

    def fix(self) -> None:
        """Ends the timing, so that a resumed run has the same length."""
        if self.timing:
            self._progress.minutes = self._config.minutes
            message = "train.minutes=%g comes to %s steps."
            log.info(message, self._config.minutes, f"{self._progress.steps:,}")

    def _steps_that_fit(self, step_seconds: float) -> int:
        step, seconds_left = self._progress.step, 60 * (self._config.minutes or 0) - self.seconds
        validation_seconds = self._validation_seconds or 0.0

        def seconds_to(steps: int) -> float:
            interval = self._config.validation_interval(steps)
            validations = math.ceil(steps / interval) - step // interval
            return (steps - step) * step_seconds + validations * validation_seconds

        too_many = bisect.bisect(range(MAX_STEPS), seconds_left, lo=step + 1, key=seconds_to)
        return max(too_many - 1, step + 1)
