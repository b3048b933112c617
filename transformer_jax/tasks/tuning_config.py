"""The `tuning.*` settings: frozen weights, preferences and distillation."""

from typing import Literal

from transformer_jax.utils.settings import Positive, Settings, Share

FrozenPrecision = Literal["auto", "float32", "bfloat16", "float16", "int8"]


class TuningConfig(Settings):
    frozen_precision: FrozenPrecision | None = None
    """The type in which training holds the matrices of LoRA's base, or of DPO's reference. `auto`
    changes no result, and is what `model.pretrained` sets. Unset, a base is in each checkpoint."""
    copy_base: bool | None = None
    """Whether the run keeps one copy of those weights. By default it does, unless they are a model
    on the hub."""
    beta: Positive = 0.1
    """DPO's factor on log-probability ratios. A higher one keeps the model nearer its reference."""
    teacher: str | None = None
    """A model with the same vocabulary, whose distributions are distilled into this one."""
    teacher_share: Share = 0.5
    """The share of the loss that comes from the teacher. The rest is on the data's own tokens."""
    temperature: Positive = 1.0
    """Divides the teacher's and the student's logits before they are compared."""
