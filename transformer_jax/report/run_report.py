"""A run's `report.html`: one file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from transformer_jax.training.metrics import Row

PANELS: dict[str, dict[str, str | None]] = {
    "Loss": {"loss": "training", "valid_loss": "validation"},
    "Learning rate": {"learning_rate": None},
    "Tokens a second": {"tokens_per_second": None},
}


def curves(rows: Sequence[Row]) -> bytes:
    """A PNG of the panels, side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.4))
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.14, top=0.9, wspace=0.22)
    for axes, (title, lines) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for key, label in lines.items():
            points = [(row["step"], row[key]) for row in rows if key in row]
            marker = "o" if len(points) < 15 else None
            axes.plot(*zip(*points, strict=True), label=label, marker=marker, markersize=4)
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        if len(lines) > 1:
            axes.legend(frameon=False, loc="upper right")
        else:
            axes.set_ylim(bottom=0, top=axes.get_ylim()[1] * 1.1)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()


def render(
    title: str,
    rows: Sequence[Row],
    scores: Mapping[str, Any],
    samples: Sequence[Mapping[str, str]],
    settings: Mapping[str, Any],
) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    picture = base64.b64encode(curves(rows)).decode()
    return pages.get_template("run_report.html").render(
        title=title, curves=picture, scores=scores, samples=samples, settings=settings
    )
