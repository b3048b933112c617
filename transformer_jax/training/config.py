"""The `train.*` settings: a run's length, its batches, and how often it logs and saves."""

import fnmatch
import math
from typing import Literal

from transformer_jax.data.pipeline.batches import BatchSize
from transformer_jax.errors import UserError, suggest
from transformer_jax.utils.settings import Count, LargeCount, Positive, Rate, Settings, Whole

USUAL_STEPS = 4000
MOST_EPOCHS = 20


class TrainConfig(Settings):
    steps: Count | None = None
    """The length of the run. Of this, `epochs`, `tokens` and `minutes`, the last given decides."""
    epochs: Positive | None = None
    """Passes over the data. With no length given, those that make about 4,000 steps: 1 to 20."""
    tokens: LargeCount | None = None
    """Tokens to train on, such as `2.5B`, padding included. Of pairs, the targets count."""
    minutes: Positive | None = None
    """The time to train for, with compiling and validations. Timed steps give their number."""
    seed: Whole = 0
    """For the starting weights, the order of the data, and dropout."""
    batch_size: Count | None = None
    """Examples in a batch, over all devices."""
    batch_tokens: Count | None = None
    """Or tokens in a batch, padding included. With neither, 4,096."""
    accumulate: Count | Literal["auto"] = "auto"
    """Runs a batch in this many microbatches. `auto` takes the fewest that fit the device."""
    freeze: str | None = None
    """Parts that are not trained, such as `embedding,encoder.blocks.[0-3]`. `plan` lists them."""
    label_smoothing: Rate = 0.0
    """The share of each target that is spread over all classes."""
    average: Rate = 0.0
    """The decay of a moving average of the weights, which is what is validated and loaded."""
    select_by: str = "loss"
    """The validation score that picks the best checkpoint and stops early, such as `bleu`."""
    scored_examples: Whole = 500
    """The most examples on which each validation computes the task's own scores. 0 skips those."""
    benchmarks: str | None = None
    """Files of [benchmarks](benchmarks.md), as `A,B`, that each validation of a language model
    scores too."""
    patience: Whole = 5
    """Stops after this many validations without a new best. 0 never stops."""
    log_every: Count = 10
    """Steps between rows of the metrics."""
    eval_every: Count | None = None
    """By default, ten times in a run, but no more often than 100 steps nor less than 2,000."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints, beside those by the clock."""
    checkpoint_minutes: Positive | None = None
    """The most time between checkpoints. By default from 3 to 60, as a save's cost allows."""
    keep_best: Count = 1
    """How many of the best checkpoints are kept."""
    keep_every: Count | None = None
    """Steps between checkpoints that are kept for good, to load or to branch from."""
    tracker: Literal["wandb", "mlflow"] | None = None
    """Also sends the metrics to Weights & Biases or MLflow. Each is an extra."""
    tracker_project: str = "transformer-jax"
    """The project of Weights & Biases, or the experiment of MLflow."""
    profile_step: Count | None = None
    """Records a profiler trace of five steps, starting with this one."""
    peak_teraflops: Positive | None = None
    """One device's peak rate, for utilisation on a device that is not in our table."""

    @property
    def batch(self) -> BatchSize:
        return BatchSize(self.batch_size, self.batch_tokens or 4096)

    @property
    def microbatches(self) -> int:
        """`accumulate` as a number. `auto` counts as 1 until it has been fitted to a device."""
        return 1 if self.accumulate == "auto" else self.accumulate

    def frozen(self, weights: list[str]) -> set[str]:
        """The names of the weights that `train.freeze` matches."""
        found: set[str] = set()
        for part in filter(None, map(str.strip, (self.freeze or "").split(","))):
            if not (
                matches := fnmatch.filter(weights, part) + fnmatch.filter(weights, f"{part}.*")
            ):
                parts = {name.partition(".")[0] for name in weights}
                raise UserError(
                    f"train.freeze names {part}, which is no part. {suggest(part, parts)}"
                )
            found.update(matches)
        return found

    def length(self, per_epoch: int) -> int:
        """The run's length in steps, unless `tokens` or `minutes` gives it."""
        epochs = self.epochs or min(math.ceil(USUAL_STEPS / per_epoch), MOST_EPOCHS)
        return self.steps or max(int(epochs * per_epoch), 1)

    def validation_interval(self, steps: int) -> int:
        return self.eval_every or min(max(math.ceil(steps / 100) * 10, 100), 2000)
