"""The folder of tokenised data. Every file has a checksum, and a damaged one counts as missing."""

import json
import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transformer_jax.utils.storage import Folder

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**22


class Cache:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def get(self, name: str) -> bytes | None:
        """A small file's content, or None if it is missing or damaged."""
        if not self.folder.has(name):
            return None
        stored = self.folder.read(name)
        if stored[:8] != _checksum(stored[8:]):
            self._report_damage(name)
            return None
        return stored[8:]

    def put(self, name: str, content: bytes) -> None:
        self.folder.write(name, _checksum(content) + content)

    def memoise(self, name: str, compute: Callable[[], Any]) -> Any:
        """The JSON value that is stored under a name, computed and stored if need be."""
        if (stored := self.get(name)) is None:
            stored = json.dumps(compute(), ensure_ascii=False).encode()
            self.put(name, stored)
        return json.loads(stored)

    def put_large(self, name: str, parts: Iterable[memoryview]) -> list[int]:
        """Writes a file that is read in spans, and returns the CRC-32 of each of its blocks."""
        checksums: list[int] = []
        size = 0
        with self.folder.create(name) as file:
            for part in parts:
                while part:
                    if size % BLOCK_BYTES == 0:
                        checksums.append(0)
                    head = part[: BLOCK_BYTES - size % BLOCK_BYTES]
                    file.write(head)
                    checksums[-1] = zlib.crc32(head, checksums[-1])
                    size, part = size + len(head), part[len(head) :]
        return checksums

    def is_intact(self, name: str, size: int, checksums: Sequence[int]) -> bool:
        """Checks a large file. A bucket has checksums of its own, so there the ends are enough."""
        folder, path = self.folder, self.folder.fs_path(name)
        if not folder.has(name):
            return False
        blocks = list(enumerate(checksums))
        intact = folder.fs.size(path) == size and all(
            zlib.crc32(folder.fs.cat_file(path, i * BLOCK_BYTES, (i + 1) * BLOCK_BYTES)) == expected
            for i, expected in (blocks if folder.local else blocks[:1] + blocks[1:][-1:])
        )
        if not intact:
            self._report_damage(name)
        return intact

    def _report_damage(self, name: str) -> None:
        log.warning("%s is damaged, so it is made again.", self.folder / name)


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)
