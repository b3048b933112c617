"""The inference that is timed. Each side goes from texts or files to texts."""

import functools
import json
from typing import Any

import numpy as np

from benchmarks.measure import OURS, PEERS, measure, pairs
from benchmarks.speed.bench import Bench, Figures, Row
from benchmarks.speed.serving import serving

T5, INTO_GERMAN = "google-t5/t5-small", "translate English to German: "
SMOL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "head": "CausalLM"}
SIXTY_FOUR = {"beams": 1, "min_new_tokens": 64, "max_new_tokens": 64}


def articles(bench: Bench) -> list[str]:
    return [json.loads(line)["article"] for line in bench.lines("summarisation/cnndm_250.jsonl")]


def words(text: str, count: int) -> str:
    return " ".join(text.split()[:count])


@functools.cache
def own_translator(bench: Bench) -> dict[str, Any]:
    """The preset `multi30k` after two passes, in a block that CTranslate2 has too."""
    import transformer_jax as tj
    from transformer_jax.models.blueprint import weights_of

    data, run = bench.data / "multi30k", bench.scratch / "translator"
    settings = {"model.positions": "sinusoidal", "model.qk_norm": False, "model.activation": "relu"}
    settings |= {"data.train": f"{data}/train.en,{data}/train.de", "train.epochs": 2}
    settings |= {"data.valid": f"{data}/val.en,{data}/val.de", "model.dropout": 0}
    if not (run / "report.html").exists():
        measure(*OURS, "train", "multi30k", "--out", run, *pairs(settings))
    loaded = tj.load(run)
    model, tokenizer = loaded.config.model, loaded.tokenizer
    positions = tj.sinusoidal_positions(np.arange(model.context), model.width)
    np.savez(bench.scratch / "translator.npz", positions=positions, **weights_of(loaded.model))
    job = {"model": str(run), "weights": str(bench.scratch / "translator.npz"), "head": "Seq2SeqLM"}
    job |= {"layers": [model.layers, model.decoder_layers], "heads": model.heads}
    return job | {"start": tokenizer.start, "end": tokenizer.end, "peer": "ctranslate2"}


def translator(bench: Bench, python: str, ours: bool, *, beams: int, singly: bool) -> Figures:
    job = {"texts": bench.lines("multi30k/val.en")[: 200 if singly else 1000]}
    job["decode"] = {"beams": beams, "max_new_tokens": 64}
    job |= {"one_at_a_time": True} if singly else {"batch_sizes": [16, 32, 64, 128, 256]}
    return bench.inference(python, ours, own_translator(bench) | job)


def t5(bench: Bench, python: str, ours: bool, *, precision: str) -> Figures:
    """The first 128 sentences of news that have 4 to 60 words."""
    sentences = (part + "." for text in articles(bench) for part in text.split(". "))
    texts = [INTO_GERMAN + text for text in sentences if 4 <= len(text.split()) <= 60][:128]
    job = {"model": T5, "head": "Seq2SeqLM", "precision": precision, "peer": "ctranslate2"}
    job |= {"batch_sizes": [16, 32], "trial_inputs": 64, "texts": texts}
    decode = {"beams": 4, "max_new_tokens": 128, "early_stopping": True, "by_sentence": False}
    return bench.inference(python, ours, job | {"decode": decode})


def gpt2(bench: Bench, python: str, ours: bool, *, batch: int, precision: str) -> Figures:
    job = {"model": "openai-community/gpt2", "head": "CausalLM", "precision": precision}
    job |= {"peer": "ctranslate2" if precision == "int8" else "transformers"}
    job |= {"texts": bench.lines("multi30k/val.en")[:batch], "reads_weights": batch == 1}
    plain = {"guess_ahead": False} if ours else {}  # GPT-2 soon repeats itself.
    return bench.inference(python, ours, job | {"decode": SIXTY_FOUR | plain})


def granite(bench: Bench, python: str, ours: bool, *, precision: str) -> Figures:
    """A mixture of experts, whose weights are published in bfloat16."""
    job = {"model": "ibm-granite/granite-3.1-1b-a400m-instruct", "head": "CausalLM"}
    job |= {"precision": precision, "texts": bench.lines("multi30k/val.en")[:1]}
    plain = {"guess_ahead": False} if ours else {}
    return bench.inference(python, ours, job | {"decode": SIXTY_FOUR | {"chat": False} | plain})


def sampling(bench: Bench, python: str, ours: bool) -> Figures:
    job = {"texts": bench.lines("multi30k/val.en")[:8], "decode": SIXTY_FOUR | {"top_p": 0.9}}
    return bench.inference(python, ours, SMOL | job) | {"outputs": None}


def chat_turn(bench: Bench, python: str, ours: bool, *, cold: bool) -> Figures:
    """A whole command that answers a message of about 600 tokens with 64."""
    text, decode = "Summarise this. " + words(articles(bench)[0], 440), SIXTY_FOUR | {"chat": True}
    if not ours:
        job = bench.job(SMOL | {"texts": [text], "decode": decode, "repeats": 0})
        return bench.command(python, PEERS / "inference.py", job)
    settings = pairs({f"decode.{name}": value for name, value in decode.items()})
    command = python, "-m", "transformer_jax", "predict", SMOL["model"], "--text", text, *settings
    return bench.command(*command, cold=cold)


