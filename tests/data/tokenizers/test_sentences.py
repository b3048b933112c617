import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.data.tokenizers import scripts, sentences


@pytest.mark.parametrize(
    "parts",
    [
        ["Mr. Smith met Dr. Brown at 3.30. ", "Why? ", "Nobody knows."],
        ["猫が寝る。", "犬が走る。"],
        ["1. Open the box.\n\n", "Close it."],
    ],
)
def test_a_text_is_cut_between_sentences_only(parts):
    assert sentences.split("".join(parts)) == parts


@given(st.text(' \n\t.?!"()aA1。é') | st.text())
def test_splitting_loses_no_character(text):
    assert "".join(sentences.split(text)).split() == text.split()


def test_the_rules_are_those_of_the_corpus_language():
    german = sentences.best_language(["Der Hund ist müde.", "Ich gehe."])
    assert sentences.split("Wir kommen am 3. Mai.", german) == ["Wir kommen am 3. Mai."]
    assert sentences.best_language(["Ο σκύλος τρέχει."]) == "el"
    assert sentences.best_language(["We go home.", "They stay here."]) == "en"


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("The word 猫 is a cat, and it is written with one character.", "13a"),
        ("고양이가 잔다", "13a"),
        ("我用 Python 写程序。", "zh"),
        ("猫が寝ている。", "char"),
        ("แมวนอน", "char"),
    ],
)
def test_bleus_tokenizer_follows_from_the_script(text, tokenizer):
    assert scripts.bleu_tokenizer([text]) == tokenizer
