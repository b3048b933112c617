"""TensorFlow Datasets as a source, read without TensorFlow."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformer_jax.data.files import digest
from transformer_jax.data.tables import Record, read_objects
from transformer_jax.errors import UserError

PART = 200_000
"""Examples in each shard that we make of a split."""


def parts(
    spec: str, columns: list[str] | None, fields: Sequence[str]
) -> list[tuple[str, Callable[[], Iterator[Record]]]]:
    """A stamp and a reader for each part of a prepared data set, found in TFDS_DATA_DIR."""
    # A name may end in a version (`lm1b:1.1.0`), and a split may be a slice (`train[:10%]`).
    if not (match := re.fullmatch(r"tfds:(.+?):([A-Za-z_].*)", spec)):
        raise UserError(f"{spec} names no split. Write tfds:NAME:SPLIT, as in tfds:lm1b:train.")
    name, split = match.groups()
    builder = _prepared(name)
    try:
        size = builder.info.splits[split].num_examples
    except (KeyError, ValueError, AssertionError):
        splits = ", ".join(builder.info.splits)
        raise UserError(f"{name} has no split {split!r}. It has: {splits}.") from None

    if columns is None and len(fields) > 1:
        # Features are sorted by name, so their order says nothing of the direction.
        columns = list(builder.info.supervised_keys or fields)

    def read(first: int) -> Iterator[Record]:
        source = builder.as_data_source(split)

        def examples() -> Iterator[Any]:
            for start in range(first, min(first + PART, size), 1000):
                yield from source.__getitems__(list(range(start, min(start + 1000, size))))

        return read_objects(enumerate(examples(), first + 1), spec, columns, fields)

    modified = [
        (file.name, file.stat().length, file.stat().mtime)
        for file in sorted(builder.data_path.iterdir())
    ]
    stamp = digest(str(builder.data_path), modified, split, columns, fields)
    return [(digest(stamp, at), functools.partial(read, at)) for at in range(0, size, PART)]


def _prepared(name: str) -> Any:
    """Only the files on disk are consulted: building a builder from its code asks Cloud Storage."""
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
