"""Guesses of the next tokens, which the model checks all at once. They never change the output."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.requests import Request, Running

WIDTH = 7
"""With the newest token, a step reads eight, which costs little more than reading one."""
MIN_WEIGHT_BYTES = 2**26
"""A smaller model's step takes less time than a guess does."""
MIN_REMAINING = 32
EVIDENCE = 5
"""Copying starts once this many of the latest tokens repeat earlier ones."""


class Guesser:
    """Guesses that the output goes on copying a passage that is earlier in its sequence."""

    width = WIDTH

    def __init__(self) -> None:
        self._copying, self._misses = False, 0

    @property
    def steps_between_tries(self) -> int:
        return 1 if self._copying else 4 * DEFAULT.platform.streamed_steps

    def pays(self, slots: int, weight_bytes: int, running: Iterable[Running]) -> bool:
        is_bound_by_memory = slots == 1 and weight_bytes >= MIN_WEIGHT_BYTES
        return is_bound_by_memory and any(x.request.limit >= MIN_REMAINING for x in running)

    def guess(self, running: Mapping[int, Running]) -> dict[int, list[int]]:
        guesses = {slot: ids for slot, x in running.items() if (ids := self._continuation(x))}
        # After a miss the copy usually resumes within a few tokens, so it is looked for at once.
        self._misses = 0 if guesses else self._misses + 1
        self._copying = bool(guesses) or (self._copying and self._misses < 2 * EVIDENCE)
        return guesses

    def _continuation(self, running: Running) -> list[int]:
        """What followed the latest earlier occurrence of the longest run that ends the text."""
        source = running.request.source
        copied = source.tolist() if source is not None and source.ndim == 1 else []
        tokens = copied + running.tokens
        text = "".join(map(chr, tokens))  # so that `str.rfind` does the search
        for size in range(2 * EVIDENCE, 1 if self._copying else EVIDENCE - 1, -1):
            if len(running.logprobs) >= size and (at := text.rfind(text[-size:], 0, -1)) >= 0:
                following = tokens[at + size :]
                return (following * WIDTH)[:WIDTH]  # A run that reaches the end repeats itself.
        return []


class DraftGuesser(Guesser):
    """Asks a smaller model with the same vocabulary. With the same seed it often samples alike."""

    width = 3

    def __init__(self, generate: Callable[[Sequence[Request]], None]) -> None:
        """`generate` runs requests on the draft model, and keeps its cache from call to call."""
        super().__init__()
        self._generate = generate

    def pays(self, slots: int, weight_bytes: int, running: Iterable[Running]) -> bool:
        return slots * (self.width + 1) <= 2 * DEFAULT.platform.free_rows

    def guess(self, running: Mapping[int, Running]) -> dict[int, list[int]]:
        drafts = {}
        for slot, x in running.items():
            config = x.request.config.replace(forced_first_token=None, forced_last_token=None)
            drafts[slot] = Request(x.tokens, self.width, config, x.request.number, x.request.source)
        self._generate(list(drafts.values()))
        return {slot: draft.outputs[0].tokens for slot, draft in drafts.items()}
