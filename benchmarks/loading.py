"""The peak memory of loading a published model, against the size of its weights."""

import json
import sys

from benchmarks.measure import machine, measure

LOAD = """
import sys, jax, transformer_jax as tj
print(sum(x.nbytes for x in jax.tree.leaves(tj.load(sys.argv[1]).model)))
"""
MODELS = [
    "facebook/bart-large-cnn",
    "FacebookAI/xlm-roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def main() -> None:
    results = {}
    for name in sys.argv[1:] or MODELS:
        run = measure(sys.executable, "-c", LOAD, name)
        results[name] = {"weights_gb": int(run.output) / 1e9, "peak_gb": run.peak_gb}
    print(json.dumps(results | {"machine": machine()}, indent=2))


if __name__ == "__main__":
    main()
