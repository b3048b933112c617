import bz2
import functools
import gzip
import http.server
import lzma
import threading
import zipfile

import fsspec
import pytest

from transformer_jax.data.config import DataConfig
from transformer_jax.data.sources import DOCUMENTS, PAIRS, read_all
from transformer_jax.errors import UserError

EXPECTED = [('"Hi, you', "سلام"), ("Bye", "Tschüß")]
TSV = '"Hi, you\tسلام\nBye\tTschüß\n'


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


def read(spec, fields=PAIRS, **settings):
    return read_all(spec, DataConfig(**settings), fields)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.tsv", TSV, {}),
        ("a [1], b.txt", TSV.rstrip(), {}),
        ("a.tsv", "\ufeff" + TSV.replace("\n", "\r\n"), {}),
        ("a.tsv", TSV.replace("\n", "\tcredit\n\n"), {}),
        ("a.tsv", TSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("a.tsv", " EN \tde\n" + TSV, {"columns": "en,de"}),
        ("a.tsv", '1\tسلام\t"Hi, you\n2\tTschüß\tBye\n', {"columns": "2,1"}),
        ("a.tsv", TSV.replace("\n", "\r"), {}),
        ("a.csv", 'sep=;\nMy pairs;\n\nen; de\n"""Hi, you"; سلام\nBye; "Tschüß"\n', {}),
        ("a.csv", 'Pairs, 2024\n\nen;de\n"""Hi, you";سلام\nBye;Tschüß\n', {}),
        ("a.tsv", "Мои пары\t\n\n Source\tTARGET \n" + TSV, {}),
        (
            "a.tsv",
            "Made\ttoday\nIn English\tAuf Deutsch\n" + TSV,
            {"columns": "in_english,AufDeutsch"},
        ),
        ("a.tsv", '"source"\t"target"\n"""Hi, you"\t"سلام"\n"Bye"\t"Tschüß"\n', {}),
        ("a.tsv.gz", gzip.compress(TSV.encode()), {}),
        ("a.tsv.bz2", bz2.compress(TSV.encode()), {}),
        ("a.tsv.xz", lzma.compress(TSV.encode()), {}),
        ("a.csv", 'en,de\n"""Hi, you",سلام\nBye,Tschüß\n', {}),
        ("a.CSV", '\ufeffen;de\r\n"""Hi, you";سلام\r\n;\r\nBye;Tschüß\r\n', {}),
        ("a.csv", 'id,target,source\n1,سلام,"""Hi, you"\n2,Tschüß,Bye\n', {}),
        ("a.jsonl", '{"en": "\\"Hi, you", "de": "سلام"}\n\n{"de": "Tschüß", "en": "Bye"}', {}),
        (
            "a.jsonl",
            '{"translation": {"de": "سلام", "en": "\\"Hi, you"}}\n'
            '{"translation": {"de": "Tschüß", "en": "Bye"}}\n',
            {"columns": "en,de"},
        ),
    ],
)
def test_every_way_to_save_pairs_gives_the_same(save, name, content, settings):
    assert read(save(name, content), **settings) == EXPECTED


def test_one_column_of_prose_is_not_parted_at_its_semicolons(save):
    assert read(save("a.csv", "text\na; b\nc; d\n"), DOCUMENTS) == [("a; b",), ("c; d",)]


def test_aligned_files_split_on_line_feeds_alone(save):
    odd = "a\rb\x0bc\x0cd\x1ce\x85f\u2028g\u2029h\ti"
    spec = (
        f"{save('a.en', odd + chr(13) + chr(10) + 'two')},{save('a.de', 'eins' + chr(10) + 'zwei')}"
    )
    assert read(spec) == [(odd, "eins"), ("two", "zwei")]


def test_uneven_aligned_files_are_an_error_with_both_counts(save):
    spec = ",".join([save("a.en", "a\nb\nc\nd\n"), save("a.de", "a\nb\n")])
    with pytest.raises(UserError, match=r"a.en has 4 lines and .*a.de has 2"):
        read(spec)


