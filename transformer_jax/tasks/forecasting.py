"""The next steps of each series in a table, with bands, scored beside two baselines."""

import csv
import dataclasses
import io
import logging
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax import sharding
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.dates import instants
from transformer_jax.data.formats.series import Series, read_series
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline.batches import Batches, BatchSize, RowBatches
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.data.tokenizers.spelling import Spelled
from transformer_jax.errors import UserError, printable
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.batching import in_rows
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.forecaster import QUANTILES, Forecaster, patch_steps
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Result,
    Samples,
    Scores,
    Setup,
    Task,
    TaskAssets,
    TrainingData,
)
from transformer_jax.tasks.file_task import file_field, shapes_of
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

BANDS = [f"q{round(100 * level)}" for level in QUANTILES]
MEDIAN = QUANTILES.index(0.5)


class Window(NamedTuple):
    values: Float[np.ndarray, "context+horizon"]
    season: int


@dataclasses.dataclass(frozen=True)
class Windows(Sequence[Window]):
    """A window for each series and each row at which a forecast may start."""

    values: Float[np.ndarray, "steps series"]
    starts: np.ndarray
    context: int
    horizon: int
    season: int

    def __len__(self) -> int:
        return len(self.starts) * self.values.shape[1]

    def __getitem__(self, number: Any) -> Any:
        series, index = divmod(number, len(self.starts))
        first = self.starts[index] - self.context
        return Window(self.values[first : first + self.context + self.horizon, series], self.season)


