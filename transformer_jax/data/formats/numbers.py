"""Parses numbers that have decimal points or commas, and thousands separators."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from transformer_jax.errors import UserError

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?")
SWAP_MARKS = str.maketrans(".,", ",.")


def read_numbers(
    cells: Sequence[str], where: Callable[[int], str], semicolons: bool = False
) -> Float[np.ndarray, "cells"]:
    """Parses cells, with NaN for any that is no number.

    The decimal mark is whichever of `.` and `,` parses more of them.
    """
    points = np.array([number(cell) for cell in cells])
    if not (semicolons or any("," in cell for cell in cells)):
        return points
    commas = np.array([number(cell.translate(SWAP_MARKS)) for cell in cells])
    faults = np.isnan(points).sum(), np.isnan(commas).sum()
    if faults[0] == faults[1] and len(differ := np.flatnonzero(abs(points - commas) > 0)):
        i = differ[0]
        raise UserError(
            f"{where(i)}: {cells[i]} could be {points[i]:.10g} or {commas[i]:.10g}. Save the "
            "numbers without marks between thousands, or with another count of decimals."
        )
    return points if faults[0] <= faults[1] else commas


def number(cell: str) -> float:
    """Parses a number that uses a decimal point. Returns NaN if it is none."""
    cell = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    try:
        return float(re.sub("[, ']", "", cell) if GROUPED.fullmatch(cell) else cell)
    except ValueError:
        return math.nan