def rewriting(bench: Bench, python: str, ours: bool) -> Figures:
    """The peer is this package without guessing ahead."""
    text = "Repeat this text, with its spelling corrected: " + words(articles(bench)[1], 150)
    decode = {"beams": 1, "chat": True, "max_new_tokens": 192, "guess_ahead": ours}
    return bench.inference(python, True, SMOL | {"texts": [text], "decode": decode})


def bart(bench: Bench, python: str, ours: bool) -> Figures:
    job = {"model": "facebook/bart-large-cnn", "head": "Seq2SeqLM", "decode": {"beams": 4}}
    return bench.inference(
        python, ours, job | {"texts": [words(x, 300) for x in articles(bench)[:2]]}
    )


def whisper(bench: Bench, python: str, ours: bool) -> Figures:
    job = {"model": "openai/whisper-tiny", "head": "SpeechSeq2Seq", "batch_sizes": [2, 8]}
    paths = sorted(map(str, (bench.data / "librispeech_clips").glob("*.flac")))
    return bench.inference(
        python, ours, job | {"texts": paths, "decode": {"beams": 1, "language": "en"}}
    )


def vit(bench: Bench, python: str, ours: bool) -> Figures:
    job = {"model": "google/vit-base-patch16-224", "head": "ImageClassification"}
    paths = sorted(map(str, (bench.data / "imagenet_sample/images").iterdir()))[:16]
    return bench.inference(python, ours, job | {"texts": paths, "batch_sizes": [4, 16]})


def encoder(bench: Bench, python: str, ours: bool, **job: str) -> Figures:
    texts = [line.split("\t")[0] for line in bench.lines("sst2/dev.tsv")[1:]]
    tuning = {"batch_sizes": [16, 32, 64], "trial_inputs": 256}
    return bench.inference(python, ours, job | tuning | {"texts": texts})


def first_translation(bench: Bench, python: str, ours: bool) -> Figures:
    text = INTO_GERMAN + "A dog runs."
    if ours:
        return bench.command(python, "-m", "transformer_jax", "predict", T5, "--text", text)
    job = {"model": T5, "head": "Seq2SeqLM", "texts": [text], "repeats": 0}
    job["decode"] = {"beams": 1, "max_new_tokens": 64}
    return bench.command(python, PEERS / "inference.py", bench.job(job))


def usage(bench: Bench, python: str, ours: bool) -> Figures:
    arguments = ("-m", "transformer_jax", "--help") if ours else ("-c", "import jax")
    return bench.command(python, *arguments)


def _row(title: str, peer: str, function: Any, **arguments: Any) -> Row:
    is_ours = peer in ("ourselves", "import jax")
    return Row(title, peer, functools.partial(function, **arguments), peer_needs_jax=is_ours)


CT2, HF = "CTranslate2", "transformers"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = {
    "translator-beams": _row("Our translator, 4 beams", CT2, translator, beams=4, singly=False),
    "translator-greedy": _row("Our translator, greedy", CT2, translator, beams=1, singly=False),
    "translator-singly": _row(
        "The same, 4 beams, one at a time", CT2, translator, beams=4, singly=True
    ),
    "t5-float32": _row("T5-small, 4 beams, float32", CT2, t5, precision="float32"),
    "t5-int8": _row("T5-small, 4 beams, int8", CT2, t5, precision="int8"),
    "gpt2-1-float32": _row("GPT-2, batch 1, float32", HF, gpt2, batch=1, precision="float32"),
    "gpt2-16-float32": _row("GPT-2, batch 16, float32", HF, gpt2, batch=16, precision="float32"),
    "gpt2-1-int8": _row("GPT-2, batch 1, int8", CT2, gpt2, batch=1, precision="int8"),
    "gpt2-16-int8": _row("GPT-2, batch 16, int8", CT2, gpt2, batch=16, precision="int8"),
    "granite-float32": _row("Granite-MoE, batch 1, float32", HF, granite, precision="float32"),
    "granite-bfloat16": _row("Granite-MoE, batch 1, bfloat16", HF, granite, precision="bfloat16"),
    "sampling": _row("SmolLM2-135M, 8 prompts, top_p=0.9", HF, sampling),
    "chat": _row("A chat turn from the shell", HF, chat_turn, cold=False),
    "chat-cold": _row("The same with empty caches", HF, chat_turn, cold=True),
    "rewriting": _row("Rewriting a passage, guessing ahead", "ourselves", rewriting),
    "serving": _row("32 clients of serve", "ourselves", serving),
    "bart": _row("BART, 2 summaries", HF, bart),
    "whisper": _row("Whisper tiny, 8 clips", HF, whisper),
    "vit": _row("ViT-base, 16 pictures", HF, vit),
    "minilm": _row(
        "MiniLM over SST-2 dev",
        HF,
        encoder,
        model="sentence-transformers/all-MiniLM-L6-v2",
        head="",
    ),
    "distilbert": _row(
        "DistilBERT over SST-2 dev", HF, encoder, model=SST2, head="SequenceClassification"
    ),
    "start": _row("Shell to first translation", HF, first_translation),
    "help": _row("--help", "import jax", usage),
}
