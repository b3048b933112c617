"""What a translator keeps of a document, whatever its model writes."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.pipeline import copying
from transformer_jax.data.tokenizers import bpe, digits, spans
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.tasks.text.glossary import Glossary
from transformer_jax.tasks.text.translation_parts import Splitter

A, B, C, D = spans.PLACEHOLDERS[:4]
TEXTS = ["The dog runs to Tom, and I read a long book to a dog."] * 3


def learned(for_copying):
    return Tokenizer(bpe.learn_subwords(TEXTS, 400, 0, prefix_space=True, for_copying=for_copying))


TOKENIZER = learned(for_copying=True)


def translated(text, model, tokenizer=TOKENIZER, max_length=200, **options):
    splitter = Splitter(tokenizer, 256, max_length, True, "en", True, case="sentence", **options)
    (document,) = splitter.prepare({0: text})
    return splitter.restore(document, [model(tokenizer.decode(x.ids)) for x in document.parts])


def read_by_the_model(text, **options):
    read = []
    translated(text, lambda sentence: read.append(sentence) or "x", **options)
    return read


SPANS = [
    *("{name}", "{{ user.id }}", "${HOME}", "$PATH", "%s", "%(count)d", "%1$s", "%.2f", "{0}"),
    *("https://example.com/a_(b)?c=1.5", "www.example.org", "a.b+c@example.co.uk"),
    *("`ls -l`", '<img src="a. B"/>', "<1/>", A),
]


@pytest.mark.parametrize("span", SPANS)
def test_a_span_is_hidden_from_the_model_and_comes_back(span):
    assert read_by_the_model(f"See {span}, now {span}.") == [f"See {A}, now {B}."]
    assert translated(f"See {span}.", lambda _: f"Siehe {A} an.") == f"Siehe {span} an."


@pytest.mark.parametrize(
    "text", ["It is 50%, or 5%.", "So a < b and c > d.", "It costs $5 at @home."]
)
def test_ordinary_signs_are_no_spans(text):
    assert read_by_the_model(text) == [text]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.lists(st.sampled_from([*spans.PLACEHOLDERS, " ", "so", ".", "猫"])))
def test_each_span_comes_out_once_whatever_the_model_writes(count, output):
    names = [f"{{v{i}}}" for i in range(count)]
    text = translated(f"Take <b>{' and '.join(names)}</b> now.", lambda _: "".join(output))
    assert [text.count(span) for span in (*names, "<b>", "</b>")] == [1] * (count + 2)
    assert text.index("<b>") < text.index("</b>")
    assert not set(text) & set(spans.PLACEHOLDERS)


def test_tags_follow_their_words_and_touch_them():
    source = "A <b>red</b> <i>car</i> stops."
    assert read_by_the_model(source) == [f"A {A} red {B} {C} car {D} stops."]
    french = translated(source, lambda _: f"Une {C} voiture {D} {A} rouge {B} freine.")
    assert french == "Une <i>voiture</i> <b>rouge</b> freine."


def test_variables_without_a_name_keep_their_order_and_named_ones_may_move():
    assert translated("Give %s to %d", lambda _: f"{B} gets {A}") == "%s gets %d"
    assert translated("Give {a} to {b}", lambda _: f"{B} gets {A}") == "{b} gets {a}"


def test_a_vocabulary_without_placeholders_reads_unused_numbers():
    options = {"tokenizer": learned(for_copying=False)}
    assert read_by_the_model("Add 71 to {x}.", **options) == ["Add 71 to 72."]
    assert translated("Add 71 to {x}.", lambda _: "72 plus 71.", **options) == "{x} plus 71."


def test_the_layout_of_a_document_stays():
    document = (
        "# Title\n\n  - One dog.  Two dogs.\r\n\t1. <p>Run <b>now</b>.</p><p>Go.</p>\n\n---\n"
    )
    expected = document.replace("o", "0")
    assert translated(document, lambda sentence: sentence.replace("o", "0")) == expected
    assert read_by_the_model(document) == [
        *("Title", "One dog.", "Two dogs.", f"Run {A} now {B}.", "Go.")
    ]


def test_a_wrapped_sentence_is_read_whole_and_wrapped_again():
    assert read_by_the_model("The dog runs\n  to the park.") == ["The dog runs to the park."]
    german = translated("The dog runs\n  to the park.", lambda _: "Der Hund rennt in den Park.")
    assert german == "Der Hund rennt\n  in den Park."


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["dog", " ", " ", "\n", "\t", ". The", "<p>", "- ", " {x} ", "7"])))
def test_a_model_that_copies_loses_nothing_but_spaces(words):
    text = "".join(words)
    for max_length in (200, 6):
        copied = translated(text, str, max_length=max_length)
        assert "".join(copied.split()) == "".join(text.split())


def test_japanese_sentences_are_joined_without_a_space():
    assert translated("A cat. A dog.", lambda _: "猫だ。") == "猫だ。猫だ。"
    assert translated("See {x} now.", lambda _: f"今 {A} を見る。") == "今{x}を見る。"


def test_capitals_are_read_in_the_usual_case_and_written_again():
    assert read_by_the_model("THE DOG RUNS TO TOM, AND I READ.") == [
        "The dog runs to Tom, and I read."
    ]
    assert translated("RUN TO {name}.", lambda _: f"Lauf zu {A}.") == "LAUF ZU {name}."
    assert read_by_the_model("Read a LONG book at NASA.") == ["Read a long book at NASA."]
    assert read_by_the_model("Tom Runs to a Long Book") == ["Tom runs to a long book"]


def test_a_glossary_fixes_whole_words_and_the_longest_term_wins():
    glossary = Glossary([("dog", "chien"), ("hot dog", "hot-dog"), ("Apple", "Pomme")], "terms")
    text = "Dog, hot dog, DOG, dogs, apple and Apple at {dog}."
    expected = "Chien, hot-dog, CHIEN, dogs, apple and Pomme at {dog}."
    assert translated(text, str, glossary=glossary) == expected


def test_a_glossary_with_two_translations_of_a_term_is_refused():
    with pytest.raises(tj.UserError, match="two translations of 'dog'"):
        Glossary([("dog", "Hund"), ("dog", "Köter")], "terms")


def test_a_trained_run_protects_spans_and_follows_its_glossary_file(translation_run, tmp_path):
    model, terms = tj.load(translation_run), tmp_path / "terms.tsv"
    for translation in ("Wauwau", "Kläffer"):
        terms.write_text(f"dog\t{translation}\nred ball\tKugel\n", encoding="utf-8")
        output = model("  The dog sees {name}.", glossary=terms)
        assert (output[:2], output.count("{name}"), output.count(translation)) == ("  ", 1, 1)
    text, options = "- The cat sees {name}. It runs.", {"beams": 1}
    assert "".join(model.iter_text(text, **options)) == model(text, **options)


def test_training_pairs_get_placeholders_only_for_spans_on_both_sides():
    assert spans.concealed_pair("{a} sees {b}.", "{b} wird von {a} gesehen.") == (
        f"{A} sees {B}.",
        f"{B} wird von {A} gesehen.",
    )
    assert spans.concealed_pair("See {a}.", "Sieh hin.") == ("See {a}.", "Sieh hin.")


def test_a_made_up_pair_changes_a_word_together_with_its_translation():
    words = {
        "kitten": "katze",
        "puppy": "hund",
        "sees": "sieht",
        "green": "gruen",
        "older": "aelter",
        "large": "gross",
    }
    sources = list(itertools.permutations(words, 3))
    random.Random(0).shuffle(sources)
    pairs = [(" ".join(x), " ".join(words[word] for word in reversed(x))) for x in sources]
    made_up = copying.made_up_pairs(pairs, TOKENIZER, 200, seed=0)
    assert len(made_up) == 200
    assert made_up == copying.made_up_pairs(pairs, TOKENIZER, 200, seed=0)
    for source, target in made_up:
        assert set(source.split()) - words.keys()
        assert sorted(words.get(word, word) for word in source.split()) == sorted(target.split())


def test_copying_adds_its_share_to_a_pass_and_nothing_to_validation(pairs_file):
    def tokens(share):
        experiment = tj.prepare("translation", {"data.train": pairs_file, "data.copying": share})
        batches = experiment.data.batches
        assert set(experiment.data.valid) <= set(sentence_pairs(300))
        return sum(batches.get(step)["weights"].sum() for step in range(batches.per_epoch))

    assert tokens(0.5) / tokens(0.01) == pytest.approx(1.5, abs=0.1)


def test_a_vocabulary_for_copying_spells_numbers_digit_by_digit():
    texts = ["Room 47 has 47 chairs."] * 9
    copying, plain = (
        Tokenizer(bpe.learn_subwords(texts, 400, 0, prefix_space=True, for_copying=for_copying))
        for for_copying in (True, False)
    )
    assert copying.pieces(copying.encode("47 90")) == [" ", "4", "7", " ", "9", "0"]
    assert plain.pieces(plain.encode("47")) == [" 47"]


@pytest.mark.parametrize(
    ("source", "written", "expected"),
    [
        ("Bus 311.", "Bus 3111.", "Bus 311."),
        ("Bus 6644.", "Bus 644.", "Bus 6644."),
        ("22 of 222", "22 von 222", "22 von 222"),
        ("22 of 2", "2 von 2", "2 von 2"),
        ("2250 people", "2.250 Menschen", "2.250 Menschen"),
        ("2,225 people", "2225 Menschen", "2225 Menschen"),
        ("110 cm", "1,10 m", "1,10 m"),
        ("January first, 11 pm", "1. Januar, 23 Uhr", "1. Januar, 23 Uhr"),
        ("10 million", "1000万", "1000万"),
        ("At 11 pm.", "Um 23 Uhr.", "Um 23 Uhr."),
    ],
)
def test_only_a_miscounted_run_of_a_digit_is_mended(source, written, expected):
    assert digits.recounted(written, source) == expected


@pytest.mark.parametrize(("for_copying", "expected"), [(True, "Bus 311."), (False, "Bus 3111.")])
def test_digits_are_mended_only_for_a_model_that_was_taught_to_copy(for_copying, expected):
    assert translated("Bus 311.", lambda _: "Bus 3111.", learned(for_copying)) == expected
