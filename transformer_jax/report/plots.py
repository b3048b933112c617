"""The figures of `predict --plot`. A task names its kind of figure in `Task.plot`."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from transformer_jax.data.formats.pictures import open_picture
from transformer_jax.errors import UserError
from transformer_jax.report import bar_chart, pictures
from transformer_jax.tasks.base import TASKS, PlotKind, Result, Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Inputs = Sequence[Any]
Results = Sequence[Result]
Draw = Callable[[Any, Inputs, Results], "Figure"]
MAX_SERIES = 16


def drawing(task: Task, inputs: int) -> Draw:
    """The function that draws a task's results. Call it before predicting, to fail early."""
    if task.plot is None or (task.plot == "bars" and len(task.labels) < 2):
        names = sorted({other.name for other in TASKS.values() if other.plot})
        raise UserError(f"--plot draws {', '.join(names)}, and this model is none of those.")
    draw, max_inputs = PLOTS[task.plot]
    if not 0 < inputs <= max_inputs:
        raise UserError(f"--plot draws 1 to {max_inputs} input(s) of this task. Give it that many.")
    return draw


def _grid(
    count: int, columns: int, width: float, height: float
) -> tuple["Figure", Iterator["Axes"]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = pictures.new_figure(width * columns, height * rows)
    return figure, (figure.add_subplot(rows, columns, n + 1) for n in range(count))


def _draw_picture(axes: "Axes", source: Any) -> None:
    """Draws a reduced copy of a picture, on axes that keep the original's pixel coordinates."""
    picture = open_picture(source)
    extent = 0, picture.width, picture.height, 0
    picture.thumbnail((1000, 1000))
    axes.imshow(picture, extent=extent)
    axes.set(xlim=extent[:2], ylim=extent[2:])
    axes.set_axis_off()


def _bars(task: Task, inputs: Inputs, results: Results) -> "Figure":
    return bar_chart.draw(
        [x if isinstance(x, str) else " | ".join(x) for x in inputs], results, task.labels
    )


def _labelled_pictures(task: Task, inputs: Inputs, results: Results) -> "Figure":
    figure, panels = _grid(len(inputs), max(math.isqrt(len(inputs)), 4), 2.2, 2.3)
    for axes, source, result in zip(panels, inputs, results, strict=True):
        _draw_picture(axes, source)
        label = textwrap.shorten(result["label"].partition(",")[0], 24, placeholder="…")
        axes.set_title(f"{label} {result['score']:.2f}", fontsize=9, **pictures.as_text())
    return figure


def _boxes(task: Task, inputs: Inputs, results: Results) -> "Figure":
    from matplotlib.patches import Rectangle

    figure, panels = _grid(len(inputs), 2, 6.4, 4.8)
    names = list(dict.fromkeys(one["label"] for result in results for one in result["objects"]))
    for axes, source, result in zip(panels, inputs, results, strict=True):
        _draw_picture(axes, source)
        for one in reversed(result["objects"]):
            (left, top, right, bottom), colour = one["box"], f"C{names.index(one['label'])}"
            axes.add_patch(
                Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, lw=2)
            )
            style: dict[str, Any] = {
                "color": "white",
                "va": "top",
                "bbox": {"color": colour, "pad": 1},
                "clip_on": True,
            }
            note = f"{one['label']} {one['score']:.2f}"
            axes.text(max(left, 0), max(top, 0), note, fontsize=8, **style, **pictures.as_text())
    return figure


def _contact_maps(task: Task, inputs: Inputs, results: Results) -> "Figure":
    figure, panels = _grid(len(inputs), 3, 4.6, 4)
    for axes, result in zip(panels, results, strict=True):
        end = len(result["contacts"]) + 0.5
        image = axes.imshow(
            result["contacts"], cmap="Blues", vmin=0, vmax=1, extent=(0.5, end, end, 0.5)
        )
        axes.set(xlabel="residue", ylabel="residue")
        axes.set_title(result.get("id", ""), **pictures.as_text())
    figure.colorbar(image, label="probability of contact")
    return figure


def _forecasts(task: Any, inputs: Inputs, results: Results) -> "Figure":
    from matplotlib.dates import ConciseDateFormatter

    (table, past), (result,) = task.latest(inputs[0]), results
    if len(table.names) > MAX_SERIES:
        raise UserError(f"--plot draws up to {MAX_SERIES} series. Choose some with data.columns.")
    figure, panels = _grid(len(table.names), 1 + (len(table.names) > 4), 7, 2.2)
    ahead = table.next_dates(len(result["dates"]))
    for axes, values, (name, bands) in zip(panels, past, result["series"].items(), strict=True):
        values = values[-3 * len(ahead) :]
        axes.plot(table.dates[-len(values) :], values, color="0.25", lw=1)
        axes.plot(ahead, bands["q50"], color="C0", label="median")
        for low, high, alpha in (("q25", "q75", 0.3), ("q10", "q90", 0.15)):
            label = f"{low[1:]}% to {high[1:]}%"
            axes.fill_between(
                ahead, bands[low], bands[high], color="C0", alpha=alpha, lw=0, label=label
            )
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        axes.set_ylabel(name, **pictures.as_text())
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), frameon=False, loc="outside upper right", ncols=3
    )
    return figure


def _rankings(task: Task, inputs: Inputs, results: Results) -> "Figure":
    figure, panels = _grid(len(inputs), 2, 5.5, 3.2)
    for axes, source, result in zip(panels, inputs, results, strict=True):
        best = result["items"][:30][::-1]
        axes.barh(np.arange(len(best)), [one["score"] for one in best])
        axes.set_yticks(
            np.arange(len(best)), [one["item"][:30] for one in best], **pictures.as_text()
        )
        history = source if isinstance(source, str) else " ".join(map(str, source))
        axes.set_title(f"after {history[-50:].expandtabs(2)}", fontsize=10, **pictures.as_text())
        axes.set_xlabel("probability of coming next")
        axes.spines[["top", "right"]].set_visible(False)
    return figure


PLOTS: dict[PlotKind, tuple[Draw, int]] = {
    "bars": (_bars, 200),
    "pictures": (_labelled_pictures, 100),
    "boxes": (_boxes, 16),
    "contact map": (_contact_maps, 12),
    "forecast": (_forecasts, 1),
    "ranking": (_rankings, 12),
}
"""The function that draws each kind of figure, and the most inputs that it takes."""
