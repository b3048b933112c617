"""Which columns become which fields, and which rows are a header."""

import json
import logging
import pickle
import re
import shlex

import pandas as pd
import pytest

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import CONVERSATIONS, DOCUMENTS, PAIRS, read_all
from transformer_jax.errors import UserError

PAIRED = [("A cat sleeps.", "Eine Katze schläft."), ("We go.", "Wir gehen."), ("Hi!", "Hallo!")]
TURNS = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hi"}]


def lines(row, header=""):
    return header + "".join(row.format(n, *pair) + "\n" for n, pair in enumerate(PAIRED))


def json_lines(*objects):
    return "".join(json.dumps(item) + "\n" for item in objects)


def read(path, fields=PAIRS, **settings):
    return read_all(path, DataConfig(**settings), fields)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", lines("{}\t{}\t{}", "\ten\tde\n")),
        ("a.tsv", lines("{}\t{}\t{}", "id\tFrage\tAntwort\n")),
        ("a.tsv", lines("{}\t{}\t{}")),
        ("a.tsv", lines("1.0{}\t{}\t{}")),
        ("a.tsv", lines("doc-{}\t{}\t{}")),
        ("a.tsv", lines("{1}\t{2}\tCC-BY 2.0 Attribution: someone #{0}")),
        ("a.tsv", lines("{1}\t{2}", "English\tGerman\n")),
        ("a.tsv", lines("{1}\t{2}", "en-GB\tde_DE\n")),
        ("a.tsv", lines("{1}\t{2}", "Source text\tTarget text\n")),
        ("a.tsv", lines("{1}\t{2}", '"source"\t"target"\n')),
        ("a.csv", lines("{1},{2}", "question,context\n")),
        ("a.csv", lines("{1},{2}")),
        ("a.csv", lines("{1},{2}", "Frage,Antwort\n")),
        ("a.csv", lines("{},{},{}", ",0,1\n")),
        ("a.csv", lines("{},{},{},0.9", "Unnamed: 0,en,de,score\n")),
        ("a.csv", "en,de\n".join(["", *lines("{1},{2}").splitlines(keepends=True)])),
    ],
)
def test_ids_scores_and_headers_are_never_taken_for_text(save, name, content):
    assert read(save(name, content)) == PAIRED


def test_rows_that_only_resemble_a_header_are_data(save):
    rows = [(f"source {n}", f"target {n}") for n in range(5)]
    assert read(save("a.tsv", "".join(f"{a}\t{b}\n" for a, b in rows))) == rows


def test_sums_are_content_in_a_table_that_has_nothing_else(save):
    assert read(save("a.tsv", "1 + 1\t2\n2 + 5\t7\n")) == [("1 + 1", "2"), ("2 + 5", "7")]


@pytest.mark.parametrize(
    ("name", "content", "doubt", "expected"),
    [
        ("a.csv", lines("{1},{2},Oui {0}.", "en,de,fr\n"), "column fr would be left", PAIRED[0]),
        ("a.tsv", lines("{}\t{}"), "column 0 does not look like", ("0", "A cat sleeps.")),
        ("a.csv", lines("{2},{1}", "summary,Body text\n"), "order is in doubt", PAIRED[0]),
    ],
)
def test_a_refusal_lists_the_columns_and_a_setting_that_works(save, name, content, doubt, expected):
    path = save(name, content)
    with pytest.raises(UserError, match=f"(?s){doubt}.*text, such as 'A cat sleeps.'") as refusal:
        read(path)
    (setting,) = shlex.split(re.search("as in (.*)", str(refusal.value))[1])
    assert read(path, columns=setting.removeprefix("data.columns="))[0] == expected


def test_a_first_row_that_could_be_either_is_left_to_the_user(save):
    path = save("a.tsv", lines("{1}\t{2}", "Frage\tAntwort\n"))
    with pytest.raises(UserError, match=r"line 1: .* could be a header or an example"):
        read(path)
    assert read(path, columns="Frage,Antwort") == PAIRED
    assert read(path, columns="0,1") == [("Frage", "Antwort"), *PAIRED]


def test_columns_go_by_name_in_every_file_and_split(save, tmp_path):
    save("train/a.csv", lines("{1},{2}", "en,de\n"))
    save("train/b.csv", lines("{2},{1}", "de,en\n"))
    other = save("other.jsonl", json_lines(*({"de": de, "en": en} for en, de in PAIRED)))
    assert read(f"{tmp_path}/train") == PAIRED * 2
    assert read(other, train=f"{tmp_path}/train") == PAIRED
    save("train/c.csv", lines("{2},{1}", "fr,en\n"))
    with pytest.raises(UserError, match=r"c.csv has the columns \['fr', 'en'\]"):
        read(f"{tmp_path}/train")


@pytest.mark.parametrize("text", ['He said "hi".', "Two\nlines", "A\ttab"])
@pytest.mark.parametrize("before", [0, 3])
def test_tab_separated_text_that_pandas_quoted_is_unquoted(tmp_path, text, before):
    rows = [*PAIRED[:before], (text, "So."), *PAIRED]
    pd.DataFrame(rows, columns=PAIRS).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert read(f"{tmp_path}/a.tsv") == rows


