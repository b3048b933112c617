"""Greedy decoding in transformers with random weights: as it comes, and with a compiled cache.

Usage: python generating.py SHAPE_AS_JSON. Prints one JSON object, with the faster of the two.
"""

import functools
import json
import statistics
import sys
from typing import Any

import torch
import transformers
from stopwatch import time_calls


def main(family: str, batch: int, prompt_tokens: int, new_tokens: int, **shape: int) -> None:
    gpu = torch.cuda.is_available()
    settings: dict[str, Any] = {
        "vocab_size": shape["vocabulary"],
        "hidden_size": shape["width"],
        "num_hidden_layers": shape["layers"],
        "num_attention_heads": shape["heads"],
        "max_position_embeddings": shape["context"],
        "bos_token_id": 0,
        "eos_token_id": None,
    }
    if family == "llama":
        settings |= {"num_key_value_heads": shape["kv_heads"]}
        settings |= {"intermediate_size": shape["feed_forward"]}
    config = transformers.AutoConfig.for_model(family, **settings)
    dtype = torch.bfloat16 if gpu and torch.cuda.get_device_capability()[0] >= 8 else torch.float32
    with torch.device("cuda" if gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        prompts = torch.ones(batch, prompt_tokens, dtype=torch.long)

    def generate(cache: str) -> int:
        options = {"max_new_tokens": new_tokens, "cache_implementation": cache, "do_sample": False}
        tokens = model.generate(prompts, attention_mask=prompts, pad_token_id=0, **options)
        return tokens[:, prompt_tokens:].cpu().numel()

    speeds = {}
    for cache in ("dynamic", "static"):  # On a GPU, a static cache is compiled, with CUDA graphs.
        timed = time_calls(functools.partial(generate, cache), 3)
        speeds[cache] = timed["outputs"] / statistics.median(timed["seconds"])
    version = {"transformers": transformers.__version__}
    print(json.dumps({"tokens_per_second": max(speeds.values()), **speeds, **version}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
