"""The training loop."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
from jax.sharding import Mesh

from transformer_jax.data.pipeline.batches import Batches
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import peak_flops
from transformer_jax.models.blueprint import Weights
from transformer_jax.tasks.base import Batch
from transformer_jax.training import checkpoints, cluster, memory, signals
from transformer_jax.training.callbacks import Callback, Callbacks
from transformer_jax.training.checkpoints import Checkpoint, Progress
from transformer_jax.training.evaluation import sharded_batches
from transformer_jax.training.lease import Lease
from transformer_jax.training.length import MAX_STEPS, Pacer
from transformer_jax.training.meter import Meter
from transformer_jax.training.metrics import MetricsLog, Row, add_sums, task_columns
from transformer_jax.training.optimizer import Phases
from transformer_jax.training.progress import ProgressBar
from transformer_jax.training.run_folder import EVENTS, RunFolder
from transformer_jax.training.saver import Saver
from transformer_jax.training.step import StepMetrics, Trainer, TrainState
from transformer_jax.training.trackers import Tracker
from transformer_jax.training.validation import Validator

log = logging.getLogger(__name__)

PROFILED_STEPS = 5
Start = Weights | Checkpoint
"""The weights that do not start at random, or the checkpoint of another run to go on from."""


@contextlib.contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"A device ran out of memory. {memory.ADVICE}") from error


class Loop:
    """Trains from a folder's newest intact checkpoint, or from a `Start` if it has none."""

    def __init__(
        self,
        trainer: Trainer,
        train: Batches,
        validator: Validator,
        folder: RunFolder,
        lease: Lease,
        callbacks: Sequence[Callback] = (),
        tracker: Tracker | None = None,
    ) -> None:
        assert isinstance(trainer.mesh, Mesh)
        self.trainer, self.config, self.mesh = trainer, trainer.config, trainer.mesh
        self.train, self.validator, self.folder, self.lease = train, validator, folder, lease
        self.callbacks, self.tracker = Callbacks(callbacks, trainer, validator), tracker
        self._compiled: dict[Any, Any] = {}
        self._unread: deque[tuple[StepMetrics, float]] = deque()
        self._stopped_by_callback = False
        self.state: TrainState

    @property
    def finished(self) -> bool:
        out_of_patience = 0 < self.config.patience <= self.progress.stale
        return out_of_patience or self.progress.step >= self.progress.steps

    def run(self, start: Start, frozen: Weights | None = None) -> Progress:
        """Trains to the end. `frozen` has the weights that no checkpoint holds."""
        began, saved = time.monotonic(), self.trainer.without_frozen(self.trainer.abstract_state)
        with _explaining_out_of_memory():
            restored = checkpoints.restore_newest(self.folder, saved)
            self.state, self.progress = restored or self._first_state(start, saved)
            self.state = self.state._replace(weights={**(frozen or {}), **self.state.weights})
        progress = self.progress
        self.pacer = Pacer(self.config, progress, self.trainer.steps, began)
        if self.finished:
            length = "train.minutes" if self.config.minutes else "train.steps"
            log.info("This run ended at step %d. Raise %s to go on.", progress.step, length)
            return progress
        if restored:
            log.info("Resuming from step %d.", progress.step)
        with signals.StopRequests() as requests, contextlib.ExitStack() as cleanup:
            self._open(cleanup)
            if progress.step and not restored:  # From here on, a branch does not need its parent.
                self._save()
            with _explaining_out_of_memory():
                stop = self._train(requests)
        if stop:
            log.warning("Saved step %d and stopped. The same command resumes.", progress.step)
            signals.stop_as(stop)
        if self._stopped_by_callback:
            log.info("A callback stopped the run at step %d.", progress.step)
        elif progress.step < progress.steps:
            message = "Stopped early: no new best %s in %d validations."
            log.info(message, self.config.select_by, progress.stale)
        return progress

    def _first_state(self, start: Start, saved: TrainState) -> tuple[TrainState, Progress]:
        trainer = self.trainer
        if not isinstance(start, Checkpoint):
            additions = trainer.additions.record(trainer.trained_shapes, trainer.steps)
            return trainer.initial_state(start), Progress(additions=additions)
        state = checkpoints.restore_state(start.folder, start.step, saved)
        parent = start.progress
        return state, Progress(
            start.step, additions=parent.additions, callback_state=parent.callback_state
        )

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        step, steps = self.progress.step, self.progress.steps
        self.saver = cleanup.enter_context(Saver(self.folder, self.progress))
        self.outputs: tuple[MetricsLog, ProgressBar] | None = None
        if cluster.is_first_host():
            self.outputs = (
                cleanup.enter_context(contextlib.closing(MetricsLog(self.folder, step))),
                cleanup.enter_context(
                    contextlib.closing(ProgressBar(step, steps, self.validator.is_greedy))
                ),
            )
        self.profiler = cleanup.enter_context(contextlib.ExitStack())
        peak = (self.config.peak_teraflops or 0) * 1e12 or peak_flops()
        self.meter = Meter(peak and peak * self.mesh.size)

    def _train(self, requests: signals.StopRequests) -> int:
        """Runs steps. Returns the number of the signal that stopped it early, or 0."""
        config, progress, pacer = self.config, self.progress, self.pacer
        if pacer.timing:
            self._compile_ahead()
        batches = self._batches(progress.step, MAX_STEPS if pacer.timing else progress.steps)
        vote, saved_at, stop = cluster.Vote(self.mesh), time.monotonic(), 0
        while not (self.finished or stop or self._stopped_by_callback):
            self._profile(progress.step + 1)
            with self.meter.waiting_for_data():
                batch = next(batches)
            self._step(batch)

            seconds = 60 * (config.checkpoint_minutes or 0) or self.saver.interval
            if overdue := time.monotonic() - saved_at > seconds:
                saved_at = time.monotonic()
            stop, save = vote([requests.received, overdue])
            validate = pacer.validation_is_due
            if validate or self._due(config.log_every):
                self._log(validate)
            if pacer.estimate_is_due:
                self._read_results()
                pacer.estimate()
                save |= not pacer.timing
            if self.finished:
                pacer.fix()
            if self._due(config.keep_every):
                progress.milestones = [*progress.milestones, progress.step]
            is_last = stop or self.finished or self._stopped_by_callback
            if stop:
                self.saver.hurry()
            is_kept = progress.step in progress.kept_steps
            if is_last or save or is_kept or self._due(config.checkpoint_every):
                self._save()
                saved_at = time.monotonic()
        return stop

    def _compile_ahead(self) -> None:
        """A compilation in the middle of a timed run would cut its schedule short."""
        for step in self.train.first_steps():
            self._compiled_step(next(self._batches(step, step + 1)))
        with self.meter.paused():
            self.validator(self.state.eval_weights)

    def _due(self, interval: int | None) -> bool:
        return interval is not None and self.progress.step % interval == 0

    def _batches(self, first: int, stop: int) -> Iterator[Batch]:
        return sharded_batches(self.train, first, stop, self.mesh, self.config.microbatches)

    @property
    def _phases(self) -> Phases | None:
        """A run of some minutes gives its length to each step. Any other compiles it in."""
        if not self.config.minutes:
            return None
        return Phases.of(self.trainer.optimizer_config, self.progress.steps)

    def _compiled_step(self, batch: Batch) -> Any:
        shapes = tuple(x.shape for x in batch.values())
        if shapes not in self._compiled:
            self._read_results()
            with self.meter.paused():
                lowered = self.trainer.train_step.lower(self.state, batch, self._phases)
                self._compiled[shapes] = lowered.compile()
        return self._compiled[shapes]

    def _step(self, batch: Batch) -> None:
        self.state, step_metrics = self._compiled_step(batch)(self.state, batch, self._phases)
        work = self.trainer.task.work(batch)
        self._unread.append((step_metrics, work.flops() / work.tokens))
        self.progress.step += 1
        self._read_results(keep=1)  # The devices run one step while the host prepares the next.

    def _read_results(self, keep: int = 0) -> None:
        """Waits for all but the last `keep` steps, and adds up their metrics."""
        while len(self._unread) > keep:
            step = self.progress.step + 1 - len(self._unread)
            step_metrics, flops_per_token = self._unread.popleft()
            self.last: StepMetrics = jax.device_get(step_metrics)
            if not self.last.finite:
                self._diverged(step)
            self.progress.total += float(self.last.total)
            self.progress.weight += float(self.last.weight)
            self.progress.task_metrics = add_sums(
                self.progress.task_metrics, self.last.task_metrics
            )
            self.meter.count(int(self.last.tokens), flops_per_token)
            if self.outputs:
                self.outputs[1].advance(step, self.progress.steps)

    def _log(self, validate: bool) -> None:
        """Logs one row, which holds a validation too if that is due."""
        self._read_results()
        progress = self.progress
        row: Row = {"step": progress.step, "loss": progress.total / (progress.weight or 1)}
        row |= self.meter.read()
        if self.trainer.additions.follows_schedule:
            row["learning_rate"] = float(self.last.learning_rate)
        if math.isfinite(self.last.gradient_norm):  # In float16 it overflows now and then.
            row["gradient_norm"] = float(self.last.gradient_norm)
        row |= task_columns(progress.task_metrics, progress.weight)
        progress.total, progress.weight, progress.task_metrics = 0.0, 0.0, {}
        with self.meter.paused():
            if validate:
                row |= self._validate()
            row, self._stopped_by_callback = self.callbacks(row, progress, self.state)
            if self._stopped_by_callback and not validate:
                row |= self._validate()
            self.saver.check()
            for output in self.outputs or ():
                output.add(row)
            if self.tracker:
                self.tracker.add(row)

    def _validate(self) -> Row:
        with self.pacer.validating():
            row = self.validator(self.state.eval_weights)
        if not math.isfinite(row["valid_loss"]):
            self._diverged(self.progress.step)
        self.validator.note(row, self.progress)
        return row

    def _save(self) -> None:
        self._read_results()
        with self.meter.paused():
            if self.outputs:
                self.lease.check()
                self.outputs[0].flush()
            self.progress.seconds = self.pacer.seconds
            self.saver.save(self.trainer.without_frozen(self.state), self.progress)

    def _profile(self, step: int) -> None:
        first = self.config.profile_step
        if first is not None and step in (first, first + PROFILED_STEPS):
            self._read_results()
            with self.meter.paused():
                self.profiler.close()
                if step == first:
                    self.profiler.enter_context(jax.profiler.trace(self.folder / EVENTS))

    def _diverged(self, step: int) -> NoReturn:
        raise UserError(
            f"The loss or its gradient became NaN or infinite at step {step}, so training has "
            "stopped. Checkpoints from before then are kept. Train again with a lower "
            "optimizer.learning_rate, or resume with precision=float32."
        )
