"""Many clients at once, bad requests, and clients that leave."""

import contextlib
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from transformer_jax.errors import UserError
from transformer_jax.inference.engine import Engine
from transformer_jax.serving.limits import Limits
from transformer_jax.serving.server import running, serve

SHORT = {"prompt": "we go", "max_tokens": 6}


def idle():
    """An engine's step in which nothing happens."""
    time.sleep(0.001)
    return []


@pytest.fixture
def stalled(monkeypatch):
    """The engines make no progress until this list is emptied."""
    stalled, step = [True], Engine.step
    monkeypatch.setattr(Engine, "step", lambda *x: idle() if stalled else step(*x))
    return stalled


def test_concurrent_requests_share_a_batch_and_keep_their_outputs(server, llama, stalled):
    bodies = [{"prompt": "we go", "max_tokens": 6}, {"prompt": "a dog", "max_tokens": 3}]
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.call, "/v1/completions", body) for body in bodies]
        server.wait_for(2)
        assert server.call("/v1/completions", SHORT | {"prompt": "we " * 99})[0] == 400
        stalled.clear()
    texts = [reply.result()[1]["choices"][0]["text"] for reply in replies]
    assert texts == [llama(x["prompt"], max_new_tokens=x["max_tokens"]) for x in bodies]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots(server, stalled, stream):
    with contextlib.closing(server.send("/v1/completions", SHORT | {"n": 2, "stream": stream})):
        server.wait_for(2)
    server.wait_for(0)
    stalled.clear()
    assert server.call("/v1/completions", SHORT)[0] == 200


def test_a_client_that_leaves_in_the_middle_of_a_stream_frees_its_slot(server, monkeypatch):
    step, steps = Engine.step, iter([1, 2, 3])
    monkeypatch.setattr(Engine, "step", lambda *x: step(*x) if next(steps, 0) else idle())
    with server.client.completions.create(model="llama-3", stream=True, **SHORT) as stream:
        assert next(stream).choices[0].finish_reason is None
        server.wait_for(1)
    server.wait_for(0)


def test_sequences_wait_while_their_caches_would_not_fit(server, monkeypatch):
    expected, counts, step = server.call("/v1/completions", SHORT)[1], set(), Engine.step

    def counted(*arguments):
        counts.add(server.call("/health")[1]["running"])
        return step(*arguments)

    monkeypatch.setattr(Engine, "step", counted)
    monkeypatch.setattr("transformer_jax.serving.scheduler.CACHE_HEADROOM", 0)
    _, reply = server.call("/v1/completions", SHORT | {"n": 3})
    assert [x["text"] for x in reply["choices"]] == [expected["choices"][0]["text"]] * 3
    assert counts == {1}


def test_a_full_queue_refuses_until_there_is_space(serving, llama, stalled):
    with serving(llama, Limits(requests=1)) as server:
        with contextlib.closing(server.send("/v1/completions", SHORT)):
            server.wait_for(1)
            assert server.call("/v1/completions", SHORT)[0] == 429
        server.wait_for(0)
        stalled.clear()
        assert server.call("/v1/completions", SHORT)[0] == 200


def test_a_request_that_never_arrives_is_given_up(serving, llama):
    with serving(llama, Limits(client_seconds=0.05)) as server:
        connection = server.connect()
        connection.request("POST", "/predict", headers={"Content-Length": "10"})
        assert connection.getresponse().status == 408
        connection.close()


def test_a_failed_engine_is_replaced(server, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(Engine, "step", lambda *_: 1 / 0)
        status, reply = server.call("/v1/completions", SHORT)
    assert (status, reply["error"]["type"]) == (500, "server_error")
    assert server.call("/v1/completions", SHORT)[0] == 200


PICTURE_PART = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"[" * 5000, 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ("/v1/completions", {}, 400, "prompt"),
        ("/v1/completions", SHORT | {"n": 10**9}, 400, "128 inputs or choices"),
        ("/v1/completions", SHORT | {"max_tokens": 10**6}, 400, "4096 new tokens"),
        ("/v1/completions", {"prompt": "a" * 2**18}, 413, "262,144 bytes"),
        ("/v1/completions", [b" " * 2**17] * 3, 413, "262,144 bytes"),
        ("/v1/chat/completions", {"messages": [PICTURE_PART]}, 400, "type text"),
        ("/predict", {"inputs": "a", "beams": 9}, 400, "8 beams"),
        ("/predict", {"inputs": "a", "beams": 2, "temperature": 1}, 400, "beams"),
        ("/predict", {"inputs": "a", "banned_tokens": [3]}, 400, "banned_tokens"),
        ("/predict", {"inputs": [{"a": "b"}]}, 400, "Give it as text"),
        ("/predict?beams=2", {"inputs": "a"}, 400, "beams"),
        ("/nothing", {}, 404, "Not Found"),
        ("/predict", None, 405, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, path, body, status, message):
    found, reply = server.call(path, body)
    assert found == status and message in reply["error"]["message"]


def test_the_server_listens_on_loopback(server):
    assert server.address.hostname == "127.0.0.1"


def test_a_port_in_use_is_named(llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"port {port} of 127.0.0.1"):
            serve(llama, port=port)


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UserError, match="extra `serve`"), running(llama):
        pass
