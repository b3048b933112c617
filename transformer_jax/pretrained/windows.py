"""Which layers have a sliding window: `layer_types` and our settings, in both directions."""

from collections.abc import Callable
from typing import Any

from transformer_jax.models.config import ModelConfig, shortest_turns
from transformer_jax.pretrained.family import Family, Json

FULL, SLIDING = "full_attention", "sliding_attention"


def window_settings(
    family: Family, config: Json, layers: int, size: int | None, is_sliding: Callable[[int], object]
) -> dict[str, Any]:
    """`is_sliding` is the family's rule for a layer, where the config has no `layer_types`."""
    types = config.get("layer_types") or [SLIDING if is_sliding(n) else FULL for n in range(layers)]
    if len(types) != layers or not set(types) <= {FULL, SLIDING}:
        raise family.unsupported("layer_types", types)
    if SLIDING not in types:
        return {}
    if not size:
        raise family.unsupported("layer_types", f"{SLIDING} without a sliding_window")
    names = ["window" if kind == SLIDING else "full" for kind in types]
    return {"attention": shortest_turns(names), "window": size}


def layer_types(model: ModelConfig) -> list[str]:
    return [SLIDING if name == "window" else FULL for name in model.attention_names(model.layers)]
