"""How a checkpoint's pictures are prepared: `preprocessor_config.json`, in both directions."""

from collections.abc import Callable
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.pretrained.family import Family, Json

FILE = "preprocessor_config.json"
ONLY = {"do_resize": True, "do_normalize": True, "do_rescale": True, "rescale_factor": 1 / 255}
ONLY |= {"do_center_crop": False}


def pixel_facts(family: Family, config: Json) -> dict[str, Any]:
    if not {"image_mean", "image_std"} <= config.keys():
        raise UserError(f"This {family.name} model lacks its {FILE}. Copy that beside config.json.")
    for key, value in ONLY.items():
        if config.get(key) not in (value, None):
            raise family.unsupported(key, config[key])
    values = {"mean": config["image_mean"], "deviation": config["image_std"]}
    return {"pixels": values | {"filter": config.get("resample", 2)}}


def square_facts(family: Family, read: Callable[[str], Json]) -> dict[str, Any]:
    """`pixel_facts` for a model that takes square pictures of one size."""
    side, size = read("config.json").get("image_size", 224), read(FILE).get("size")
    if size not in (None, side, {"height": side, "width": side}):
        raise family.unsupported("size", size)
    return pixel_facts(family, read(FILE))


def files(processor: str, size: Json, facts: Json) -> dict[str, Any]:
    pixels = facts["pixels"]
    values = {
        "image_mean": pixels["mean"],
        "image_std": pixels["deviation"],
        "resample": pixels["filter"],
    }
    return {FILE: {"image_processor_type": processor, "size": size, **values}}
