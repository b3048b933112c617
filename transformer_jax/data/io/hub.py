"""Files from the Hugging Face hub."""

import errno
import os
import re
from collections.abc import Sequence
from typing import Any

from transformer_jax.errors import UserError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


def is_name(path: str) -> bool:
    """Whether this is spelled like a hub name (`name` or `owner/name`), and is no local path."""
    spelled = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path, re.ASCII)
    local = os.path.exists(path) or os.path.isdir(os.path.dirname(path))
    return bool(spelled) and not local and not path.endswith(".json")


def fetch(
    name: str, patterns: Sequence[str], revision: str | None = None, *, bar: bool = False
) -> str:
    """Downloads a model's matching files, unless they are cached, and returns their folder."""
    import huggingface_hub
    from huggingface_hub import utils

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
    except Exception as error:  # The errors of its HTTP client and of Xet share no base class.
        raise UserError(_explain(name, error)) from None


def _explain(name: str, error: BaseException) -> str:
    """A message for the root cause, since the hub's library wraps most failures in "not found"."""
    from huggingface_hub import constants, errors

    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        if status in (401, 404) or isinstance(cause, errors.HFValidationError):
            return (
                f"{name} is neither a path here nor a model that the Hugging Face hub will serve. "
                "Check the spelling, or for a private model run `hf auth login`."
            )
        if status == 429:
            return (
                f"The Hugging Face hub refused {name} after too many requests (HTTP 429). Wait a "
                "few minutes, or run `hf auth login` for a higher limit."
            )
        if status:
            advice = "Try again later" if status >= 500 else "Check your token and any proxy"
            return f"The Hugging Face hub answered HTTP {status} for {name}. {advice}."
        if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            return (
                f"Could not store {name} in {constants.HF_HUB_CACHE}: {cause.strerror}. Free some "
                "space there, or set HF_HOME to another folder."
            )
    reason = f"{type(causes[-1]).__name__}: {causes[-1]}".rstrip(".: ")
    return (
        f"{name} is not a path here, and could not be downloaded from the Hugging Face hub "
        f"({reason}). Check the network and try again, or give a folder that holds the model."
    )
