"""The memory of one training step at 16,384 tokens of context, against one at 8,192.

`step_gb` is what XLA allocates for the step. `peak_gb` is the whole process, which runs the step.
"""

import json
import sys

from benchmarks.measure import machine, measure


def step_bytes(context: int) -> int:
    import jax

    import transformer_jax as tj

    settings = {"data.train": "synthetic", "data.vocabulary": 8000, "model.layers": 2}
    experiment = tj.prepare("language-model", settings | {"model.context": context})
    trainer, batch = experiment.trainer(tj.make_mesh()), next(experiment.batches())
    step = trainer.train_step.lower(trainer.abstract_state, batch).compile()
    jax.block_until_ready(step(trainer.initial_state(), batch))
    memory = step.memory_analysis()
    return int(memory.temp_size_in_bytes + memory.argument_size_in_bytes)


def main() -> None:
    if len(sys.argv) > 1:
        print(step_bytes(int(sys.argv[1])))
        return
    runs = {n: measure(sys.executable, "-m", __spec__.name, n) for n in (8192, 16_384)}
    sizes = {n: {"step_gb": int(r.output) / 1e9, "peak_gb": r.peak_gb} for n, r in runs.items()}
    ratios = {key: sizes[16_384][key] / sizes[8192][key] for key in sizes[8192]}
    print(json.dumps({**sizes, "ratio": ratios, "machine": machine()}, indent=2))


if __name__ == "__main__":
    main()
