"""Packs sequences into rows, in which sequences that begin alike share those tokens.

A row is a forest of prefix trees, stored depth first. So the tokens that may read token j are the
run from j up to `subtree_ends[j]`, and one number for each token describes the whole mask.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from transformer_jax.inference.batching import filled_rows
from transformer_jax.utils.sequences import shared_length


class Continuation(NamedTuple):
    """Token ids, of which the last `scored` are predicted from those before them."""

    ids: tuple[int, ...]
    scored: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.ids[:-1]


class Row(NamedTuple):
    arrays: dict[str, Int[np.ndarray, "length"]]
    """`tokens`, `positions` and `subtree_ends` describe the forest. Prediction n is of
    `targets[n]`, from the token at `readers[n]`, for each n at which `is_scored` is 1."""
    predictions: dict[int, list[int]]
    """For the index of each continuation in the row, the numbers of its predictions."""


class _Tree(NamedTuple):
    size: int
    """Its tokens, or its continuations if they are more. This bounds a row's predictions too."""
    members: list[tuple[int, int]]
    """Each continuation's index, and how many tokens it shares with the one before it."""


def pack(continuations: dict[int, Continuation], length: int, may_branch: bool) -> list[Row]:
    """Rows of `length` tokens. Without `may_branch`, each tree is a plain sequence."""
    trees = _trees(continuations, length, may_branch)
    rows = filled_rows([tree.size for tree in trees], length)
    return [_row([trees[i] for i in row], continuations, length) for row in rows]


def _trees(continuations: dict[int, Continuation], length: int, may_branch: bool) -> list[_Tree]:
    """Neighbours in sorted order join a tree if they share a quarter of their tokens, and fit."""
    trees: list[_Tree] = []
    previous: tuple[int, ...] = ()
    tokens = 0
    for inputs, index in sorted((x.inputs, index) for index, x in continuations.items()):
        shared, members = shared_length(previous, inputs), trees[-1].members if trees else []
        fits = max(tokens + len(inputs) - shared, len(members) + 1) <= length
        if 4 * shared >= len(inputs) and fits and (may_branch or shared == len(previous)):
            trees.pop()
        else:
            shared, members, tokens = 0, [], 0
        members.append((index, shared))
        previous, tokens = inputs, tokens + len(inputs) - shared
        trees.append(_Tree(max(tokens, len(members)), members))
    return trees


def _row(trees: Sequence[_Tree], continuations: dict[int, Continuation], length: int) -> Row:
    tokens, positions, subtree_ends = np.zeros((3, length), np.int32)
    numbers: dict[tuple[int, int], int] = {}
    predictions: dict[int, list[int]] = {}
    path: list[int] = []  # Where the tokens of the latest continuation are in the row.
    filled = 0
    for index, shared in itertools.chain.from_iterable(tree.members for tree in trees):
        ids, scored = continuations[index]
        new = range(filled, filled + len(ids) - 1 - shared)
        path, filled = [*path[:shared], *new], new.stop
        tokens[path], positions[path], subtree_ends[path] = ids[:-1], range(len(path)), filled
        pairs = zip(path[-scored:], ids[-scored:], strict=True)
        predictions[index] = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
    readers, targets, is_scored = np.zeros((3, 2 * length), np.int32)
    count = len(numbers)
    (readers[:count], targets[:count]), is_scored[:count] = np.transpose(list(numbers)), 1
    forest = {"tokens": tokens, "positions": positions, "subtree_ends": subtree_ends}
    scoring = {"readers": readers, "targets": targets, "is_scored": is_scored}
    return Row(forest | scoring, predictions)
