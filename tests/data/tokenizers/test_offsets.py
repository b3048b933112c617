import pytest

from tests.parity.compare import FIXTURES
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.offsets import token_spans
from transformer_jax.data.tokenizers.tokenizer import Tokenizer


def covered(tokenizer, text):
    return [text[a:b] for a, b in token_spans(tokenizer, text, tokenizer.encode(text))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  THE É.", ["THE", "É", "."]),
        ("e\u0301a\u200b b", ["e\u0301", "a", "b"]),
        ("a 42 b ?", ["a", "42", "b", "?"]),
    ],
)
def test_spans_survive_lower_casing_accents_and_unknown_words(text, expected):
    assert covered(Tokenizer.load(str(FIXTURES / "bert-words")), text) == expected


def test_the_bytes_of_a_character_share_its_span():
    assert covered(Tokenizer(bpe.learn_characters(["ab"], None)), "a日b") == ["a", *"日" * 3, "b"]
