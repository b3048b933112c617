"""Labels, tags and events as people save them."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.histories import read_histories
from transformer_jax.data.formats.tagged import Tagged, read_tagged
from transformer_jax.errors import UserError
from transformer_jax.tasks.labels import label_numbers
from transformer_jax.tasks.text.classification import Classification
from transformer_jax.tasks.text.tagging import Tagging

LABELLED = [("We won.", "good"), ("We lost.", "bad")]
SENTENCES = [Tagged(("Ann", "runs"), ("B-PER", "O")), Tagged(("Go",), ("O",))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,comment,category\nr1,We won.,good\nr2,We lost.,bad\n"),
        ("a.csv", "id,Satz,Klasse\nr1,We won.,good\nr2,We lost.,bad\n"),
        ("a.csv", "We won.,good\nWe lost.,bad\n"),
        ("a.tsv", "tweet\tclass\nWe won.\tgood\nWe lost.\tbad\n"),
        ("a.tsv", "label\ttext\ngood\tWe won.\nbad\tWe lost.\n"),
        ("a.tsv", "r1\tWe won.\tgood\nr2\tWe lost.\tbad\n"),
    ],
)
def test_a_text_and_its_label_are_found_in_any_layout(save, name, content):
    assert Classification.read(save(name, content), DataConfig()) == LABELLED


def test_a_label_before_its_text_is_told_by_its_recurring(save):
    path = save("a.tsv", "".join(f"{label}\t{text}\n" for text, label in LABELLED * 2))
    assert Classification.read(path, DataConfig()) == LABELLED * 2


@pytest.mark.parametrize(
    ("written", "read"),
    [("good|Good|bad|good ", "good|good|bad|good"), ("1.0|0.0|1", "1|0|1"), ("2.0|2.5|2",) * 2],
)
def test_each_class_has_one_spelling(save, written, read):
    path = save("a.csv", "text,label\n" + "".join(f"Hi,{x}\n" for x in written.split("|")))
    assert [row.label for row in Classification.read(path, DataConfig())] == read.split("|")


def test_another_split_may_spell_a_class_differently():
    assert label_numbers(["1.0", "0"], ["0", "1"]) == {"1.0": 1, "0": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\nA,3\nB,"1,2"\n', "line 3: '1,2' looks like several labels"),
        ('text,label\nA,"[0, 1, 0]"\n', r"line 2: '\[0, 1, 0\]' repeats a label"),
        ("text,label\nA,1\nB,0\nTotal,1\n", "line 4: 'Total' looks like a row of totals"),
        ("text,label\nA,1\nB,N/A\n", "line 3: the label is 'N/A'"),
        ("title,text,label\nBig news,We won.,1\n", r"(?s)title would be left.*title\+text,label"),
        ("Satz,Sterne,Klasse\nWe won.,5,a\nWe lost.,1,a\n", "does not look like the label"),
    ],
)
def test_what_is_no_label_gets_a_message(save, content, message):
    with pytest.raises(UserError, match=message):
        Classification.read(save("a.csv", content), DataConfig())


def test_an_escape_in_a_label_is_shown_as_text():
    shown = Classification.show(None, "", {"label": "\x1b[2Jgood", "score": 1})
    assert shown == "\\x1b[2Jgood\t1.0000"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "word\ttag\nAnn\tB-PER\nruns\tO\n\nGo\tO\n"),
        ("a.txt", "1 Ann B-PER\n2 runs O\n\n1 Go O\n"),
        ("a.csv", "Names\n\nSentence #,Word,POS,Tag\nS 1,Ann,N,B-PER\n,runs,V,O\nS 2,Go,V,O\n"),
        ("a.csv", "tokens,tags\n\"['Ann', 'runs']\",\"['B-PER', 'O']\"\n['Go'],['O']\n"),
        ("a.json", json.dumps([sentence._asdict() for sentence in SENTENCES])),
        (
            "a.conllu",
            "# text = Ann runs\n1\tAnn\t_\tB-PER{0}2\truns\t_\tO{0}\n1-2\tGo's\t_\t_{0}"
            "1\tGo\t_\tO{0}".format("\t_" * 6 + "\n"),
        ),
    ],
)
def test_tagged_words_are_the_same_in_any_layout(save, name, content):
    assert read_tagged(save(name, content), DataConfig()) == SENTENCES


def test_tags_that_are_numbers_need_their_names(save, tmp_path):
    rows = [{"tokens": ["Ann", "runs"], "ner_tags": [1, 0]}, {"tokens": ["Go"], "ner_tags": [0]}]
    path = save("a.json", json.dumps(rows))
    with pytest.raises(UserError, match=r"tags are numbers.*data\.tags="):
        Tagging.learn(read_tagged(path, DataConfig()), {})
    assert read_tagged(path, DataConfig(tags="O,B-PER")) == SENTENCES
    features = {"ner_tags": {"feature": {"names": ["O", "B-PER"]}}}
    stored = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.Table.from_pylist(rows, metadata=stored), tmp_path / "a.parquet")
    assert read_tagged(f"{tmp_path}/a.parquet", DataConfig()) == SENTENCES


def events(row, header=""):
    """The ratings would give another order than the times, and one row comes twice."""
    rows = [(7, 31, 1, 900000003), (7, 12, 5, 900000001), (7, 20, 3, 900000002)]
    return header + "".join(row.format(*own) + "\n" for own in [*rows, rows[0]])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", events("{},{},{},{}", "customer,product,rating,timestamp\n")),
        ("a.csv", events("{1},{0},{2},{3}", "Artikel,user,Note,Wann\n")),
        ("a.csv", events("{},{},{},{}")),
        ("u.data", events("{}\t{}\t{}\t{}")),
        ("ratings.dat", events("{}::{}::{}::{}")),
    ],
)
def test_events_are_ordered_by_time_and_count_once(save, name, content):
    (history,) = read_histories(save(name, content), DataConfig())
    assert history.items == ("12", "20", "31")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", events("{},{},{}", "user,item,rating\n"), "rating does not look like the time"),
        ("a.txt", events("{} {} {}"), "column 2 does not look like the time"),
        ("a.txt", "a b c d\nb c d a\n", "whether each line .* begins with its user"),
    ],
)
def test_histories_whose_order_or_user_is_unclear_are_refused(save, name, content, message):
    with pytest.raises(UserError, match=message):
        read_histories(save(name, content), DataConfig())
