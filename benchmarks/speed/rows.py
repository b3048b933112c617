"""The work that is timed. A row gives each side's figures, given that side's Python."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import PEERS, measure, metrics

Figures = dict[str, Any]
"""`seconds` for each repeat, `peak_gb`, and perhaps `first`, `outputs`, `flops` or `bytes`."""
T5, INTO_GERMAN = "google-t5/t5-small", "translate English to German: "


@dataclasses.dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    repeats: int

    def lines(self, name: str) -> list[str]:
        return (self.data / name).read_text("utf-8").splitlines()

    def command(self, *words: object) -> Figures:
        """From the second call on."""
        runs = [measure(*words) for _ in range(1 + self.repeats)]
        seconds = [run.seconds for run in runs]
        return {"first": seconds[0], "seconds": seconds[1:], "peak_gb": runs[-1].peak_gb}

    def job(self, job: dict[str, Any]) -> Path:
        whole = {"precision": "float32", "repeats": self.repeats, "scratch": str(self.scratch)}
        (path := self.scratch / "job.json").write_text(json.dumps(whole | job))
        return path

    def inference(self, python: str, ours: bool, job: dict[str, Any]) -> Figures:
        if not ours and job.get("precision") == "int8":  # Converting must not count as memory.
            self.side("inference", python, ours, job | {"repeats": 0, "texts": job["texts"][:1]})
        return self.side("inference", python, ours, job)

    def side(self, name: str, python: str, ours: bool, job: dict[str, Any]) -> Figures:
        script = ("-m", f"benchmarks.speed.{name}") if ours else (PEERS / f"{name}.py",)
        with tempfile.TemporaryDirectory() as empty:
            run = measure(python, *script, self.job(job), cache=Path(empty))
        return json.loads(run.output) | {"peak_gb": run.peak_gb}


def shakespeare(bench: Bench, python: str, ours: bool) -> Figures:
    """One whole command. Ours has empty caches, and the peer's final scoring does not count."""
    text = bench.data / "tinyshakespeare/input.txt"
    if ours:
        with tempfile.TemporaryDirectory() as folder:
            words = "train", "shakespeare", "--out", Path(folder, "run"), f"data.train={text}"
            run = measure(python, "-m", "transformer_jax", *words, cache=Path(folder))
            told = metrics(Path(folder, "run"))[-1]
    else:
        run = measure(python, PEERS / "char_gpt.py", text)
        told = json.loads(run.output)
    seconds = run.seconds - told.get("scoring_seconds", 0)
    return {"seconds": [seconds], "peak_gb": run.peak_gb, "valid_loss": told["valid_loss"]}


def step(bench: Bench, python: str, ours: bool, **shape: Any) -> Figures:
    return bench.side("training", python, ours, {"layers": 6, "dropout": 0.1} | shape)


def gpt2(bench: Bench, python: str, ours: bool, *, batch: int, precision: str) -> Figures:
    job = {"model": "openai-community/gpt2", "head": "CausalLM", "precision": precision}
    decode = {"beams": 1, "min_new_tokens": 64, "max_new_tokens": 64}
    texts = bench.lines("multi30k/val.en")[:batch]
    return bench.inference(python, ours, job | {"decode": decode, "texts": texts})


def t5(bench: Bench, python: str, ours: bool, *, precision: str) -> Figures:
    job = {"model": T5, "head": "Seq2SeqLM", "precision": precision}
    texts = [INTO_GERMAN + line for line in bench.lines("multi30k/val.en")[:16]]
    decode = {"beams": 4, "max_new_tokens": 64}
    return bench.inference(python, ours, job | {"decode": decode, "texts": texts})


def distilbert(bench: Bench, python: str, ours: bool) -> Figures:
    job = {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
    texts = [line.split("\t")[0] for line in bench.lines("sst2/dev.tsv")[1:]]
    return bench.inference(python, ours, job | {"head": "SequenceClassification", "texts": texts})


def first_translation(bench: Bench, python: str, ours: bool) -> Figures:
    text = INTO_GERMAN + "A dog runs."
    if ours:
        return bench.command(python, "-m", "transformer_jax", "predict", T5, "--text", text)
    job = {"model": T5, "head": "Seq2SeqLM", "texts": [text], "repeats": 0}
    job["decode"] = {"beams": 1, "max_new_tokens": 64}
    return bench.command(python, PEERS / "inference.py", bench.job(job))


def usage(bench: Bench, python: str, ours: bool) -> Figures:
    return bench.command(
        python, *(("-m", "transformer_jax", "--help") if ours else ("-c", "import jax"))
    )


@dataclasses.dataclass(frozen=True)
class Row:
    title: str
    peer: str
    run: Callable[[Bench, str, bool], Figures]
    peer_needs_jax: bool = False


ROWS = {"shakespeare": Row("Tiny Shakespeare, whole command", "PyTorch", shakespeare)}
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
for kind, peer in (("float32", "transformers"), ("int8", "CTranslate2")):
    for size in (1, 16):
        work = functools.partial(gpt2, batch=size, precision=kind)
        ROWS[f"gpt2-{size}-{kind}"] = Row(f"GPT-2, batch {size}, {kind}", peer, work)
    ROWS[f"t5-{kind}"] = Row(
        f"T5-small, 4 beams, {kind}", peer, functools.partial(t5, precision=kind)
    )
ROWS["distilbert"] = Row("DistilBERT over SST-2 dev", "transformers", distilbert)
ROWS["start"] = Row("Shell to first translation", "transformers", first_translation)
ROWS["help"] = Row("--help", "import jax", usage, peer_needs_jax=True)
