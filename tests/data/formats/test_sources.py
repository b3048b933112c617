import bz2
import csv
import gzip
import json
import lzma
import zipfile

import fsspec
import openpyxl
import pandas as pd
import pytest

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import DOCUMENTS, PAIRS, read_all
from transformer_jax.errors import UserError

EXPECTED = [('"Hi, you', "سلام"), ("Bye", "Tschüß")]
TSV = '"Hi, you\tسلام\nBye\tTschüß\n'
OBJECTS = [{"en": source, "de": target} for source, target in EXPECTED]
TMX = """<tmx version="1.4"><header srclang="en"/><body>
<tu><tuv xml:lang="de"><seg>سلام</seg></tuv>
<tuv xml:lang="en-GB"><seg>"Hi, <bpt i="1">&lt;b&gt;</bpt><hi>you</hi></seg></tuv></tu>
<tu><tuv xml:lang="en-GB"><seg>Only one side</seg></tuv></tu>
<tu><tuv xml:lang="en-GB"><seg>Bye</seg></tuv><tuv xml:lang="de"><seg>Tschüß</seg></tuv></tu>
</body></tmx>"""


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
        ("a.csv", 'en\tde\n"""Hi, you"\tسلام\nBye\tTschüß\n', {}),
        ("a.json", json.dumps(OBJECTS, indent=2), {}),
        ("a.json", json.dumps({"version": 1, "data": OBJECTS}), {}),
        ("a.json", pd.DataFrame(OBJECTS).to_json(), {}),
        ("a.jsonl", json.dumps(OBJECTS), {}),
        ("a.parquet", pd.DataFrame(OBJECTS, index=[7, 3]).to_parquet(), {}),
        ("a.parquet", pd.DataFrame({"translation": OBJECTS}).to_parquet(), {}),
        ("a.tmx", TMX, {}),
        ("a.tmx.gz", gzip.compress(TMX.encode("utf-16")), {}),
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


def test_a_zip_is_read_by_the_name_inside_it_without_the_files_of_macos(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/._b.jsonl", "x")
        archive.writestr("b.jsonl", '{"text": "one"}\n{"text": "two"}\n')
    assert read(f"{tmp_path}/a.zip", DOCUMENTS) == [("one",), ("two",)]


def test_zstandard_is_read(tmp_path):
    with fsspec.open(tmp_path / "a.tsv.zst", "wb", compression="zstd") as file:
        file.write(TSV.encode())
    assert read(f"{tmp_path}/a.tsv.zst") == EXPECTED


def test_a_workbook_is_read_past_its_title_and_notes_but_not_if_two_sheets_have_data(tmp_path):
    book = openpyxl.Workbook()
    for row in [["My pairs"], [], ["English", "German"], *EXPECTED]:
        book.active.append(row)
    book.create_sheet("Notes").append(["Made today"])
    book.save(tmp_path / "a.xlsx")
    assert read(f"{tmp_path}/a.xlsx") == EXPECTED
    book["Notes"].append(["More", "Mehr"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"several sheets: \['Sheet', 'Notes'\]"):
        read(f"{tmp_path}/a.xlsx")


def test_a_long_cell_is_read_and_the_limit_of_csv_stays_as_it_was(save):
    before = csv.field_size_limit()
    assert read(save("a.csv", f"text\n{'a' * 200_000}\n"), DOCUMENTS) == [("a" * 200_000,)]
    assert csv.field_size_limit() == before == 131_072


@pytest.mark.parametrize("text", ["ab cd  " * 99, "abc" * 99, "a" * 99 + "\r\nb"])
def test_running_text_without_line_feeds_comes_whole_in_bounded_pieces(text, save, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 10)
    monkeypatch.setattr(sources, "LONGEST_CHUNK", 50)
    (shard,) = sources.open_shards(save("a.txt", text), DataConfig(), DOCUMENTS)
    pieces = [piece for (piece,) in shard.read()]
    assert "".join(pieces) == text.replace("\r", "")
    assert max(map(len, pieces)) <= 100
    assert " " not in text or all(piece.startswith(" ") for piece in pieces[1:])


def test_two_tables_are_not_paired_as_aligned_files(save):
    with pytest.raises(UserError, match="look like tables"):
        read(f"{save('a.txt', TSV)},{save('b.txt', TSV)}")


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
        ("a.tsv", "a\tb\nc\0\td\n", r"a.tsv, line 2: a NUL byte"),
        ("a.tsv", "a\tb\nStep 1:\topen\tauf\n", r"a.tsv, line 2: 3 cells where other lines have 2"),
        ("a.pdf", b"%PDF-1.7\n\xe2\xe3", r"a.pdf is a PDF"),
        ("a.tsv", gzip.compress(TSV.encode()), r"compressed with gzip.* Add .gz"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", r"an old Office file.* .xlsx"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid x\n", r"a Git LFS pointer"),
        ("a.parquet", TSV, r"Could not read .*a.parquet"),
        ("a.xlsx", TSV, r"Could not read .*a.xlsx"),
        ("a.tmx", "<tmx><body>", r"Could not read .*a.tmx"),
        ("a.tsv.zst", TSV, r"Could not read .*a.tsv.zst"),
        ("a.json", '[\n{"a": "x", "b": "y"},\n]', r"a.json, line [23]: not valid JSON"),
        ("a.json", "[1, 2]", r"a.json, row 1: not an object"),
        ("a.tsv.gz", gzip.compress(TSV.encode())[:-9], r"Could not read .*a.tsv.gz"),
        ("a.csv", "en,de\nHi, you,Hallo\n", r"line 2: 3 cells under a header of 2"),
        ("a.csv", 'en,de\n"Hi,Hallo\nBye,Ciao\n', r"not valid CSV"),
        ("a.csv", "en,fr\nyes,oui\nsource,target\nno,non\n", r"line 3: this looks like the header"),
        ("a.csv", "", r"a.csv is empty"),
        ("a.csv", "text\nHi\n", r"(?s)no column is left for the target.*data.columns"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n{"a": \n', r"line 2: not valid JSON"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n{"a": "x"}\n', r"line 2: there is no 'b'"),
        (
            "a.jsonl",
            '{"a": "x", "b": "y", "c": "z"}\n',
            r"(?s)column c would be left out.*data.columns=a,b",
        ),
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
