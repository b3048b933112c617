"""What all plots and pages share."""

import base64
import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from transformer_jax.errors import UserError
from transformer_jax.utils.storage import writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def check_suffix(path: str, suffixes: tuple[str, ...] = FORMATS) -> str:
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        raise UserError(f"{path} must end in {' or '.join(suffixes)}.")
    return suffix


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


@functools.cache
def as_text() -> dict[str, Any]:
    """Matplotlib options for a user's text: `$` is literal, and CJK scripts get a font."""
    from matplotlib.font_manager import get_font_names

    more = sorted(
        name for name in get_font_names() if name.startswith(("Noto Sans CJK", "Arial Uni"))
    )
    return {"parse_math": False, "fontfamily": ["DejaVu Sans", *more[:1]]}


def save(figure: "Figure", path: str) -> None:
    check_suffix(path)
    with writing(path):
        figure.savefig(path, dpi=120, bbox_inches="tight")


def embedded(figure: "Figure") -> str:
    """The figure as a `data:` URL, so that a page needs no other file."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120, bbox_inches="tight")
    return f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"


def render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return pages.get_template(template).render(**values)


def write_page(page: str, path: str) -> None:
    with writing(path):
        Path(path).write_text(page, "utf-8")
