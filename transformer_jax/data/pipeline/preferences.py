"""A prompt with its chosen and its rejected answer: as token ids, and as examples."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.examples import ONE_SIDE, Arrays, Selection
from transformer_jax.data.pipeline.store import Numbers, Store
from transformer_jax.data.pipeline.token_stream import Encoded, RecordEncoder, storage_type
from transformer_jax.errors import UserError
from transformer_jax.utils.sequences import shared_length

REJECTED = "rejected_"
"""Goes before the names of the rejected answer's arrays. The chosen answer's have the usual."""


class PreferenceEncoder(RecordEncoder):
    """Encodes a record as three runs of ids: its prompt, and all that follows it in each answer."""

    @property
    def stamp(self) -> str:
        has_template = chat.has_template(self.tokenizer)
        plain = chat.ConversationEncoder if has_template else RecordEncoder
        return digest(plain(self.tokenizer).stamp, "preferences")

    def __call__(self, records: Sequence[Record]) -> Encoded:
        encode = self._by_template if chat.has_template(self.tokenizer) else self._as_lines
        parts = [ids for prompt, *answers in records for ids in encode(json.loads(prompt), answers)]
        tokens = np.concatenate(parts).astype(storage_type(self.tokenizer))
        return Encoded(tokens, np.reshape(list(map(len, parts)), (-1, 3)))

    def _by_template(self, prompt: chat.Messages, answers: Sequence[str]) -> list[list[int]]:
        asked = chat.encode_chat(self.tokenizer, prompt)
        wholes = [
            chat.encode_turns(self.tokenizer, [*prompt, {"role": "assistant", "content": text}])[0]
            for text in answers
        ]
        shared = min(shared_length(asked, whole) for whole in wholes)
        return [asked[:shared], *(whole[shared:] for whole in wholes)]

    def _as_lines(self, prompt: chat.Messages, answers: Sequence[str]) -> list[list[int]]:
        """As `prompt-answer` has them: the prompt, a line feed, the answer and the end token."""
        if len(prompt) > 1:
            raise UserError(
                f"The prompt {prompt[-1]['content'][:60]!r} has several turns, and the model has "
                "no chat template. Train it on conversations first, and start from that run."
            )
        asked, line_feed, *rest = self.tokenizer.encode_batch(
            [prompt[0]["content"], "\n", *answers]
        )
        return [asked + line_feed, *([*ids, self.tokenizer.end] for ids in rest)]


class Preferences:
    """Two sides, each with the prompt and one answer. Only the answers have weight.

    A side that is longer than the context is truncated from the left.
    """

    sides: ClassVar = ONE_SIDE | {
        f"{REJECTED}segments": tuple(REJECTED + name for name in ONE_SIDE["segments"])
    }

    def __init__(
        self, store: Store, before: Sequence[int], context: int, selection: Selection
    ) -> None:
        self._starts, self._sizes = store.starts[selection], store.lengths[selection]
        # The first token is not a target.
        lengths = len(before) + self._sizes[:, :1] + self._sizes[:, 1:] - 1
        self.full_lengths: Numbers = lengths.max(axis=1)
        self.lengths = np.minimum(lengths, context)
        self._store, self._before = store, before

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        sizes = self._sizes[indices]
        joined = self._store.read(self._starts[indices], sizes.sum(axis=1))
        parts, arrays = np.split(joined, np.cumsum(sizes)), {}
        for side, (inputs, targets, weights) in enumerate(self.sides.values()):
            found: dict[str, list[Any]] = {inputs: [], targets: [], weights: []}
            each = zip(parts[::3], parts[side + 1 :: 3], self.lengths[indices, side], strict=False)
            for prompt, answer, length in each:
                ids = [*self._before, *prompt, *answer][-length - 1 :]
                found[inputs] += ids[:-1]
                found[targets] += ids[1:]
                found[weights] += list(np.arange(length) >= length - len(answer))
            for name, values in found.items():
                arrays[name] = np.array(values, np.float32 if name == weights else np.int32)
        return arrays
