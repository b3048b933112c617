"""What this CPU can do at best in XLA, as `peers/limits.py` finds for other libraries."""

import json

import jax
import jax.numpy as jnp

import transformer_jax as tj
from benchmarks.peers.stopwatch import time_calls

SIDE, TALL = 2048, 2**17


def least_seconds(rows: jax.Array, matrix: jax.Array) -> float:
    product = jax.jit(lambda a, b: jnp.dot(a, b.T, preferred_element_type=jnp.float32))
    return min(time_calls(lambda: product(rows, matrix).block_until_ready(), 8)["seconds"])


def main() -> None:
    tj.tune_process()
    squares = {name: jnp.ones((SIDE, SIDE), name) for name in ("float32", "bfloat16")}
    flops = {name: 2 * SIDE**3 / least_seconds(x, x) for name, x in squares.items()}
    gigabyte = jnp.ones((TALL, SIDE))
    print(
        json.dumps(
            {"flops": flops, "bytes": gigabyte.nbytes / least_seconds(gigabyte[:1], gigabyte)}
        )
    )


if __name__ == "__main__":
    main()
