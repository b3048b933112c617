import itertools
import json
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError

TEXTS = ["the cat sat on the mat </s> <s> <0x41>", "من می\u200cروم  به خانه", "今日は晴れ\n\n"] * 3
TOKENIZERS = [
    Tokenizer(bpe.learn_subwords(TEXTS, 400, 0, prefix_space=True)),
    Tokenizer(bpe.learn_subwords(TEXTS, 400, 0, prefix_space=False)),
    Tokenizer(bpe.learn_subwords(TEXTS, 265, 0, prefix_space=True)),
    Tokenizer(bpe.learn_characters(TEXTS, None)),
]


@given(st.text() | st.text(" \n\t\u200c\u00a0▁<>/sthe"))
@example("  می\u200cخواهم\u00a0👩\u200d👩\u200d👧 e\u0301 ﬁ \r\n")
@example("</s><s><pad> <0x41>")
def test_any_text_survives_and_never_becomes_a_special_token(text):
    for tokenizer in TOKENIZERS:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert not set(ids) & set(tokenizer.special.values())


@given(st.dictionaries(st.text("abc", min_size=1, max_size=8), st.integers(1, 5), max_size=8))
def test_merges_equal_those_of_counting_afresh_each_time(counts):
    words, expected = {" ".join(word): count for word, count in counts.items()}, []
    while True:
        pairs = Counter()
        for word, count in words.items():
            for pair in itertools.pairwise(word.split()):
                pairs[pair] += count
        best = min(pairs, key=lambda pair: (-pairs[pair], pair), default=None)
        if best is None or pairs[best] < 2:
            break
        expected.append(best)
        spaced = {f" {word.replace(' ', '  ')} ": count for word, count in words.items()}
        old, new = f" {best[0]}  {best[1]} ", f" {''.join(best)} "
        words = {" ".join(word.replace(old, new).split()): n for word, n in spaced.items()}
    assert bpe.learn_merges(counts, 1000) == list(dict.fromkeys(expected))


def test_the_vocabulary_has_the_size_asked_for_or_is_smaller_for_a_small_corpus():
    assert Tokenizer(bpe.learn_subwords(TEXTS, 300, 0, prefix_space=True)).size == 300
    assert Tokenizer(bpe.learn_subwords(TEXTS, 30_000, 0, prefix_space=True)).size < 400


def test_a_common_word_is_one_piece_with_its_joiner():
    assert TOKENIZERS[0].pieces(TOKENIZERS[0].encode("می\u200cروم cat")) == [" می\u200cروم", " cat"]


WORD_LEVEL = {
    "version": "1.0",
    "added_tokens": [],
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
}


def test_an_existing_tokenizer_loses_its_truncation_and_gains_an_end_token(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(WORD_LEVEL))
    for place in (tmp_path, tmp_path / "tokenizer.json"):
        tokenizer = Tokenizer.load(str(place))
        assert tokenizer.encode("a b b a") == [1, 2, 2, 1]
        assert (tokenizer.end, tokenizer.size) == (3, 4)


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match="no tokenizer at"):
        Tokenizer.load(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match=r"not a valid tokenizer\.json"):
        Tokenizer.load(str(tmp_path))


@pytest.mark.hub
def test_a_tokenizer_comes_from_the_hub_by_name():
    tokenizer = Tokenizer.load("openai-community/gpt2")
    assert tokenizer.encode("Hello world") == [15496, 995]
    assert tokenizer.start == tokenizer.end == 50256
    assert 50256 not in tokenizer.encode("<|endoftext|>")
