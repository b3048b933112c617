import os
import shutil

import numpy as np
import pytest

from transformer_jax.data import corpus, files, holdout
from transformer_jax.data.config import DataConfig
from transformer_jax.data.sources import DOCUMENTS, PAIRS
from transformer_jax.errors import UserError


@pytest.fixture
def prepare(tmp_path):
    def run(spec, fields=PAIRS, **settings):
        settings = {"cache": str(tmp_path / "cache"), **settings}
        return corpus.prepare(DataConfig(train=str(spec), **settings), fields)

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


def test_a_damaged_cache_is_an_error(prepare, shards, tmp_path):
    prepared = prepare(shards[0])
    next((tmp_path / "cache").rglob("*.tokens")).write_bytes(b"\0\0")
    with pytest.raises(UserError, match="damaged"):
        texts(prepared)


def test_one_source_is_too_few_to_hold_out(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text("a\tb\nA\tc\n")
    with pytest.raises(UserError, match=r"data\.valid"):
        prepare(tmp_path / "a.tsv")
