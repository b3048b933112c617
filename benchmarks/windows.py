"""The CPU time to read a prompt of 2,000 tokens, and for each token after it, by attention."""

import json
import time

import numpy as np

import transformer_jax as tj
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.engine import Engine
from transformer_jax.inference.requests import Request
from transformer_jax.inference.state import Method

SHAPE = {"layers": 4, "width": 256, "heads": 4, "kv_heads": 2, "context": 4096}
KINDS = {
    "full": {},
    "window of 4,096": {"attention": "window", "window": 4096},
    "window of 512": {"attention": "window", "window": 512},
}
NEW_TOKENS = 200


def seconds(engine: Engine, new_tokens: int, seed: int) -> float:
    """Each seed gives another prompt, so that no cache is reused."""
    prompt = np.random.default_rng(seed).integers(0, 1000, 2000).tolist()
    began = time.process_time()
    engine.run([Request(prompt, new_tokens, DecodeConfig())])
    return time.process_time() - began


def main() -> None:
    tj.tune_process()
    for name, settings in KINDS.items():
        model = tj.LanguageModel(tj.ModelConfig(**SHAPE, **settings), 1000, rngs=tj.Rngs(0))
        engine = Engine(model, tj.make_mesh(), Method.of(DecodeConfig()))
        seconds(engine, 1 + NEW_TOKENS, 0)  # It compiles.
        prompt, whole = seconds(engine, 1, 1), seconds(engine, 1 + NEW_TOKENS, 2)
        print(
            json.dumps(
                {"attention": name, "prompt": prompt, "token": (whole - prompt) / NEW_TOKENS}
            )
        )


if __name__ == "__main__":
    main()
