import contextlib
import http.client
import json
import time
from urllib.parse import urlsplit

import openai
import pytest

import transformer_jax as tj
from tests.parity.compare import FIXTURES
from transformer_jax.serving.server import running


class Served:
    """A server on a free port of the loopback interface, and ways to call it."""

    def __init__(self, predictor, url):
        self.predictor, self.address = predictor, urlsplit(url)
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60, http_client=transport
        )

    def connect(self):
        return http.client.HTTPConnection(self.address.hostname, self.address.port, timeout=60)

    def send(self, path, body=None):
        """The open connection, before any response."""
        connection = self.connect()
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content)
        return connection

    def call(self, path, body=None):
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def wait_for(self, sequences):
        deadline = time.monotonic() + 60
        while self.call("/health")[1]["running"] != sequences:
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.fixture(scope="session")
def serving():
    @contextlib.contextmanager
    def serving(predictor, limits=None):
        with running(predictor, limits=limits) as url:
            served = Served(predictor, url)
            with served.client:
                yield served

    return serving


@pytest.fixture(scope="session")
def llama():
    return tj.load(FIXTURES / "llama-3")


@pytest.fixture(scope="module")
def server(serving, llama):
    with serving(llama) as served:
        yield served
