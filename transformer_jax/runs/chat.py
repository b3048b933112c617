"""A conversation with a loaded model."""

import logging
from collections.abc import Callable, Iterator, Sequence

from transformer_jax.data.pipeline.chat import encode_chat
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.runs.sessions import iterate
from transformer_jax.tasks.text.generation import Write

Message = dict[str, str]
log = logging.getLogger(__name__)


class Chat:
    """A conversation, as `Predictor.chat` returns it.

    It keeps the model's cache, so each turn reads only what is new.

    Attributes:
        messages: The history, as dicts with `role` and `content`. It may be edited.

    Example:
        chat = assistant.chat(max_new_tokens=8)
    """

    def __init__(
        self,
        reply: Callable[[list[Message], Write], None],
        tokenizer: Tokenizer,
        max_prompt_tokens: int,
        messages: Sequence[Message] = (),
    ) -> None:
        self.messages = list(messages)
        self._reply, self._tokenizer, self._max_tokens = reply, tokenizer, max_prompt_tokens
        self._forgotten: list[Message] = []
        """The earliest turns, which the model no longer reads."""

    def __call__(self, text: str, write: Write | None = None) -> str:
        """Returns the reply to a message. Both join the history once the reply is complete.

        Args:
            write: A function that is given the reply piece by piece, as it comes.

        Example:
            reply = chat("Name a colour.")
        """
        if not isinstance(text, str):
            raise UserError(f"A message is a text, and this is a {type(text).__name__}.")
        question, pieces = {"role": "user", "content": text}, []

        def collect(piece: str) -> None:
            pieces.append(piece)
            if write:
                write(piece)

        self._reply(self._fitted([*self.messages, question]), collect)
        self.messages += [question, {"role": "assistant", "content": "".join(pieces)}]
        return "".join(pieces)

    def iter_text(self, text: str) -> Iterator[str]:
        """Yields the reply to a message in pieces, as it is generated.

        Example:
            reply = "".join(chat.iter_text("And another?"))
        """
        return iterate(lambda write: self(text, write))

    def _fitted(self, messages: list[Message]) -> list[Message]:
        """The system message and the latest turns.

        Forgetting a turn makes the cache useless. So once the history is too long it is halved, and
        the cache serves the next several turns again.
        """
        system = messages[:1] if messages[0].get("role") == "system" else []
        turns = messages[len(system) :]
        is_unedited = turns[:-1][: len(self._forgotten)] == self._forgotten
        first = len(self._forgotten) if is_unedited else 0

        def length(first: int) -> int:
            return len(encode_chat(self._tokenizer, system + turns[first:]))

        if length(first) > self._max_tokens:
            starts = [i for i in range(first, len(turns)) if turns[i]["role"] == "user"]
            first = next((i for i in starts if length(i) <= self._max_tokens // 2), starts[-1])
            if first:
                message = "The conversation outgrew the context. Its first %d messages go unread."
                log.warning(message, first)
        self._forgotten = turns[:first]
        return system + turns[first:]
