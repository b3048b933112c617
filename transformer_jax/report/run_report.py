"""A run's `report.html`, and the page that compares runs. Both are self-contained."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer_jax.report import pictures
from transformer_jax.training.metrics import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Line = tuple[Sequence[Row], str]
"""Rows, and the key to plot."""


class Summary(NamedTuple):
    rows: Sequence[Row]
    scores: Mapping[str, Any]
    settings: Mapping[str, Any]


def curves(panels: Mapping[str, Mapping[str, Line]]) -> "Figure":
    """Panels side by side, each with its lines by name. The first has the legend."""
    figure = pictures.new_figure(12, 3.4)
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for rows, key in lines.values():
            steps, values = ([row[k] for row in rows if key in row] for k in ("step", key))
            axes.plot(steps, values, marker="o" if len(steps) < 15 else None, markersize=4)
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        if "loss" not in title.lower():
            axes.set_ylim(bottom=0, top=axes.get_ylim()[1] * 1.1)
    first, names = figure.axes[0], list(next(iter(panels.values())))
    for text in first.legend(first.lines, names, frameon=False, loc="upper right").get_texts():
        text.set(**pictures.as_text())
    return figure


def render(title: str, run: Summary, samples: Sequence[Mapping[str, str]]) -> str:
    panels = {
        "Loss": {"training": (run.rows, "loss"), "validation": (run.rows, "valid_loss")},
        "Learning rate": {"": (run.rows, "learning_rate")},
        "Tokens a second": {"": (run.rows, "tokens_per_second")},
    }
    picture = pictures.embedded(curves(panels))
    return pictures.render("run_report.html", title=title, curves=picture, run=run, samples=samples)


def render_comparison(runs: Mapping[str, Summary]) -> str:
    keys = {
        "Training loss": "loss",
        "Validation loss": "valid_loss",
        "Tokens a second": "tokens_per_second",
    }
    panels = {title: {n: (run.rows, key) for n, run in runs.items()} for title, key in keys.items()}
    settings = _table([run.settings for run in runs.values()])
    return pictures.render(
        "comparison.html",
        names=list(runs),
        curves=pictures.embedded(curves(panels)),
        scores=_table([run.scores for run in runs.values()]),
        settings={key: row for key, row in settings.items() if row.count(row[0]) < len(row)},
    )


def _table(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [other.get(key) for other in columns] for column in columns for key in column}
