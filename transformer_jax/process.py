"""Settings of the whole process, and its place among the hosts."""

import ctypes
import platform

import jax

from transformer_jax.storage import cache_home


def host() -> tuple[int, int]:
    """This process's index and the number of processes. Alone, it starts no accelerator."""
    joined = jax.distributed.is_initialized()
    return (jax.process_index(), jax.process_count()) if joined else (0, 1)


def keep_compilations() -> None:
    """Caches compiled programs on disk, unless the user has set JAX's cache up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def keep_memory() -> None:
    """Lets each step on a CPU reuse the memory of the step before.

    glibc hands a large block back to the system when it is freed, so each step would fault all its
    pages in again, for up to a third of its time. Only the main thread's heap can keep such blocks,
    so that thread must also be the one to launch a step, which JAX decides when it starts.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
