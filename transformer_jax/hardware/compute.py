"""How a model runs on each platform: its number types, its kernels and its block sizes."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from transformer_jax.errors import UserError
from transformer_jax.hardware import devices
from transformer_jax.hardware.devices import Device
from transformer_jax.utils.settings import Settings

Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Kernel = Literal["auto", "dense", "blockwise", "cudnn", "splash"]
Remat = bool | Literal["feed_forward"]


class Platform(NamedTuple):
    """The choices that differ between a CPU, a GPU and a TPU."""

    narrow_activations: bool
    """Activations have the compute type. An accelerator is short of memory bandwidth, whereas a
    CPU is slow at 16-bit arithmetic other than matrix products."""
    float32_precision: jax.lax.Precision | None
    """Accelerators round float32 operands unless told not to. A CPU does not, and on JAX 0.12
    telling it so makes a product of one row eight times slower."""
    fused_attention: tuple[str, ...]
    """The fused kernels, the fastest first."""
    vocabulary_multiple: int
    """The loss pads the vocabulary to a multiple of this, which fast matrix kernels need."""
    max_logits: int
    """The logits that the loss holds on one device at one time."""
    sparse_blocks: int | None
    """The blocks of queries that sparse attention computes at one time, if more than one."""
    expert_rows: int
    """An expert gets at least this many rows, which cost about as much as reading its weights."""
    inference_tokens: int
    """The tokens in one device's batch when an encoder predicts."""
    decode_rows: int
    """The most sequences, beams included, that one device generates at one time."""
    engines: int
    """The engines that share one device. Much of a CPU's step runs on one core, and a second
    engine keeps the others busy meanwhile."""
    free_rows: int
    """A step with this many rows takes about as long as reading the weights, or as one row."""
    cache_bytes: int
    """The most that one device's key/value caches take, if there are several."""
    prefill_tokens: tuple[int, ...]
    """The lengths of the chunks in which prompts are read, and last, the tokens in one call."""
    streamed_steps: int
    """The steps between two deliveries of tokens to a listener."""


_ACCELERATOR: dict[str, Any] = {
    "narrow_activations": True,
    "float32_precision": jax.lax.Precision.HIGHEST,
    "vocabulary_multiple": 128,
    "sparse_blocks": 32,
    "expert_rows": 256,
    "inference_tokens": 16_384,
    "decode_rows": 256,
    "engines": 1,
    "free_rows": 128,
    "cache_bytes": 2**32,
    "prefill_tokens": (32, 128, 512, 2048),
    "streamed_steps": 4,
}
PLATFORMS = {
    "cpu": Platform(
        narrow_activations=False,
        float32_precision=None,
        fused_attention=(),
        vocabulary_multiple=1,
        max_logits=2**25,
        sparse_blocks=None,
        expert_rows=8,
        inference_tokens=1024,
        decode_rows=64,
        engines=2,
        free_rows=8,
        cache_bytes=2**30,
        prefill_tokens=(16, 64, 128, 256),
        streamed_steps=1,
    ),
    "gpu": Platform(fused_attention=("cudnn_packed", "cudnn"), max_logits=2**29, **_ACCELERATOR),
    "tpu": Platform(fused_attention=("splash",), max_logits=2**28, **_ACCELERATOR),
}


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a model runs. None of it changes the weights, or the results beyond rounding."""

    dtype: Any = jnp.float32
    """The type of the operands of matrix products. The weights that are trained stay float32."""
    attention: Kernel = "auto"
    scan: bool = False
    remat: Remat = False
    target: Device | None = None
    """The device to compile for, where it is not this machine's."""
    arithmetic: str | None = None
    """The platform whose choices to follow, where it is not the one that runs the program."""

    @property
    def device(self) -> Device:
        return self.target or devices.running()

    @property
    def backend(self) -> str:
        """Where the program runs: `cpu`, `gpu` or `tpu`."""
        return self.target.platform if self.target else jax.default_backend()

    @property
    def platform(self) -> Platform:
        return PLATFORMS.get(self.arithmetic or self.backend, PLATFORMS["cpu"])

    @property
    def activation_dtype(self) -> Any:
        return self.dtype if self.platform.narrow_activations else jnp.float32

    @property
    def residual_dtype(self) -> Any:
        """Of the residual stream and all that is added to it. T5's would overflow float16."""
        return jnp.float32 if self.dtype == jnp.float16 else self.activation_dtype


DEFAULT = Compute()


class ComputeConfig(Settings):
    attention: Kernel = "auto"
    """The attention kernel. `auto` takes the fastest that can serve."""
    scan: bool = False
    """Compiles one layer and loops over it, so depth costs no compilation time."""
    remat: Remat | Literal["auto"] = "auto"
    """What is computed again for the gradient, to save memory: nothing, each `feed_forward` layer,
    or with `true` each whole block. `auto` takes the fastest that fits the device."""
    arithmetic: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """Whose number types and casts to use. `gpu` rehearses a GPU's rounding on a CPU."""
    deterministic: bool = False
    """Makes a GPU repeat its results bit for bit, which is slower. CPUs and TPUs always do."""

    def resolve(
        self, precision: Precision, width: int, *, training: bool, target: Device | None = None
    ) -> Compute:
        """Under `int8`, the compute type is that of the products that are not rounded."""
        if precision == "int8" and training:
            raise UserError("precision=int8 is for predict and evaluate. Train without it.")
        compute = Compute(
            attention=self.attention,
            scan=self.scan and precision != "int8",  # Only plain arrays are stacked.
            remat=False if self.remat == "auto" else self.remat,
            target=target,
            arithmetic=None if self.arithmetic == "auto" else self.arithmetic,
        )
        if precision in ("auto", "int8"):
            return dataclasses.replace(compute, dtype=_fastest_dtype(compute, width, training))
        return dataclasses.replace(compute, dtype=getattr(jnp, precision))


def _fastest_dtype(compute: Compute, width: int, training: bool) -> Any:
    """The fastest type that is safe on the device."""
    if compute.backend == "gpu":
        capability = compute.device.compute_capability
        if capability >= 8:
            return jnp.bfloat16
        # Only a trainer can react to an overflow.
        return jnp.float16 if capability >= 7 and training else jnp.float32
    if compute.platform.narrow_activations:
        return jnp.bfloat16
    # On a CPU the conversions cost a tiny model, or a step of decoding, more than they gain.
    pays = training and width >= 64 and devices.cpu_multiplies_bfloat16()
    return jnp.bfloat16 if pays else jnp.float32


def peak_flops() -> float | None:
    """One device's peak FLOP/s, where it is known."""
    return devices.running().teraflops * 1e12 or None
