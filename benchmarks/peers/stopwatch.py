"""How both sides time a call."""

import time
from collections.abc import Callable
from typing import Any


def time_calls(call: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """The first call, which may compile, is kept apart."""
    seconds = []
    for _ in range(1 + repeats):
        began, outputs = time.perf_counter(), call()
        seconds.append(time.perf_counter() - began)
    return {"first": seconds[0], "seconds": seconds[1:], "outputs": outputs}
