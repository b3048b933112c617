"""Keeps the text that a corpus is validated on out of all the training text of a mixture."""

import dataclasses
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import holdout

LONG_PASSAGE = 50
"""This many characters of whole lines seldom recur by chance, so a second run of them is a copy."""
LABEL = re.compile(r"[\w-]+", re.ASCII)
LABEL_SHARE = 0.05
"""A target that is one word, or answers this share of a corpus, is a label and no sentence."""


@dataclasses.dataclass(frozen=True)
class Overlap:
    """Finds validation text in training records. By default it finds none."""

    hashes: frozenset[int] = frozenset()
    source_hash: holdout.SourceHash = holdout.source_hash
    both_sides: bool = False
    """Whether a record's target is compared too."""
    lines: frozenset[str] = frozenset()
    """The lines of validation documents, without the space around them."""

    @functools.cached_property
    def stamp(self) -> str:
        return digest(sorted(self.hashes), self.both_sides, sorted(self.lines))

    def without(self, record: Record) -> Record | None:
        """The record without the passages that are validated on, or None if all of it is."""
        if not self.hashes:
            return record
        compared = [record, record[1:]] if self.both_sides else [record]
        if not self.hashes.isdisjoint(map(self.source_hash, compared)):
            return None
        if not self.lines:
            return record
        text = "".join(self._own_passages(record[0]))
        if len(text) == len(record[0]):
            return record
        return (text,) if text.strip() else None

    def _own_passages(self, text: str) -> Iterator[str]:
        lines = io.StringIO(text, newline="\n")
        for is_shared, run in itertools.groupby(lines, lambda line: line.strip() in self.lines):
            passage = "".join(run)
            if not is_shared or len(passage.strip()) < LONG_PASSAGE:
                yield passage


def overlaps(
    validation: Sequence[Sequence[Record]],
    fields: Sequence[str],
    translations: bool = False,
    held_out: Collection[int] = (),
) -> list[Overlap]:
    """What each corpus must not train on, given the validation records of each.

    `held_out` numbers the corpora whose holdout keeps their own documents apart already.

    A translation is left out if either of its texts is on either side of a validation pair, since
    that text may be a source or a target under another language's tag.
    """
    source_hash = holdout.hash_for(fields, holdout.VERSION)
    if fields != sources.DOCUMENTS:
        hashes = {source_hash(record) for records in validation for record in records}
        if translations:
            hashes |= {source_hash((text,)) for x in validation for text in _sentence_targets(x)}
        return [Overlap(frozenset(hashes), source_hash, translations)] * len(validation)
    found = []
    for own in range(len(validation)):
        others = [x for n, x in enumerate(validation) if n != own or own not in held_out]
        records = list(itertools.chain.from_iterable(others))
        lines = frozenset(line.strip() for (text,) in records for line in text.split("\n"))
        found.append(Overlap(frozenset(map(source_hash, records)), lines=lines))
    return found


def _sentence_targets(pairs: Sequence[Record]) -> list[str]:
    """The targets, apart from labels such as `positive`, which training cannot do without."""
    counts = Counter(target for pair in pairs for target in pair[1:])
    most = max(LABEL_SHARE * len(pairs), 2)
    return [text for text, count in counts.items() if count <= most and not LABEL.fullmatch(text)]
