"""Sends a run's metrics to Weights & Biases or MLflow, if `train.tracker` asks for it."""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from transformer_jax.errors import redact
from transformer_jax.training.metrics import Row
from transformer_jax.utils.extras import need

log = logging.getLogger(__name__)

WAIT_SECONDS = 60
"""How long training waits for a tracker to start, and at the end for the last rows to be sent."""
NO_TELEMETRY = {
    "wandb": {"WANDB_ERROR_REPORTING": "false"},
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"},
}


class TrackedRun(NamedTuple):
    key: str
    """Identifies the run at the tracker, so that resuming continues it."""
    project: str
    name: str
    settings: Mapping[str, Any]


class Service(Protocol):
    def send(self, row: Row) -> None: ...

    def finish(self, has_ended: bool) -> None: ...


def library(tracker: str) -> Any:
    """Imports a tracker's package, which then reports nothing to its makers unless told to."""
    for name, value in NO_TELEMETRY[tracker].items():
        os.environ.setdefault(name, value)
    return need(tracker, tracker)


class WeightsAndBiases:
    def __init__(self, run: TrackedRun) -> None:
        wandb = library("wandb")
        # By default it uploads the command line and the console, where a URL may have a password,
        # and asks the cloud's metadata server about the machine.
        only_metrics = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            id=run.key,
            project=run.project,
            name=run.name,
            config=dict(run.settings),
            resume="allow",
            reinit="create_new",
            settings=only_metrics,
        )
        # Its own step may never go back, whereas ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def send(self, row: Row) -> None:
        self._run.log(dict(row))

    def finish(self, has_ended: bool) -> None:
        self._run.finish(exit_code=0 if has_ended else 1)


class MLflow:
    KEY_TAG = "transformer_jax.run"

    def __init__(self, run: TrackedRun) -> None:
        mlflow = library("mlflow")
        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        found = self._client.get_experiment_by_name(run.project)
        experiment = found.experiment_id if found else self._client.create_experiment(run.project)
        if earlier := self._client.search_runs(
            [experiment], f"tags.`{self.KEY_TAG}` = '{run.key}'"
        ):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, status="RUNNING")
            return
        made = self._client.create_run(experiment, tags={self.KEY_TAG: run.key}, run_name=run.name)
        self._id = made.info.run_id
        params = [self._entities.Param(_mlflow_name(k), str(v)) for k, v in run.settings.items()]
        self._client.log_batch(self._id, params=params)

    def send(self, row: Row) -> None:
        now = int(1000 * time.time())
        metrics = [
            self._entities.Metric(_mlflow_name(name), value, now, row["step"])
            for name, value in row.items()
            if name != "step"
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, has_ended: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if has_ended else "KILLED")


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w. /-]", "_", name)


SERVICES: dict[str, Any] = {"wandb": WeightsAndBiases, "mlflow": MLflow}


class Tracker:
    """Talks to a service from a thread, so that a slow or failing one never holds training up."""

    def __init__(self, tracker: str, run: TrackedRun) -> None:
        self._tracker, self._run = tracker, run
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._started, self._has_ended, self._has_warned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._started.wait(WAIT_SECONDS)  # It may be asking the user to log in.
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._has_ended = error_type is None
        self._rows.put(None)
        self._thread.join(WAIT_SECONDS)
        if self._thread.is_alive():
            self._warn("it did not answer in time")

    def add(self, row: Row) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def _work(self) -> None:
        service: Service | None = self._attempt(SERVICES[self._tracker], self._run)
        self._started.set()
        if service:
            while (row := self._rows.get()) is not None:
                self._attempt(service.send, row)
            self._attempt(service.finish, self._has_ended)

    def _attempt(self, action: Any, argument: Any) -> Any:
        try:
            return action(argument)
        except Exception as error:  # Each library has errors of its own, and none ends a run.
            self._warn(str(error).rstrip(".") or type(error).__name__)
            return None

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            message = "Could not log to %s: %s. The run's metrics.jsonl has every row."
            log.warning(message, self._tracker, redact(reason))
        self._has_warned = True
