import dataclasses
import hashlib
import json
import os
import shutil
import unicodedata

import numpy as np
import pytest

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import DOCUMENTS, PAIRS
from transformer_jax.data.io import cache as cache_module
from transformer_jax.data.io import files
from transformer_jax.data.pipeline import corpus, holdout
from transformer_jax.data.pipeline.survey import survey
from transformer_jax.errors import UserError


@pytest.fixture
def prepare(tmp_path):
    def run(spec, fields=PAIRS, rules=holdout.VERSION, **settings):
        settings = {"cache": str(tmp_path / "cache"), **settings}
        config = DataConfig(train=str(spec), **settings)
        return corpus.prepare(config, fields, rules_version=rules)[0]

    return run


def texts(prepared):
    """The training records, decoded from the cache."""
    lengths = prepared.train.lengths
    tokens = prepared.train.read(np.array([0]), np.array([prepared.train.total]))
    parts = np.split(tokens, np.cumsum(lengths)[:-1])
    assert all(part[-1] == prepared.tokenizer.end for part in parts)
    decoded = [prepared.tokenizer.decode(part) for part in parts]
    return list(zip(*[iter(decoded)] * lengths.shape[1], strict=True))


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    pairs = [(f"source {i % 100}", f"target {i}") for i in range(300)]
    for number in range(3):
        part = pairs[100 * number : 100 * number + 100]
        (folder / f"{number}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in part))
    return folder, pairs


def test_each_pair_is_trained_on_or_held_out_and_no_source_is_both(prepare, shards):
    prepared = prepare(shards[0])
    train = texts(prepared)
    assert sorted(train + prepared.valid) == sorted(shards[1])
    assert not {source for source, _ in train} & {source for source, _ in prepared.valid}
    assert len(prepared.valid) == 15


def test_the_held_out_part_is_capped(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"s{i}\tt\n" for i in range(3000)))
    assert len(prepare(tmp_path / "a.tsv", holdout=0.5).valid) == holdout.MOST_SOURCES


def test_running_text_holds_out_its_end_which_the_tokenizer_never_sees(prepare, tmp_path):
    text = "abc def\n" * 11_250 + "xyz\n" * 2500
    (tmp_path / "a.txt").write_text(text)
    prepared = prepare(tmp_path / "a.txt", DOCUMENTS, holdout=0.1, units="characters")
    assert (texts(prepared), prepared.valid) == ([(text[:90_000],)], [(text[90_000:],)])
    assert prepared.tokenizer.pieces(prepared.tokenizer.encode("ax")) == ["a", "<0x78>"]


def test_a_restart_reads_no_text(prepare, shards, monkeypatch):
    first = prepare(shards[0])
    monkeypatch.setattr(files.File, "lines", lambda *_: pytest.fail("the corpus was read again"))
    again = prepare(shards[0])
    assert (texts(again), again.valid) == (texts(first), first.valid)


def test_an_interrupted_preparation_tokenises_only_what_is_missing(prepare, shards, tmp_path):
    expected = texts(prepare(shards[0]))
    lost, *kept = sorted((tmp_path / "cache").rglob("*.done"))
    lost.unlink()
    lost.with_suffix(".tokens").write_bytes(b"half")
    before = [path.with_suffix(".tokens").stat().st_ino for path in kept]
    assert texts(prepare(shards[0])) == expected
    assert [path.with_suffix(".tokens").stat().st_ino for path in kept] == before


