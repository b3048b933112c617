"""The rotary positions of a `config.json` and our settings, in both directions."""

from typing import Any

from transformer_jax.layers.positions import yarn_gain
from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import Family, Json

TRAINED = "original_max_position_embeddings"


def kind_of(rope: Json) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def scaling_settings(family: Family, rope: Json, config: Json, context: int) -> dict[str, Any]:
    """How the rotation is slowed for a longer context. `rope` is a part of `config`."""
    if (kind := kind_of(rope)) == "default":
        return {}
    if kind not in ("linear", "llama3", "yarn"):
        raise family.unsupported("rope_type", kind)
    trained = config.get(TRAINED) or rope.get(TRAINED) or context
    try:
        settings = {"rotary_factor": rope["factor"] or context / trained}
        if kind == "llama3":
            band = trained / rope["high_freq_factor"], trained / rope["low_freq_factor"]
            settings["rotary_band"] = band
    except KeyError as missing:
        raise family.unsupported("rope_type", f"{kind} without {missing}") from None
    if kind != "yarn":
        return settings
    if not rope.get("truncate", True):
        raise family.unsupported("truncate", False)
    gain, factor = rope.get("attention_factor"), settings["rotary_factor"]
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, rope["mscale_all_dim"])
    turns = rope.get("beta_fast") or 32.0, rope.get("beta_slow") or 1.0
    return settings | {"yarn_context": trained, "yarn_turns": turns, "yarn_gain": gain}


def scaling_config(model: ModelConfig) -> dict[str, Any] | None:
    """The value of `rope_scaling`, which transformers 4 and 5 both read."""
    rope = {"rope_type": "linear", "factor": model.rotary_factor}
    if model.yarn_context:
        rope |= {"rope_type": "yarn", TRAINED: model.yarn_context}
        rope |= dict(zip(("beta_fast", "beta_slow"), model.yarn_turns, strict=True))
        return rope | ({"attention_factor": model.yarn_gain} if model.yarn_gain else {})
    if model.rotary_band:
        trained = round(model.rotary_band[1])
        high, low = (trained / wavelength for wavelength in model.rotary_band)
        rope |= {"rope_type": "llama3", TRAINED: trained}
        return rope | {"low_freq_factor": low, "high_freq_factor": high}
    return rope if model.rotary_factor != 1 else None


def of_layer_type(config: Json, layer_type: str, key: str, base: float) -> dict[str, Any]:
    """The rotary parameters of one type of layer. Before transformers 5, `key` gave its base."""
    nested = (config.get("rope_parameters") or {}).get(layer_type) or {}
    return {"rope_theta": config.get(key, base), **nested}


def window_base(family: Family, rope: Json, settings: Json) -> dict[str, Any]:
    """The setting for the layers with a window, given their parameters and the others' settings."""
    if kind_of(rope) != "default":
        raise family.unsupported("rope_type", f"{kind_of(rope)} in its sliding_attention")
    is_scaled = "rotary_factor" in settings
    differs = is_scaled or rope["rope_theta"] != settings["rotary_base"]
    return {"window_rotary_base": rope["rope_theta"] if differs else None}
