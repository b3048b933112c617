"""Files from the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from typing import Any

from transformer_jax.errors import UserError


def is_name(place: str) -> bool:
    """Whether a place is no file here, and is spelled like `name` or `owner/name`."""
    spelled = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", place, re.ASCII)
    local = os.path.exists(place) or os.path.isdir(os.path.dirname(place))
    return bool(spelled) and not local and not place.endswith(".json")


def fetch(
    name: str, patterns: Sequence[str], revision: str | None = None, *, bar: bool = False
) -> str:
    """A local folder with a model's matching files. Once downloaded, they need no network."""
    import huggingface_hub
    from huggingface_hub import errors, utils

    class Hidden(utils.tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        return huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            tqdm_class=None if bar else Hidden,
        )
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a path here nor a model that the Hugging Face hub will serve. "
            "Check the spelling, or for a private model run `hf auth login`."
        ) from None
    except OSError:
        raise UserError(
            f"{name} is not a path here, it has not been downloaded before, and the Hugging Face "
            "hub did not serve it. Check the name and the network, or give a folder."
        ) from None
