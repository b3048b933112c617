"""Language modelling: documents, a decoder alone, and perplexity."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.scoring import Target, score_targets
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.text import LanguageModel
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Batch, Result, Samples, Task, find_task
from transformer_jax.tasks.inputs import text_or_pair, texts_of
from transformer_jax.tasks.text import generation, results
from transformer_jax.tasks.text.batching import Batching, Documents
from transformer_jax.tasks.text.corpus_task import CorpusTask
from transformer_jax.tasks.text.prompts import PromptFormat, is_conversation
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 200
MANY_DOCUMENTS = 100
"""With fewer documents a model hardly learns its start token, so prompts do not begin with it."""
LINE_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.content + (eos_token if message.role == 'assistant' else '\\n') }}"
    "{% endfor %}"
)
"""The chat template that is exported for a model that was trained on answers without one."""


class LanguageModelling(CorpusTask[LanguageModel]):
    """Its variants pick another `batching` and `prompt_format`."""

    name = "language-model"
    aliases: ClassVar[tuple[str, ...]] = ("generation", "text-generation")
    body = "decoder"
    fields: ClassVar[tuple[str, ...]] = sources.DOCUMENTS

    @classmethod
    def variant(cls, data: DataConfig) -> type[Task]:
        """Among conversations, a corpus of prompts and answers is read as conversations too."""
        kinds = {}
        for corpus in (corpus for corpus in data.each_corpus() if corpus.train):
            with corpus.naming_errors():
                if sources.holds_conversations(corpus):
                    kinds["conversation"] = corpus
                else:
                    kinds["prompt-answer" if sources.holds_pairs(corpus) else "documents"] = corpus
        documents = kinds.pop("documents", None)
        if documents and kinds and cls.fields == sources.DOCUMENTS:
            raise UserError(
                f"{documents.setting('train')} holds documents, and "
                f"{next(iter(kinds.values())).setting('train')} holds answers. Train on the "
                "documents first, and then start from that run with model.pretrained."
            )
        if "conversation" in kinds:
            return find_task("conversation")
        return find_task("prompt-answer") if kinds else cls

    @classmethod
    def learn(cls, corpora: Sequence[Corpus], facts: dict[str, Any]) -> dict[str, Any]:
        """The fact `opens` says whether a prompt begins with the start token."""
        if cls.fields != sources.DOCUMENTS:
            return {"opens": facts.get("opens", True)}
        documents = sum(corpus.examples for corpus in corpora)
        return {"opens": facts.get("opens") or documents >= MANY_DOCUMENTS}

    def scored_bytes(self, examples: Sequence[Record]) -> int:
        """The size of the documents in UTF-8. Of answers, only a part of the text is scored."""
        if self.fields != sources.DOCUMENTS:
            return 0
        return sum(len(text.encode()) for (text,) in examples)

    @property
    def batching(self) -> Batching:
        return Documents(self.setup, self.tokenizer)

    @functools.cached_property
    def prompt_format(self) -> PromptFormat:
        return PromptFormat(self.tokenizer, self.start_ids)

    @property
    def start_ids(self) -> list[int]:
        return [self.tokenizer.start] if self.facts.get("opens") else []

    @property
    def default_limit(self) -> int:
        """The most new tokens, if the settings give no limit."""
        longest_answer = self.setup.model.row_length if self.prompt_format.answers else 0
        return max(DEFAULT_NEW_TOKENS, longest_answer)

    def build(self, rngs: nnx.Rngs, compute: Compute) -> LanguageModel:
        return LanguageModel(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def hidden(self, model: LanguageModel, batch: Batch, dropout_key: Key) -> Vectors:
        segment_ids, lengths = batch.get("segments"), batch.get("segment_lengths")
        return model.hidden(
            batch["inputs"], segment_ids, segment_lengths=lengths, dropout_key=dropout_key
        )

    def work(self, batch: Batch) -> Work:
        documents = batch["segment_lengths"].shape[1] if "segment_lengths" in batch else 0
        length = batch["inputs"].shape[1]
        work = LanguageModel.work(self.setup.model, self.vocabulary, length, documents)
        return self.with_r_drop(work)

    def decode_settings(self, decode: DecodeConfig) -> DecodeConfig:
        """The decoding settings with this model's end tokens and banned tokens filled in."""
        fine_tuned, ends = bool(self.setup.model.pretrained), self.prompt_format.end_tokens
        return generation.with_special_tokens(decode, self.tokenizer, fine_tuned, ends)

    def predict(
        self,
        model: LanguageModel,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        on_text: generation.OnText | None = None,
    ) -> list[Result]:
        if decode.target_prefix:
            raise UserError("decode.target_prefix is for translators. Put the text in the prompt.")
        decode, prompts = self.decode_settings(decode), []
        for number, prompt in inputs.items():
            ids = self.prompt_format.encode(number, prompt, decode)
            if len(ids) > self.context:
                message = (
                    "Input %d has %d tokens, more than model.context=%d, so only its end is read."
                )
                log.warning(message, number + 1, len(ids), self.context)
            limit, is_continued = (
                decode.limit(len(ids), self.default_limit),
                self.echo(prompt, decode),
            )
            prompts.append(generation.Prompt(ids, limit, number, None, bool(is_continued)))
        outputs = generation.generate_texts(model, mesh, self.tokenizer, prompts, decode, on_text)
        return [results.generated(self.tokenizer, [output], decode) for output in outputs]

    def score(
        self, model: LanguageModel, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """A target is scored exactly as it is written, with no end token."""
        targets, continued = [], []
        for number, item in inputs.items():
            target, before = self._target(number, item, decode)
            if (length := len(target.prompt) + len(target.tokens) - 1) > self.context:
                message = (
                    "Input %d has %d tokens, more than model.context=%d, so it is read through a "
                    "sliding window."
                )
                log.warning(message, number + 1, length, self.context)
            targets.append(target)
            continued.append(before)
        found = zip(targets, score_targets(model, mesh, targets), continued, strict=True)
        texts = (
            generation.Generation("", list(x.tokens), logprobs, before)
            for x, logprobs, before in found
        )
        return [results.scored(self.tokenizer, [text], decode) for text in texts]

    def _target(self, number: int, item: Any, decode: DecodeConfig) -> tuple[Target, list[int]]:
        """What to score, and the ids that its text continues."""
        encode = self.tokenizer.encode
        if isinstance(item, tuple | list) and len(item) == 2 and is_conversation(item[0]):
            prompt, (text,) = item[0], texts_of({number: item[1]})
        else:
            prompt, answer = text_or_pair(number, item)
            if answer is None:
                return Target([self.tokenizer.start], encode(prompt)), []
            text = answer
        ids = self.prompt_format.encode(number, prompt, decode)
        if not self.echo(prompt, decode):
            return Target(ids, encode(text)), []
        # Some tokenizers put a space before a text, so a continuation is encoded after something.
        for opening in (prompt, "\n"):
            first, whole = self.tokenizer.encode_batch([opening, opening + text])
            if whole[: len(first)] == first:
                return Target(ids, whole[len(first) :]), ids
        return Target(ids, encode(text)), ids

    def stream(
        self,
        model: LanguageModel,
        mesh: Mesh,
        given: Any,
        decode: DecodeConfig,
        write: Callable[[str], Any],
    ) -> None:
        predict = functools.partial(self.predict, model, mesh, {0: given}, decode)
        generation.stream_text(predict, write)

    def echo(self, given: Any, decode: DecodeConfig) -> str:
        return self.prompt_format.echo(given, decode)

    def show(self, given: Any, result: Result) -> str:
        return f"{self.echo(given, self.setup.decode)}{result['text']}"

    def is_one(self, inputs: Any) -> bool:
        return super().is_one(inputs) or is_conversation(inputs)

    def samples(self, model: LanguageModel, mesh: Mesh, examples: Sequence[Record]) -> Samples:
        prompts = [self.sample_prompt(example) for example in examples[:4]]
        found = self.predict(model, mesh, dict(enumerate(prompts)), self.setup.decode)
        return [{"prompt": p, "output": x["text"]} for p, x in zip(prompts, found, strict=True)]

    def sample_prompt(self, example: Record) -> str:
        """The prompt that a report makes of a validation example."""
        ids = self.tokenizer.encode(example[0][:200])
        return self.tokenizer.decode(ids[: min(8, self.context - 1)])

    def attention(
        self, model: LanguageModel, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        ids = self.prompt_format.encode(0, given, decode)
        attention_views.check_length(len(ids), self.context)
        tokens, weights = spell(self.tokenizer, ids), attention_views.weights_of_one(model, [ids])
        return attention_views.labelled(weights, decoder=(tokens, tokens))

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        tokenizer = generation.with_frame(self.tokenizer, self.start_ids, [])
        encode = tokenizer.encode
        # Other libraries encode a template's text whole, so the line break must not join the text.
        if self.prompt_format.answers and encode("a\n") == encode("a") + encode("\n"):
            start = "{{ bos_token }}" if self.start_ids else ""
            tokenizer = chat.with_template(tokenizer, start + LINE_TEMPLATE)
        decode = self.decode_settings(self.setup.decode)
        if not (decode.max_new_tokens or decode.max_length):  # transformers would stop after 20.
            # It has no sliding window either, and fails beyond the learned positions.
            if self.setup.model.positions == "learned" and self.context <= self.default_limit:
                decode = decode.replace(max_length=self.context)
            else:
                decode = decode.replace(max_new_tokens=self.default_limit)
        return LanguageModelling.name, tokenizer, decode
