"""Made-up pairs that teach a translator to copy.

Each is a real pair in which a word and its translation give way to the same new name, number or
placeholder. A corpus alone hardly teaches this, as a model can learn its few names by heart.
"""

import random
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
from etils import epy

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline.token_stream import Encoded, RecordEncoder
from transformer_jax.data.tokenizers import spans
from transformer_jax.data.tokenizers.scripts import UNSPACED
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

with epy.lazy_imports():  # Only training needs it.
    import scipy.sparse

MOST_PAIRS = 20_000
"""The most real pairs from which words are aligned, and the most pairs that are made up."""
MOST_CHARACTERS = 400
MIN_DICE, MIN_COUNT = 0.3, 2
"""Two words are aligned if each is the other's best match, by this much and this often."""
KINDS = {"name": 0.45, "number": 0.3, "variable": 0.15, "tags": 0.1}
WORD = regex.compile(rf"(?V1)({UNSPACED}+)|[[\p{{L}}\p{{M}}\u200c]--{UNSPACED}]+(?:['’-]\p{{L}}+)*")
RARE_LETTERS = string.ascii_lowercase * 3 + "áàâäåãçčéèêëğíîïłñńóôöõøřşšúûüýžż"


class Word(NamedTuple):
    start: int
    end: int
    text: str


Link = tuple[Word, Word]
"""A source's word, and its translation in the target."""


class ProtectingEncoder(RecordEncoder):
    """Gives a pair's protected spans the placeholders that they have in prediction."""

    @property
    def stamp(self) -> str:
        return f"{super().stamp} with placeholders"

    def __call__(self, records: Sequence[Record]) -> Encoded:
        return super().__call__([spans.concealed_pair(*pair) for pair in records])


def has_placeholders(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.token_id(character) is not None for character in spans.PLACEHOLDERS)


def made_up_pairs(
    pairs: Sequence[Record], tokenizer: Tokenizer, count: int, seed: int
) -> list[Record]:
    """`count` variations of the pairs, or none if no words can be aligned."""
    pairs = [
        pair
        for pair in pairs
        if max(map(len, pair)) <= MOST_CHARACTERS and not spans.PLACEHOLDER.search(pair[0])
    ]
    words = [[_words(pair[side], tokenizer) for pair in pairs] for side in range(2)]
    linked = [(pair, links) for pair, links in zip(pairs, _aligned(*words), strict=True) if links]
    if not linked:
        return []
    rng = random.Random(seed)
    known = _words_for_names(*({word.text for text in side for word in text} for side in words))
    kinds = {kind: share for kind, share in KINDS.items() if known or kind != "name"}
    if not has_placeholders(tokenizer):
        del kinds["variable"], kinds["tags"]
    rng.shuffle(linked)
    return [_varied(*linked[i % len(linked)], kinds, known, rng) for i in range(count)]


def _words_for_names(source: set[str], target: set[str]) -> list[str]:
    """A real name may be spelled with tokens of either language, if they share their letters."""
    letters = set("".join(source))
    return sorted(word for word in source | target if word.islower() and letters.issuperset(word))


def _words(text: str, tokenizer: Tokenizer) -> list[Word]:
    """In a script without spaces, tokens stand in for words."""
    words = []
    for match in WORD.finditer(text):
        if not match[1]:
            words.append(Word(match.start(), match.end(), match[0].lower()))
            continue
        end = match.start()
        for piece in tokenizer.pieces(tokenizer.encode(match[0])):
            if (piece := piece.strip()) and text.startswith(piece, end):
                words.append(Word(end, end := end + len(piece), piece))
    return words


def _aligned(sources: list[list[Word]], targets: list[list[Word]]) -> list[list[Link]]:
    """Each pair's links between words that occur once in it, by Dice's coefficient."""
    names, occurrences = zip(*map(_occurrences, (sources, targets)), strict=True)
    together = (occurrences[0].T @ occurrences[1]).tocoo()
    if not together.nnz:
        return [[] for _ in sources]
    counts = [np.asarray(x.sum(axis=0)).ravel() for x in occurrences]
    dice = 2 * together.data / (counts[0][together.row] + counts[1][together.col])
    kept = (dice >= MIN_DICE) & (together.data >= MIN_COUNT)
    scores: dict[str, dict[str, float]] = {}
    for row, column, score in zip(together.row[kept], together.col[kept], dice[kept], strict=True):
        scores.setdefault(names[0][row], {})[names[1][column]] = score

    def links(source: list[Word], target: list[Word]) -> list[Link]:
        by_text = {word.text: word for word in target}
        repeated = [_repeated(source), _repeated(target)]
        candidates = [
            (score, word, by_text[other])
            for word in source
            for other, score in scores.get(word.text, {}).items()
            if other in by_text
        ]
        found, taken = [], set()
        for _, word, other in sorted(candidates, reverse=True):
            is_free = (0, word) not in taken and (1, other) not in taken
            if is_free and word.text not in repeated[0] and other.text not in repeated[1]:
                found.append((word, other))
            taken |= {(0, word), (1, other)}
        return found

    return list(map(links, sources, targets))


