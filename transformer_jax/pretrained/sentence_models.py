"""The files with which sentence-transformers says how vectors are pooled, in both directions."""

from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.models.config import ModelConfig
from transformer_jax.utils.storage import Folder

MODULES, LIMITS, POOLING = NAMES = (
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
MODES = {"mean": "pooling_mode_mean_tokens", "first": "pooling_mode_cls_token"}


def read(folder: Folder, context: int) -> dict[str, Any]:
    """The model settings that these files give. A plain encoder has none of them."""
    if not folder.has(MODULES):
        return {}
    steps = [module["type"].rpartition(".")[2] for module in folder.read_json(MODULES)]
    pooling, limits = folder.read_json(POOLING, {}), folder.read_json(LIMITS, {})
    modes = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    if named := pooling.get("pooling_mode"):
        modes = [MODES.get({"cls": "first"}.get(named, named), named)]
    unsupported = [step for step in steps if step not in ("Transformer", "Pooling", "Normalize")]
    unsupported += [] if len(modes) == 1 and modes[0] in MODES.values() else modes or ["no pooling"]
    unsupported += ["do_lower_case"] if limits.get("do_lower_case") else []
    if unsupported:
        raise UserError(
            f"This sentence model uses {' and '.join(unsupported)}, which transformer-jax does not "
            "support. Choose one that pools by the mean or the first token."
        )
    return {
        "pooling": next(ours for ours, key in MODES.items() if key in modes),
        "unit_embeddings": "Normalize" in steps,
        "context": min(limits.get("max_seq_length") or context, context),
    }


def files(model: ModelConfig) -> dict[str, Any]:
    steps = {"Transformer": "", "Pooling": "1_Pooling"}
    steps |= {"Normalize": "2_Normalize"} if model.unit_embeddings else {}
    modes = {key: ours == model.pooling for ours, key in MODES.items()}
    return {
        MODULES: [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{step}"}
            for i, (step, path) in enumerate(steps.items())
        ],
        LIMITS: {"max_seq_length": model.context, "do_lower_case": False},
        POOLING: {"word_embedding_dimension": model.width, **modes},
    }
