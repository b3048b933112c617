"""What the tasks that write text share."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.generate import Listener
from transformer_jax.tasks.base import Result
from transformer_jax.tasks.text.corpus_task import CorpusTask

OnText = Callable[[str], None]
"""Is told the whole text so far, after each token."""


class GenerationTask(CorpusTask):
    @abc.abstractmethod
    def write(
        self,
        model: Any,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        hear: OnText | None = None,
    ) -> list[str]: ...

    def echo(self, given: Any, decode: DecodeConfig) -> str:
        """What is shown before the new text."""
        return ""

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        return [{"text": text} for text in self.write(model, mesh, inputs, self.completed(decode))]

    def show(self, given: Any, result: Result) -> str:
        return f"{self.echo(given, self.setup.decode)}{result['text']}"

    def stream(
        self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig, write: Callable[[str], Any]
    ) -> None:
        shown = ""

        def hear(text: str) -> None:
            nonlocal shown
            # The last character may be half of one, and the last word may yet join the one before.
            settled = text.rpartition(" ")[0] if self.tokenizer.tidies else text.rstrip("\ufffd")
            if settled.startswith(shown) and settled != shown:
                write(settled[len(shown) :])
                shown = settled

        write(self.echo(given, decode))
        lone = jax.process_count() == 1
        (text,) = self.write(
            model, mesh, {0: given}, self.completed(decode), hear if lone else None
        )
        write(text[len(shown) :])

    def completed(self, decode: DecodeConfig) -> DecodeConfig:
        """The settings, with the tokenizer's end and special tokens where they name none."""
        ends = decode.end_tokens or (self.tokenizer.end,)
        if self.setup.model.pretrained:  # Our training taught it this end, whatever it had.
            ends = tuple(dict.fromkeys((*ends, self.tokenizer.end)))
        banned = decode.banned_tokens
        if banned is None:
            banned = tuple(sorted(set(self.tokenizer.special.values()) - set(ends)))
        return decode.replace(end_tokens=ends, banned_tokens=banned)

    def text_after(self, prompt: Sequence[int], new: Sequence[int], decode: DecodeConfig) -> str:
        """Decoded after the prompt, since some tokenizers drop a space at the start of a text."""
        new = new[:-1] if has_ended(new, decode) else new
        before, whole = self.tokenizer.decode(prompt), self.tokenizer.decode([*prompt, *new])
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(new)

    def listener(
        self, prompt: Sequence[int], decode: DecodeConfig, hear: OnText | None
    ) -> Listener | None:
        heard: list[int] = []

        def listen(token: int) -> None:
            heard.append(token)
            if hear:
                hear(self.text_after(prompt, heard, decode))

        return listen if hear else None

    def framing(self, before: list[int], after: list[int]) -> Tokenizer:
        """The tokenizer, such that it adds these special tokens when others use it."""
        frame = self.tokenizer.frame
        same = (frame.before, frame.after) == (before, after)
        return self.tokenizer if same else self.tokenizer.framed(before, after)


def has_ended(ids: Sequence[int], decode: DecodeConfig) -> bool:
    return bool(ids) and ids[-1] in (decode.end_tokens or ())
