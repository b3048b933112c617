"""The work that is timed. A row gives each side's figures, given that side's Python."""

import dataclasses
import functools
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import PEERS, measure, metrics, pairs

Figures = dict[str, Any]
"""`seconds` for each repeat, `peak_gb`, and perhaps `first`, `outputs`, and the work done."""
T5, INTO_GERMAN = "google-t5/t5-small", "translate English to German: "
BLEU = 30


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

    def training(self, python: str, preset: str, settings: dict[str, Any]) -> Figures:
        """The scores are of the whole validation set, by a second command that is not timed."""
        ours, given = (python, "-m", "transformer_jax"), pairs(settings)
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "run")
            run = measure(*ours, "train", preset, "--out", out, *given, cache=Path(folder))
            scores = json.loads(measure(*ours, "evaluate", out, "--json").output)
            rows = metrics(out)
        rate = statistics.median(row["flops_per_second"] for row in rows if "loss" in row)
        work = {"rate": rate, "precision": "float32", "steps": rows[-1]["step"]}
        return {"seconds": [run.seconds], "peak_gb": run.peak_gb, **work, **scores}

    def peer_training(self, python: str, script: str, argument: Path) -> Figures:
        run = measure(python, PEERS / script, argument)
        told = json.loads(run.output)
        return {"seconds": [run.seconds - told["scoring_seconds"]], "peak_gb": run.peak_gb, **told}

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
        return bench.training(python, "shakespeare", {"data.train": text})
    return bench.peer_training(python, "char_gpt.py", text)


def multi30k(bench: Bench, python: str, ours: bool) -> Figures:
    """As `shakespeare`. Both sides decode greedily, and none of the peer's validations count."""
    data = bench.data / "multi30k"
    if ours:
        settings = {"train.epochs": 2, "model.dropout": 0, "train.eval_every": 1000}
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
