"""Learns a byte-pair vocabulary, as a `tokenizer.json`. The tokenizers library 1.x has no trainer.

Tokens are made of whole characters. A character outside the vocabulary is spelled as its UTF-8
bytes, and nothing is normalised, so every text comes back exactly.
"""

import dataclasses
import heapq
import itertools
import json
import math
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import regex

from transformer_jax.data.tokenizers.spans import PLACEHOLDERS

SPECIAL = ("<pad>", "<s>", "</s>")
RESERVED = (*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)))
# Merges stay within a run of letters, digits or signs, so no token can spell a reserved token.
# The zero-width joiners belong to words, as in Persian.
WORDS = (
    " ?[\\p{L}\\p{M}\u200c\u200d]{1,32}"
    r"| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s"
)
WORD_BUDGET = 3_000_000
"""Merges are learned from the commonest words, up to this many characters of distinct ones."""

Pair = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Mixture:
    """A sample of each of several corpora, and the share by which each counts."""

    samples: Sequence[Iterable[str]]
    shares: Sequence[float]


Texts = Iterable[str] | Mixture


def _count(texts: Texts, split: Callable[[str], Iterable[str]]) -> Counter[str]:
    """Counts the pieces of texts. Each sample of a mixture is scaled to its share of them all."""
    if not isinstance(texts, Mixture):
        return Counter(itertools.chain.from_iterable(map(split, texts)))
    counted = [_count(sample, split) for sample in texts.samples]
    if len(counted) == 1:
        return counted[0]
    sizes = [sum(len(piece) * count for piece, count in counts.items()) for counts in counted]
    mixed: Counter[str] = Counter()
    for counts, share, size in zip(counted, texts.shares, sizes, strict=True):
        scale = share * sum(sizes) / max(size, 1)
        mixed.update({piece: max(round(scale * count), 1) for piece, count in counts.items()})
    return mixed


def learn_characters(texts: Texts, size: int | None) -> str:
    return describe(_alphabet(_count(texts, iter), size), [], prefix_space=False)


def learn_subwords(
    texts: Texts,
    size: int | None,
    corpus_characters: int,
    *,
    prefix_space: bool,
    for_copying: bool = False,
) -> str:
    """Learns a BPE vocabulary. With `prefix_space`, a first word is split like a later one.

    `for_copying` gives each placeholder and each digit a token, and merges no digits. A rare token
    such as "47" would be too little trained to be copied.
    """
    pattern = regex.compile(WORDS)
    words = _count(texts, lambda text: pattern.findall(" " + text if prefix_space else text))
    letters: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word:
            letters[letter] += count
    letters.update(dict.fromkeys((PLACEHOLDERS + string.digits) * for_copying, letters.total()))
    alphabet = _alphabet(letters, size)
    taken = len(RESERVED) + len(alphabet)
    size = size or usual_size(corpus_characters, len(alphabet))

    common, covered = words.most_common(), set(alphabet)
    totals = itertools.accumulate(len(word) for word, _ in common)
    chosen = {
        word: count
        for (word, count), total in zip(common, totals, strict=True)
        if total <= WORD_BUDGET
        and covered.issuperset(word)
        and not (for_copying and word[-1].isdigit())
    }
    return describe(alphabet, learn_merges(chosen, size - taken), prefix_space=prefix_space)


def usual_size(corpus_characters: float, alphabet: int) -> int:
    """The vocabulary that a corpus gets, if none is asked for."""
    return min(32_000, len(RESERVED) + alphabet + round(2 * math.sqrt(corpus_characters)))


def _alphabet(letters: Counter[str], size: int | None) -> list[str]:
    return sorted(letter for letter, _ in letters.most_common((size or 32_000) - len(RESERVED)))


def learn_merges(counts: dict[str, int], max_tokens: int) -> list[Pair]:
    """Repeatedly merges the most frequent pair of tokens, while any pair occurs twice."""
    words, weights = [list(word) for word in counts], list(counts.values())
    frequency: dict[Pair, int] = defaultdict(int)
    holders: dict[Pair, set[int]] = defaultdict(set)
    for index, word in enumerate(words):
        for pair in itertools.pairwise(word):
            frequency[pair] += weights[index]
            holders[pair].add(index)
    queue = [(-count, pair) for pair, count in frequency.items()]
    heapq.heapify(queue)

    merges: dict[Pair, None] = {}
    made: set[str] = set()
    while queue and len(made) < max_tokens:
        negative, best = heapq.heappop(queue)
        if -negative != frequency[best]:  # An outdated entry: a current one is in the queue too.
            continue
        if frequency[best] < 2:
            break
        merges[best] = None
        made.add("".join(best))
        changes: dict[Pair, int] = defaultdict(int)
        for index in holders.pop(best, ()):
            for pair in itertools.pairwise(words[index]):
                changes[pair] -= weights[index]
            words[index] = _joined(words[index], best)
            for pair in itertools.pairwise(words[index]):
                changes[pair] += weights[index]
                holders[pair].add(index)
        for pair, change in changes.items():
            if change:
                frequency[pair] += change
                heapq.heappush(queue, (-frequency[pair], pair))
    return list(merges)


def _joined(word: list[str], pair: Pair) -> list[str]:
    result: list[str] = []
    for token in word:
        if token == pair[1] and result and result[-1] == pair[0]:
            result[-1] += token
        else:
            result.append(token)
    return result


def describe(alphabet: Sequence[str], merges: Sequence[Pair], *, prefix_space: bool) -> str:
    """The text of a `tokenizer.json`."""
    vocabulary = dict.fromkeys([*RESERVED, *alphabet, *map("".join, merges)])
    decoders: list[dict[str, object]] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    split = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
    description = {
        "version": "1.0",
        "added_tokens": [special_token(index, token) for index, token in enumerate(SPECIAL)],
        "normalizer": {"type": "Prepend", "prepend": " "} if prefix_space else None,
        "pre_tokenizer": split,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(vocabulary)},
            "merges": merges,
        },
    }
    return json.dumps(description, ensure_ascii=False)


def special_token(index: int, content: str) -> dict[str, object]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": True, **flags}
