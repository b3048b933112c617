"""Compiles for H100s with XLA's CUDA plug-in, on a machine that need not have one."""

import contextlib
import importlib.metadata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

from jax.experimental import topologies

DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 29 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.29.0"
}
"""
"""The card, as XLA's `GpuTargetConfigProto`."""
PER_HOST = 8


def has_compiler() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any(name.startswith("xla_cuda") for name in plugins.names)


def devices(count: int) -> Sequence[Any]:
    """Devices for a mesh, on which programs compile and never run."""
    from jax._src import xla_bridge

    with _without_a_card():
        xla_bridge._discover_and_register_pjrt_plugins()  # This starts no backend.
    topology = f"{-(-count // PER_HOST)}x1x{min(count, PER_HOST)}"
    found = topologies.get_topology_desc(
        platform="cuda", target_config=DESCRIPTION, topology=topology
    )
    return found.devices[:count]


class Program(NamedTuple):
    text: str
    bytes: int
    """Of its arguments and temporary buffers on one device, without cuDNN's workspace."""


def compile(function: Any, *arguments: Any) -> Program:
    """Compiles a jitted function for arguments that are shapes on `devices`.

    Some versions of XLA refuse cuDNN's calls without a card, so they pass under another name.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    names = {
        key: name.replace("__cudnn", "__planned") for key, name in cudnn._custom_name_maps.items()
    }
    with (
        _without_a_card(),
        mock.patch.dict(cudnn._custom_name_maps, names),
        mock.patch.object(cudnn, "check_compute_capability", lambda least: float(least) <= 9),
        mock.patch.object(cudnn, "is_cuda_compute_capability_equal", lambda own: float(own) == 9),
    ):
        program = function.lower(*arguments).compile({"xla_gpu_mock_custom_calls": True})
    buffers = program.memory_analysis()
    text = program.as_text().replace("__planned$", "__cudnn$")
    return Program(text, buffers.argument_size_in_bytes + buffers.temp_size_in_bytes)


@contextlib.contextmanager
def _without_a_card() -> Iterator[None]:
    """JAX would check the driver, and start a real GPU, if there is one, to autotune on it."""
    from jax._src import compiler

    with (
        mock.patch.dict("os.environ", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"),
        mock.patch.object(compiler, "_get_cross_compile_backend", lambda _: None, create=True),
    ):
        yield
