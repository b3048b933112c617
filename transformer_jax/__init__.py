"""Every kind of transformer from one small set of Flax blocks, trained and run by one loop.

The names are those of `public.py`. They are imported on first use, so `--help` does not load JAX.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer_jax.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from transformer_jax import layers` asks here first, and must go on to the submodule.
        private = name.startswith("_") and name != "__all__"
        if private or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.public"), name)

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
