"""Tiny files under the names that the manual's commands use."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from PIL import Image

from tests.tiny import ROOT
from transformer_jax.demo.grammar import sentence_pairs


def write(content, *names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def table(*rows, between="\t"):
    return "".join(between.join(map(str, row)) + "\n" for row in rows)


def texts():
    pairs = list(sentence_pairs(300))
    english, german = ("".join(f"{pair[side]}\n" for pair in pairs) for side in range(2))
    write(table(*pairs), "pairs.tsv", "pes.txt")
    for stem in (
        "test",
        "news",
        "mono",
        "multi30k/train",
        "multi30k/val",
        "multi30k/test_2016_flickr",
    ):
        write(english, f"{stem}.en")
        write(german, f"{stem}.de")
    write(german.upper(), "multi30k/train.fr")
    write(english, "notes/a.txt", "other.txt")
    write(gzip.compress(json.dumps({"text": german}).encode()), "corpus/a.jsonl.gz")
    write(pairs[0][0], "text.txt")
    labelled = ((text, len(text) % 2) for text, _ in pairs)
    write(table(("sentence", "label"), *labelled), "sst2/train.tsv", "sst2/dev.tsv")
    topics = (
        (text, " ".join(["any", *(x for x in ("dog", "cat") if x in text)])) for text, _ in pairs
    )
    write(table(("text", "topics"), *topics), "topics.tsv")
    write((ROOT / "docs/headlines.txt").read_bytes(), "docs/headlines.txt")
    Path("docs/figures").mkdir()
    shutil.copy(ROOT / "examples/own_task.py", ".")


def language_model_rows():
    prompts = ["we go", "the cat", "a mat", "on a mat"]
    for name, row in {
        "arc_easy": lambda x: {"query": x, "choices": ["no", "a cat"], "gold": 1},
        "lambada": lambda x: {"context": x, "continuation": "sat"},
        "preferences": lambda x: {"prompt": x, "chosen": "a cat", "rejected": "no"},
        "chats": lambda x: {"messages": [{"role": r, "content": x} for r in ("user", "assistant")]},
    }.items():
        write("".join(json.dumps(row(prompt)) + "\n" for prompt in prompts), f"{name}.jsonl")


def pictures(rng):
    names = [
        "cat.png",
        *(f"{folder}/{n}.png" for folder in ("photos", "pets/a", "pets/b") for n in range(4)),
    ]
    for name in names:
        write(b"", name)
        Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(name)
    coco = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(4)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [2, 4, 8, 8]} for n in range(4)],
        "categories": [{"id": 1, "name": "bird"}],
    }
    write(json.dumps(coco), "birds.json", "other.json")


def recordings(rng):
    names = ["talk.flac", "0.wav", "1.wav", "2.wav"]
    for name in names:
        soundfile.write(name, rng.uniform(-0.3, 0.3, 8000), 16_000)
    write(table(("file", "text"), *((name, "hi") for name in names)), "calls.tsv", "other.tsv")


def proteins(rng):
    chains = ["".join(rng.choice(list("ACDEFGHIKL"), 12)) for _ in range(12)]
    for name, records in {
        "proteins": chains[:1],
        "flip/sequences": chains[2:],
        "flip/sampled": ["CEH" * 4] * 10,
        "flip/mask": ["1" * 12] * 10,
    }.items():
        write("".join(f">{n}\n{letters}\n" for n, letters in enumerate(records)), f"{name}.fasta")
    rows = ("input", "dssp3", "cb513_mask"), (chains[1], "CEH" * 4, "1" * 12)
    write(table(*rows, between=","), "CB513_HHblits.csv")


def tables(rng):
    dates = pd.date_range("2020-01-01", periods=14_400, freq="h")
    series = pd.DataFrame({"date": dates, "sales": rng.normal(size=len(dates))})
    write(series.to_csv(index=False), "sales.csv", "ETTh1.csv")
    events = ((user, (user + time) % 20, time) for user in range(30) for time in range(6))
    write(table(("user", "item", "time"), *events, between=","), "orders.csv")


def write_all():
    """Into the current folder."""
    texts()
    language_model_rows()
    for kind in (pictures, recordings, proteins, tables):
        kind(np.random.default_rng(0))
