"""What the notebooks share: a check of a result, and a picture of some matrices."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float

UNSOLVED = "Not solved yet."


def check(found: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Says that two results agree, or raises. An exercise that is still open gives None."""
    if found is None:
        print(UNSOLVED)
        return
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        raise AssertionError(f"The shape is {found.shape}, and should be {expected.shape}.")
    if expected.dtype.kind in "biuU":
        np.testing.assert_array_equal(found, expected)
    else:
        np.testing.assert_allclose(found, expected.astype(float), tolerance, tolerance)
    print("✓ They agree.")


def show(
    weights: Mapping[str, Float[Any, "rows columns"]],
    rows: Sequence[str],
    columns: Sequence[str] | None = None,
) -> None:
    """Draws matrices side by side, from white at 0 to dark blue at 1."""
    columns, side = columns or rows, 1.5 + 0.22 * len(rows)
    _, panels = plt.subplots(
        1, len(weights), figsize=(side * len(weights) + 0.5, side), layout="constrained"
    )
    for axes, (title, matrix) in zip(np.ravel(panels), weights.items(), strict=True):
        axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(columns)), columns, rotation=90)
        axes.set_yticks(range(len(rows)), rows)
        axes.set_title(title)
    plt.show()