def test_doubled_quotes_far_down_a_file_are_unquoted_too(save):
    path = save("a.tsv", lines("{1}\t{2}") * 100 + '"Say ""hi""."\tSag es.\n')
    assert read(path)[-1] == ('Say "hi".', "Sag es.")


def test_quotation_marks_in_plain_text_stay(save):
    rows = [('"Go."', '"Geh."'), ('"Wait', "Warte"), ('here," he said.', 'hier", sagte er.')]
    for count in (1, 3):
        content = "".join(f"{a}\t{b}\n" for a, b in [*PAIRED, *rows[:count]])
        assert read(save("a.tsv", content)) == [*PAIRED, *rows[:count]]


@pytest.mark.parametrize(
    "keys",
    [
        ("instruction", "input", "output"),
        ("instruction", "context", "response"),
        ("question", "context", "answer"),
    ],
)
def test_an_instruction_and_its_input_make_the_prompt(save, keys):
    rows = [("Reverse it.", "ab", "ba"), ("Say hi.", "", "Hi")]
    objects = [dict(zip(keys, row, strict=True)) | {"category": "x"} for row in rows]
    for path in (
        save("a.json", json.dumps(objects)),
        save("a.csv", pd.DataFrame(objects).to_csv()),
    ):
        assert sources.holds_pairs(DataConfig(train=path))
        assert read(path) == [("Reverse it.\n\nab", "ba"), ("Say hi.", "Hi")]


def test_a_key_that_first_appears_late_is_used_or_refused(save):
    early = json_lines({"instruction": "Say hi.", "output": "Hi"}) * 300
    late = {"instruction": "Add.", "output": "3"}
    assert (
        read(save("a.jsonl", early + json_lines(late | {"input": "1 2"})))[-1][0] == "Add.\n\n1 2"
    )
    with pytest.raises(UserError, match="column hint would be left out"):
        read(save("a.jsonl", early + json_lines(late | {"hint": "One and two."})))


def test_one_column_beside_an_unnamed_index_has_a_header(save):
    assert read(save("a.csv", lines("{},{}", ",Satz\n")), DOCUMENTS) == [x[:1] for x in PAIRED]


def test_documents_are_the_bodies_and_a_plus_sign_joins_columns(save):
    for path in (
        save("a.csv", "title,body\nCats,They sleep.\n"),
        save("a.tsv", "title\tbody\nCats\tThey sleep.\n"),
    ):
        assert read(path, DOCUMENTS) == [("They sleep.",)]
        assert read(path, DOCUMENTS, columns="title+body") == [("Cats\n\nThey sleep.",)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"messages": json.dumps(TURNS)},
        {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in TURNS]},
        {
            "id": "a_1",
            "conversations": [
                {"from": "human", "value": "Grüß dich"},
                {"from": "gpt", "value": "Hi"},
            ],
        },
    ],
)
def test_every_layout_of_a_conversation_gives_the_same_turns(save, row):
    config = DataConfig(train=save("a.jsonl", json_lines(row, row)))
    assert (sources.holds_conversations(config), sources.holds_pairs(config)) == (True, False)
    assert [json.loads(x.messages) for x in read(config.train, CONVERSATIONS)] == [TURNS] * 2


def test_a_system_prompt_in_its_own_column_is_the_first_turn(save):
    ((text,),) = read(
        save("a.jsonl", json_lines({"system": "Be.", "messages": TURNS})), CONVERSATIONS
    )
    assert json.loads(text) == [{"role": "system", "content": "Be."}, *TURNS]


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        (TURNS[:1], "line 2: there is no assistant turn"),
        ([*TURNS, {"role": "tool", "content": "1"}], "line 2, turn 3: the role 'tool'"),
        (["Hi"], "line 2: a conversation is a list of objects"),
    ],
)
def test_a_faulty_conversation_is_named_by_its_row(save, turns, message):
    with pytest.raises(UserError, match=f"a.jsonl, {message}"):
        read(save("a.jsonl", json_lines({"messages": TURNS}, {"messages": turns})), CONVERSATIONS)


def test_a_record_has_named_fields_and_is_otherwise_a_plain_tuple(save):
    (record,) = read(save("a.csv", "topics,text\na b,Hi\n"), ["text", "topics"])
    assert (record.text, record.topics) == ("Hi", "a b")
    assert (repr(record), pickle.loads(pickle.dumps(record))) == ("('Hi', 'a b')", ("Hi", "a b"))


def test_the_choice_is_printed_with_an_example_and_counts_and_no_escape(save, caplog):
    caplog.set_level(logging.INFO, "transformer_jax")
    read(save("a.csv", "id,\x1b[2Jen,de\n1,Go\x07,Geh\n2,Stop,\n"))
    assert r"source from '\x1b[2Jen', target from 'de'; not used: 'id'" in caplog.text
    assert r"'Go\x07' -> 'Geh'" in caplog.text
    assert "1 record(s) used, 1 skipped" in caplog.text
