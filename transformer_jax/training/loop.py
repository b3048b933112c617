"""The training loop."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jax.sharding import Mesh

from transformer_jax.data.pipeline.batches import Batches
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import peak_flops
from transformer_jax.models.blueprint import Weights
from transformer_jax.tasks.base import Batch
from transformer_jax.training import checkpoints, cluster, memory, signals
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.evaluation import Evaluator, sharded_batches
from transformer_jax.training.lease import Lease
from transformer_jax.training.length import MAX_STEPS, Pacer
from transformer_jax.training.meter import Meter
from transformer_jax.training.metrics import MetricsLog, Row, add_sums, task_columns
from transformer_jax.training.optimizer import Phases
from transformer_jax.training.progress import ProgressBar
from transformer_jax.training.run_folder import EVENTS, RunFolder
from transformer_jax.training.saver import Saver
from transformer_jax.training.step import StepMetrics, Trainer, TrainState

log = logging.getLogger(__name__)

PROFILED_STEPS = 5


@contextlib.contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"A device ran out of memory. {memory.ADVICE}") from error


class Loop:
    """Trains from a folder's newest intact checkpoint, or from step 0 if it has none."""

    def __init__(
        self, trainer: Trainer, train: Batches, valid: Batches, folder: RunFolder, lease: Lease
    ) -> None:
        assert isinstance(trainer.mesh, Mesh)
        self.trainer, self.config, self.mesh = trainer, trainer.config, trainer.mesh
        self.train, self.valid, self.folder, self.lease = train, valid, folder, lease
        self.evaluator = Evaluator(
            trainer.task, trainer.blueprint, self.mesh, self.config.microbatches
        )
        self.progress = Progress()
        self._compiled: dict[Any, Any] = {}
        self._unread: deque[tuple[StepMetrics, float]] = deque()

    @property
    def finished(self) -> bool:
        out_of_patience = 0 < self.config.patience <= self.progress.stale
        return out_of_patience or self.progress.step >= self.progress.steps

    def run(self, pretrained: Weights) -> Progress:
        """Trains to the end. `pretrained` has the weights that do not start at random."""
        began = time.monotonic()
        with _explaining_out_of_memory():
            self._restore_or_start(pretrained)
        self.pacer = Pacer(self.config, self.progress, self.trainer.steps, began)
        if self.finished:
            log.info("This run ended at step %d. Raise train.steps to go on.", self.progress.step)
            return self.progress
        with signals.StopRequests() as requests, contextlib.ExitStack() as cleanup:
            self._open(cleanup)
            with _explaining_out_of_memory():
                stop = self._train(requests)
        if stop:
            log.warning("Saved step %d and stopped. The same command resumes.", self.progress.step)
            signals.stop_as(stop)
        if self.progress.step < self.progress.steps:
            log.info("Stopped early: no new best in %d validations.", self.progress.stale)
        return self.progress

    def _restore_or_start(self, pretrained: Weights) -> None:
        self.state: TrainState
        if restored := checkpoints.restore_newest(self.folder, self.trainer.abstract_state):
            self.state, self.progress = restored
        else:
            self.state = self.trainer.initial_state(pretrained)

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        if step := self.progress.step:
            log.info("Resuming from step %d.", step)
        self.saver = cleanup.enter_context(Saver(self.folder, self.progress))
        self.outputs: tuple[MetricsLog, ProgressBar] | None = None
        if cluster.is_first_host():
            self.outputs = (
                cleanup.enter_context(contextlib.closing(MetricsLog(self.folder, step))),
                cleanup.enter_context(contextlib.closing(ProgressBar(step, self.progress.steps))),
            )
        self.profiler = cleanup.enter_context(contextlib.ExitStack())
        peak = (self.config.peak_teraflops or 0) * 1e12 or peak_flops()
        self.meter = Meter(peak and peak * self.mesh.size)

    def _train(self, requests: signals.StopRequests) -> int:
        """Runs steps. Returns the number of the signal that stopped it early, or 0."""
        config, progress, pacer = self.config, self.progress, self.pacer
        if pacer.timing:  # No compilation may come after the length has been fixed.
            for step in self.train.first_steps():
                self._compiled_step(next(self._batches(step, step + 1)))
        batches = self._batches(progress.step, MAX_STEPS if pacer.timing else progress.steps)
        vote, saved_at, stop = cluster.Vote(self.mesh), time.monotonic(), 0
        while not (self.finished or stop):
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
            is_best = progress.best_step == progress.step
            if stop:
                self.saver.hurry()
            if stop or save or is_best or self.finished or self._due(config.checkpoint_every):
                self._save()
                saved_at = time.monotonic()
        return stop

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
        """Logs one row, which holds the validation loss too if that is due."""
        self._read_results()
        progress = self.progress
        row: Row = {"step": progress.step, "loss": progress.total / (progress.weight or 1)}
        row |= self.meter.read() | {"learning_rate": float(self.last.learning_rate)}
        if math.isfinite(self.last.gradient_norm):  # In float16 it overflows now and then.
            row["gradient_norm"] = float(self.last.gradient_norm)
        row |= task_columns(progress.task_metrics, progress.weight)
        progress.total, progress.weight, progress.task_metrics = 0.0, 0.0, {}
        with self.meter.paused():
            if validate:
                with self.pacer.validating():
                    row |= self._validate()
            self.saver.check()
            for output in self.outputs or ():
                output.add(row)

    def _validate(self) -> Row:
        total, weight, task_metrics = self.evaluator.sums(self.state.eval_weights, self.valid)
        loss, progress = total / (weight or 1), self.progress
        if not math.isfinite(loss):
            self._diverged(progress.step)
        progress.stale += 1
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_step, progress.best_loss, progress.stale = progress.step, loss, 0
        return {"valid_loss": loss, **task_columns(task_metrics, weight, "valid_")}

    def _save(self) -> None:
        self._read_results()
        with self.meter.paused():
            if self.outputs:
                self.lease.check()
                self.outputs[0].flush()
            self.progress.seconds = self.pacer.seconds
            self.saver.save(self.state, self.progress)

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
