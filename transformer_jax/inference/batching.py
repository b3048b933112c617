"""Runs a compiled function over inputs of any lengths: sorted, in a few shapes, on all devices."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding

Input = Mapping[str, Any]
"""Numbers, arrays of a fixed shape, and sequences as long as its `ids`, which are padded."""


def power_of_two(least: int, floor: int = 1) -> int:
    return max(floor, 1 << max(int(least) - 1, 0).bit_length())


def filled_rows(lengths: Sequence[int], width: int) -> Iterator[list[int]]:
    """Packs inputs into rows, as lists of their indices.

    Each row starts with the longest input left, and then takes the longest that still fit.
    """
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        row = [waiting.pop()]
        space = width - lengths[row[0]]
        while fitting := bisect.bisect_right(waiting, space, key=lengths.__getitem__):
            row.append(waiting.pop(fitting - 1))
            space -= lengths[row[-1]]
        yield row


def in_batches(
    function: Callable[[dict[str, jax.Array], int], Any],
    mesh: Mesh,
    inputs: Sequence[Input],
    widths: Sequence[int],
    most_rows: Callable[[int], int],
) -> list[Any]:
    """Each input's row of `function(batch, width)`, in the inputs' order.

    `widths` has the length to which each input is padded, and `most_rows(width)` is for one device.
    A batch with ids gains `real`, which is 0 at padding.
    """
    devices = sharding.shards(mesh, "batch")
    order = sorted(range(len(inputs)), key=lambda i: np.size(inputs[i].get("ids", ())))
    outputs: list[Any] = [None] * len(inputs)
    for width in sorted(set(widths)):
        group = [i for i in order if widths[i] == width]
        fit = power_of_two(most_rows(width) // 2 + 1)
        rows = devices * min(fit, power_of_two(math.ceil(len(group) / devices)))
        own = sharding.local_rows(mesh, rows)
        for first in range(0, len(group), rows):
            chosen = group[first : first + rows]
            batch = _padded([inputs[i] for i in chosen], rows, width)
            placed = sharding.shard_batch(mesh, {name: x[own] for name, x in batch.items()})
            with jax.set_mesh(mesh):
                found = jax.device_get(function(placed, width))
            for row, i in enumerate(chosen):
                outputs[i] = jax.tree.map(lambda x, row=row: x[row], found)
    return outputs


def in_rows(
    function: Callable[[dict[str, jax.Array]], Any],
    mesh: Mesh,
    inputs: Sequence[Input],
    most_rows: int,
) -> list[Any]:
    """As `in_batches`, for inputs without ids. Those of equal shapes go together."""
    shapes = [tuple(map(np.shape, given.values())) for given in inputs]
    groups = list(map(list(dict.fromkeys(shapes)).index, shapes))
    return in_batches(lambda batch, _: function(batch), mesh, inputs, groups, lambda _: most_rows)


def _padded(inputs: Sequence[Input], rows: int, width: int) -> dict[str, np.ndarray]:
    batch: dict[str, np.ndarray] = {}
    for row, given in enumerate(inputs):
        real = {"real": np.ones_like(given["ids"])} if "ids" in given else {}
        for name, value in {**given, **real}.items():
            is_sequence = bool(real) and np.ndim(value) == 1
            if name not in batch:
                shape = (width,) if is_sequence else np.shape(value)
                exact = np.ndim(value) and not is_sequence
                batch[name] = np.zeros((rows, *shape), value.dtype if exact else np.int32)
            batch[name][(row, slice(len(value))) if is_sequence else row] = value
    return batch