class Forecasting(Task[Forecaster]):
    name = "forecasting"
    body = "series encoder"
    lower_is_better = ("mse", "mae")
    reads_text = one_line = False
    takes_files = splits_itself = True
    plot = "forecast"

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        data = setup.data
        if data.valid:
            raise UserError("A series is split by time. Leave data.valid out, and set data.split.")
        table = read_series(data.training_path, data)
        edges, rows = _edges(data.split, len(table.values)), np.arange(len(table.values))
        part, content = table.values[: edges[0]], _digest(table)
        scales = np.stack(
            [part.mean(axis=0), np.where(np.ptp(part, axis=0), part.std(axis=0), 1)], 1
        )
        seen = [str(date) for date in instants(table.dates)[[0, edges[1] - 1]]]
        facts = {"scales": dict(zip(table.names, scales.tolist(), strict=True)), "seen": seen}
        task = cls(setup, TaskAssets(None, facts | {"digest": content, "tested_rows": edges[2]}))
        train = task._windows(table, rows < edges[0], "training part")
        valid = task._windows(table, (rows >= edges[0]) & (rows < edges[1]), "validation part")
        task.read(data.test or data.training_path, data)  # Report bad test data before training.
        log.info(
            "%d series: %s rows to train on, then %s to validate on and %s to test on.",
            len(table.names),
            *np.diff([0, *edges]),
        )
        return task, TrainingData(task.batches(train, size, seed), valid, {"data.train": content})

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(None, {}))
        row = task._row(Window(np.zeros(task.context + setup.model.horizon), 1))
        return task, shapes_of(row, size.rows(task.work({}).tokens))

    def _windows(self, table: Series, allowed: np.ndarray, part: str) -> Windows:
        """The windows whose horizon lies in the allowed rows. Their past may lie anywhere."""
        horizon, scales = self.setup.model.horizon, self.facts["scales"]
        inside = np.concatenate([[0], np.cumsum(allowed)])
        starts = np.flatnonzero(
            inside[horizon:] - inside[: max(len(inside) - horizon, 0)] == horizon
        )
        if not (starts := starts[starts >= self.context]).size:
            raise UserError(
                f"The {part} of {table.file} has {allowed.sum()} rows: too few for model.horizon="
                f"{horizon} after model.context={self.context}. Lower those, or change data.split."
            )
        if unknown := [name for name in table.names if name not in scales]:
            raise UserError(
                f"{table.file} has {unknown[0]!r}, and this run has {list(scales)}. "
                "Set data.columns."
            )
        mean, deviation = np.transpose([scales[name] for name in table.names])
        season = self.setup.data.season or table.calendar.season
        if season > self.context:
            log.warning(
                "A season of %d steps is over model.context, so its baseline is the last value.",
                season,
            )
        values = ((table.values - mean) / deviation).astype(np.float32)
        return Windows(
            values, starts, self.context, horizon, season if season <= self.context else 1
        )

    def read(self, spec: str, config: DataConfig) -> Windows:
        """No date that the run was trained or validated on is scored, whatever the file."""
        table = read_series(spec, config)
        first, last = map(np.datetime64, self.facts["seen"])
        unseen = (instants(table.dates) < first) | (instants(table.dates) > last)
        if _digest(table) == self.facts["digest"]:
            unseen[self.facts["tested_rows"] :] = False
        return self._windows(table, unseen, "unseen part")

    def build(self, rngs: nnx.Rngs, compute: Compute) -> Forecaster:
        return Forecaster(self.setup.model, compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        return Forecaster.work(self.setup.model)

    def tokens(self, batch: Batch) -> Array:
        return batch["weights"].sum().astype("int32") * self.work(batch).tokens  # type: ignore[no-any-return]

    def _row(self, window: Window) -> Arrays:
        past, future = np.split(np.float32(window.values), [self.context])
        return {"past": past, "future": future, "weights": np.float32(1)}

    def batches(self, examples: Sequence[Window], size: BatchSize, seed: int = 0) -> Batches:
        rows = size.rows(self.work({}).tokens)
        return RowBatches([range(len(examples))], lambda n, _: self._row(examples[n]), rows, seed)

    def loss(
        self, model: Forecaster, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        """The pinball loss, which each quantile of the future minimises."""
        residuals = batch["future"][..., None] - model(batch["past"], dropout_key=dropout_key)
        losses = residuals * (np.array(QUANTILES, np.float32) - (residuals < 0))
        total = jnp.sum(losses.mean(axis=(1, 2)) * batch["weights"])
        return Loss(total, total, batch["weights"].sum())

    def _forecasts(
        self, model: Forecaster, mesh: Mesh, pasts: np.ndarray
    ) -> Float[np.ndarray, "n horizon quantiles"]:
        rows = [{"past": past} for past in pasts.astype(np.float32)]
        return np.array(in_rows(lambda batch: _forward(model, batch["past"]), mesh, rows, 256))

    def assess(
        self, model: Forecaster, mesh: Mesh, examples: Sequence[Window], loss: float
    ) -> tuple[Scores, Samples]:
        """Errors are in units of each series' standard deviation in the training part."""
        totals: Scores = {}
        season = examples[0].season
        for first in range(0, len(examples), 4096):
            chunk = [examples[n].values for n in range(first, min(first + 4096, len(examples)))]
            past, future = np.split(np.array(chunk, float), [self.context], axis=1)
            bands = self._forecasts(model, mesh, past)
            repeated = past[:, np.arange(future.shape[1]) % season - season]
            errors: dict[str, np.ndarray] = {}
            for name, predicted in {
                "": bands[..., MEDIAN],
                "last_value_": past[:, -1:],
                "seasonal_": repeated,
            }.items():
                errors |= {
                    f"{name}mse": (predicted - future) ** 2,
                    f"{name}mae": np.abs(predicted - future),
                }
            errors["coverage_80"] = (bands[..., 0] <= future) & (future <= bands[..., -1])
            for name, values in errors.items():
                totals[name] = totals.get(name, 0) + float(values.mean(axis=1).sum()) / len(
                    examples
                )
        return totals, []

    def latest(self, source: Any) -> tuple[Series, Float[np.ndarray, "series context"]]:
        """A file's table, and its last rows, from which the forecast is made."""
        table = read_series(file_field(source).get("file") or str(source), self.setup.data)
        if len(table.values) < self.context:
            raise UserError(
                f"{table.file} has {len(table.values)} rows, and this model reads {self.context}."
            )
        return table, table.values[-self.context :].T

    def predict(
        self, model: Forecaster, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        results = []
        for source in inputs.values():
            table, past = self.latest(source)
            # Scaled here too, as float32 would round small changes of a large number away.
            mean, deviation = (
                past.mean(axis=1, keepdims=True),
                past.std(axis=1, keepdims=True) + 1e-30,
            )
            bands = (
                self._forecasts(model, mesh, (past - mean) / deviation) * deviation[..., None]
                + mean[..., None]
            )
            series = {
                name: dict(zip(BANDS, quantiles.T.tolist(), strict=True))
                for name, quantiles in zip(table.names, bands, strict=True)
            }
            dates = table.next_dates(bands.shape[1]).astype(str).tolist()
            results.append(file_field(source) | {"dates": dates, "series": series})
        return results

    def attention(
        self, model: Forecaster, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        """Attention among the first series' patches, each labelled with its last date."""
        table, past = self.latest(given)
        ends = table.local_dates[-self.context :][patch_steps(self.setup.model)[:, -1]]
        patches = Spelled.each(ends.astype(str))
        return attention_views.labelled(
            attention_views.weights_of_one(model, [np.float32(past[0])]), encoder=(patches, patches)
        )

    def brief(self, result: Result) -> Result:
        return result

    def show(self, given: Any, result: Result) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["date", "series", *BANDS])
        for name, bands in result["series"].items():
            for date, *values in zip(result["dates"], *bands.values(), strict=True):
                writer.writerow([date, printable(name), *_spelled(values)])
        return text.getvalue().rstrip("\n")


def _spelled(quantiles: Sequence[float]) -> list[str]:
    """To four digits of the band's width, so that a large number keeps its small changes."""
    width = max(quantiles) - min(quantiles)
    decimals = 3 - Decimal(width).adjusted() if width else 15
    return [f"{round(value, decimals):.15g}" for value in quantiles]


def _edges(split: Sequence[float], rows: int) -> list[int]:
    """Where the parts for training, validation and testing end."""
    counts = np.array(split) * (rows if sum(split) < 1.001 else 1)
    edges = np.cumsum(counts).round().astype(int).tolist()
    if edges[2] > rows or counts.min() < 1:
        raise UserError(
            f"data.split={split} does not fit {rows} rows. Give three shares, or counts."
        )
    return list(edges)


def _digest(table: Series) -> str:
    return digest(table.names, table.values.tobytes(), str(table.dates[0]), str(table.dates[-1]))


@jax.jit
def _forward(model: Forecaster, past: Array) -> Array:
    return sharding.constrain(model(past))
