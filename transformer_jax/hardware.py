"""What the devices at hand are good at, and how a model should run on them."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import psutil

from transformer_jax.errors import UserError
from transformer_jax.settings import Settings

Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Kernel = Literal["auto", "dense", "blockwise", "cudnn", "splash"]

# The makers' dense 16-bit matrix rates, in TFLOP/s for one JAX device. The first match counts.
PEAK_TERAFLOPS = {
    "TPU v2": 22.5,
    "TPU v3": 61.5,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6": 918,
    "H100 PCIe": 756,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "NVIDIA L4": 121,
    "V100": 125,
    "Tesla T4": 65,
}


class ComputeConfig(Settings):
    attention: Kernel = "auto"
    """The attention kernel. `auto` takes the fastest that can serve."""
    scan: bool = False
    """Compiles one layer and loops over it, so depth costs no compilation time."""
    remat: bool = False
    """Keeps only each layer's input, and computes the layer again for the gradient."""
    deterministic: bool = False
    """Makes a GPU repeat its results bit for bit, which is slower. CPUs and TPUs always do."""

    def resolve(self, precision: Precision, width: int, *, training: bool) -> "Compute":
        dtype = choose_dtype(precision, width, training=training)
        scan = self.scan and precision != "int8"  # Only plain arrays are stacked.
        return Compute(dtype, self.attention, scan, self.remat)


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a model runs. None of it changes the weights, or the results beyond rounding."""

    dtype: Any = jnp.float32
    """The type of the operands of matrix products. Weights and the residual stream stay float32."""
    attention: Kernel = "auto"
    scan: bool = False
    remat: bool = False
    target: str | None = None
    """The platform to compile for, where it is not this machine's."""

    @property
    def platform(self) -> str:
        return self.target or jax.default_backend()


DEFAULT = Compute()


def gpu_generation() -> float:
    """NVIDIA's compute capability: 7.5 for a T4, 8.0 for an A100, and 0 for any other device."""
    device = jax.local_devices()[0]
    is_nvidia = "cuda" in device.client.platform_version.lower()
    return float(device.compute_capability) if is_nvidia else 0.0


def choose_dtype(precision: Precision, width: int, *, training: bool) -> Any:
    """The type that a precision names. `auto` is the fastest one that trains safely here.

    Under `int8`, it is the type of the products that are not rounded, such as attention's.
    """
    if precision == "int8" and training:
        raise UserError("precision=int8 is for predict and evaluate. Train without it.")
    if precision not in ("auto", "int8"):
        return getattr(jnp, precision)
    backend = jax.default_backend()
    if backend == "tpu" or gpu_generation() >= 8:
        return jnp.bfloat16
    if gpu_generation() >= 7 and training:  # Only a trainer can react to an overflow.
        return jnp.float16
    # On a CPU the conversions cost a narrow model, or a step of decoding, more than they gain.
    if backend == "cpu" and training and width >= 256 and _cpu_multiplies_bfloat16():
        return jnp.bfloat16
    return jnp.float32


def _cpu_multiplies_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def peak_flops() -> float | None:
    """One device's peak FLOP/s, where it is known."""
    kind = jax.local_devices()[0].device_kind
    return next((rate * 1e12 for name, rate in PEAK_TERAFLOPS.items() if name in kind), None)


def device_memory() -> int:
    """The bytes that one device can hold."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats.get("bytes_limit") or psutil.virtual_memory().total)
