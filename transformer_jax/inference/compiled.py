"""The programs of generation, compiled for one model on one mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.inference import programs
from transformer_jax.inference.state import Method, State
from transformer_jax.inference.transfer import Bundle
from transformer_jax.models.text import Decodable, read_source

CPU_OPTIONS = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
"""A step's operations are too short to pay for being handed to another thread, and run in turn
they reuse the same few buffers, which stay in the core's cache."""


class Programs(NamedTuple):
    """Those that need the model take its arrays first. A state's memory is reused for the next."""

    empty_state: Callable[..., State]
    resized: Callable[..., State]
    read_source: Callable[..., Any]
    admit: Callable[..., State]
    deactivate: Callable[..., State]
    prefill: Callable[..., State]
    advance: Callable[..., tuple[State, Bundle[programs.Progress]]]
    verify: Callable[..., tuple[State, Bundle[programs.Progress]]]


def compile_for(model: Decodable, mesh: Mesh, method: Method) -> tuple[list[Any], Programs]:
    """The model's arrays and its programs. Flattening a model at every call would take too long."""
    arrays, structure = jax.tree.flatten(model)
    return arrays, _programs(structure, mesh, method)


@functools.lru_cache(maxsize=64)
def _programs(structure: Any, mesh: Mesh, method: Method) -> Programs:
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    jit = functools.partial(jax.jit, compiler_options=CPU_OPTIONS if on_cpu else None)

    def compiled(function: Callable[..., Any], **options: Any) -> Any:
        def run(arrays: list[Any], *arguments: Any) -> Any:
            return _sharded(function(structure.unflatten(arrays), *arguments))

        run.__name__ = function.__name__
        return jit(run, **options)

    def with_method(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(function)(lambda model, *rest: function(model, method, *rest))

    def encode(model: Decodable, source: jax.Array, mask: jax.Array) -> Any:
        return read_source(model, *(sharding.constrain(x, "batch") for x in (source, mask)))

    def admit(state: State, bundle: Bundle[tuple[programs.Prompts, Any]], sources: Any) -> Any:
        prompts, rows = bundle.unpack()
        return _sharded(programs.admit(state, prompts, jax.tree.map(lambda x: x[rows], sources)))

    def deactivate(state: State, stopped: jax.Array) -> Any:
        return _sharded(state._replace(active=state.active & ~stopped))

    return Programs(
        compiled(with_method(programs.empty_state), static_argnums=1),
        compiled(with_method(programs.resized), static_argnums=1),
        compiled(encode),
        jit(admit, donate_argnums=0),
        jit(deactivate, donate_argnums=0),
        compiled(programs.prefill, donate_argnums=1),
        compiled(with_method(programs.advance), donate_argnums=1),
        compiled(with_method(programs.verify), donate_argnums=1),
    )


def _sharded(result: Any) -> Any:
    """Slots are split over the devices, and keys by their heads. Every host gets the progress."""

    def constrained(part: Any) -> Any:
        if isinstance(part, programs.Progress):
            return jax.tree.map(sharding.constrain, Bundle.of(part))
        return sharding.constrain(part, "batch", *["heads"] * (part.ndim == 4))

    return jax.tree.map(
        constrained, result, is_leaf=lambda part: isinstance(part, programs.Progress)
    )
