"""A preset's training step on full rows of random tokens, ready to be timed."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import transformer_jax as tj
from transformer_jax.hardware import devices
from transformer_jax.runs.fitting import Fitter
from transformer_jax.tasks.base import find_task


class Step:
    def __init__(
        self, preset: str, settings: Mapping[str, Any], document_tokens: int | None = None
    ) -> None:
        """Rows are packed with documents of a mean length, or else each holds one."""
        tj.tune_process()
        config, random = tj.load_config(preset, settings), np.random.default_rng(0)
        task, shapes = find_task(config.task).sketch(config, config.train.batch)
        (rows, length), vocabulary = shapes["inputs"].shape, task.vocabulary
        batch = {"weights": np.ones((rows, length), np.float32)}
        for name in shapes.keys() & {"source", "inputs", "targets"}:
            batch[name] = random.integers(1, vocabulary, (rows, length), np.int32)
        if document_tokens or "source" in shapes:
            begins = random.random((rows, length)) < 1 / (document_tokens or np.inf)
            segments = 1 + np.cumsum(begins, axis=1, dtype=np.int32)
            batch |= dict.fromkeys(shapes.keys() & {"segments", "source_segments"}, segments)
            if "segment_lengths" in shapes:
                most = max(segments.max(), shapes["segment_lengths"].shape[1])
                lengths = [np.bincount(row - 1, minlength=most) for row in segments]
                batch["segment_lengths"] = np.array(lengths, np.int32)

        work, compute = task.work(batch), config.how_to_compute(training=True)
        fitter = Fitter(config, task, compute, work, rows, 1, devices.running_memory())
        self.fit = fitter.best()
        self.trainer = fitter.trainer(self.fit, 100, tj.make_mesh(devices=jax.devices()[:1]))
        self.batch, self.state = jax.device_put(batch), None
        self.tokens, self.flops = rows * length, rows * work.flops()
        self.precision, self.program = compute.dtype.__name__, None

    def compile(self) -> Any:
        if self.program is None:
            lowered = self.trainer.train_step.lower(self.trainer.abstract_state, self.batch)
            self.program = lowered.compile()
        return self.program

    def __call__(self, steps: int = 1) -> None:
        """The first call compiles."""
        program, self.state = self.compile(), self.state or self.trainer.initial_state()
        for _ in range(steps):
            self.state, result = program(self.state, self.batch)
        assert result.finite  # This waits for the device.

    def bytes(self) -> int:
        """The memory that XLA gives the step."""
        memory = self.compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes
