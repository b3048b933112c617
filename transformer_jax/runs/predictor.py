"""A trained model, ready to be called."""

import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from transformer_jax import sharding
from transformer_jax.config.schema import Config, Overrides, Source
from transformer_jax.data.formats import fasta
from transformer_jax.data.formats.sources import gather
from transformer_jax.data.pipeline.chat import has_template
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.models.blueprint import Blueprint, weights_of
from transformer_jax.models.ensemble import Ensemble
from transformer_jax.models.text import Decodable
from transformer_jax.report import pictures, plots
from transformer_jax.report.attention import AttentionMaps
from transformer_jax.runs import ensembles
from transformer_jax.runs.chat import Chat, Message
from transformer_jax.runs.exporting import export_model
from transformer_jax.runs.opening import Opened, open_draft, open_members
from transformer_jax.runs.sessions import KeptSession, iterate, outside_session
from transformer_jax.tasks.base import REFERENCE, Result, Scores, Task
from transformer_jax.tasks.corpora import ScoredCorpus, combined_scores, corpora_to_evaluate
from transformer_jax.tasks.text.generation import Write
from transformer_jax.training import memory
from transformer_jax.training.evaluation import Evaluator
from transformer_jax.training.origins import Origin, SavedRun
from transformer_jax.training.validation import loss_scores

LINES_AT_ONCE = 2048
MAX_CHARACTERS = 10_000_000
"""The limit for one input, and roughly for the lines that are read at once."""
MOST_KEPT_INPUTS = 4
"""A call with so few inputs leaves its engine and its cache for the next call."""


