import json

import numpy as np
import pytest

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.sources import CONVERSATIONS, DOCUMENTS, PAIRS
from transformer_jax.data.pipeline import corpus, mixture
from transformer_jax.errors import UserError


def table(pairs):
    return "".join("\t".join(pair) + "\n" for pair in pairs)


def pairs(source, target, numbers):
    return [(f"{source} {n}.", f"{target} {n}.") for n in numbers]


@pytest.fixture
def prepare(tmp_path):
    def run(fields=PAIRS, **settings):
        config = DataConfig(cache=str(tmp_path / "cache"), **settings)
        return corpus.prepare(config, fields, translations=fields == PAIRS)

    return run


def trained(prepared):
    """The texts that are in the token store."""
    tokens = prepared.train.read(np.array([0]), np.array([prepared.train.total]))
    parts = np.split(tokens, np.cumsum(prepared.train.lengths)[:-1])
    return list(map(prepared.tokenizer.decode, parts))


def test_no_validation_sentence_is_trained_on_under_another_language_or_direction(prepare, save):
    files = {
        "ende": pairs("one", "eins", range(200)),
        "enfr": pairs("one", "un", range(100, 400)),
        "fren": pairs("un", "ONE", range(200)),
        "esde": pairs("uno", "eins", range(200)),
    }
    corpora = prepare(corpora={n: {"train": save(f"{n}.tsv", table(x))} for n, x in files.items()})
    validated = {text.lower() for x in corpora for pair in x.valid for text in pair}
    for prepared in corpora:
        expected = [p for p in files[prepared.config.name] if not validated & {*map(str.lower, p)}]
        assert trained(prepared) == [text for pair in expected for text in pair]
        assert len(prepared.valid) >= 10


def test_in_both_directions_a_validation_target_is_no_training_source(prepare, save):
    train = save("a.tsv", table([*pairs("one", "eins", range(9)), ("Hi there.", "Guten Tag.")]))
    valid = save("valid.tsv", table([("Good day.", "Guten Tag.")]))
    assert "Guten Tag." in trained(prepare(train=train, valid=valid)[0])
    assert "Guten Tag." not in trained(prepare(train=train, valid=valid, both_directions=True)[0])


def test_labels_that_validation_has_too_are_still_trained_on(prepare, save):
    rows = [(f"text {n}", ["good", "not so good"][n % 2]) for n in range(400)]
    first, second = save("a.tsv", table(rows[:200])), save("b.tsv", table(rows[200:]))
    assert [x.examples for x in prepare(train=first, corpora={"b": {"train": second}})] == [190] * 2


def test_back_translated_pairs_are_never_held_out_or_reversed(prepare, save):
    real = save("a.tsv", table(pairs("one", "eins", range(100))))
    back = {
        "train": save("b.tsv", table(pairs("won", "eins", range(150)))),
        "back_translated": True,
    }
    main, synthetic = prepare(train=real, both_directions=True, corpora={"back": back})
    assert (len(main.valid), synthetic.valid, synthetic.examples) == (5, [], 145)
    assert not synthetic.config.both_directions


def test_a_passage_of_one_corpus_s_validation_is_cut_from_the_other_s_text(prepare, save):
    verses, other = [f"verse {n}\n" for n in range(200)], [f"other {n}\n" for n in range(900)]
    first = save("a.txt", "".join(verses))
    second = save("b.txt", "".join([verses[195], *other[:100], *verses, *other[100:]]))
    a, b = prepare(DOCUMENTS, train=first, corpora={"b": {"train": second}})
    (text,) = trained(b)
    assert a.valid[0][0].endswith("".join(verses[192:]))
    assert text.startswith("".join([verses[195], *other[:100], *verses[:190]]))
    assert "verse 199" not in text
    assert "".join(other[100:800]) in text


def test_a_document_that_one_corpus_validates_on_is_not_trained_on_in_another(prepare, save):
    def documents(name, numbers):
        return save(name, "".join(json.dumps({"text": f"note {n}"}) + "\n" for n in numbers))

    other = {"train": documents("b.jsonl", range(10, 30)), "holdout": 0}
    files = {"train": documents("a.jsonl", range(9)), "valid": documents("v.jsonl", [10, 11])}
    second = prepare(DOCUMENTS, **files, corpora={"b": other})[1]
    assert trained(second) == [f"note {n}" for n in range(12, 30)]


