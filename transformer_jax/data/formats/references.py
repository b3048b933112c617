"""Pairs to score on, whose source may have several references.

They are aligned files, `SOURCE,REFERENCE,REFERENCE`, or a table's columns after the first two of
`data.columns`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import PAIRS, Shard
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io import files


def with_first_only(config: DataConfig) -> DataConfig:
    """The settings without the columns of further references, which training does not read."""
    columns = (config.columns or "").split(",")
    return config.replace(columns=",".join(columns[:2])) if columns[2:] else config


def open_shards(spec: str, config: DataConfig) -> list[Shard]:
    """Shards whose records are a source and then each of its references that is not empty."""
    first, columns = with_first_only(config), (config.columns or "").split(",")
    paths = files.split_paths(spec)
    if len(paths) > 1 and sources.is_aligned(spec, first):
        readings = [(f"{paths[0]},{path}", first) for path in paths[1:]]
    else:
        readings = [(spec, first)]
        readings += [(spec, config.replace(columns=f"{columns[0]},{x}")) for x in columns[2:]]
    opened = [sources.open_shards(*reading, PAIRS) for reading in readings]
    if len(opened) == 1:
        return opened[0]
    return [
        dataclasses.replace(shards[0], read=functools.partial(_merged, shards))
        for shards in zip(*opened, strict=True)
    ]


def read_all(spec: str, config: DataConfig) -> list[Record]:
    return sources.read_shards(spec, open_shards(spec, config))


def _merged(shards: Sequence[Shard]) -> Iterator[Record]:
    """Each shard has the same sources, apart from blank lines at its end."""
    for pairs in itertools.zip_longest(*(shard.read() for shard in shards), fillvalue=("", "")):
        references = [reference for _, reference in pairs if reference.strip()]
        yield (pairs[0][0], *(references or [""]))
