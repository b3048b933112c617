"""Every kind of transformer from one small set of Flax blocks, trained and run by one loop.

The names are those of `public.py`. They are imported on first use, so `--help` does not load JAX.
"""

import functools
import importlib
import importlib.util
import random
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer_jax.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from transformer_jax import layers` asks here first, and must go on to the submodule.
        private = name.startswith("_") and name != "__all__"
        if private or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_public(), name)

    @functools.cache
    def _public() -> Any:
        # Rich draws a random number as it is imported, which would shift a seeded program.
        state = random.getstate()
        try:
            with importlib.import_module(f"{__name__}.utils.logs").root_logger_preserved():
                return importlib.import_module(f"{__name__}.public")
        finally:
            random.setstate(state)

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