def test_a_file_that_another_corpus_is_tested_on_is_left_out_of_a_folder(prepare, save, tmp_path):
    save("all/a.tsv", table(pairs("one", "eins", range(40))))
    test = save("all/b.tsv", table(pairs("two", "zwei", range(40))))
    first, _ = prepare(train=str(tmp_path / "all"), corpora={"news": {"test": test}})
    assert first.examples + len(first.valid) == 40


@pytest.mark.parametrize(
    ("weight", "learned", "left"), [(None, "aaaa", "zzzz"), (9, "zzzz", "aaaa")]
)
def test_the_tokenizer_favours_the_corpus_with_the_most_weight(
    prepare, save, weight, learned, left
):
    small = {"train": save("z.txt", "zzzz\n" * 20), "weight": weight}
    settings = {"train": save("a.txt", "aaaa\n" * 400), "corpora": {"z": small | {"holdout": 0}}}
    tokenizer = prepare(DOCUMENTS, vocabulary=259 + 3 + 2, **settings)[0].tokenizer
    assert (len(tokenizer.encode(learned)), len(tokenizer.encode(left))) == (1, 4)


def test_prompts_and_answers_among_conversations_become_conversations(prepare, save):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    chats = save("a.jsonl", json.dumps({"messages": turns}))
    answers = save("b.jsonl", json.dumps({"instruction": "Add.", "input": "1 1", "output": "2"}))
    other = {"train": answers, "holdout": 0}
    second = prepare(CONVERSATIONS, train=chats, valid=chats, corpora={"b": other})[1]
    assert [[x["content"] for x in json.loads(text)] for (text,) in second.records()] == [
        ["Add.\n\n1 1", "2"]
    ]


def test_corpora_in_memory_keep_each_other_s_validation_out():
    files = {"a": [f"t {n}" for n in range(100)], "b": [f"T {n}" for n in range(50, 300)]}
    data = DataConfig(train="a", corpora={"b": {"train": "b"}})
    corpora = mixture.read_corpora(lambda spec, _: files[spec], str, data)
    validated = {text.lower() for x in corpora for text in x.valid}
    for found, texts in zip(corpora, files.values(), strict=True):
        assert found.valid
        assert found.train == [text for text in texts if text.lower() not in validated]


def test_a_mistake_in_a_corpus_names_that_corpus_s_setting(prepare, save):
    path = save("a.tsv", "en\tde\nWe go.\tWir gehen.\nHi.\tHallo.\n")
    with pytest.raises(UserError, match=r"Check data\.corpora\.news\.columns"):
        prepare(train=path, corpora={"news": {"train": path, "columns": "en,fr"}})
    with pytest.raises(UserError, match=r"nwes has nothing to train on"):
        prepare(train=path, corpora={"nwes": {"weight": 2}})
    with pytest.raises(UserError, match="No corpus has anything to validate on"):
        prepare(corpora={"a": {"train": path, "holdout": 0}})


def test_a_document_in_a_corpus_s_own_validation_file_is_not_trained_on(prepare, save):
    def documents(name, numbers):
        return save(name, "".join(json.dumps({"text": f"note {n}"}) + "\n" for n in numbers))

    other = {"train": documents("b.jsonl", range(10, 30)), "holdout": 0}
    files = {"train": documents("a.jsonl", range(4)), "valid": documents("v.jsonl", [3])}
    assert trained(prepare(DOCUMENTS, **files, corpora={"b": other})[0]) == [
        f"note {n}" for n in range(3)
    ]


@pytest.mark.parametrize(("own", "source"), [({}, "Dog 0."), ({"languages": "de,en"}, "Hund 0.")])
def test_the_first_corpus_orders_the_columns_of_one_without_languages(prepare, save, own, source):
    first = save("a.tsv", table([("en", "de"), *pairs("Cat", "Katze", range(20))]))
    second = save("b.tsv", table([("de", "en"), *pairs("Hund", "Dog", range(20))]))
    corpora = prepare(train=first, corpora={"b": {"train": second, "holdout": 0} | own})
    assert trained(corpora[1])[0] == source
