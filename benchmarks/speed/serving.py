"""Many clients of `serve` at once, against the same requests one at a time."""

import contextlib
import http.client
import itertools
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
    """Each client has a sentence continued, greedily, by up to 6 to 24 tokens."""
    bodies = [
        {"prompt": text.rstrip("."), "max_tokens": 6 + 7 * number % 19, "temperature": 0}
        for number, text in enumerate(bench.lines("multi30k/val.en")[:CLIENTS])
    ]
    job = {"model": MODEL, "bodies": bodies, "clients": CLIENTS if ours else 1}
    return bench.side("serving", python, True, job)


def post(url: str, body: dict[str, Any], abandon: bool = False) -> bytes:
    """Asks for a completion. With `abandon`, the client leaves once its first text has come."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)) as link:
        link.request(
            "POST", "/v1/completions", json.dumps(body | {"stream": True} if abandon else body)
        )
        with link.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(response.read())
            return b"" if abandon else response.read()


def main(job: dict[str, Any]) -> None:
    import transformer_jax as tj
    from transformer_jax.serving.server import running

    tj.tune_process()
    loaded = tj.load(job["model"], {"precision": job["precision"]})
    with running(loaded) as url, ThreadPoolExecutor(job["clients"]) as clients:
        rounds = itertools.count()

        def call() -> list[str]:
            # Each round's prompts begin with its number, so that no cache has them already.
            number = next(rounds)
            bodies = [x | {"prompt": f"{number}. {x['prompt']}"} for x in job["bodies"]]
            # The first round only compiles. One client meets all its shapes in the first tokens.
            abandon = number == 0 and job["clients"] == 1
            replies = clients.map(lambda body: post(url, body, abandon), bodies)
            return [json.loads(reply)["choices"][0]["text"] for reply in replies if reply]

        print(json.dumps(time_calls(call, job["repeats"])))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
