"""Measures training speed between two logged rows, without compiling, validating or saving."""

import contextlib
import time
from collections.abc import Iterator

from transformer_jax.training.metrics import Row


class Meter:
    def __init__(self, peak_flops: float | None) -> None:
        """`peak_flops` is the peak rate of all devices together, if it is known."""
        self._peak = peak_flops
        self._reset()

    def count(self, tokens: int, flops_per_token: float) -> None:
        self._tokens += tokens
        self._flops += tokens * flops_per_token

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def read(self) -> Row:
        seconds = time.perf_counter() - self._began
        row = {
            "tokens_per_second": self._tokens / seconds,
            "flops_per_second": self._flops / seconds,
            "data_wait": self._waited / seconds,
        }
        if self._peak:
            row["utilisation"] = self._flops / seconds / self._peak
        self._reset()
        return row

    def _reset(self) -> None:
        self._began = time.perf_counter()
        self._tokens = self._flops = self._waited = 0.0
