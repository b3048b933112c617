"""A tag for each word, and the entities that the tags mark."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.tagged import Tagged, read_tagged
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.data.tokenizers.offsets import Span, token_spans
from transformer_jax.errors import UserError, printable
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.base import Result, Samples, Scores, sample_indices
from transformer_jax.tasks.inputs import texts_of
from transformer_jax.tasks.labels import choose_labels
from transformer_jax.tasks.text.encoder_task import EncoderTask
from transformer_jax.tasks.text.token_windows import TokenWindows

WORDS = regex.compile(r"\p{Han}|[[\p{L}\p{M}\p{N}\u200c\u200d]--\p{Han}]+|\S", regex.VERSION1)
"""Words in raw text. A word of an annotated file, such as `U.S.`, may be several of these."""


class Entity(NamedTuple):
    label: str
    first: int
    last: int


class Tagging(EncoderTask):
    name = "tagging"
    aliases = ("token-classification", "ner")
    head = "tags"
    higher_is_better = ("f1", "precision", "recall", "accuracy")

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Tagged]:
        return read_tagged(spec, config)

    @classmethod
    def texts(cls, example: Tagged) -> Sequence[str]:
        return [" ".join(example.tokens)]

    @classmethod
    def learn(cls, examples: Sequence[Tagged], facts: dict[str, Any]) -> dict[str, Any]:
        tags = {tag for example in examples for tag in example.tags}
        names = choose_labels(tags, facts.get("tags", []))
        is_resumed = names == facts.get("tags") and all(map(str.isdecimal, names))
        if all(regex.fullmatch(r"(LABEL_)?-?\d+", name) for name in names) and not is_resumed:
            raise UserError(
                "The tags are numbers, which do not say what is an entity, or where one begins. "
                "Give their names in order from 0, as in data.tags=O,B-PER,I-PER"
            )
        return {"tags": names}

    def _tokenise(self, text: str, words: Sequence[Span]) -> tuple[list[int], list[int | None]]:
        """The text's ids, and each word's first token. A word of invisible characters has none."""
        ids = self.tokenizer.encode(text)
        spans = token_spans(self.tokenizer, text, ids)
        ends = [end for _, end in spans]
        firsts = (bisect.bisect_right(ends, start) for start, _ in words)
        return ids, [
            first if first < len(ids) and spans[first][0] < end else None
            for first, (_, end) in zip(firsts, words, strict=True)
        ]

    def encode(self, examples: Sequence[Tagged]) -> Iterator[Arrays]:
        numbers = self.label_ids(t for e in examples for t in e.tags)
        inside = {
            i: self.labels.index(f"I-{name[2:]}")
            for i, name in enumerate(self.labels)
            if f"I-{name[2:]}" in self.labels
        }
        for example in examples:
            (text,), token_ranges = self.texts(example), _spans_of(example.tokens)
            words = [match.span() for match in WORDS.finditer(text)]
            ids, firsts = self._tokenise(text, words)
            targets, weights = np.zeros(len(ids), int), np.zeros(len(ids), np.float32)
            for (start, _), first in reversed(list(zip(words, firsts, strict=True))):
                if first is not None:
                    word = bisect.bisect_right(token_ranges, (start, len(text))) - 1
                    tag = numbers[example.tags[word]]
                    targets[first] = tag if start == token_ranges[word][0] else inside.get(tag, tag)
                    weights[first] = 1
            yield from TokenWindows(self).examples(ids, targets, weights)

    def _tag(
        self, model: TextEncoder, mesh: Mesh, texts: Sequence[str], words: Sequence[Sequence[Span]]
    ) -> list[list[tuple[str, float]]]:
        """Each word's tag and its probability, which are those of its first token."""
        tokenised = list(map(self._tokenise, texts, words))
        tagged = []
        by_text = TokenWindows(self).probabilities(model, mesh, [ids for ids, _ in tokenised])
        for (_, firsts), probabilities in zip(tokenised, by_text, strict=True):
            tags = [(self.labels[row.argmax()], float(row.max())) for row in probabilities]
            tagged.append([("O", 1.0) if first is None else tags[first] for first in firsts])
        return tagged

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        texts = texts_of(inputs)
        words = [[match.span() for match in WORDS.finditer(text)] for text in texts]
        results = []
        for text, spans, tagged in zip(
            texts, words, self._tag(model, mesh, texts, words), strict=True
        ):
            text_entities = []
            for label, first, last in entities([tag for tag, _ in tagged]):
                start, end = spans[first][0], spans[last][1]
                score = float(np.mean([probability for _, probability in tagged[first : last + 1]]))
                text_entities.append(
                    {
                        "label": label,
                        "text": text[start:end],
                        "start": start,
                        "end": end,
                        "score": score,
                    }
                )
            results.append({"entities": text_entities})
        return results

    def assess(
        self, model: TextEncoder, mesh: Mesh, examples: Sequence[Tagged], loss: float
    ) -> tuple[Scores, Samples]:
        numbers = self.label_ids(t for e in examples for t in e.tags)
        truth = [[self.labels[numbers[tag]] for tag in example.tags] for example in examples]
        texts, words = [self.texts(e)[0] for e in examples], [_spans_of(e.tokens) for e in examples]
        predicted = [[tag for tag, _ in tagged] for tagged in self._tag(model, mesh, texts, words)]

        def listed(i: int, tags: list[str]) -> str:
            return "; ".join(
                f"{e.label}: {' '.join(examples[i].tokens[e.first : e.last + 1])}"
                for e in entities(tags)
            )

        return entity_scores(truth, predicted), [
            {"text": texts[i], "output": listed(i, predicted[i]), "reference": listed(i, truth[i])}
            for i in sample_indices(len(texts))
        ]

    def brief(self, result: Result) -> Any:
        return result["entities"]

    def show(self, given: Any, result: Result) -> str:
        return "\t".join(printable(f"{x['label']}: {x['text']}") for x in result["entities"])


def _spans_of(words: Sequence[str]) -> list[Span]:
    """The character range of each word, once they are joined by spaces."""
    ends = itertools.accumulate(len(word) + 1 for word in words)
    return [(end - len(word) - 1, end - 1) for word, end in zip(words, ends, strict=True)]


def entities(tags: Sequence[str]) -> list[Entity]:
    """As CoNLL's scorer reads tags: a stray `I-` begins an entity. A plain tag is one by itself."""
    result: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        mark, label = (tag[0], tag[2:]) if regex.match("[BIESLU]-.", tag) else ("S", tag)
        if is_open and mark in "IEL" and result[-1].label == label:
            result[-1] = result[-1]._replace(last=index)
        elif tag not in ("O", "0"):
            result.append(Entity(label, index, index))
        is_open = mark in "BI"
    return result


def entity_scores(truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> Scores:
    """An entity is right if its label and both its ends are. Accuracy is over words."""
    true, found = (
        {(i, e) for i, tags in enumerate(x) for e in entities(tags)} for x in (truth, predicted)
    )
    right = len(true & found)
    return {
        "f1": 2 * right / max(len(true) + len(found), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(true), 1),
        "accuracy": float(np.mean(np.concatenate(truth) == np.concatenate(predicted))),
    }
