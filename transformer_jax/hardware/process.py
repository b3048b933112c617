"""Settings of the whole process, and its place among the hosts."""

import ctypes
import os
import platform

import jax

from transformer_jax.hardware.devices import GPU_MEMORY_SHARE
from transformer_jax.utils.storage import cache_home


def host() -> tuple[int, int]:
    """This process's index and the number of processes. Alone, it starts no accelerator."""
    joined = jax.distributed.is_initialized()
    return (jax.process_index(), jax.process_count()) if joined else (0, 1)


def keep_compilations() -> None:
    """Caches compiled programs on disk, unless the user has set JAX's cache up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", _compilation_cache())
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def drop_local_compilation_cache() -> None:
    """Undoes `keep_compilations`, for a process that is one of many hosts.

    JAX writes the cache on host 0 alone. With a cache in each host's home, host 0 would later skip
    a compilation in which the others wait for its share of the GPU autotuning.
    """
    if jax.config.values["jax_compilation_cache_dir"] == _compilation_cache():
        jax.config.update("jax_compilation_cache_dir", None)


def _compilation_cache() -> str:
    return str(cache_home() / "compiled")


def use_only_cpu() -> None:
    """Keeps JAX from starting a GPU or TPU, which another process may need. Call it first."""
    jax.config.update("jax_platforms", "cpu")


def use_most_gpu_memory() -> None:
    """JAX would leave a quarter of a GPU's memory unused. It reads this when it starts."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both spellings at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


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
