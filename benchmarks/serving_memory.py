"""The memory of a server over many requests: python -m benchmarks.serving_memory [REQUESTS]

32 clients in the server's process call a tiny model. Their requests are whole, streamed, refused or
abandoned, in turn. It fails if the memory grows by over 2% in the second half.

A compiled program stays in memory, so their number is printed too. The sequences are short, so that
the engine has few shapes to compile. Growth without a new program is a leak.
"""

import contextlib
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.extend
import psutil

import transformer_jax as tj
from benchmarks.speed.serving import CLIENTS, post
from transformer_jax.serving.server import running

MODEL = Path(__file__).parent.parent / "tests/pretrained/fixtures/llama-3"
ROUNDS, MAX_GROWTH = 10, 0.02


def send(url: str, number: int) -> None:
    rng = random.Random(number)
    body = {"prompt": "we go"[: rng.randint(1, 5)], "max_tokens": rng.randint(1, 10)}
    body |= {"temperature": rng.random(), "stream": number % 4 == 1}
    if number % 20 == 0:
        with contextlib.suppress(RuntimeError):
            post(url, body | {"echo": True})
    else:
        post(url, body, abandon=number % 20 == 1)


def main(requests: int = 10_000) -> None:
    tj.tune_process()
    sizes, each, began = [], requests // ROUNDS, time.perf_counter()
    with running(tj.load(MODEL)) as url, ThreadPoolExecutor(CLIENTS) as clients:
        for first in range(0, each * ROUNDS, each):
            list(clients.map(send, [url] * each, range(first, first + each)))
            sizes.append(psutil.Process().memory_info().rss / 1e6)
            seconds = time.perf_counter() - began
            programs = len(jax.extend.backend.get_backend().live_executables())
            memory = f"{sizes[-1]:7.1f} MB {programs:4} programs"
            print(f"{first + each:6} requests {memory} {seconds:5.0f} s", flush=True)
    if sizes[-1] > sizes[ROUNDS // 2 - 1] * (1 + MAX_GROWTH):
        sys.exit("The memory has grown.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
