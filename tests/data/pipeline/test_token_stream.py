import itertools

import pytest

from tests.parity.compare import FIXTURES
from transformer_jax.data.pipeline import token_stream
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

TEXT = "the cat sat\n\n on a  mat\nwe go to it\n" * 20


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama-3", "ours"])
def test_a_text_in_pieces_gets_the_ids_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 20)
    monkeypatch.setattr(token_stream, "LONG_TEXT", 50)
    ours = Tokenizer(bpe.learn_subwords([TEXT], None, 1000, prefix_space=True))
    tokenizer = ours if name == "ours" else Tokenizer.load(str(FIXTURES / name))
    parts = token_stream.encode_document(tokenizer, TEXT.splitlines(keepends=True))
    assert list(itertools.chain.from_iterable(parts)) == tokenizer.encode(TEXT)
    encoded = token_stream.RecordEncoder(tokenizer)([(TEXT,)])
    assert encoded.tokens.tolist() == [*tokenizer.encode(TEXT), tokenizer.end]


def test_a_text_without_spaces_still_comes_in_bounded_pieces():
    found = list(token_stream.chunks(["x" * 200_000]))
    assert ("".join(found), max(map(len, found))) == ("x" * 200_000, token_stream.CHUNK_CHARACTERS)
