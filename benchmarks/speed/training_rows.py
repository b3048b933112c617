"""The training that is timed."""

import functools
import sys
from typing import Any

from benchmarks.speed.bench import Bench, Figures, Row

BLEU = 30


def shakespeare(bench: Bench, python: str, ours: bool) -> Figures:
    """One whole command. Ours has empty caches, and the peer's final scoring does not count."""
    text = bench.data / "tinyshakespeare/input.txt"
    if ours:
        return bench.training(python, "shakespeare", {"data.train": text})
    return bench.peer_training(python, "char_gpt.py", text)


def multi30k(bench: Bench, python: str, ours: bool) -> Figures:
    """As `shakespeare`. Both sides decode greedily, and none of the peer's validations count."""
    data = bench.data / "multi30k"
    if ours:
        settings = {
            "train.epochs": 2,
            "model.dropout": 0,
            "train.eval_every": 1000,
            "data.copying": 0,
            "train.batch_tokens": 2560,
            "optimizer.weight_decay": 0,
        }
        settings |= {"data.train": f"{data}/train.en,{data}/train.de", "decode.beams": 1}
        settings |= {f"data.{part}": f"{data}/val.en,{data}/val.de" for part in ("valid", "test")}
        figures = bench.training(python, "multi30k", settings)
    else:
        job = {"data": str(data), "bleu": BLEU, "rate": 0.003, "scored_from": 1200}
        figures = bench.peer_training(python, "joey.py", bench.job(job))
    if figures["bleu"] < BLEU:
        sys.exit(f"A run on Multi30k ended at {figures['bleu']:.1f} BLEU, short of {BLEU}.")
    return figures


def step(bench: Bench, python: str, ours: bool, **shape: Any) -> Figures:
    return bench.side("training", python, ours, {"layers": 6, "dropout": 0.1} | shape)


def lora(bench: Bench, python: str, ours: bool) -> Figures:
    job = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "rank": 8, "batch": 4, "context": 128}
    return bench.side("training" if ours else "lora", python, ours, job)


ROWS = {"shakespeare": Row("Tiny Shakespeare, whole command", "PyTorch", shakespeare)}
ROWS["multi30k"] = Row("Multi30k to 30 BLEU, whole command", "JoeyNMT", multi30k)
ROWS["step-lm"] = Row(
    "Training step, language model",
    "PyTorch",
    functools.partial(
        step, preset="gpt2-124m", width=384, heads=6, context=256, batch=8, vocabulary=8000
    ),
)
ROWS["step-base"] = Row(
    "Training step, transformer-base",
    "PyTorch",
    functools.partial(
        step, preset="transformer-base", width=512, heads=8, context=32, batch=32, vocabulary=37000
    ),
)
ROWS["lora"] = Row("LoRA step, SmolLM2-135M", "peft", lora)
