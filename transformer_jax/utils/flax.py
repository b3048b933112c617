"""Flax NNX, importable on every supported JAX. The package imports `nnx` from here.

Flax 0.12.12 asks `kind in jax._src.tree_util._registry`, a private table that JAX 0.12.2 removed.
Where it is missing, JAX's public `is_tree_node` answers the same question.
"""

import jax
from jax._src import tree_util


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
