"""Functions of the user's that are called with each row of the metrics."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.models.blueprint import Weights
from transformer_jax.training import cluster
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.metrics import VALID, Row
from transformer_jax.training.step import Trainer, TrainState
from transformer_jax.training.validation import Validator


class TrainingEvent:
    """What a callback of `train` is given, each time that a row of metrics is logged.

    The next step reuses the memory of `weights` and `model`, so copy what you want to keep.

    Attributes:
        step: The number of steps taken.
        steps: The number in all.
        row: The row. Numbers that a callback adds to it are logged too.
        is_validation: Whether the row has the `valid_*` columns.
        state: A dict for JSON values, which is saved with each checkpoint and restored with it.
        weights: The trained arrays, by name.
        model: The Flax module that is validated.

    Example:
        def log_progress(event):
            event.row["progress"] = event.step / event.steps
    """

    def __init__(
        self, row: Row, progress: Progress, state: TrainState, callbacks: "Callbacks"
    ) -> None:
        self.step, self.steps, self.state = progress.step, progress.steps, progress.callback_state
        self.row, self.is_validation = dict(row), VALID + "loss" in row
        self.weights: Weights = dict(state.weights)
        self._eval_weights, self._callbacks = state.eval_weights, callbacks
        self.is_stopping = False

    @property
    def model(self) -> Any:
        return self._callbacks.trainer.blueprint.merge(self._eval_weights)

    def predict(self, inputs: Any, **options: Any) -> Any:
        """Returns an output for an input, or a list for a list, from the weights of this step.

        Example:
            def show_a_sample(event):
                print(event.predict("A dog", max_new_tokens=8))
        """
        task, validator = self._callbacks.trainer.task, self._callbacks.validator
        listed = [inputs] if task.is_one(inputs) else list(inputs)
        outputs = validator.predict(
            self._eval_weights, listed, task.setup.decode.updated(**options)
        )
        return outputs[0] if task.is_one(inputs) else outputs

    def stop(self) -> None:
        """Ends the training at this step, with a validation, a checkpoint and the report.

        Example:
            def stop_when_good(event):
                if event.is_validation and event.row["valid_loss"] < 2:
                    event.stop()
        """
        self.is_stopping = True


Callback = Callable[[TrainingEvent], object]


@dataclasses.dataclass(frozen=True)
class Callbacks:
    functions: Sequence[Callback]
    trainer: Trainer
    validator: Validator

    def __call__(self, row: Row, progress: Progress, state: TrainState) -> tuple[Row, bool]:
        """The row with the columns that they add, and whether one stops the run, on any host."""
        if not self.functions:
            return row, False
        event = TrainingEvent(row, progress, state, self)
        for function in self.functions:
            function(event)
        try:  # From here on the state is what a resumed run would read back.
            progress.callback_state = json.loads(json.dumps(event.state))
        except (TypeError, ValueError) as error:
            raise UserError(f"A callback's state must fit in JSON. {error}.") from None
        added = {name: _number(name, x) for name, x in event.row.items() if name not in row}
        row = row | {name: x for name, x in added.items() if math.isfinite(x)}
        return row, cluster.on_any_host(event.is_stopping)


def _number(name: Any, value: Any) -> float:
    try:
        if isinstance(name, str) and name != VALID + "loss":
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"A callback cannot log {name}={value!r:.80}. Give a new name and a number.")
