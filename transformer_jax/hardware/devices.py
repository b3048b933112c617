"""The common GPUs and TPUs, by their makers' figures."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from transformer_jax.errors import UserError, suggest

GPU_MEMORY_SHARE = 0.9
"""What the command line lets JAX take of a GPU's memory, where JAX by itself takes 0.75."""


class Device(NamedTuple):
    """One JAX device. On a TPU v2, v3 or 7x that is half of a chip."""

    name: str
    platform: str
    kinds: tuple[str, ...]
    """JAX's `device_kind` for it, in each spelling."""
    teraflops: float
    """The peak rate of dense 16-bit matrix products with float32 sums."""
    memory_gb: float
    bandwidth_gb: float
    """Of its memory, in GB a second."""
    link_gb: float
    """What it can send to its neighbours, in GB a second."""
    compute_capability: float = 0.0
    """NVIDIA's generation: 7.5 for a T4, 8.0 for an A100."""

    @property
    def usable_bytes(self) -> int:
        gpu_share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or GPU_MEMORY_SHARE)
        return int(self.memory_gb * 1e9 * (gpu_share if self.platform == "gpu" else 0.97))


_A100_40GB = "NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"
_A100_80GB = "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"
DEVICES = {
    device.name: device
    for device in (
        Device("t4", "gpu", ("Tesla T4",), 65, 15.8, 320, 16, 7.5),
        Device("v100", "gpu", ("Tesla V100-SXM2-16GB",), 125, 16.9, 900, 150, 7.0),
        Device("v100-32gb", "gpu", ("Tesla V100-SXM2-32GB",), 125, 34, 900, 150, 7.0),
        Device("l4", "gpu", ("NVIDIA L4",), 121, 23.8, 300, 32, 8.9),
        Device("l40", "gpu", ("NVIDIA L40",), 181, 47.6, 864, 32, 8.9),
        Device("l40s", "gpu", ("NVIDIA L40S",), 362, 47.6, 864, 32, 8.9),
        Device("rtx4090", "gpu", ("NVIDIA GeForce RTX 4090",), 165, 25.2, 1008, 32, 8.9),
        Device("a100", "gpu", _A100_40GB, 312, 42.4, 1555, 300, 8.0),
        Device("a100-80gb", "gpu", _A100_80GB, 312, 85, 2039, 300, 8.0),
        Device("h100", "gpu", ("NVIDIA H100 80GB HBM3",), 989, 85, 3350, 450, 9.0),
        Device("h100-pcie", "gpu", ("NVIDIA H100 PCIe",), 756, 85, 2000, 64, 9.0),
        Device("h100-nvl", "gpu", ("NVIDIA H100 NVL",), 835, 100, 3900, 300, 9.0),
        Device("h200", "gpu", ("NVIDIA H200",), 989, 150, 4800, 450, 9.0),
        Device("b200", "gpu", ("NVIDIA B200",), 2250, 191, 7700, 900, 10.0),
        Device("v2", "tpu", ("TPU v2",), 22.5, 8, 358, 62),
        Device("v3", "tpu", ("TPU v3",), 61.5, 17.2, 412, 100),
        Device("v4-lite", "tpu", ("TPU v4 lite",), 137, 8.6, 614, 50),
        Device("v4", "tpu", ("TPU v4",), 275, 34.4, 1230, 270),
        Device("v5e", "tpu", ("TPU v5 lite", "TPU v5e"), 197, 17.2, 820, 180),
        Device("v5p", "tpu", ("TPU v5", "TPU v5p"), 459, 103, 2765, 540),
        Device("v6e", "tpu", ("TPU v6 lite", "TPU v6e"), 918, 34.4, 1640, 360),
        Device("7x", "tpu", ("TPU7x",), 1153, 103, 3700, 300),
    )
}
CPU = Device("cpu", "cpu", ("cpu",), 0, 0, 0, 0)


def by_name(name: str) -> Device:
    key = name.lower().removeprefix("tpu").lstrip("- ")
    if key == "cpu":
        return CPU
    if key not in DEVICES:
        raise UserError(f"There is no device {name!r}. {suggest(key, DEVICES)}")
    return DEVICES[key]


def by_kind(kind: str) -> Device | None:
    """Only the whole name counts: an RTX A1000 is no A100."""
    return next((device for device in DEVICES.values() if kind in device.kinds), None)


def attached() -> tuple[Device, int] | None:
    """This machine's accelerators and their number, found without starting them."""
    from jax._src import hardware_utils

    chips, version = hardware_utils.num_available_tpu_chips_and_device_id()
    if tpu := DEVICES.get(version.name.removeprefix("tpu") if version else ""):
        return tpu, chips * (2 if tpu.name in ("v2", "v3", "7x") else 1)
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    kinds = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    gpu = by_kind(kinds[0]) if kinds else None
    return gpu and (gpu, len(kinds))


def cpu_count() -> int:
    """The devices that JAX makes of this machine's CPU."""
    flag = re.search(r"platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 1)


def cpu_multiplies_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def cpu_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def running() -> Device:
    """The device that JAX computes on. One that is not in the table has no known rates."""
    device = jax.local_devices()[0]
    is_nvidia = "cuda" in device.client.platform_version.lower()
    capability = float(device.compute_capability) if is_nvidia else 0.0
    unknown = Device(device.device_kind, device.platform, (), 0, 0, 0, 0, capability)
    return by_kind(device.device_kind) or unknown


def running_memory() -> int:
    """The bytes that one of JAX's devices can hold."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats.get("bytes_limit") or psutil.virtual_memory().total)
