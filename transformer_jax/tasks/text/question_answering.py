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
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.data.tokenizers.offsets import Span, token_spans
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import head_logits
from transformer_jax.layers.dropout import Key
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.base import Batch, Loss, Result, Samples, Scores, sample_indices
from transformer_jax.tasks.labels import softmax
from transformer_jax.tasks.loss import cross_entropy
from transformer_jax.tasks.text.encoder_task import EncoderTask

log = logging.getLogger(__name__)

# In tokens, as in BERT's recipe for SQuAD.
WINDOW, OVERLAP, LONGEST_ANSWER = 384, 128, 30


class Window(NamedTuple):
    ids: list[int]
    types: list[int]
    offset: int
    """Where its part of the context begins among the ids."""
    spans: list[Span]
    """The character range in the context of each token of that part."""


class QuestionAnswering(EncoderTask):
    name = "question-answering"
    aliases = ("qa",)
    head = "spans"
    higher_is_better = ("f1", "exact_match")
    packs = False  # The softmax is over a whole row.
    per_example = ("starts", "ends", "weights")

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Question]:
        return read_questions(spec, config)

    @classmethod
    def texts(cls, example: Question) -> Sequence[str]:
        return example.context, example.question

    @classmethod
    def learn(cls, examples: Sequence[Question], facts: dict[str, Any]) -> dict[str, Any]:
        return {} if all(example.answers for example in examples) else {"unanswerable": True}

    def windows(self, question: str, context: str) -> Iterator[Window]:
        question_ids, ids = self.tokenizer.encode_batch([question.strip(), context])
        frame, length = self.tokenizer.frame, min(self.context, WINDOW)
        if len(question_ids) > length // 2:
            log.warning("A question of %d tokens is cut to %d.", len(question_ids), length // 2)
            del question_ids[length // 2 :]
        spans = token_spans(self.tokenizer, context, ids)
        size = max(length - len(frame(question_ids, [])[0]), 1)
        overlap, offset = min(OVERLAP, size // 2), len(frame.before + question_ids + frame.between)
        for start in range(0, max(len(ids) - overlap, 1), size - overlap):
            yield Window(
                *frame(question_ids, ids[start : start + size]), offset, spans[start : start + size]
            )

    def encode(self, examples: Sequence[Question]) -> Iterator[Arrays]:
        """A window that lacks the whole answer has its own first token as the target."""
        for context, question, answers, start in examples:
            end = start + len(answers[0]) if answers else 0
            for ids, types, offset, spans in self.windows(question, context):
                inside = [i for i, span in enumerate(spans) if span[0] < end and span[1] > start]
                whole = inside and spans[0][0] <= start and spans[-1][1] >= end
                first, last = (offset + inside[0], offset + inside[-1]) if whole else (0, 0)
                yield {"inputs": ids, "types": types, "starts": first, "ends": last, "weights": 1.0}

    def loss(
        self,
        model: TextEncoder,
        batch: Batch,
        dropout_key: Key = None,
        label_smoothing: float = 0.0,
    ) -> Loss:
        """The mean of the start's and the end's cross-entropy. Smoothing would reward padding."""
        logits = self.logits(model, batch, dropout_key).astype(jnp.float32).swapaxes(1, 2)
        logits = jnp.where(batch["segments"][:, None] > 0, logits, -1e9)
        targets = jnp.hstack([batch["starts"], batch["ends"]])
        return cross_entropy(logits, targets, jnp.repeat(batch["weights"], 2, axis=1) / 2)

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        pairs = [_question_and_context(number, value) for number, value in inputs.items()]
        windows = [list(self.windows(*pair)) for pair in pairs]
        rows = [{"ids": w.ids, "types": w.types} for group in windows for w in group]
        logits = iter(head_logits(model, mesh, rows))
        results = []
        allows_none = decode.allow_no_answer
        allows_none = self.facts.get("unanswerable") if allows_none is None else allows_none
        for (_, context), group in zip(pairs, windows, strict=True):
            own = [next(logits) for _ in group]
            best = max(map(_best_span, group, own))
            if allows_none:  # Most windows lack the answer, so the one that is least sure decides.
                best = max(best, min(map(_no_span, group, own)))
            _, score, start, end = best
            results.append(
                {"answer": context[start:end], "score": score, "start": start, "end": end}
            )
        return results

    def assess(
        self, model: TextEncoder, mesh: Mesh, examples: Sequence[Question], loss: float
    ) -> tuple[Scores, Samples]:
        inputs = {i: (example.question, example.context) for i, example in enumerate(examples)}
        decode, references = self.setup.decode, [example.answers or ("",) for example in examples]
        if decode.allow_no_answer is None and ("",) in references:
            decode = decode.replace(allow_no_answer=True)
        outputs = [result["answer"] for result in self.predict(model, mesh, inputs, decode)]
        return answer_scores(references, outputs), [
            {
                "question": examples[i].question,
                "output": outputs[i],
                "reference": references[i][0],
            }
            for i in sample_indices(len(outputs))
        ]

    def is_one(self, inputs: Any) -> bool:
        return super().is_one(inputs) or (isinstance(inputs, tuple) and isinstance(inputs[0], str))

    def brief(self, result: Result) -> Result:
        return result

    def show(self, given: Any, result: Result) -> str:
        return str(result["answer"])


def _question_and_context(number: int, value: Any) -> tuple[str, str]:
    match value.split("\t", 1) if isinstance(value, str) else value:
        case [str(question), str(context)] | {"question": str(question), "context": str(context)}:
            return question, context
    raise UserError(f"Input {number + 1} must be a question and its context, with a tab between.")


def _best_span(window: Window, logits: np.ndarray) -> tuple[float, float, int, int]:
    """The best span's summed logits, which rank the windows, its probability, start and end."""
    if not window.spans:
        return -np.inf, 0.0, 0, 0
    starts, ends = logits[window.offset : window.offset + len(window.spans)].T
    length = np.arange(len(ends)) - np.arange(len(starts))[:, None]
    sums = np.where((length >= 0) & (length < LONGEST_ANSWER), starts[:, None] + ends, -np.inf)
    first, last = divmod(int(sums.argmax()), len(ends))
    probability = softmax(starts)[first] * softmax(ends)[last]
    return float(sums.max()), float(probability), window.spans[first][0], window.spans[last][1]


def _no_span(window: Window, logits: np.ndarray) -> tuple[float, float, int, int]:
    """The same for no answer, for which the window's first token stands."""
    candidates = np.vstack([logits[:1], logits[window.offset : window.offset + len(window.spans)]])
    return float(logits[0].sum()), float(softmax(candidates.T)[:, 0].prod()), 0, 0


def answer_scores(truth: Sequence[Sequence[str]], outputs: Sequence[str]) -> Scores:
    """SQuAD's scores, from 0 to 1: case, punctuation and articles do not count."""

    def words(text: str) -> list[str]:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(a|an|the)\b", " ", plain).split()

    def overlap(a: list[str], b: list[str]) -> float:
        return 2 * (Counter(a) & Counter(b)).total() / (len(a) + len(b)) if a or b else 1.0

    pairs = [
        (words(text), list(map(words, references)))
        for text, references in zip(outputs, truth, strict=True)
    ]
    return {
        "exact_match": statistics.fmean(answer in references for answer, references in pairs),
        "f1": statistics.fmean(
            max(overlap(answer, r) for r in references) for answer, references in pairs
        ),
    }