def test_a_pair_with_an_empty_side_is_skipped_and_counted(save, caplog):
    spec = ",".join([save("a.en", "a\n\nc\nd\n"), save("a.de", "A\nB\n \nD\n")])
    assert read(spec) == [("a", "A"), ("d", "D")]
    assert "Skipped 2 " in caplog.text


def test_folders_and_globs_are_read_in_the_order_of_their_names(save, tmp_path):
    for name in ("b", "a", ".hidden"):
        save(f"en/{name}.txt", f"{name}\n")
        save(f"de/{name}.txt", f"{name.upper()}\n")
    assert read(f"{tmp_path}/en,{tmp_path}/de/?.txt") == [("a", "A"), ("b", "B")]
    assert read(f"{tmp_path}/en", DOCUMENTS) == [("a\n",), ("b\n",)]


def test_a_text_file_is_one_document_and_a_json_line_is_one(save):
    text = "line\n\n" * 30_000
    assert read(save("a.txt", "\ufeff" + text.replace("\n", "\r\n")), DOCUMENTS) == [(text,)]
    lines = '{"id": 1, "text": "a\\nb"}\n{"id": 2, "text": "c"}\n'
    assert read(save("a.jsonl", lines), DOCUMENTS) == [("a\nb",), ("c",)]


def test_a_zip_is_read_only_if_it_holds_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tsv", TSV)
    assert read(f"{tmp_path}/a.zip") == EXPECTED
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.tsv", TSV)
    with pytest.raises(UserError, match="holds 2 files"):
        read(f"{tmp_path}/a.zip")


def test_a_url_is_read_and_a_changed_one_is_read_again(save, tmp_path):
    save("a.tsv.gz", gzip.compress(TSV.encode()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            assert read(f"{address}/a.tsv.gz?download=1") == EXPECTED
            save("a.tsv.gz", gzip.compress(b"new\tneu\n"))
            assert read(f"{address}/a.tsv.gz?download=1") == [("new", "neu")]
            with pytest.raises(UserError, match=r"Could not download .*/b.tsv\. "):
                read(f"{address}/b.tsv?token=secret")
        finally:
            server.shutdown()


def test_a_bucket_is_read_like_a_folder():
    fsspec.filesystem("memory").pipe("/bucket/pairs/a.tsv", TSV.encode())
    assert read("memory://bucket/pairs") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", r"a.tsv is empty"),
        ("a.tsv", "a\t\n", r"all 1 example"),
        ("a.tsv", "Tschüß\tBye\n".encode("cp1252"), r"a.tsv is not utf-8 .*data.encoding"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), r"a.tsv holds NUL .*data.encoding"),
        ("a.tsv", "a\tb\nno tab\n", r"a.tsv, line 2: 1 column"),
        ("a.tsv", "1\ta\tb\n", r"first column holds a number.*data.columns"),
        ("a.tsv.gz", gzip.compress(TSV.encode())[:-9], r"Could not read .*a.tsv.gz"),
        ("a.csv", "en,de\nHi, you,Hallo\n", r"line 2: 3 cells under a header of 2"),
        ("a.csv", 'en,de\n"Hi,Hallo\nBye,Ciao\n', r"not valid CSV"),
        ("a.csv", "en,fr\nyes,oui\nsource,target\nno,non\n", r"line 3: this looks like the header"),
        ("a.csv", "", r"a.csv is empty"),
        ("a.csv", "text\nHi\n", r"no column '1'.*data.columns"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n{"a": \n', r"line 2: not valid JSON"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n{"a": "x"}\n', r"line 2: there is no 'b'"),
        ("a.jsonl", '{"a": "x", "b": "y", "c": "z"}\n', r"keys are a, b, c.*data.columns"),
        ("a.jsonl", '{"a": "\\ud83d", "b": "y"}\n', r"half of a character"),
        ("a.jsonl", '["a", "b"]\n', r"one JSON object"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(save, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(name, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"No file was found at .*nothing.tsv"):
        read(f"{tmp_path}/nothing.tsv")
