"""Selects the files of a split, and keeps held-out files out of the training data."""

import contextlib
import logging
import posixpath
import re
from collections.abc import Callable

from transformer_jax.data.config import DataConfig
from transformer_jax.data.io import files
from transformer_jax.data.io.downloads import is_url
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError
from transformer_jax.utils.storage import absolute

log = logging.getLogger(__name__)

DOCUMENTATION = re.compile(
    r"(?i)(readme|licen[cs]e|copying|citation|_about)(\.(md|txt|rst|cff))?"
    r"|source\.md|dataset_infos?\.json"
)
SPLIT_NAME = re.compile(r"(?<![a-z])((?P<train>train(ing)?)|test|dev|val(id(ation)?)?)(?![a-z])")


def is_path(spec: str) -> bool:
    """Whether a setting names files, and not a data set that is generated or prepared."""
    return spec != "synthetic" and not spec.startswith("tfds:")


def file_groups(
    spec: str,
    config: DataConfig,
    is_data: Callable[[File], bool] = lambda _: True,
    *,
    quiet: bool = False,
) -> list[list[File]]:
    """The files of each comma-separated path. Training data leaves out the held-out files.

    A README or licence is left out if `is_data` accepts all the other files beside it.
    """
    found = [files.find(path) for path in files.split_paths(spec)]
    groups = [_without_documentation(group, is_data) for group in found]
    groups = _without_held_out(groups, config) if spec == config.train else groups
    if quiet:
        return groups
    kept = {file.name for group in groups for file in group}
    if left_out := [file.name for group in found for file in group if file.name not in kept]:
        message = "Left out %d file(s) that describe the data or belong to another split: %s%s."
        names = ", ".join(map(repr, left_out[:3]))
        log.warning(message, len(left_out), names, " and more" * (len(left_out) > 3))
    if spec == config.train and spec in (config.valid, config.test):
        log.warning("data.train is also named for scoring, so those scores are of trained data.")
    return groups


def data_files(spec: str, config: DataConfig) -> list[File]:
    return [file for group in file_groups(spec, config) for file in group]


def _without_held_out(groups: list[list[File]], config: DataConfig) -> list[list[File]]:
    """The groups of training files, less those of the other splits and of the token cache."""
    training = config.training_path
    for setting, spec in config.scored_files():
        if spec != config.train and is_path(spec):
            held_out = set()
            with contextlib.suppress(UserError):  # Reading that split reports its own faults.
                # An address is one file, so it need not be downloaded to tell that it is another.
                paths = [p for p in files.split_paths(spec) if not is_url(p) or p in training]
                held_out = {file.identity for path in paths for file in files.find(path)}
            kept = [[file for file in group if file.identity not in held_out] for group in groups]
            if not all(kept):
                raise UserError(
                    f"data.train={training} names only files that "
                    f"{setting} has too. Give each split files of its own."
                )
            groups = kept
    cache = f"{absolute(config.cache)}/" if config.cache else None
    return [
        _named_for_training([f for f in group if not (cache and f.name.startswith(cache))] or group)
        for group in groups
    ]


def _named_for_training(group: list[File]) -> list[File]:
    """Keeps only the `train` files, if every file but a README is named for a split."""
    root = posixpath.commonpath(["/" + file.path.lstrip("/") for file in group])
    names = [file.path.lstrip("/")[len(root) - 1 :] for file in group]
    found = [SPLIT_NAME.search(name.lower()) for name in names]
    kept = [file for file, split in zip(group, found, strict=True) if split and split["train"]]
    others = [file for file, split in zip(group, found, strict=True) if not split]
    return kept if kept and all(map(_is_documentation, others)) else group


def _is_documentation(file: File) -> bool:
    return bool(DOCUMENTATION.fullmatch(file.name.rpartition("/")[2]))


def _without_documentation(group: list[File], is_data: Callable[[File], bool]) -> list[File]:
    kept = [file for file in group if not _is_documentation(file)]
    return kept if 0 < len(kept) < len(group) and all(map(is_data, kept)) else group
