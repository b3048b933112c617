"""The words in a recording of any length, by Whisper, and the word error rate."""

import functools
import itertools
import logging
import os
import statistics
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import regex
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from transformer_jax import sharding
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sound
from transformer_jax.data.formats.sound import Spoken
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.data.tokenizers import scripts
from transformer_jax.data.tokenizers.spelling import Spelled, spell
from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.inference.batching import in_rows
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key, split
from transformer_jax.models.cost import Work
from transformer_jax.models.speech import SpeechToText
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Result,
    Samples,
    Scores,
    TaskAssets,
    sample_indices,
)
from transformer_jax.tasks.file_task import FileTask, Rng, file_field
from transformer_jax.tasks.loss import token_loss
from transformer_jax.tasks.speech import no_speech
from transformer_jax.tasks.text import generation, results
from transformer_jax.utils.extras import need
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

SILENCE = 1e-4
"""A piece of audio with no louder sample than this gets no text. The model would invent some."""


class SpeechRecognition(FileTask[SpeechToText]):
    name = "speech-recognition"
    aliases = ("automatic-speech-recognition",)
    body = "speech encoder-decoder"
    weighs = "tokens"
    lower_is_better = ("wer", "cer")
    suffixes = sound.SUFFIXES

    @classmethod
    def from_scratch(cls) -> TaskAssets:
        raise UserError(
            "Speech recognition starts from Whisper. Add model.pretrained=openai/whisper-tiny."
        )

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Spoken]:
        need("jiwer", "audio")
        return sound.read_spoken(spec, config)

    @property
    def vocabulary(self) -> int:
        return self.setup.model.vocabulary or 51_865

    @property
    def row_tokens(self) -> int:
        return self.setup.model.sound_tokens

    @property
    def window(self) -> int:
        """The number of audio samples that the encoder reads at once."""
        return 2 * sound.HOP * self.row_tokens

    @functools.cached_property
    def languages(self) -> dict[str, int]:
        """The token of each language code. An English-only model has none."""
        prompts = self.facts.get("prompts", {})
        tokens = prompts.get("lang_to_id", {}) if prompts.get("is_multilingual") else {}
        return {name.strip("<|>"): token for name, token in sorted(tokens.items())}

    def prompt(self, language: str | None) -> list[int]:
        """The decoder's prompt. Without a language, it has a placeholder for the detected one."""
        prompts, codes = self.facts["prompts"], self.languages or {"en": 0}
        if language is not None and language not in codes:
            raise UserError(
                f"This model has no decode.language={language}. {suggest(language, codes)}"
            )
        task_ids = (
            [codes.get(language or "", 0), prompts["task_to_id"]["transcribe"]]
            if self.languages
            else []
        )
        return [self.tokenizer.start, *task_ids, prompts["no_timestamps_token_id"]]

    def build(self, rngs: nnx.Rngs, compute: Compute) -> SpeechToText:
        return SpeechToText(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        return SpeechToText.work(self.setup.model, self.vocabulary, batch["inputs"].shape[1])

    def tokens(self, batch: Batch) -> Array:
        return batch["weights"].any(axis=1).sum() * batch["weights"].shape[1]  # type: ignore[no-any-return]

    def as_row(self, example: Spoken) -> dict[str, Any]:
        return {"file": example.file, "text": example.text}

    def _features(self, samples: sound.Samples) -> Arrays:
        return {"sound": sound.log_mel(samples, 2 * self.row_tokens, self.setup.model.mel_bins)}

    def _ids(self, text: str) -> list[int]:
        """A text starts with a space, unless that would be a token that may not come first."""
        decode, ids = self.setup.decode, self.tokenizer.encode(f" {text}")
        if ids[0] in (decode.banned_first_tokens or ()):
            ids = self.tokenizer.encode(text)
        return [*self.prompt(decode.language), *ids, self.tokenizer.end]

    def largest_row(self) -> Arrays:
        return self._features(np.zeros(0, np.float32)) | _targets([0], 1, self.context)

    def rooms(self, examples: Sequence[Spoken], training: bool) -> list[int]:
        """A recording beyond one window is refused in training, and skipped in a split's loss."""
        lengths = [len(self._ids(example.text)) - 1 for example in examples]
        long = [
            e
            for e, n in zip(examples, lengths, strict=True)
            if e.samples > self.window or n > self.context
        ]
        limits = f"{self.window / sound.RATE:g} seconds or {self.context} tokens"
        if long and training:
            raise UserError(f"{long[0].file} is over {limits}. Cut it and its text into parts.")
        if long:
            log.warning("The loss leaves out %d recording(s) over %s.", len(long), limits)
        return [min(-(-max(lengths) // 8) * 8, self.context)] * len(examples)

    def row(self, example: Spoken, padded_size: int, rng: Rng) -> Arrays:
        ids, samples = self._ids(example.text), sound.open_sound(example.file)
        fits = len(samples) <= self.window and len(ids) <= padded_size + 1
        return self._features(samples[: self.window]) | _targets(
            ids if fits else [0], len(self.prompt(None)), padded_size
        )

    def loss(
        self,
        model: SpeechToText,
        batch: Batch,
        dropout_key: Key = None,
        label_smoothing: float = 0.0,
    ) -> Loss:
        keys, inputs = split(dropout_key, 2), jnp.asarray(batch["inputs"])
        encoded = model.encode(batch["sound"], keys[0])
        if self.languages and self.setup.decode.language is None:
            tokens = jnp.array(list(self.languages.values()))
            logits = _first_logits(model, encoded, self.tokenizer.start)
            inputs = inputs.at[:, 1].set(tokens[logits[:, tokens].argmax(axis=1)])
        output = model.output_layer(model.hidden(encoded, inputs, keys[1]))
        return token_loss(output, batch["targets"], batch["weights"], label_smoothing)

    def _transcribe(
        self, model: SpeechToText, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> Iterator[tuple[int, str, list[generation.Generation]]]:
        """For each piece that holds speech: its input's number, the language, and its texts."""
        pieces = (
            (number, piece)
            for number, source in inputs.items()
            for piece in sound.chunks(sound.open_sound(source), self.window)
            if np.abs(piece).max(initial=0) > SILENCE
        )
        length, codes = len(self.prompt(decode.language)), list(self.languages or ["en"])
        limit = min(decode.limit(length, self.context), self.context - length)
        timestamps = range(self.facts["prompts"]["no_timestamps_token_id"] + 1, self.vocabulary)
        decode = decode.replace(banned_tokens=(*(decode.banned_tokens or ()), *timestamps))
        language_tokens = np.array(list(self.languages.values()) or [0])
        token_ids = self.tokenizer.start, language_tokens, no_speech.token_ids(self.tokenizer)
        rows_at_once = max(DEFAULT.platform.inference_tokens // self.row_tokens, 1)

        def encode(batch: Batch) -> Any:
            return _encode_and_detect(model, batch["sound"], *token_ids)

        spoken: dict[int, str] = {}  # A recording's first piece of speech decides its language.
        while chunk := list(itertools.islice(pieces, 8 * mesh.size)):
            numbers, rows = [n for n, _ in chunk], [self._features(piece) for _, piece in chunk]
            outputs = in_rows(encode, mesh, rows, rows_at_once)
            encoded, likeliest, no_speech_probabilities = zip(*outputs, strict=True)
            doubtful = list(
                map(no_speech.is_doubtful, (piece for _, piece in chunk), no_speech_probabilities)
            )
            languages = []
            for number, index, is_doubtful in zip(numbers, likeliest, doubtful, strict=True):
                languages.append(spoken.get(number, decode.language or codes[index]))
                if not is_doubtful:
                    spoken[number] = languages[-1]
            prompts = [
                generation.Prompt(self.prompt(language), limit, number, source)
                for language, number, source in zip(languages, numbers, encoded, strict=True)
            ]
            generated = generation.generate_texts(model, mesh, self.tokenizer, prompts, decode)
            for i, texts in enumerate(generated):
                logprob = functools.partial(statistics.fmean, texts[0].logprobs or [0])
                if not (doubtful[i] and no_speech.is_invented(chunk[i][1], texts[0].text, logprob)):
                    yield numbers[i], languages[i], texts

    def predict(
        self, model: SpeechToText, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        if decode.target_prefix:
            raise UserError("decode.target_prefix is for translators. Leave it out.")
        languages = dict.fromkeys(inputs, decode.language)
        pieces: dict[int, list[list[generation.Generation]]] = {number: [] for number in inputs}
        for number, language, texts in self._transcribe(model, mesh, inputs, decode):
            languages[number] = language
            pieces[number].append(texts)
        return [
            file_field(source)
            | results.generated(self.tokenizer, pieces[n], decode, lambda x: "".join(x).strip())
            | {"language": languages[n]}
            for n, source in inputs.items()
        ]

    def assess(
        self, model: SpeechToText, mesh: Mesh, examples: Sequence[Spoken], loss: float
    ) -> tuple[Scores, Samples]:
        found = self.predict(
            model, mesh, dict(enumerate(e.file for e in examples)), self.setup.decode
        )
        return error_rates([e.text for e in examples], [result["text"] for result in found]), [
            {
                "file": os.path.basename(examples[i].file),
                "output": found[i]["text"],
                "reference": examples[i].text,
            }
            for i in sample_indices(len(found))
        ]

    def attention(
        self, model: SpeechToText, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        """The sound is shown in steps of 0.2 seconds, and the padding after it as one."""
        samples, decode = sound.open_sound(given), decode.replace(stop=())
        if len(samples) > self.window or np.abs(samples).max(initial=0) <= SILENCE:
            raise UserError(
                f"Only up to {self.window / sound.RATE:g} seconds of speech can be shown."
            )
        if not (transcribed := list(self._transcribe(model, mesh, {0: samples}, decode))):
            raise UserError("The model hears no speech in this recording.")
        ((_, language, texts),) = transcribed
        prompt, ids = self.prompt(language), texts[0].ids
        fed = [*prompt, *ids[:-1]]
        weights = attention_views.weights_of_one(
            model, [self._features(samples)["sound"], fed], skipped="encoder"
        )
        firsts = range(0, min(len(samples) // (2 * sound.HOP) + 11, self.row_tokens), 10)
        times = Spelled([f"{first / 50:.1f} s" for first in firsts], list(firsts))
        before, predicted = spell(self.tokenizer, fed), spell(self.tokenizer, [*prompt[1:], *ids])
        return attention_views.labelled(weights, decoder=(before, before), cross=(predicted, times))


def _targets(ids: Sequence[int], prompt: int, length: int) -> Arrays:
    positions, padded = (
        np.arange(length),
        np.pad(np.array(ids, np.int32), (0, length + 1 - len(ids))),
    )
    weights = (positions >= prompt - 1) & (positions < len(ids) - 1)
    return {"inputs": padded[:-1], "targets": padded[1:], "weights": weights.astype(np.float32)}


def _first_logits(
    model: SpeechToText, encoded: Vectors, start: int
) -> Float[Array, "batch vocabulary"]:
    """After the start token comes a language's token, or the one for no speech."""
    return model.logits(model.hidden(encoded, jnp.full((len(encoded), 1), start))[:, 0])


@jax.jit
def _encode_and_detect(
    model: SpeechToText, log_mel: Array, start: int, languages: Array, no_speech_ids: Array
) -> tuple[Vectors, Int[Array, "batch"], Float[Array, "batch"]]:
    """The encoded sound, its likeliest language, and the probability that it has no speech."""
    encoded = model.encode(log_mel)
    logits = _first_logits(model, encoded, start)
    no_speech_probability = jax.nn.softmax(logits)[:, no_speech_ids].sum(axis=1)
    outputs = encoded, logits[:, languages].argmax(axis=1), no_speech_probability
    return jax.tree.map(sharding.constrain, outputs)  # type: ignore[no-any-return]


def error_rates(references: Sequence[str], outputs: Sequence[str]) -> Scores:
    """Word and character error rates, ignoring case and punctuation. Numbers are not normalised."""

    def plain(text: str) -> str:
        text = regex.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
        return " ".join(regex.sub(r"\p{P}", " ", text).split())

    jiwer = need("jiwer", "audio")
    sides = [list(map(plain, side)) for side in (references, outputs)]
    words = [list(map(scripts.spaced, side)) for side in sides]
    return {"wer": float(jiwer.wer(*words)), "cer": float(jiwer.cer(*sides))}
