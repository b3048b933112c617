"""Libraries that only some tasks need."""

import importlib
from typing import Any

from transformer_jax.errors import UserError

PACKAGES = {
    "vision": "pillow pycocotools",
    "audio": "soundfile jiwer",
    "summarisation": "rouge-score",
    "serve": "fastapi uvicorn",
    "harness": "lm-eval",
    "wandb": "wandb",
    "mlflow": "mlflow-skinny alembic sqlalchemy",
}


def need(module: str, extra: str) -> Any:
    """Imports an optional module, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"This needs the extra `{extra}`. Install it with: pip install {PACKAGES[extra]}"
        ) from None
