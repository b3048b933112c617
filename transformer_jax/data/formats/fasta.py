"""Protein sequences in FASTA files."""

import re
from collections.abc import Iterator

from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError, printable

SUFFIXES = (".fasta", ".fa", ".faa", ".fas")
NO_RESIDUE = re.compile(r"[^A-Z.\-]")


class Protein(str):
    """A sequence that knows its record's name."""

    name: str


def records(file: File, encoding: str) -> Iterator[tuple[str, str]]:
    """Each record's name and its letters, which may run over many lines."""
    name: str | None = None
    parts: list[str] = []
    for number, line in enumerate(file.table_lines(encoding), 1):
        if line.startswith(">"):
            if name is not None:
                yield name, "".join(parts)
            name, parts = "".join(line[1:].split()[:1]), []
        elif line.strip() and not line.startswith(";"):
            if name is None:
                raise UserError(
                    f"{file.name}, line {number}: a sequence needs a >name line above it."
                )
            parts += line.split()
    if name is not None:
        yield name, "".join(parts)


def read(file: File, encoding: str) -> Iterator[Protein]:
    for name, letters in records(file, encoding):
        protein = Protein(residues(letters, f"{file.name}, record {printable(name)}"))
        protein.name = name
        yield protein


def residues(letters: str, where: str) -> str:
    """Normalises a sequence: upper case, with no spaces or final `*`. `[MASK]` is kept."""
    sequence = "".join(letters.split()).upper().removesuffix("*").replace("<MASK>", "[MASK]")
    if (wrong := NO_RESIDUE.search(sequence.replace("[MASK]", ""))) or not sequence:
        cause = f"{wrong[0]!r} is no amino acid" if wrong else "it is empty"
        raise UserError(f"{where}: {cause}. Mend it or remove it.")
    return sequence
