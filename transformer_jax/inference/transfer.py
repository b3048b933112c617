"""Moves many small arrays between the host and a device as one, since each transfer costs alike."""

import dataclasses
import math
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Int32

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle(Generic[T]):
    """A tree of boolean and 32-bit arrays, laid end to end. They are NumPy's or JAX's."""

    words: Int32[Array | np.ndarray, "words"]
    layout: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    """The tree's structure, and then each array's shape and type."""

    @classmethod
    def of(cls, tree: T) -> "Bundle[T]":
        arrays, structure = jax.tree.flatten(tree)
        flat = [(x.astype("int32") if x.dtype == bool else x.view("int32")).ravel() for x in arrays]
        layout = structure, *((x.shape, x.dtype) for x in arrays)
        return cls(arrays[0].__array_namespace__().concat(flat), layout)

    def unpack(self) -> T:
        arrays, start = [], 0
        for shape, dtype in self.layout[1:]:
            words = self.words[start : start + math.prod(shape)].reshape(shape)
            arrays.append(words != 0 if dtype == np.bool_ else words.view(dtype))
            start += words.size
        return self.layout[0].unflatten(arrays)  # type: ignore[no-any-return]

    def on_host(self) -> T:
        return type(self)(np.asarray(self.words), self.layout).unpack()