def test_the_cache_follows_the_content_and_the_tokenizer(prepare, shards, tmp_path):
    first = prepare(shards[0])
    shutil.copytree(shards[0], tmp_path / "moved")
    assert prepare(tmp_path / "moved").fingerprint == first.fingerprint
    assert len(list((tmp_path / "cache").rglob("*.tokens"))) == 3
    assert texts(prepare(shards[0], units="characters")) == texts(first)

    path = shards[0] / "0.tsv"
    stat = path.stat()
    path.write_text(path.read_text().replace("target", "TARGET"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the same size and date
    assert texts(prepare(shards[0]))[0][1].startswith("TARGET")


def test_the_cache_may_be_in_a_bucket(prepare, shards):
    assert texts(prepare(shards[0], cache="memory://bucket/cache")) == texts(prepare(shards[0]))


def test_a_cache_that_is_damaged_while_in_use_is_an_error(prepare, shards, tmp_path):
    prepared = prepare(shards[0])
    next((tmp_path / "cache").rglob("*.tokens")).write_bytes(b"\0\0")
    with pytest.raises(UserError, match="damaged"):
        texts(prepared)


def test_one_source_is_too_few_to_hold_out(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text("a\tb\nA\tc\n")
    with pytest.raises(UserError, match=r"data\.valid"):
        prepare(tmp_path / "a.tsv")


@pytest.mark.parametrize("kind", ["tokens", "lengths", "done", "survey", "tokenizer"])
@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: bytes(len(old))])
def test_an_emptied_or_zeroed_file_of_the_cache_is_made_again(
    prepare, shards, tmp_path, kind, damage
):
    first = prepare(shards[0])
    expected, path = texts(first), next((tmp_path / "cache").rglob(f"*.{kind}"))
    intact = path.read_bytes()
    path.write_bytes(damage(intact))
    again = prepare(shards[0])
    assert (texts(again), again.valid, path.read_bytes()) == (expected, first.valid, intact)


def test_one_changed_byte_in_a_middle_block_of_the_tokens_is_found(
    prepare, shards, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(cache_module, "BLOCK_BYTES", 100)
    expected = texts(prepare(shards[0]))
    assert texts(prepare(shards[0])) == expected
    assert "damaged" not in caplog.text
    path = next((tmp_path / "cache").rglob("*.tokens"))
    path.write_bytes(bytes(x ^ (i == 250) for i, x in enumerate(path.read_bytes())))
    assert texts(prepare(shards[0])) == expected


def write_documents(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture
def twins(tmp_path):
    lines = (unicodedata.normalize(f, f"hört {i}\tx\n") for i in range(50) for f in ("NFC", "NFD"))
    (tmp_path / "twins.tsv").write_text("".join(lines), "utf-8")
    return tmp_path / "twins.tsv"


def test_sources_in_two_unicode_forms_lie_on_one_side(prepare, twins):
    prepared = prepare(twins, holdout=0.3)
    train, valid = ({s.split()[1] for s, _ in side} for side in (texts(prepared), prepared.valid))
    assert (len(train), len(valid), len(train | valid)) == (35, 15, 50)


def test_the_first_rules_hold_out_the_lowest_hashes_of_the_sources_as_spelled(prepare, twins):
    spelled = [line.split("\t")[0] for line in twins.read_text("utf-8").splitlines()]
    spelled.sort(key=lambda text: hashlib.blake2b(text.encode(), digest_size=7).digest())
    assert {source for source, _ in prepare(twins, rules=1).valid} == set(spelled[:5])


def test_a_small_file_of_pairs_is_represented_beside_a_large_one(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"large {i}\tt\n" for i in range(3000)))
    (tmp_path / "b.tsv").write_text("".join(f"small {i}\tt\n" for i in range(10)))
    assert any("small" in source for source, _ in prepare(tmp_path / "*.tsv").valid)


def test_repeated_documents_lie_on_one_side_also_across_files(prepare, tmp_path):
    documents = [f"Document {i:02}." for i in range(100)]
    write_documents(tmp_path / "a.jsonl", documents * 2)
    write_documents(tmp_path / "b.jsonl", [text.upper() for text in documents])
    prepared = prepare(tmp_path / "*.jsonl", DOCUMENTS)
    train, valid = (
        [text.lower() for (text,) in side] for side in (texts(prepared), prepared.valid)
    )
    assert 4 <= len(valid) <= 12
    assert sorted(train + valid * 3) == sorted(text.lower() for text in documents * 3)


@pytest.fixture
def corpora(tmp_path):
    (tmp_path / "corpora").mkdir()
    (tmp_path / "corpora/a.txt").write_text("".join(f"alpha {i:04}\n" for i in range(1000)))
    write_documents(tmp_path / "corpora/b.jsonl", [f"beta {i:02}" for i in range(8)])
    (tmp_path / "corpora/c.txt").write_text("".join(f"gamma {i:04}\n" for i in range(4000)))
    return tmp_path / "corpora"


def test_every_corpus_gives_its_share_of_the_held_out_text(prepare, corpora):
    words = " ".join(text for (text,) in prepare(corpora, DOCUMENTS).valid).split()
    assert [words.count(name) for name in ("alpha", "beta", "gamma")] == [50, 1, 200]


def test_the_first_rules_hold_out_the_end_of_the_last_corpus(prepare, corpora):
    ((text,),) = prepare(corpora, DOCUMENTS, rules=1).valid
    assert text == (corpora / "c.txt").read_text()[-2753:]  # 5% of 55,056 characters


def test_of_many_small_files_whole_ones_are_held_out_from_every_folder(prepare, tmp_path):
    documents = {f"{folder}/{i:02}.txt": f"{folder} {i:02}" for folder in "ab" for i in range(40)}
    for name, text in documents.items():
        (tmp_path / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "notes" / name).write_text(text)
    prepared = prepare(tmp_path / "notes", DOCUMENTS)
    assert [text[0] for (text,) in prepared.valid] == ["a", "a", "b", "b"]
    assert sorted(texts(prepared) + prepared.valid) == [(text,) for text in documents.values()]


def test_a_long_line_that_training_has_is_not_validated_on(prepare, tmp_path):
    lines = [
        f"Story {i:02} is told on a line of its own, and it is long enough.\n" for i in range(96)
    ]
    (tmp_path / "a.txt").write_text("".join(lines + lines[:4]))
    assert prepare(tmp_path / "a.txt", DOCUMENTS, holdout=0.1).valid == [("".join(lines[90:]),)]


def test_copies_of_one_document_are_too_little_to_hold_out(prepare, tmp_path):
    with pytest.raises(UserError, match="One distinct document"):
        prepare(write_documents(tmp_path / "a.jsonl", ["the same"] * 50), DOCUMENTS)


@pytest.mark.parametrize("size", [7, 1000, 65_536, 10**6])
def test_a_texts_digest_is_the_one_that_saved_runs_hold_in_whatever_pieces_it_is_read(size):
    runs = [("x" * 99 + "\n") * 656, "y" * 70_000 + "\n", "z" * 65_535 + "\n", "the end"]
    text = "".join(runs)
    pieces = [(text[i : i + size],) for i in range(0, len(text), size)]
    (shard,) = sources.open_shards("synthetic", DataConfig(), DOCUMENTS)
    found = survey(dataclasses.replace(shard, read=lambda: pieces), holdout.source_hash)
    expected = hashlib.sha256(b"\1" + b"".join(run.encode() + b"\xff" for run in runs))
    assert found.digest == expected.hexdigest()


def test_examples_in_memory_keep_their_twins_on_one_side(twins):
    lines = twins.read_text("utf-8").splitlines()
    config = DataConfig(train="twins", holdout=0.2)
    _, train, valid = holdout.read_splits(lambda *_: lines, str, config)
    numbers = [{line.split()[1] for line in side} for side in (train, valid)]
    assert (len(train) + len(valid), numbers[0] & numbers[1]) == (100, set())


@pytest.mark.parametrize("length", [3, 600_000])
def test_the_digest_of_pairs_is_the_one_that_saved_runs_hold(length):
    pairs = [("a", "b"), ("é" * length, "c")]
    found = survey(sources.Shard("", lambda: pairs), holdout.source_hash)
    expected = b"\0a\xfeb\xff" + "é".encode() * length + b"\xfec\xff"
    assert found.digest == hashlib.sha256(expected).hexdigest()


def test_sources_with_many_rows_each_give_only_their_share(prepare, tmp_path):
    rows = (f"question {n}\tanswer {m}\n" for n in range(1200) for m in range(20))
    (tmp_path / "a.tsv").write_text("".join(rows))
    assert len(prepare(tmp_path / "a.tsv").valid) == pytest.approx(0.05 * 24_000, rel=0.2)


def test_many_files_of_few_documents_give_only_their_share(prepare, tmp_path):
    (folder := tmp_path / "books").mkdir()
    for n in range(60):
        write_documents(folder / f"{n}.jsonl", [f"book {n:02}, part {part}" for part in (1, 2)])
    assert len(prepare(folder, DOCUMENTS).valid) == 6


def test_a_long_line_that_a_table_has_is_not_validated_on_in_a_text_file(prepare, tmp_path):
    lines = [f"Story {i:02} has a line of its own, which is long enough.\n" for i in range(100)]
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text("".join(lines))
    write_documents(folder / "b.jsonl", [f"Copy {n}\n{lines[98]}" for n in range(40)])
    ((end,), *_) = prepare(folder, DOCUMENTS).valid
    assert lines[97] in end and lines[98] not in end
