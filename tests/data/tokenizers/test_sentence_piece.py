import json

import pytest

from tests import sentence_pieces
from tests.sentence_pieces import ENGLISH, GERMAN, processor
from transformer_jax.data.pipeline.store import MemoryStore
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.tasks.text.languages import Direction, Languages


def looked_up(folder, name, text):
    vocabulary = json.loads((folder / "vocab.json").read_text())
    return [vocabulary[piece] for piece in processor(folder / name).encode(text, out_type=str)]


def languages_of(folder):
    return Languages(Tokenizer.load(str(folder)).with_settings(decoder_start_token="</s>"), {})


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    return sentence_pieces.marian(tmp_path_factory.mktemp("marian"), [">>de<<", ">>fr<<"])


def test_marian_splits_sources_and_targets_by_their_own_models(marian):
    tokenizer = Tokenizer.load(str(marian))
    source = looked_up(marian, "source.spm", ENGLISH[0])
    target = looked_up(marian, "target.spm", GERMAN[0])
    store = MemoryStore([(ENGLISH[0], GERMAN[0])], tokenizer)
    assert store.tokens.tolist() == [*source, 0, *target, 0]
    assert tokenizer.decode([*target, 0]) == GERMAN[0]


def test_a_run_s_copy_of_the_tokenizer_gives_back_the_published_files(marian, tmp_path):
    for name, text in Tokenizer.load(str(marian)).files().items():
        (tmp_path / name).write_text(text, "utf-8")
    files = Tokenizer.load(str(tmp_path)).published_files()
    names = ("source.spm", "target.spm", "vocab.json")
    assert files == {name: (marian / name).read_bytes() for name in names}


def test_marian_s_tags_are_its_languages(marian):
    languages = languages_of(marian)
    assert languages.openings(Direction(None, "fr")) == ([3], [])
    with pytest.raises(UserError, match=r"no language es .* are: de, fr\."):
        languages.openings(Direction(None, "es"))


def test_m2m_100_s_codes_follow_its_vocabulary_and_open_both_sides(tmp_path):
    languages = languages_of(sentence_pieces.m2m_100(tmp_path))
    first = len(json.loads((tmp_path / "vocab.json").read_text()))
    assert languages.openings(Direction("af", "zu")) == ([first], [first + 99])
    with pytest.raises(UserError, match=r"Choose with decode\.source_language"):
        languages.openings(Direction(None, "de"))


def test_mt5_s_file_gives_the_ids_of_sentencepiece(tmp_path):
    tokenizer, text = Tokenizer.load(str(sentence_pieces.mt5(tmp_path))), f" {GERMAN[2]}  ａ cat"
    assert tokenizer.frame(tokenizer.encode(text))[0] == [
        *processor(tmp_path / "spiece.model").encode(text),
        1,
    ]
    assert tokenizer.decode(tokenizer.encode(text)) == f"{GERMAN[2]} a cat"


def test_a_missing_file_is_named(tmp_path):
    (sentence_pieces.marian(tmp_path) / "target.spm").unlink()
    with pytest.raises(UserError, match=r"lacks the tokenizer's file target\.spm"):
        Tokenizer.load(str(tmp_path))
