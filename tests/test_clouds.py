"""A bucket, the hub and many hosts, on mocks. Nothing here opens a connection."""

import errno
import threading
from types import SimpleNamespace

import fsspec
import huggingface_hub
import jax
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.retry import HttpError
from huggingface_hub.errors import HfHubHTTPError

import transformer_jax as tj
from transformer_jax.data.io import hub
from transformer_jax.hardware import process
from transformer_jax.training import checkpoints, lease
from transformer_jax.training.metrics import MetricsLog, read_rows
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.utils.storage import Folder


class Bucket(MemoryFileSystem):
    """Answers the requests in `failing` as gcsfs does once its retries are spent."""

    protocol = "bucket"
    cachable = False
    failing = ()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def __getattribute__(self, name):
        if name in object.__getattribute__(self, "failing"):
            raise HttpError({"code": 429, "message": "The object exceeded the rate limit"})
        return super().__getattribute__(name)


@pytest.fixture
def bucket(tmp_path):
    fsspec.register_implementation("bucket", Bucket)
    return RunFolder(f"bucket://{tmp_path.name}")


@pytest.mark.parametrize(
    ("request_name", "use"),
    [
        ("info", lambda folder: folder.has("a")),
        ("cat_file", lambda folder: folder.read("a")),
        ("pipe_file", lambda folder: folder.write("a", "new")),
        ("rm_file", lambda folder: folder.remove("a")),
    ],
)
def test_a_buckets_error_is_a_message_with_its_cause(bucket, request_name, use):
    bucket.write("a", "old")
    bucket.fs.failing = [request_name]
    with pytest.raises(tj.UserError, match="rate limit, 429"):
        use(bucket)


def test_a_host_whose_write_is_refused_goes_on_if_another_wrote_the_same(bucket):
    Folder(bucket.path).write("tokenizer", "the same")
    bucket.fs.failing = ["pipe_file", "cp_file"]
    bucket.write("tokenizer", "the same")
    with bucket.create("tokenizer") as file:
        file.write(b"the same")
    assert bucket.fs.ls(bucket.fs_path(""), detail=False) == [bucket.fs_path("tokenizer")]


def test_the_heartbeat_outlives_failed_requests(bucket, monkeypatch):
    failed, recovered, write = threading.Event(), threading.Event(), bucket.fs.pipe_file

    def fail_once(*arguments):
        if not failed.is_set():
            failed.set()
            raise HttpError({"code": 429})
        write(*arguments)
        recovered.set()

    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(bucket.fs, "pipe_file", fail_once)
    holder = lease.Lease(bucket)
    holder.acquire()
    assert recovered.wait(30)
    holder.release()


def test_metrics_that_could_not_be_uploaded_come_with_the_next_upload(bucket):
    metrics = MetricsLog(bucket, 0)
    bucket.fs.failing = ["pipe_file"]
    metrics.add({"step": 1, "loss": 2.0})
    metrics.flush()
    bucket.fs.failing = []
    metrics.close()
    assert read_rows(bucket) == [{"step": 1, "loss": 2.0}]


def test_a_checkpoint_on_a_bucket_counts_once_it_has_its_mark(bucket):
    for name in ("5/commit_success.txt", "5/state/a", "10/state/a"):
        bucket.write(f"checkpoints/{name}", "")
    assert checkpoints.saved_steps(bucket) == [5]
    bucket.rename_tree("checkpoints/5", "checkpoints/aside")
    assert bucket.names("checkpoints") == ["10", "aside"]
    assert bucket.has("checkpoints/aside/state/a")


def http_error(status):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return HfHubHTTPError(f"{status}", response=response)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(429), "too many requests"),
        (http_error(503), "HTTP 503.* later"),
        (http_error(401), "Check the spelling"),
        (TimeoutError("timed out"), "could not be downloaded.*timed out"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left.*HF_HOME"),
    ],
)
def test_a_failed_download_names_its_true_cause(error, message, monkeypatch, tmp_path):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", fail)
    with pytest.raises(tj.UserError, match=message):
        hub.fetch("owner/model", ["config.json"])


@pytest.mark.parametrize("shared", [None, "/shared/compiled"])
def test_many_hosts_use_only_a_compilation_cache_that_the_user_names(shared, monkeypatch):
    monkeypatch.setattr(process, "host", lambda: (0, 2))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", shared)
    try:
        tj.tune_process()
        assert jax.config.jax_compilation_cache_dir == shared
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
