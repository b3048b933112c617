"""TensorFlow Datasets as a source, read without TensorFlow."""

import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformer_jax.data.formats.tables import Table, from_objects
from transformer_jax.data.io.files import digest
from transformer_jax.errors import UserError

_reading = threading.Lock()
PART = 200_000
"""Examples in each shard that we make of a split."""


def parts(
    spec: str, columns: list[str] | None, fields: Sequence[str]
) -> tuple[list[str] | None, list[tuple[str, Callable[[], Table]]]]:
    """The columns to read, and a stamp and a table for each part of a data set in TFDS_DATA_DIR."""
    builder, split, size = open_split(spec)
    if columns is None and len(fields) > 1:
        # Features are sorted by name, so their order says nothing of the direction.
        columns = list(builder.info.supervised_keys or fields)

    def read(first: int) -> Table:
        source = builder.as_data_source(split)

        def examples() -> Iterator[Any]:
            for start in range(first, min(first + PART, size), 1000):
                yield from source.__getitems__(list(range(start, min(start + 1000, size))))

        return from_objects(spec, enumerate(examples(), first + 1), "example")

    modified = [
        (file.name, file.stat().length, file.stat().mtime)
        for file in sorted(builder.data_path.iterdir())
    ]
    stamp = digest(str(builder.data_path), modified, split, columns, fields)
    starts = range(0, size, PART)
    return columns, [(digest(stamp, at), functools.partial(read, at)) for at in starts]


def _prepared(name: str) -> Any:
    """Finds a data set from its files on disk, since its code would contact Cloud Storage."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder

    folder = os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")
    advice = (
        "Prepare it once, in an environment that has TensorFlow: "
        f"tfds build {name} --file_format=array_record --data_dir={folder} "
        "(TFDS_DATA_DIR chooses the folder)."
    )
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=folder)
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(f"The data set {name} is not prepared in {folder}. {advice}") from None
    formats = {builder.info.file_format, *builder.info.alternative_file_formats}
    if tfds.core.FileFormat.ARRAY_RECORD not in formats:
        raise UserError(f"The data set {name} is not in the array_record format. {advice}")
    return builder


def open_split(spec: str) -> tuple[Any, str, int]:
    """The builder, the split's name, and its number of examples."""
    # A name may end in a version (`lm1b:1.1.0`), and a split may be a slice (`train[:10%]`).
    if not (match := re.fullmatch(r"tfds:(.+?):([A-Za-z_].*)", spec)):
        raise UserError(f"{spec} names no split. Write tfds:NAME:SPLIT, as in tfds:lm1b:train.")
    name, split = match.groups()
    builder = _prepared(name)
    try:
        return builder, split, builder.info.splits[split].num_examples
    except (KeyError, ValueError, AssertionError):
        splits = ", ".join(builder.info.splits)
        raise UserError(f"{name} has no split {split!r}. It has: {splits}.") from None


def picture(name: str) -> tuple[Any, str]:
    """The pixels and the label of `tfds:NAME:SPLIT#NUMBER`."""
    spec, _, number = name.rpartition("#")
    with _reading:
        source, (image, label), names = _pictures(spec, os.environ.get("TFDS_DATA_DIR"))
        example = source[int(number)]
    if not 0 <= example[label] < len(names):
        raise UserError(f"{name} has no label. Choose a split that has labels.")
    return example[image], names[example[label]]


@functools.cache
def _pictures(spec: str, folder: str | None) -> tuple[Any, Sequence[str], Sequence[str]]:
    builder, split, _ = open_split(spec)
    keys, features = builder.info.supervised_keys or ("image", "label"), builder.info.features
    if not (set(keys) <= set(features.keys()) and hasattr(features[keys[1]], "names")):
        raise UserError(
            f"{spec} has no pictures with classes: its features are {list(features.keys())}."
        )
    return builder.as_data_source(split), keys, features[keys[1]].names
