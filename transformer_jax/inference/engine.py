"""The engine: it keeps a batch of slots busy with requests, whatever their lengths.

A finished sequence gives its slot to the next request. The device runs steps by itself until enough
slots are free, or a listener is waiting for tokens.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference import compiled, shapes
from transformer_jax.inference.guessing import Guesser
from transformer_jax.inference.programs import Progress, Prompts, Shape
from transformer_jax.inference.requests import Output, Request, Running, options_for
from transformer_jax.inference.state import Method, State
from transformer_jax.inference.transfer import Bundle
from transformer_jax.models.text import Decodable, check_ids
from transformer_jax.utils.sequences import shared_length

UNLIMITED = 2**30


class Engine:
    """`submit` requests, and call `step` while it is `busy`. One thread may use it at a time."""

    def __init__(
        self,
        model: Decodable,
        mesh: Mesh,
        method: Method,
        guesser: Guesser | None = None,
        sizer: type[shapes.Sizer] = shapes.Sizer,
    ) -> None:
        self.model, self.mesh, self.method, self.guesser = model, mesh, method, guesser
        self._arrays, self._programs = compiled.compile_for(model, mesh, method)
        self._sizer = sizer(model, self._arrays, method, sharding.shards(mesh, "batch"))
        self._waiting: collections.deque[Running] = collections.deque()
        self._slots: list[Running | None] = []
        self._cached: list[list[int]] = []
        """The tokens in each slot's cache, which a request that begins with them need not read."""
        self._shortest: list[int] = []
        """The fewest of those tokens that a request can go on from."""
        self._shape: Shape | None = None
        self._state: State
        self._sources: Any = None
        self._read_ahead: dict[Running, int] = {}
        """The waiting requests whose source is encoded already, with their row of `_sources`."""

    def submit(self, request: Request) -> None:
        config = request.config
        forced = config.forced_first_token or 0, config.forced_last_token or 0
        is_text = request.source is not None and request.source.ndim == 1
        ids = [*request.prompt, *forced, *(request.source.tolist() if is_text else ())]  # type: ignore[union-attr]
        check_ids(np.array([min(ids), max(ids)]), self.model.vocabulary)
        if request.limit > 0:
            self._waiting.append(Running(request, self.model.config.context))
        else:
            request.outputs = [Output([], [])]

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(self._slots)

    def run(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.submit(request)
        while self.busy:
            self.step()

    def step(self, max_steps: int = UNLIMITED) -> list[Request]:
        """Fills the free slots, generates for a while, and returns the requests that are done."""
        with jax.set_mesh(self.mesh):
            self._fit_shape()
            self._admit()
            return self._collect(self._generate(max_steps))

    def cancel(self, request: Request) -> None:
        self._waiting = collections.deque(x for x in self._waiting if x.request is not request)
        with jax.set_mesh(self.mesh):
            self._stop([i for i, x in enumerate(self._slots) if x and x.request is request])

    def _fit_shape(self) -> None:
        running = [x for x in self._slots if x]
        shape = self._sizer.choose(self._shape, running, self._waiting)
        if shape == self._shape:
            return
        by_use = sorted(
            range(len(self._slots)), key=lambda i: (not self._slots[i], -len(self._cached[i]))
        )
        kept = [i for i in by_use if self._slots[i] or self._cached[i]][: shape.slots]
        if kept:
            index = np.array(kept + [UNLIMITED] * (shape.slots - len(kept)), np.int32)
            self._state = self._programs.resized(self._arrays, shape, self._state, index)
        else:
            self._state = self._programs.empty_state(self._arrays, shape)
        spare, self._shape = shape.slots - len(kept), shape
        self._slots = [self._slots[i] for i in kept] + [None] * spare
        self._cached = [self._cached[i][: shape.size] for i in kept] + [[]] * spare
        self._shortest = [self._shortest[i] for i in kept] + [0] * spare

    def _admit(self) -> None:
        assert self._shape is not None
        shape, free = self._shape, [i for i, running in enumerate(self._slots) if not running]
        rows, unread = self._sizer.admitted_at_once(shape), {}
        while self._waiting and len(free) >= shapes.refill_size(shape, len(self._waiting)):
            group: dict[int, Running] = {}
            cached = []
            while free and len(group) < rows and self._waiting:
                if not shapes.holds(shape, self._waiting[0]):
                    break
                running = self._waiting.popleft()
                tokens = running.tokens[running.unread : -1]
                slot, reused = self._best_slot(free, tokens)
                free.remove(slot)
                group[slot] = self._slots[slot] = running
                self._cached[slot], unread[slot] = [], tokens[reused:]
                self._shortest[slot] = self._shortest[slot] if reused else 0
                cached.append(reused)
            if not group:
                break
            self._start(group, cached, rows)
        self._prefill({slot: tokens for slot, tokens in unread.items() if tokens})

    def _best_slot(self, free: list[int], tokens: list[int]) -> tuple[int, int]:
        """The free slot whose cache has most of the tokens already, and their number."""

        def shared(slot: int) -> int:
            count = shared_length(self._cached[slot], tokens)
            return count if count >= self._shortest[slot] else 0

        slot = max((i for i in free if self._cached[i]), key=shared, default=free[0])
        return slot, shared(slot)

    def _start(self, group: dict[int, Running], cached: list[int], rows: int) -> None:
        assert self._shape is not None
        # The last member also fills the rows of padding, which no slot takes.
        members = list(group.values())
        members += members[-1:] * (rows - len(members))
        requests = [running.request for running in members]
        sizes = [
            (len(x.request.prompt), x.request.limit, x.pause_length, x.length) for x in members
        ]
        starts, limits, pauses, lengths = np.array(sizes, np.int32).T
        numbers = [request.number for request in requests]
        prompts = Prompts(
            _padded(list(group), rows, UNLIMITED),
            _table([running.tokens for running in members], rows, (self._shape.size,)),
            lengths,
            _padded(cached, rows),
            options_for([request.config for request in requests], starts, limits, pauses, numbers),
        )
        sources, source_rows = (), None
        if self._shape.source:
            sources, source_rows = self._encoded(list(group.values()), rows)
        self._state = self._programs.admit(self._state, Bundle.of((prompts, source_rows)), sources)

    def _encoded(self, group: list[Running], rows: int) -> tuple[Any, Any]:
        """An encoder's output that includes the group's, and the rows of it that they have.

        The encoder also reads the requests that are next in line, since larger batches are faster.
        """
        assert self._shape is not None
        if not all(running in self._read_ahead for running in group):
            width, count = self._sizer.encoder_batch(self._shape, group)
            following = itertools.islice(self._waiting, count - len(group))
            members = [*group, *(x for x in following if x.source_length <= width[0])]
            inputs: list[Any] = [running.request.source for running in members]
            mask = np.arange(width[0]) < _padded(list(map(len, inputs)), count)[:, None]
            table = _table(inputs, count, width)
            self._sources = self._programs.read_source(self._arrays, table, mask)
            self._read_ahead = {running: row for row, running in enumerate(members)}
        return self._sources, _padded([self._read_ahead.pop(running) for running in group], rows)

    def _prefill(self, unread: dict[int, list[int]]) -> None:
        if not unread:
            return
        assert self._shape is not None
        rows, chunk = self._sizer.prefill_shape(self._shape, list(map(len, unread.values())))
        while unread:
            slots = sorted(unread, key=lambda slot: -len(unread[slot]))[:rows]
            ids = [unread[slot][:chunk] for slot in slots]
            self._state = self._programs.prefill(
                self._arrays,
                self._state,
                _padded(slots, rows, UNLIMITED),
                _table(ids, rows, (chunk,)),
                _padded(list(map(len, ids)), rows),
            )
            unread |= {slot: unread[slot][chunk:] for slot in slots}
            unread = {slot: tokens for slot, tokens in unread.items() if tokens}

    def _generate(self, max_steps: int) -> Progress:
        assert self._shape is not None
        running = {i: x for i, x in enumerate(self._slots) if x}
        if any(x.request.on_token for x in running.values()) and self.method.beams == 1:
            max_steps = min(max_steps, DEFAULT.platform.streamed_steps)
        if self.guesser and self._guessing_pays() and self._can_guess(list(running.values())):
            if guessed := self.guesser.guess(running):
                guesses = np.zeros((len(self._slots), self.guesser.width), np.int32)
                for slot, ids in guessed.items():
                    guesses[slot, : len(ids)] = ids
                self._state, progress = self._programs.verify(self._arrays, self._state, guesses)
                return progress.on_host()
            max_steps = min(max_steps, self.guesser.steps_between_tries)
        min_active = self._sizer.wake_at(self._shape, len(running), len(self._waiting))
        limits = np.int32(max_steps), np.int32(min_active)
        self._state, progress = self._programs.advance(self._arrays, self._state, *limits)
        return progress.on_host()

    def _can_guess(self, running: list[Running]) -> bool:
        assert self._shape is not None and self.guesser is not None
        size = self._shape.size - self.guesser.width - 1
        fits = all(x.length <= size or x.pause_length <= self._shape.size for x in running)
        return fits and all(x.may_guess for x in running) and self._state.cache.can_rewind

    def _guessing_pays(self) -> bool:
        running, weight_bytes = filter(None, self._slots), self._sizer.weight_bytes
        return bool(self.guesser and self.guesser.pays(len(self._slots), weight_bytes, running))

    def _collect(self, progress: Progress) -> list[Request]:
        self._sizer.count(int(progress.steps))
        active, lengths = progress.active.tolist(), progress.lengths.tolist()
        searches, done, stopped = self.method.beams > 1, [], []
        may_guess = self._guessing_pays()  # A guess needs the tokens so far.
        for slot, running in enumerate(self._slots):
            if running is None:
                continue
            running.length = lengths[slot]
            if active[slot] and (searches or not (running.request.on_token or may_guess)):
                continue
            outputs = _new_tokens(progress, slot, len(running.tokens))
            before = running.output
            if running.extend(*outputs[0]):
                stopped.append(slot)
            elif active[slot]:
                continue
            elif not running.is_complete and outputs[0].tokens:  # The context is full.
                self._slots[slot] = None
                running.begin_window()
                self._waiting.appendleft(running)
                continue
            others = [Output(before.tokens + a, before.logprobs + b) for a, b in outputs[1:]]
            running.request.outputs = [running.output, *others]
            done.append(running.request)
            self._release(slot)
        self._stop([slot for slot in stopped if active[slot]])
        return done

    def _release(self, slot: int) -> None:
        running, self._slots[slot] = self._slots[slot], None
        reusable = self.method.beams == 1 and not self.model.has_encoder
        if running and reusable and self._state.cache.can_rewind:
            self._cached[slot] = running.tokens[running.unread : -1]
            written = running.length - running.unread + (self.guesser.width if self.guesser else 0)
            shortest = self._state.cache.shortest_prefix(written)
            self._shortest[slot] = max(self._shortest[slot], shortest)

    def _stop(self, slots: list[int]) -> None:
        if slots:
            stopped = np.isin(np.arange(len(self._slots)), slots)
            self._state = self._programs.deactivate(self._state, stopped)
            for slot in slots:
                self._release(slot)


def _new_tokens(progress: Progress, slot: int, known: int) -> list[Output]:
    """What each of a slot's sequences has after its first `known` tokens."""
    tokens, logprobs, lengths = (x[slot] for x in progress.outputs)
    return [
        Output(tokens[i, known:length].tolist(), logprobs[i, known:length].tolist())
        for i, length in enumerate(lengths.tolist())
        if i == 0 or progress.found[slot, i]
    ]


def _padded(values: list[int], rows: int, fill: int = 0) -> Any:
    return np.array(values + [fill] * (rows - len(values)), np.int32)


def _table(sequences: Sequence[Any], rows: int, shape: tuple[int, ...]) -> Any:
    """Sequences of ids or of vectors, padded with zeros."""
    table = np.zeros((rows, *shape), np.float32 if shape[1:] else np.int32)
    for row, sequence in zip(table, sequences, strict=False):
        row[: len(sequence)] = sequence
    return table
