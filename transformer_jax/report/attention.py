"""Attention weights as a heat map, or as a page to explore."""

import base64
import dataclasses
import html
import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

from transformer_jax.errors import UserError
from transformer_jax.report import pictures
from transformer_jax.tasks.attention_views import Patches, View

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".html", *pictures.FORMATS)
TITLES = {"encoder": "Encoder", "decoder": "Decoder", "cross": "Cross-attention"}
JOINS_ONWARD = regex.compile(r"\p{Joining_Type=D}\p{M}*\Z")
JOINS_BACK = regex.compile(r"[\p{Joining_Type=D}\p{Joining_Type=R}]")
JOINER = "\u200d"
MOST_TICKS = 100


@dataclasses.dataclass(frozen=True)
class AttentionMaps:
    """A model's attention on one input. A notebook shows it as the page.

    Attributes:
        views: One for each of `encoder`, `decoder` and `cross` that the model has. Each has that
            `name`, its `queries` and `keys`, and `weights` of [layers, heads, queries, keys].

    Example:
        cross_weights = maps.views[-1].weights
    """

    views: list[View] = dataclasses.field(repr=False)

    def save(
        self, path: str | os.PathLike[str], layer: int | None = None, head: int | None = None
    ) -> None:
        """Writes the interactive page if the path ends in .html, and otherwise the figure.

        Args:
            path: A file that ends in `.html`, `.png`, `.svg` or `.pdf`.

        Example:
            maps.save("attention.png", layer=0)
        """
        path = os.fspath(path)
        if pictures.check_suffix(path, SUFFIXES) == ".html":
            pictures.write_page(self.page(layer, head), path)
        else:
            pictures.save(self.figure(layer, head), path)

    def figure(self, layer: int | None = None, head: int | None = None) -> "Figure":
        """A heat map of each view. By default, of its last layer and the mean of its heads.

        Example:
            figure = maps.figure(head=0)
        """
        shown = self._having(layer, head)
        sizes = [
            (5.0, 5.0) if v.patches else (_inches(v.keys), _inches(v.queries)) for v, _ in shown
        ]
        widths, heights = zip(*sizes, strict=True)
        figure = pictures.new_figure(sum(widths) + 0.6, max(heights) + 0.3)
        panels = figure.subplots(1, len(shown), width_ratios=widths, squeeze=False)[0]
        for axes, (view, index) in zip(panels, shown, strict=True):
            weights = (
                view.weights[index].mean(axis=0) if head is None else view.weights[index, head]
            )
            if view.patches:
                _over_picture(
                    axes, view.patches, weights[0] if view.queries[0] else weights.mean(axis=0)
                )
            else:
                _heat_map(axes, view, weights)
            heads = "all heads" if head is None else f"head {head}"
            detail = f", layer {view.first_layer + index}, {heads}" * (
                view.weights[:, :, 0, 0].size > 1
            )
            axes.set_title(TITLES[view.name] + detail, fontsize=10)
        return figure

    def page(self, layer: int | None = None, head: int | None = None) -> str:
        """A self-contained HTML page, which opens on the given layer and head.

        Example:
            html = maps.page()
        """
        starts = {view.name: index for view, index in self._having(layer, head)}
        views = [_as_json(view) | {"layer": starts.get(view.name)} for view in self.views]
        return pictures.render("attention.html", data={"views": views, "head": head})

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 760px; border: 0"'
        return f'<div><iframe {frame} srcdoc="{html.escape(self.page())}"></iframe></div>'

    def _having(self, layer: int | None, head: int | None) -> list[tuple[View, int]]:
        """The views that have the layer, each with that layer's index in its weights."""
        heads = self.views[0].weights.shape[1]
        if head is not None and not 0 <= head < heads:
            raise UserError(f"There is no head {head}. Choose from 0 to {heads - 1}.")
        indices = [
            len(v.weights) - 1 if layer is None else layer - v.first_layer for v in self.views
        ]
        found = [
            (v, i) for v, i in zip(self.views, indices, strict=True) if 0 <= i < len(v.weights)
        ]
        if not found:
            first = self.views[0].first_layer
            last = first + max(len(view.weights) for view in self.views) - 1
            raise UserError(f"There is no layer {layer} to show. Choose from {first} to {last}.")
        return found


