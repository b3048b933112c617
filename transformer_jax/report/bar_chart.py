"""A chart of classified texts: one bar a text, as long as the confidence."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from transformer_jax.report import pictures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GREEN, RED, GREY = "#2e9e4f", "#d43d3d", "#8a9099"
COLOURS = {
    **dict.fromkeys(("positive", "pos", "1", "label_1"), GREEN),
    **dict.fromkeys(("negative", "neg", "0", "label_0"), RED),
    "neutral": GREY,
}
OTHER_COLOURS = ("#3b78b5", "#e08a1e", "#8561b3", "#2aa5b5", "#8c6146", "#c964a8")


def draw(
    texts: Sequence[str], results: Sequence[Mapping[str, Any]], labels: Sequence[str]
) -> "Figure":
    def colour(label: str) -> str:
        # Among more than two numbered classes, 0 and 1 are not negative and positive.
        named = len(labels) == 2 or not label[-1].isdecimal()
        other = OTHER_COLOURS[labels.index(label) % len(OTHER_COLOURS)]
        return COLOURS.get(label.casefold(), other) if named else other

    figure = pictures.new_figure(9, 0.9 + 0.5 * len(texts))
    axes, positions = figure.subplots(), range(len(texts))
    bars = axes.barh(
        positions,
        [r["score"] for r in results],
        color=[colour(r["label"]) for r in results],
        height=0.65,
    )
    notes = [f"{result['label']} {result['score']:.2f}" for result in results]
    axes.bar_label(bars, notes, padding=4, **pictures.as_text())
    names = [textwrap.fill(text, 48, max_lines=2, placeholder="…") for text in texts]
    axes.set_yticks(positions, names, **pictures.as_text())
    axes.set(xlim=(0, 1), ylim=(len(texts) - 0.5, -0.5), xlabel="confidence")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