class Predictor:
    """A trained model, as `load` returns it. Several threads may call it at once.

    Attributes:
        model: The Flax module.
        tokenizer: Its `Tokenizer`, if it reads text.
        config: Its settings, as a `Config`.
        task: Its `Task`.
        mesh: The devices that it is on.
        draft: The module of `decode.draft`, if there is one.

    Example:
        translator = tj.load(run)
    """

    def __init__(self, config: Config, task: Task, origin: Origin) -> None:
        self.config, self.task, self.origin = config, task, origin
        self.tokenizer, self.mesh = task.assets.tokenizer, sharding.make_mesh(config.mesh)
        compute = config.how_to_compute(training=False)
        self._blueprint = Blueprint(functools.partial(task.build, compute=compute))
        shapes = self._shapes(compute.dtype)
        int8, roles = config.precision == "int8", self._blueprint.roles
        memory.check_weights_fit(shapes, int8)
        weights = {
            # Waiting for each matrix frees its unquantised copy before the next is read.
            name: jax.block_until_ready(Int8Matrix.of(x))
            if int8 and roles[name].is_quantised
            else x
            for name, x in origin.weights(shapes, roles, new_head=False)
        }
        self.model = self._blueprint.merge(weights)
        self.draft: Decodable | None = None
        self._session, self._seeds = KeptSession(), itertools.count()

    def _shapes(self, matrix_type: Any) -> dict[str, jax.ShapeDtypeStruct]:
        shapes, roles = self._blueprint.sharded_shapes(self.mesh), self._blueprint.roles
        return {
            n: x.update(dtype=matrix_type) if roles[n].is_matrix else x for n, x in shapes.items()
        }

    @classmethod
    def open(cls, path: Source | Sequence[Source], overrides: Overrides) -> "Predictor":
        """Loads a model, or a list of models as an ensemble, with the draft that it asks for."""
        members = open_members([path] if isinstance(path, str | os.PathLike) else path, overrides)
        draft = open_draft(members[0])
        predictor, *others = (cls(*member) for member in members)
        if others:
            predictor.model = Ensemble([member.model for member in (predictor, *others)])
        if draft:
            predictor.draft = cls(*draft).model
        return predictor

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """Returns an output for an input, or a list for a list.

        Example:
            translations = translator(["A dog runs.", "A cat sleeps."], beams=2)
        """
        outputs = [self.task.brief(result) for result in self.predict(inputs, **options)]
        return outputs[0] if self.task.is_one(inputs) else outputs

    def predict(self, inputs: Any, **options: Any) -> list[Result]:
        """Returns a dict for each input with the whole result, as `predict --json` prints it.

        Example:
            logprob = translator.predict("A dog runs.")[0]["logprob"]
        """
        numbered = dict(enumerate(self._listed(inputs)))
        return self._results(numbered, self._decode(options)) if numbered else []

    def _decode(self, options: Mapping[str, Any]) -> DecodeConfig:
        """The settings of one call. Seeds are counted, so that every host draws the same."""
        decode = self.config.decode.updated(**options)
        if decode.draft != self.config.decode.draft:
            raise UserError('A draft is loaded with its model: load(model, {"decode.draft": ...}).')
        if decode.temperature and decode.seed is None:
            return decode.model_copy(update={"seed": next(self._seeds) % 2**31})
        return decode

    def _results(self, inputs: dict[int, Any], decode: DecodeConfig) -> list[Result]:
        _check_sizes(inputs)
        keep = len(inputs) * decode.n_best <= MOST_KEPT_INPUTS
        with self._session.active(self.model, self.draft, decode, keep):
            results = self.task.predict(self.model, self.mesh, inputs, decode)
        return [
            {"id": item.name, **result} if isinstance(item, fasta.Protein) else result
            for item, result in zip(inputs.values(), results, strict=True)
        ]

    def _listed(self, inputs: Any) -> list[Any]:
        if self.task.is_one(inputs):
            return [inputs]
        is_path = isinstance(inputs, str | os.PathLike)
        return list(self.task.inputs_at(os.fspath(inputs)) if is_path else inputs)

    def input_at(self, place: str) -> Any:
        """Reads a whole file as one input.

        Args:
            place: Its path or address.

        Example:
            document = translator(translator.input_at("news.en"))
        """
        found = list(self.task.inputs_at(place))
        if len(found) > 1 and (self.task.takes_files or isinstance(found[0], fasta.Protein)):
            raise UserError(f"{place} holds {len(found)} inputs. Give one.")
        return "\n".join(found)

    def stream(self, given: Any, write: Callable[[str], Any] | None = None, **options: Any) -> None:
        """Writes one input's output as it is generated.

        Example:
            assistant.stream("Once upon a time", max_new_tokens=8)
        """
        write = write or functools.partial(print, end="", flush=True, file=sys.stdout)
        decode = self._decode(options)
        if echo := self.task.echo(given, decode):
            write(echo)
        self._stream(self._session, given, decode, write)

    def iter_text(self, given: Any, **options: Any) -> Iterator[str]:
        """Yields one input's output in pieces as it is generated, without the prompt.

        Generation goes no further than the pieces that are taken.

        Example:
            pieces = list(assistant.iter_text("Once upon a time", stop=".", max_new_tokens=8))
        """
        return iterate(functools.partial(self._stream, self._session, given, self._decode(options)))

    def _stream(self, session: KeptSession, given: Any, decode: DecodeConfig, write: Write) -> None:
        _check_sizes({0: given})
        write = outside_session(write)
        with session.active(self.model, self.draft, decode):
            self.task.stream(self.model, self.mesh, given, decode, write)

    def chat(self, system: str | None = None, **options: Any) -> Chat:
        """Starts a conversation, whose replies all have the given options.

        Args:
            system: A system message.

        Example:
            chat = assistant.chat("Be brief.", max_new_tokens=8)
        """
        if self.task.body != "decoder" or not has_template(self.task.tokenizer):
            raise UserError(
                f"{self.origin.path} has no chat template. Choose a model that was trained on "
                "conversations, or give this one its input with `predict`."
            )
        session, context = KeptSession(), self.task.context
        reply_tokens = min(self.config.decode.updated(**options).limit(0, context), context // 4)

        def reply(messages: list[Message], write: Write) -> None:
            self._stream(session, messages, self._decode(options), write)

        opening = [{"role": "system", "content": system}] if system else []
        return Chat(reply, self.task.tokenizer, context - reply_tokens, opening)

    def score(self, inputs: Any, **options: Any) -> Any:
        """Returns the `logprob` in nats and the number of `tokens` of a text, or a list for a list.

        Args:
            inputs: A text, or a tuple of a source or prompt and the target that is scored.

        Example:
            logprob = translator.score(("A dog runs.", "Ein Hund rennt."))["logprob"]
        """
        is_one = isinstance(inputs, str | tuple)
        numbered = dict(enumerate([inputs] if is_one else inputs))
        results = self._scores(numbered, self.config.decode.updated(**options))
        return results[0] if is_one else results

    def _scores(self, inputs: dict[int, Any], decode: DecodeConfig) -> list[Result]:
        _check_sizes(inputs)
        return self.task.score(self.model, self.mesh, inputs, decode)

    def predict_lines(self, lines: Iterable[str]) -> Iterator[tuple[str, Result | None]]:
        """Yields each line with its result, or with None if it is blank.

        Example:
            results = list(translator.predict_lines(["A dog runs.", ""]))
        """
        return _in_chunks(lines, functools.partial(self._results, decode=self._decode({})))

    def score_lines(self, lines: Iterable[str]) -> Iterator[tuple[str, Result | None]]:
        """As `predict_lines`, for `score`. A tab parts a source or prompt from its target.

        Example:
            results = list(translator.score_lines(["A dog runs.\\tEin Hund rennt."]))
        """
        # A table of translations may have further columns, but a language model's text has tabs.
        splits = 1 if self.task.body == "decoder" else 2

        def scores(chunk: dict[int, str]) -> list[Result]:
            inputs = {
                n: tuple(x.split("\t", splits)[:2]) if "\t" in x else x for n, x in chunk.items()
            }
            return self._scores(inputs, self.config.decode)

        return _in_chunks(lines, scores)

    def plot(self, inputs: Any, path: str | os.PathLike[str]) -> list[Result]:
        """Draws the results, such as a detector's boxes, and returns them.

        Args:
            path: A file that ends in `.png`, `.svg` or `.pdf`.

        Example:
            results = tj.load("facebook/detr-resnet-50").plot("cat.png", "boxes.png")
        """
        inputs = self._listed(inputs)
        pictures.check_suffix(os.fspath(path))
        draw = plots.drawing(self.task, len(inputs))
        results = self.predict(inputs)
        pictures.save(draw(self.task, inputs, results), os.fspath(path))
        return results

    def attention(self, given: Any, **options: Any) -> AttentionMaps:
        """Returns the attention weights of every layer and head on one input.

        Example:
            maps = translator.attention("A dog runs.")
        """
        self._refuse_ensemble("show its attention")
        decode = self.config.decode.updated(**options)
        return AttentionMaps(self.task.attention(self.model, self.mesh, given, decode))

    def _refuse_ensemble(self, action: str) -> None:
        if isinstance(self.model, Ensemble):
            raise UserError(f"An ensemble cannot {action}. Load one of its models.")

    def export(self, out: str | os.PathLike[str], *, adapter: bool = False) -> None:
        """Writes the model in the format that transformers loads.

        Args:
            out: A new folder.

        Example:
            assistant.export("exported-assistant")
        """
        self._refuse_ensemble("be exported")
        export_model(Opened(self.config, self.task, self.origin), self.mesh, out, adapter)

    def evaluate(self) -> Scores:
        """Scores `data.test`, or without one, a run's validation split.

        Example:
            bleu = translator.evaluate()["bleu"]
        """
        run = self.origin.folder if isinstance(self.origin, SavedRun) else None
        corpora = corpora_to_evaluate(self.task, run)
        return combined_scores(corpora, list(map(self._evaluate, corpora)))

    def _evaluate(self, corpus: ScoredCorpus) -> Scores:
        task, examples = corpus.task, corpus.examples
        scores: Scores = {"examples": len(examples)}
        if task.has_loss:
            total, weight, sums = self.loss_sums(examples, task)
            scores |= {task.weighs: round(weight)} if task.weighs else {}
            scores |= loss_scores(corpus, total, weight, sums)
        return (
            scores | task.assess(self.model, self.mesh, examples, scores.get("loss", math.nan))[0]
        )

    def mean_loss(self, examples: Sequence[Any]) -> tuple[float, float]:
        """Returns the mean loss, and the number of tokens or examples that it is over.

        Args:
            examples: The task's records, such as pairs of texts.

        Example:
            loss, tokens = translator.mean_loss([("A dog runs.", "Ein Hund läuft.")])
        """
        total, weight, _ = self.loss_sums(examples)
        return total / (weight or 1), weight

    def loss_sums(
        self, examples: Sequence[Any], task: Task | None = None
    ) -> tuple[float, float, dict[str, float]]:
        """The summed loss, its weight, and the sums of the task's metrics.

        In a mixture, `task` is that of the examples' corpus.
        """
        batches = (task or self.task).batches(examples, self.config.train.batch)
        if self.task.has_reference:
            self._refuse_ensemble("be scored on preferences")
        if isinstance(self.model, Ensemble):
            loss, weight = ensembles.mean_loss(self.task, self.model, self.mesh, batches)
            return loss * weight, weight, {}
        blueprint, weights, run = self._blueprint, weights_of(self.model), self.origin
        if self.task.has_reference and isinstance(run, SavedRun) and run.has_start:
            compute = self.config.how_to_compute(training=False)
            start = run.starting_weights(self._shapes(compute.dtype), blueprint.roles)
            weights |= {REFERENCE + name: x for name, x in start}
            blueprint = Blueprint(functools.partial(self.task.build_for_training, compute=compute))
        scorer = Evaluator(self.task, blueprint, self.mesh, self.config.train.microbatches)
        return scorer.sums(weights, batches)


def _check_sizes(inputs: Mapping[int, Any]) -> None:
    for number, item in inputs.items():
        parts = item if isinstance(item, tuple) else (item,)
        if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
            raise UserError(f"Input {number + 1} has over {MAX_CHARACTERS:,} characters. Split it.")


def _in_chunks(
    lines: Iterable[str], results_for: Callable[[dict[int, str]], list[Result]]
) -> Iterator[tuple[str, Result | None]]:
    first, min_cost = 0, MAX_CHARACTERS // LINES_AT_ONCE
    for chunk in gather(lines, min_cost * LINES_AT_ONCE, lambda line: max(len(line), min_cost)):
        inputs = {first + i: line for i, line in enumerate(chunk) if line.strip()}
        answers = dict(zip(inputs, results_for(inputs), strict=True))
        yield from ((line, answers.get(first + i)) for i, line in enumerate(chunk))
        first += len(chunk)
