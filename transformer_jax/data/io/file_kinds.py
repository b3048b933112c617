"""Recognises common binary formats by their first bytes, for error messages."""

import re

EXPORT = "Export its content as plain text, CSV or JSON Lines."
UNPACK = "Unpack it, and name the files inside."
MEDIA = "This task reads text. Name only the files that have text."
KINDS = [
    (rb"%PDF-\d", "a PDF", EXPORT),
    (rb"\{\\rtf", "an RTF document", EXPORT),
    (rb"\xd0\xcf\x11\xe0", "an old Office file", "Save it as .xlsx, CSV or plain text."),
    (rb"SQLite format 3\0", "an SQLite database", EXPORT),
    (rb"ARROW1\0|\xff\xff\xff\xff", "an Arrow file", "Save it as Parquet."),
    (rb"\x80[\x02-\x05]", "a Python pickle", EXPORT),
    (rb"\x93NUMPY", "a NumPy array", EXPORT),
    (rb"\x89HDF", "an HDF5 file", EXPORT),
    (rb"PAR1\x15", "a Parquet file", "Give it a name that ends in .parquet."),
    (rb"PK\x03\x04.*(\[Content_Types|word/|xl/|docProps|mimetype)", "an office document", EXPORT),
    (rb"PK\x03\x04", "a zip archive", "Give it a name that ends in .zip."),
    (rb"\x1f\x8b", "compressed with gzip", "Add .gz to its name."),
    (rb"BZh\d1AY", "compressed with bzip2", "Add .bz2 to its name."),
    (rb"\xfd7zXZ", "compressed with xz", "Add .xz to its name."),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", "Add .zst to its name."),
    (rb".{257}ustar(\0|  \0)", "a tar archive", UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "an archive", UNPACK),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", "a picture", MEDIA),
    (rb"RIFF....(WAVE|AVI )|fLaC\0|OggS\0|ID3[\x02-\x04]|\0\0\0.ftyp", "a recording", MEDIA),
    (rb"version https://git-lfs\.", "a Git LFS pointer", "Fetch the data with: git lfs pull"),
]
"""A pattern for the first bytes, what the file then is, and what to do about it."""
HEAD_BYTES = 512


def why_not_text(head: bytes) -> str | None:
    """The rest of a sentence that begins with the file's name, if it is of a known binary kind."""
    for pattern, kind, advice in KINDS:
        if re.match(pattern, head, re.DOTALL):
            return f"is {kind}, which cannot be read as text. {advice}"
    return None
