"""Many clients of `serve` at once, against the same requests one at a time."""

import contextlib
import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.peers.stopwatch import time_calls
from benchmarks.speed.bench import Bench, Figures

MODEL, CLIENTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32


def serving(bench: Bench, python: str, ours: bool) -> Figures:
    """Each client has a sentence continued, greedily, by up to 8 to 32 tokens."""
    bodies = [
        {"prompt": text.rstrip("."), "max_tokens": 8 + 7 * number % 25, "temperature": 0}
        for number, text in enumerate(bench.lines("multi30k/val.en")[:CLIENTS])
    ]
    job = {"model": MODEL, "bodies": bodies, "clients": CLIENTS if ours else 1}
    return bench.side("serving", python, True, job)


def post(url: str, path: str, body: dict[str, Any]) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)) as link:
        link.request("POST", path, json.dumps(body))
        response = link.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read())
        return response.read()


def main(job: dict[str, Any]) -> None:
    import transformer_jax as tj
    from transformer_jax.serving.server import running

    tj.tune_process()
    loaded = tj.load(job["model"], {"precision": job["precision"]})
    with running(loaded) as url, ThreadPoolExecutor(job["clients"]) as clients:

        def complete(body: dict[str, Any]) -> str:
            return json.loads(post(url, "/v1/completions", body))["choices"][0]["text"]

        def call() -> list[str]:
            return list(clients.map(complete, job["bodies"]))

        print(json.dumps(time_calls(call, job["repeats"])))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
