"""Which files a setting names, and how those at an address are fetched."""

import http.server
import importlib
import os
import threading
import traceback

import fsspec
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.histories import read_histories
from transformer_jax.data.formats.questions import read_questions
from transformer_jax.data.formats.sources import DOCUMENTS, PAIRS, read_all
from transformer_jax.data.formats.tagged import read_tagged
from transformer_jax.data.io import downloads, files
from transformer_jax.errors import UserError
from transformer_jax.tasks.text.classification import Classification


def read_pairs(spec, config=None):
    return read_all(spec, config or DataConfig(), PAIRS)


def names(place):
    return [os.path.basename(file.name) for file in files.find(str(place))]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_hidden_files_are_left_out_of_folders_and_globs(save, tmp_path, pattern):
    for name in ("a.txt", ".env", ".git/config", "~$a.xlsx", "Thumbs.db"):
        save(f".home/notes/{name}", "x")
    assert names(tmp_path / ".home/notes" / pattern) == ["a.txt"]


def test_a_hidden_file_is_found_when_it_is_asked_for(save, tmp_path):
    save(".a.txt", "x")
    assert names(tmp_path / ".a.txt") == names(tmp_path / ".*") == [".a.txt"]


@pytest.mark.parametrize("folder", ["lr[1]", "a::b", "what?*"])
@pytest.mark.parametrize("rest", ["", "a[1].txt", "*.txt", "**"])
def test_the_part_of_a_path_that_exists_is_no_pattern(save, tmp_path, folder, rest):
    save(f"{folder}/a[1].txt", "x")
    save("lr1/a1.txt", "x")
    assert names(tmp_path / folder / rest) == ["a[1].txt"]


@pytest.mark.parametrize("run", ["notes/run", "notes"])
@pytest.mark.parametrize("pattern", ["", "**"])
def test_a_run_inside_the_data_is_no_data(save, tmp_path, run, pattern):
    save("notes/a.txt", "x")
    save("notes/project/config.yaml", "colour: red")
    for name in ("config.yaml", "metrics.jsonl", "checkpoints/1/state"):
        save(f"{run}/{name}", "format_version: 1\n")
    assert names(tmp_path / "notes" / pattern) == ["a.txt", "config.yaml"]


@pytest.mark.parametrize(
    ("read", "suffix", "content"),
    [
        (read_pairs, "tsv", "{}\tb\n"),
        (lambda *arguments: read_all(*arguments, DOCUMENTS), "txt", "{}"),
        (Classification.read, "csv", "text,label\n{},good\n"),
        (read_tagged, "conll", "{}\tO\n"),
        (read_questions, "csv", "question,context,answer\n{},b c,c\n"),
        (read_histories, "csv", "user,item,time\nu,{},1\n"),
    ],
)
def test_the_files_of_other_splits_are_never_training_data(save, tmp_path, read, suffix, content):
    _, valid, test = (save(f"all/{n}.{suffix}", content.format(f"word_{n}")) for n in "abc")
    (tmp_path / "link").symlink_to(tmp_path / "all")
    config = DataConfig(train=f"{tmp_path}/link", valid=valid, test=test)
    assert set(filter(str(read(config.train, config)).count, ["word_a", "word_b", "word_c"])) == {
        "word_a"
    }
    assert "word_b" in str(read(valid, config))


def test_training_files_that_are_all_held_out_are_refused(save, tmp_path):
    config = DataConfig(train=save("a.tsv", "a\tb\n"), test=str(tmp_path))
    with pytest.raises(UserError, match=r"only files that data\.test has too"):
        read_pairs(config.train, config)


def test_of_a_published_folder_only_the_training_files_are_trained_on(save, tmp_path, caplog):
    for name in ("train.tsv", "dev.tsv", "test/train_rides.tsv"):
        save(name, f"{name}\tb\n")
    save("README.md", "# Pairs\n")
    assert read_pairs(str(tmp_path), DataConfig(train=str(tmp_path))) == [("train.tsv", "b")]
    assert "Left out 3 file(s)" in caplog.text
    assert "README.md" in caplog.text


def test_a_readme_does_not_bring_the_other_splits_of_a_text_into_training(save, tmp_path):
    for name in ("train.txt", "valid.txt", "test.txt", "README.md"):
        save(name, name)
    assert read_all(str(tmp_path), DataConfig(train=str(tmp_path)), DOCUMENTS) == [("train.txt",)]


def test_a_readme_among_notes_is_one_of_them(save, tmp_path):
    save("README.md", "one")
    save("a.md", "two")
    assert read_all(str(tmp_path), DataConfig(), DOCUMENTS) == [("one",), ("two",)]


def test_a_data_set_on_the_hub_is_read_through_fsspec(monkeypatch):
    class Hub(MemoryFileSystem):
        protocol = "hf"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hf://"))

    assert fsspec.get_filesystem_class("hf").__name__ == "HfFileSystem"
    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "hf", Hub)
    for split in ("train", "test"):
        content = pd.DataFrame({"prompt": [split], "answer": ["b"]}).to_parquet()
        Hub().pipe(f"/datasets/me/set/data/{split}-00000-of-00001.parquet", content)
    for spec in ("hf://datasets/me/set", "hf://datasets/me/set/data/train-*"):
        assert read_pairs(spec, DataConfig(train=spec)) == [("train", "b")]


@pytest.fixture
def server():
    """Answers with its `status` and `body`, or with no status, not at all."""
    done = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if own.status is None:
                done.wait(10)
                return
            self.send_response(own.status)
            self.send_header("ETag", str(hash(own.body)))
            self.send_header("Content-Length", str(len(own.body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if own.status:
                self.wfile.write(own.body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.status, own.body = 200, b"a\tb\n"
        own.url = f"http://me:hunter2@127.0.0.1:{own.server_port}/a.tsv?token=hunter3"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        done.set()
        own.shutdown()


def test_a_url_is_read_and_a_changed_one_is_read_again(server, caplog):
    caplog.set_level("INFO", "transformer_jax")
    assert read_pairs(server.url) == [("a", "b")]
    server.body = b"new\tneu\n"
    assert read_pairs(server.url) == [("new", "neu")]
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    ("status", "cause"),
    [(404, "404 Not Found"), (401, "401 Unauthorized"), (429, "429 Too Many"), (None, "in time")],
)
def test_a_failed_download_names_its_cause_and_no_secret(server, monkeypatch, status, cause):
    monkeypatch.setattr(downloads, "READ_SECONDS", 2 if status else 0.05)
    server.status = status
    with pytest.raises(UserError, match=rf"Could not download .*/a\.tsv: .*{cause}") as error:
        read_pairs(server.url)
    assert "hunter" not in "".join(traceback.format_exception(error.value))


def test_the_earlier_copy_serves_while_the_server_is_down(server, caplog):
    read_pairs(server.url)
    server.shutdown()
    server.server_close()
    assert read_pairs(server.url) == [("a", "b")]
    assert "no connection to the server" in caplog.text
