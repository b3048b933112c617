"""A preset's training step on full rows, compiled and ready to be timed."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import transformer_jax as tj
from transformer_jax import planning, process
from transformer_jax.fitting import make_trainer


class Step:
    def __init__(self, preset: str, settings: Mapping[str, Any]) -> None:
        process.keep_memory()
        config = tj.load_config(preset, settings)
        compute = config.how_to_compute(training=True)
        sketched, shapes = planning.sketch(config, 1, compute)
        self.trainer = make_trainer(config, sketched.task, 100, tj.make_mesh(), compute)
        self.batch = {name: jax.device_put(np.ones(x.shape, x.dtype)) for name, x in shapes.items()}
        chance, vocabulary = np.random.default_rng(0), sketched.task.work(shapes).outputs
        for name in shapes.keys() & {"source", "inputs", "targets"}:
            self.batch[name] += chance.integers(vocabulary - 1, size=shapes[name].shape)
        self.state = self.trainer.initial_state()
        self.flops = len(self.batch["inputs"]) * sketched.task.work(shapes).flops()
        self.precision = compute.dtype.__name__

    def __call__(self) -> None:
        """The first call compiles."""
        self.state, _ = jax.block_until_ready(self.trainer.step(self.state, self.batch))

    def bytes(self) -> int:
        """The memory that XLA gives the step."""
        memory = self.trainer.step.lower(self.state, self.batch).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes
