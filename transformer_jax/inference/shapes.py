"""Chooses the engine's shapes from a few fixed sizes, since each new one costs a compilation."""

import collections
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.batching import power_of_two
from transformer_jax.inference.programs import Shape
from transformer_jax.inference.requests import Running
from transformer_jax.inference.state import Method
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.text import Decodable

USUAL_OUTPUT = 256
"""A sequence starts with space for at most this many new tokens, and gets more when it needs it."""
RESIZE_COST, COMPILE_COST = 2e8, 4e9
"""For each layer, the bytes of work that take a CPU about as long as a change of shape, and as
compiling for a new one."""
SHRINK_FROM = 2
"""With this many waiting sources for each slot, a smaller shape is worth compiling at once."""
SMALL_MODEL = 30e6
"""With fewer bytes of weights, an encoder saves less on a shorter batch than compiling it costs."""


def holds(shape: Shape, running: Running) -> bool:
    return running.length < shape.size and running.source_length <= sum(shape.source[:1])


def refill_size(shape: Shape, waiting: int) -> int:
    """The free slots for which it pays to stop generating and admit requests."""
    return min(max(shape.slots // 8, 1), waiting)


def token_bytes(config: ModelConfig) -> int:
    """Of one token's keys and values in all layers, in float32."""
    return 8 * config.num_decoder_layers * config.num_kv_heads * config.head_dim


class Sizer:
    """A shape that is too large is kept until it has wasted as much as a change would cost."""

    def __init__(self, model: Decodable, arrays: list[Any], method: Method, devices: int) -> None:
        self._config, self._beams, self._devices = model.config, method.beams, devices
        self._platform = DEFAULT.platform
        self.weight_bytes = sum(x.size * x.dtype.itemsize for x in arrays)
        self._compiled: list[Shape] = []
        self._missed: collections.defaultdict[Shape, float] = collections.defaultdict(float)
        """The work that each shape would have saved so far."""
        self._ideal, self._waste_a_step, self._waste = Shape(0, 0), 0.0, 0.0

    def choose(
        self, current: Shape | None, running: Sequence[Running], waiting: Collection[Running]
    ) -> Shape:
        """A shape that holds the running requests and those that are next in line."""
        next_in_line = itertools.islice(
            waiting,
            self.admitted_at_once(current)
            if running and current
            else self._platform.decode_rows // self._beams + 1,
        )
        needed = self._needed([*running, *next_in_line], len(running) + len(waiting))
        needed = needed._replace(slots=max(needed.slots, self._slots_for(len(running))))
        shape = self._affordable(current, needed, len(running), len(waiting))
        if shape != current:
            self._waste = 0
        if shape not in self._compiled:
            self._compiled.append(shape)
        self._ideal, self._waste_a_step = needed, max(self._cost(shape) - self._cost(needed), 0)
        return shape

    def count(self, steps: int) -> None:
        self._missed[self._ideal] += steps * self._waste_a_step
        self._waste += steps * self._waste_a_step

    def _affordable(
        self, current: Shape | None, needed: Shape, running: int, waiting: int
    ) -> Shape:
        layers = self._config.num_decoder_layers
        if current is None:
            return needed
        # A shape for one long output would serve only until that ends.
        is_usual = needed.source and needed.size <= _tier(needed.source[0] + 1)
        if is_usual and waiting >= SHRINK_FROM * needed.slots:
            return needed
        # An idle engine keeps its shape for the prompts in its cache, unless it reads sources.
        has_state = running or not needed.source
        if has_state and _covers(current, needed) and self._waste <= RESIZE_COST * layers:
            return current
        if self._missed[needed] > COMPILE_COST * layers:
            return needed
        if compiled := [shape for shape in self._compiled if _covers(shape, needed)]:
            return min(compiled, key=self._cost)
        wider = current._replace(slots=needed.slots)
        fitting = self._platform.cache_bytes // self._cache_bytes(wider) * self._devices
        return wider if _covers(wider, needed) and wider.slots <= fitting else needed

    def admitted_at_once(self, shape: Shape) -> int:
        """Requests start in groups, so that an encoder reads several at a time."""
        return max(shape.slots // 8, self._devices) if shape.source else shape.slots

    def encoder_batch(self, shape: Shape, group: Sequence[Running]) -> tuple[tuple[int, ...], int]:
        """The shape of one input of the encoder, and how many it reads, to start a group."""
        length, *features = shape.source
        if not features and shape.slots > self._devices and self.weight_bytes > SMALL_MODEL:
            length = min(_tier(max(x.source_length for x in group)), length)
        rows = self._platform.inference_tokens // 2 // length * self._devices
        size = self.admitted_at_once(shape)
        return (length, *features), max(min(rows, shape.slots) // size, 1) * size

    def wake_at(self, shape: Shape, running: int, waiting: int) -> int:
        """The number of active slots at which the host has something to do."""
        if waiting:
            group = refill_size(shape, waiting)
            return max(min(shape.slots - group, running - 1), 0)
        return running // 4 if shape.slots >= 8 * self._devices else 0

    def prefill_shape(self, shape: Shape, lengths: list[int]) -> tuple[int, int]:
        """The rows and the chunk's length with which prompts are read soonest."""
        *chunks, tokens = self._platform.prefill_tokens

        def cost(option: tuple[int, int]) -> float:
            rows, chunk = option
            pieces = [math.ceil(length / chunk) for length in lengths]
            return max(*pieces, math.ceil(sum(pieces) / rows)) * (rows * chunk + tokens / 4)

        longest = min(shape.size, self._config.context)
        sizes = {min(chunk, longest) for chunk in chunks}
        return min(
            ((min(shape.slots, max(tokens // n, 1) * self._devices), n) for n in sorted(sizes)),
            key=cost,
        )

    def _needed(self, members: Sequence[Running], requests: int) -> Shape:
        source = self._source_shape(max(members, key=lambda x: x.source_length))
        # A translation is seldom longer than the tier above its source's.
        usual = min(_tier(source[0] + 1) - 1, USUAL_OUTPUT) if source else USUAL_OUTPUT
        shape = Shape(0, _tier(max(_expected_length(x, usual) for x in members)), source)
        fitting = self._platform.cache_bytes // self._cache_bytes(shape)
        most = max(min(self._platform.decode_rows // self._beams, fitting), 1)
        most = 1 << (most.bit_length() - 1)
        return shape._replace(slots=min(self._slots_for(requests), most * self._devices))

    def _slots_for(self, requests: int) -> int:
        return self._devices * power_of_two(math.ceil(requests / self._devices))

    def _source_shape(self, running: Running) -> tuple[int, ...]:
        source = running.request.source
        if source is None or source.ndim > 1:
            return () if source is None else source.shape
        length = _tier(len(source)) if len(source) > 32 else power_of_two(len(source), 16)
        return (min(length, max(self._config.context, len(source))),)

    def _cache_bytes(self, shape: Shape) -> int:
        """Of one slot."""
        config = self._config
        positions = min(shape.size, config.context) * self._beams + sum(shape.source[:1])
        return positions * token_bytes(config)

    def _cost(self, shape: Shape) -> float:
        """A step's work, in bytes read. A few rows cost no more than reading the weights once."""
        rows = shape.slots * self._beams / self._devices
        passes = max(rows / self._platform.free_rows, 1)
        return passes * self.weight_bytes + shape.slots * self._cache_bytes(shape)


class FixedSizer(Sizer):
    """Chooses once, with space for the longest source and for every output at its limit."""

    def choose(
        self, current: Shape | None, running: Sequence[Running], waiting: Collection[Running]
    ) -> Shape:
        if current is not None:
            return current
        self._longest = max(waiting, key=lambda x: x.source_length)
        shape = self._needed(list(waiting), len(waiting))
        shape = shape._replace(size=max(shape.size, *(x.max_length for x in waiting)))
        fitting = max(self._platform.cache_bytes // self._cache_bytes(shape), 1)
        return shape._replace(slots=min(shape.slots, self._devices << (fitting.bit_length() - 1)))

    def encoder_batch(self, shape: Shape, group: Sequence[Running]) -> tuple[tuple[int, ...], int]:
        return super().encoder_batch(shape, [self._longest])


def _covers(shape: Shape, needed: Shape) -> bool:
    return (
        shape.slots >= needed.slots and shape.size >= needed.size and shape.source >= needed.source
    )


def _expected_length(running: Running, usual_output: int) -> int:
    """It may pass the context. The cache does not grow with it then, and one shape serves."""
    expected = len(running.request.prompt) + usual_output
    while expected <= running.length:
        # An output that has a source seldom needs much more, and the next tier may be compiled.
        expected = _tier(expected + 1) if running.source_length else 2 * expected
    return min(expected, running.max_length)


def _tier(length: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on."""
    above = power_of_two(length, 16)
    return above * 3 // 4 if 16 < length <= above * 3 // 4 else above
