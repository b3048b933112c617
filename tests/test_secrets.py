import functools
import http.server
import threading

import pytest

import transformer_jax as tj
from tests import tiny


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:hunter2@example.org/a.tsv", "https://***@example.org/a.tsv"),
        ("https://me:hun/t@example.org/a.tsv", "https://***@example.org/a.tsv"),
        ("ftp://me:h@nter@example.org/a", "ftp://***@example.org/a"),
        ("https://example.org/a?sig=x%3D&dl=1", "https://example.org/a?sig=***&dl=1"),
        (
            "http://a.test/en?hunter2,http://t@a.test/de",
            "http://a.test/en?***,http://***@a.test/de",
        ),
        ("https://example.org:8080/@me/a.tsv", None),
        ("hf://datasets/owner/name@main/a.tsv", None),
        ("gs://bucket/part-?.txt", None),
    ],
)
def test_a_message_has_no_password_or_token(given, shown):
    assert str(tj.UserError(f"Could not read {given} today.")) == (
        f"Could not read {shown or given} today."
    )


@pytest.fixture
def server(pairs_file, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=pairs_file.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_run_keeps_no_secret_and_resumes_with_the_server_down(server, tmp_path, caplog):
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}/pairs.tsv?token=hunter2"
    tiny.train("translation", tmp_path, url)
    server.shutdown()
    server.server_close()
    assert tiny.train("translation", tmp_path, url).metrics[-1]["step"] == 12
    assert not [path for path in tiny.contents(tmp_path) if b"hunter2" in path.read_bytes()]
    assert "hunter2" not in caplog.text
    with pytest.raises(tj.UserError, match="without its password or token"):
        tj.train(tmp_path / "config.yaml", tmp_path)