def readable(labels: Sequence[str]) -> list[str]:
    """Tokens for display. The letters of a split Arabic word keep their joined shapes."""
    joined = [
        bool(JOINS_ONWARD.search(a) and JOINS_BACK.match(b))
        for a, b in zip(["", *labels], [*labels, ""], strict=True)
    ]
    visible = (
        label.replace("\n", "↵").replace("\t", "⇥").strip() or "␣" * len(label) for label in labels
    )
    return [JOINER * joined[i] + text + JOINER * joined[i + 1] for i, text in enumerate(visible)]


def is_right_to_left(labels: Sequence[str]) -> bool:
    """Whether most letters, outside special tokens, are written right to left."""
    text = "".join(label for label in labels if not regex.fullmatch(r"<.+>|\[.+\]", label))
    return len(regex.findall(r"[\p{bc=R}\p{bc=AL}]", text)) > len(regex.findall(r"\p{bc=L}", text))


def _inches(labels: Sequence[str]) -> float:
    return 1.4 + 0.2 * (max(len(labels), 8) if len(labels) <= MOST_TICKS else 40)


def _heat_map(axes: "Axes", view: View, weights: np.ndarray) -> None:
    long = max(weights.shape) > MOST_TICKS
    image = axes.imshow(
        weights, cmap="Blues", vmin=min(weights.min(), 0), aspect="auto" if long else "equal"
    )
    for axis, labels, turn in ((axes.xaxis, view.keys, 90), (axes.yaxis, view.queries, 0)):
        every = 1 if len(labels) <= MOST_TICKS else -(-len(labels) // 40)
        names = readable(labels)[::every]
        axis.set_ticks(
            range(0, len(labels), every), names, rotation=turn, fontsize=9, **pictures.as_text()
        )
    if is_right_to_left(view.keys):
        axes.invert_xaxis()
        axes.yaxis.tick_right()
    axes.tick_params(length=0)
    side = "left" if is_right_to_left(view.keys) else "right"
    bar = axes.inset_axes((-0.05 if side == "left" else 1.03, 0, 0.02, 1))
    axes.figure.colorbar(image, cax=bar, ticklocation=side).ax.tick_params(labelsize=8)


def _over_picture(axes: "Axes", patches: Patches, weights: np.ndarray) -> None:
    """Draws a picture, dimmed where it gets little attention."""
    grid = weights[-patches.rows * patches.columns :].reshape(patches.rows, patches.columns)
    shade = np.zeros((*grid.shape, 4))
    shade[..., 3] = 0.85 * (1 - np.sqrt(grid / grid.max()))
    extent = axes.imshow(patches.pixels).get_extent()
    axes.imshow(shade, extent=extent, interpolation="bilinear")
    axes.set_axis_off()


def _as_json(view: View) -> dict[str, Any]:
    """Encodes each weight in one byte, as the square root of its ratio to the largest.

    The root keeps small weights visible.
    """
    sizes = np.abs(view.weights)
    top = float(sizes.max()) or 1.0
    data = {
        "title": TITLES[view.name],
        "shape": view.weights.shape,
        "firstLayer": view.first_layer,
        "top": top,
        "bytes": base64.b64encode(
            np.rint(255 * np.sqrt(sizes / top)).astype(np.uint8).tobytes()
        ).decode(),
        "queries": {"labels": readable(view.queries), "rtl": is_right_to_left(view.queries)},
        "keys": {"labels": readable(view.keys), "rtl": is_right_to_left(view.keys)},
    }
    if view.patches:
        from matplotlib.image import imsave

        picture = io.BytesIO()
        imsave(picture, view.patches.pixels, format="jpeg")
        address = f"data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}"
        data["patches"] = {
            "picture": address,
            "rows": view.patches.rows,
            "columns": view.patches.columns,
        }
    return data
