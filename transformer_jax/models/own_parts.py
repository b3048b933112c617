"""Modules from outside the package, which settings choose by name as parts of the block."""

from collections.abc import Collection
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.errors import UserError, suggest
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kv_cache import BeamState, LayerCache
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms import custom
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.positions import or_one_segment
from transformer_jax.utils.flax import nnx

Module = TypeVar("Module", bound=type[nnx.Module])
BUILT_IN_NORMS = ("layer", "rms", "none")
# A run names its classes and never a Python module, so opening one imports and runs nothing.
FEED_FORWARDS: dict[str, Any] = {}
NORMS: dict[str, Any] = {}
MIXERS: dict[str, Any] = {}


def register_feed_forward(module: Module) -> Module:
    """Lets `model.feed_forward_layer` choose an NNX module by the name of its class.

    It is built as `Layer(config, compute=compute, rngs=rngs)`, and maps each token's vector to
    another. It may also return a dict of losses, summed over the tokens, which training adds.

    Example:
        @tj.register_feed_forward
        class OneMatrix(tj.Linear):
            def __init__(self, config, *, compute, rngs):
                super().__init__(config.width, config.width, compute=compute, rngs=rngs)
    """
    return _register(module, FEED_FORWARDS, ())


def register_norm(module: Module) -> Module:
    """Lets `model.norm` choose an NNX module by the name of its class.

    It is built as `Norm(width, epsilon=epsilon, rngs=rngs)`, as Flax's own norms are.

    Example:
        tj.register_norm(nnx.RMSNorm)
    """
    return _register(module, NORMS, BUILT_IN_NORMS)


def register_mixer(module: Module) -> Module:
    """Lets `model.attention` choose an NNX module, by the name of its class, for self-attention.

    It is built as `Mixer(config, compute=compute, rngs=rngs)`, and called with vectors of
    [batch, length, width] and a `Mask`. To generate, it is called again on all tokens so far. If
    it defines `initial_state(rows)`, a tuple of arrays, then `step(x, state)` is called instead,
    with one vector for each row, and returns its output and the next state.

    Example:
        @tj.register_mixer
        class Alone(nnx.Module):
            def __init__(self, config, *, compute, rngs):
                self.output = tj.Linear(config.width, config.width, compute=compute, rngs=rngs)

            def __call__(self, x, mask):
                return self.output(x)
    """
    return _register(module, MIXERS, (*custom.BUILT_IN, *custom.REGISTERED))


def _register(module: Module, registry: dict[str, Any], taken: Collection[str]) -> Module:
    if not (isinstance(module, type) and issubclass(module, nnx.Module)):
        raise UserError(f"{module!r} is no subclass of flax.nnx.Module. Register the class itself.")
    if module.__name__ in taken:
        raise UserError(f"There is a part named {module.__name__} already. Rename yours.")
    registry[module.__name__] = module
    return module


def check_registered(setting: str, name: str, available: Collection[str], register: str) -> None:
    if name not in available:
        hint = f" {suggest(name, available)}" if available else ""
        raise UserError(
            f"There is no model.{setting}={name}.{hint} A part of your own must first pass through "
            f"{register}, also in a program that loads or resumes its run."
        )


def build(kind: Any, *args: Any, **options: Any) -> Any:
    """The module. Steps are pure functions of the weights, so it may hold no other state."""
    module = kind(*args, **options)
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param):
            raise UserError(
                f"{kind.__name__} keeps state in {'.'.join(map(str, path))}, and a part of a block "
                "may hold only nnx.Param. For dropout, set model.dropout."
            )
    return module


class OwnMixer(nnx.Module):
    """Gives a registered mixer the methods that a block and a cache need."""

    def __init__(self, module: Any, width: int) -> None:
        self.module, self.width = module, width

    def mix(
        self, x: Vectors, layout: Layout, kv_cache: LayerCache | None, dropout_key: Key
    ) -> tuple[Vectors, LayerCache | None]:
        if kv_cache is None:
            return self._all(x, layout.mask.causal, layout.mask.key_segments), None
        assert isinstance(kv_cache, BeamState) and layout.new_tokens is not None
        step = self._step if hasattr(self.module, "initial_state") else self._all_again
        return kv_cache.scan(step, (x, layout.new_tokens.positions), layout.new_tokens.real)

    def empty_cache(self, slots: int, beams: int, capacity: int) -> LayerCache:
        if hasattr(self.module, "initial_state"):
            state = self.module.initial_state(slots * beams)
        else:
            state = (jnp.zeros((slots * beams, capacity, self.width)),)
        return BeamState(tuple(x.reshape(slots, beams, *x.shape[1:]) for x in state))

    def _all(self, x: Vectors, causal: bool, segment_ids: Array | None) -> Vectors:
        segment_ids = or_one_segment(segment_ids, x.shape)
        return self.module(x, Mask(causal, segment_ids, segment_ids))  # type: ignore[no-any-return]

    def _step(
        self, state: tuple[Array, ...], token: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], Float[Array, "rows width"]]:
        output, following = self.module.step(token[0], state)
        return tuple(a.astype(b.dtype) for a, b in zip(following, state, strict=True)), output

    def _all_again(
        self, state: tuple[Array, ...], token: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], Float[Array, "rows width"]]:
        """The state is the inputs so far. Under a causal mask, the rows after them do not count."""
        (x, position), rows = token, jnp.arange(len(token[0]))
        inputs = state[0].at[rows, position].set(x.astype(state[0].dtype), mode="drop")
        return (inputs,), self._all(inputs.astype(x.dtype), True, None)[rows, position]