def _repeated(words: list[Word]) -> set[str]:
    texts = [word.text for word in words]
    return {text for text in texts if texts.count(text) > 1}


def _occurrences(texts: list[list[Word]]) -> tuple[list[str], "scipy.sparse.csr_array"]:
    """The distinct words, and a matrix with a 1 where a text has a word."""
    ids: dict[str, int] = {}
    rows = [{ids.setdefault(word.text, len(ids)) for word in text} for text in texts]
    columns = np.fromiter((column for row in rows for column in row), int)
    edges = np.cumsum([0, *map(len, rows)])
    shape = len(rows), len(ids)
    return list(ids), scipy.sparse.csr_array((np.ones(len(columns)), columns, edges), shape)


def _varied(
    pair: Record, links: list[Link], kinds: dict[str, float], known: list[str], rng: random.Random
) -> Record:
    """The pair with one to three of its links changed. Long words are likelier, as nouns are."""
    weights = [min(len(word.text), 5) ** 2 for word, _ in links]
    chosen = sorted(set(rng.choices(links, weights, k=rng.choice((1, 1, 1, 2, 2, 3)))))
    first = rng.choice((0, rng.randrange(len(spans.PLACEHOLDERS))))
    placeholders = iter((spans.PLACEHOLDERS * 2)[first:])
    templates = []  # Each stands for a word, which goes where it has braces.
    for kind in rng.choices(list(kinds), list(kinds.values()), k=len(chosen)):
        if kind == "name":
            templates.append(" ".join(_name(known, rng) for _ in range(rng.choice((1, 1, 1, 2)))))
        elif kind == "tags":
            templates.append(f"{next(placeholders)}{{}}{next(placeholders)}")
        else:
            new = _number(rng) if kind == "number" else next(placeholders)
            templates.append(new + " {}" * (rng.random() < 0.4))
    if len(chosen) == 1 and "{" not in templates[0] and rng.random() < 0.7:
        chosen = [_with_articles(pair, chosen[0])]

    def changed(side: int) -> str:
        text = pair[side]
        words = (link[side] for link in chosen)
        for (start, end, _), template in sorted(zip(words, templates, strict=True), reverse=True):
            text = text[:start] + template.format(text[start:end]) + text[end:]
        return spans.spaced(text)

    return changed(0), changed(1)


def _with_articles(pair: Record, link: Link) -> Link:
    """The link with the short word before it on both sides, if there is one: a name needs none."""
    found = [
        regex.search(rf"(?<!\S)\p{{L}}{{1,{longest}}} $", text[: word.start])
        for text, word, longest in zip(pair, link, (3, 5), strict=True)
    ]
    if not (found[0] and found[1]):
        return link
    return link[0]._replace(start=found[0].start()), link[1]._replace(start=found[1].start())


def _name(known: list[str], rng: random.Random) -> str:
    """Scraps of known words, and now and then a letter that they seldom have."""
    name, length = "", rng.randint(3, 11)
    while len(name) < length:
        word = rng.choice(known)
        start = rng.randrange(len(word)) if name else 0
        scrap = word[start : start + rng.randint(1, 4)]
        name += rng.choice(RARE_LETTERS) if word.isascii() and rng.random() < 0.25 else scrap
    return name.strip("'’-").capitalize()


def _number(rng: random.Random) -> str:
    number = str(rng.randrange(11, 10 ** rng.choice((2, 2, 3, 3, 4, 4, 5, 6))))
    if rng.random() < 0.4:  # Repeated digits are the hardest to count.
        at = rng.choice((rng.randrange(1, len(number)), len(number) - 1))
        number = number[:at] + number[at - 1] + number[at + 1 :]
    other, letter = rng.randrange(100), rng.choice(string.ascii_uppercase)
    rare = f"{number[:2]}.{other}", f"{number[:2]}:{other:02}", f"{number}-{other}", letter + number
    return rng.choice(rare) if rng.random() < 0.15 else number
