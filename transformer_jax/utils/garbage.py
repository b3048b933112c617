"""Python's garbage collector, which the command line slows down before it imports JAX."""

import gc


def collect_seldom() -> None:
    """A full search of JAX's objects takes a tenth of a second, and tracing sets off many."""
    gc.set_threshold(10_000)
