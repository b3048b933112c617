"""Finds a question's answer in a context of any length, read in overlapping windows."""

import logging
import re
import statistics
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.questions import Question, read_questions
from transformer_jax.data.tokenizers.offsets import Span, token_spans
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import head_logits
from transformer_jax.layers.dropout import Key
from transformer_jax.tasks.base import Batch, Loss, Result, Samples, Scores, sample_indices
from transformer_jax.tasks.loss import cross_entropy
from transformer_jax.tasks.text import encoder_task
from transformer_jax.tasks.text.encoder_task import Encoded, EncoderTask

log = logging.getLogger(__name__)

# In tokens, as in BERT's recipe for SQuAD.
WINDOW, OVERLAP, LONGEST_ANSWER = 384, 128, 30


class Window(NamedTuple):
    ids: list[int]
    types: list[int]
    offset: int
    """Where its part of the context begins among the ids."""
    spans: list[Span]
    """The characters of each token of that part."""


class QuestionAnswering(EncoderTask):
    name = "question-answering"
    aliases = ("qa",)
    head = "spans"
    packs = False  # The softmax is over a whole row.

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Question]:
        return read_questions(spec, config)

    @classmethod
    def texts(cls, example: Question) -> Sequence[str]:
        return example.context, example.question

    def windows(self, question: str, context: str) -> Iterator[Window]:
        asked, ids = self.tokenizer.encode_batch([question.strip(), context])
        frame, length = self.tokenizer.frame, min(self.context, WINDOW)
        if len(asked) > length // 2:
            log.warning("A question of %d tokens is cut to %d.", len(asked), length // 2)
            del asked[length // 2 :]
        spans, room = (
            token_spans(self.tokenizer, context, ids),
            max(length - len(frame(asked, [])[0]), 1),
        )
        overlap, offset = min(OVERLAP, room // 2), len(frame.before + asked + frame.between)
        for start in range(0, max(len(ids) - overlap, 1), room - overlap):
            yield Window(
                *frame(asked, ids[start : start + room]), offset, spans[start : start + room]
            )

    def encode(self, examples: Sequence[Question]) -> Iterator[Encoded]:
        """A window without the whole answer points at its first token."""
        for context, question, (answer, *_), start in examples:
            end = start + len(answer)
            for ids, types, offset, spans in self.windows(question, context):
                inside = [i for i, span in enumerate(spans) if span[0] < end and span[1] > start]
                whole = inside and spans[0][0] <= start and spans[-1][1] >= end
                targets, weights = np.zeros(len(ids), int), np.zeros(len(ids), np.float32)
                # The row's two targets ride in its first two places.
                targets[:2] = (offset + inside[0], offset + inside[-1]) if whole else 0
                weights[0] = 1
                yield {"inputs": ids, "types": types, "targets": targets, "weights": weights}

    def loss(
        self, model: Any, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        """The mean of the start's and the end's. Smoothing would give padding a share."""
        logits = self.logits(model, batch, dropout_key).astype(jnp.float32).swapaxes(1, 2)
        logits = jnp.where(batch["segments"][:, None] > 0, logits, -1e9)
        weights = jnp.repeat(batch["weights"][:, :1], 2, axis=1) / 2
        return cross_entropy(logits, batch["targets"][:, :2], weights)

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        pairs = [_question_and_context(number, given) for number, given in inputs.items()]
        windows = [list(self.windows(*pair)) for pair in pairs]
        rows = [{"ids": w.ids, "types": w.types} for own in windows for w in own]
        logits = iter(head_logits(model, mesh, rows))
        results = []
        for (_, context), own in zip(pairs, windows, strict=True):
            _, score, start, end = max(_best_span(window, next(logits)) for window in own)
            results.append(
                {"answer": context[start:end], "score": score, "start": start, "end": end}
            )
        return results

    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Question], loss: float
    ) -> tuple[Scores, Samples]:
        inputs = {i: (example.question, example.context) for i, example in enumerate(examples)}
        told = [result["answer"] for result in self.predict(model, mesh, inputs, self.setup.decode)]
        return answer_scores([example.answers for example in examples], told), [
            {
                "question": examples[i].question,
                "output": told[i],
                "reference": examples[i].answers[0],
            }
            for i in sample_indices(len(told))
        ]

    def is_one(self, inputs: Any) -> bool:
        return super().is_one(inputs) or (isinstance(inputs, tuple) and isinstance(inputs[0], str))

    def brief(self, result: Result) -> Result:
        return result

    def show(self, given: Any, result: Result) -> str:
        return str(result["answer"])


def _question_and_context(number: int, given: Any) -> tuple[str, str]:
    match given.split("\t", 1) if isinstance(given, str) else given:
        case [str(question), str(context)] | {"question": str(question), "context": str(context)}:
            return question, context
    raise UserError(f"Input {number + 1} must be a question and its context, with a tab between.")


def _best_span(window: Window, logits: np.ndarray) -> tuple[float, float, int, int]:
    """The sum of its logits, by which windows compete; its probability; and its characters."""
    if not window.spans:
        return -np.inf, 0.0, 0, 0
    starts, ends = logits[window.offset : window.offset + len(window.spans)].T
    length = np.arange(len(ends)) - np.arange(len(starts))[:, None]
    sums = np.where((length >= 0) & (length < LONGEST_ANSWER), starts[:, None] + ends, -np.inf)
    first, last = divmod(int(sums.argmax()), len(ends))
    chance = encoder_task.softmax(starts)[first] * encoder_task.softmax(ends)[last]
    return float(sums.max()), float(chance), window.spans[first][0], window.spans[last][1]


def answer_scores(truth: Sequence[Sequence[str]], told: Sequence[str]) -> Scores:
    """SQuAD's scores, from 0 to 1: case, punctuation and articles do not count."""

    def words(text: str) -> list[str]:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(a|an|the)\b", " ", plain).split()

    def overlap(a: list[str], b: list[str]) -> float:
        return 2 * (Counter(a) & Counter(b)).total() / (len(a) + len(b)) if a or b else 1.0

    pairs = [
        (words(text), list(map(words, right))) for text, right in zip(told, truth, strict=True)
    ]
    return {
        "exact_match": statistics.fmean(own in right for own, right in pairs),
        "f1": statistics.fmean(max(overlap(own, r) for r in right) for own, right in pairs),
    }
