"""A run's `report.html`, and the page that compares runs. Both are self-contained."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer_jax.report import pictures
from transformer_jax.training.metrics import TRAINER_COLUMNS, VALID, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Line = tuple[Sequence[Row], str]
"""Rows, and the key to plot."""
Tables = Mapping[str, Sequence[Mapping[str, str]]]
"""Rows of text, under each title."""
COLUMNS = 3
TITLES = {"loss": "Loss"}
FROM_ZERO = ("Learning rate", "Tokens a second")


class Summary(NamedTuple):
    rows: Sequence[Row]
    scores: Mapping[str, Any]
    settings: Mapping[str, Any]


def curves(panels: Mapping[str, Mapping[str, Line]]) -> "Figure":
    """A grid of panels, each with its lines by name. A legend is shown where it is first needed."""
    panels = {
        title: lines
        for title, lines in panels.items()
        if any(key in row for rows, key in lines.values() for row in rows)
    }
    height = math.ceil(len(panels) / COLUMNS)
    figure, explained = pictures.new_figure(12, 3.4 * max(height, 1)), [[""]]
    every_name = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, min(len(panels), COLUMNS), number)
        for name, (rows, key) in lines.items():
            steps, values = ([row[k] for row in rows if key in row] for k in ("step", key))
            colour, marker = f"C{every_name.index(name) if name else 0}", "o" * (len(steps) < 15)
            axes.plot(steps, values, color=colour, marker=marker, markersize=4)
        axes.set_title(title, **pictures.as_text())
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
        if title in FROM_ZERO:
            axes.set_ylim(bottom=0, top=axes.get_ylim()[1] * 1.1)
        if (names := list(lines)) not in explained:
            explained.append(names)
            for text in axes.legend(axes.lines, names, frameon=False).get_texts():
                text.set(**pictures.as_text())
    return figure


def metric_panels(rows: Sequence[Row]) -> dict[str, dict[str, Line]]:
    """A panel for the loss and each further metric: in training, in validation, and by part."""
    keys = dict.fromkeys(
        ["loss", *(key for row in rows for key in row if key not in TRAINER_COLUMNS)]
    )
    panels: dict[str, dict[str, Line]] = {}
    for key in sorted(keys, key=lambda key: "/" in key):
        metric, _, part = key.removeprefix(VALID).partition("/")
        split = "validation" if key.startswith(VALID) else "training"
        if not part or VALID + key not in keys:  # A part's training curve would hide the others.
            lines = panels.setdefault(TITLES.get(metric, metric), {})
            lines[f"{split}, {part}" if part else split] = rows, key
    return panels


def render(title: str, run: Summary, tables: Tables) -> str:
    panels = metric_panels(run.rows) | {
        "Learning rate": {"": (run.rows, "learning_rate")},
        "Tokens a second": {"": (run.rows, "tokens_per_second")},
    }
    return pictures.render(
        "run_report.html",
        title=title,
        curves=pictures.embedded(curves(panels)),
        caption=_caption([run]),
        run=run,
        tables=tables,
    )


def render_comparison(runs: Mapping[str, Summary], tables: Tables) -> str:
    logged = dict.fromkeys(key for run in runs.values() for row in run.rows for key in row)
    keys = {"Training loss": "loss"}
    keys |= {f"Validation {k.removeprefix(VALID)}": k for k in logged if k.startswith(VALID)}
    keys |= {"Learning rate": "learning_rate", "Tokens a second": "tokens_per_second"}
    panels = {title: {n: (run.rows, key) for n, run in runs.items()} for title, key in keys.items()}
    settings = _table([run.settings for run in runs.values()])
    return pictures.render(
        "comparison.html",
        names=list(runs),
        curves=pictures.embedded(curves(panels)),
        caption=_caption(list(runs.values())),
        scores=_table([run.scores for run in runs.values()]),
        settings={key: row for key, row in settings.items() if row.count(row[0]) < len(row)},
        tables=tables,
    )


def _caption(runs: Sequence[Summary]) -> str:
    """Says why a curve of a score need not end at the final score."""
    for run in runs:
        scores = {VALID + name for name in run.scores} - {VALID + "loss"}
        if any(scores.intersection(row) for row in run.rows):
            most = run.settings.get("train.scored_examples", 0)
            greedy = ", with greedy decoding" if run.settings.get("decode.beams", 1) > 1 else ""
            return f"During training, the task's scores are on at most {most:,} examples{greedy}."
    return ""


def _table(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [other.get(key) for other in columns] for column in columns for key in column}
