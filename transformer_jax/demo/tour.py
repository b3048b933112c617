"""Trains a small translator and a language model, and shows their output."""

import itertools
from collections.abc import Iterator
from pydoc_data.topics import topics

from transformer_jax import api
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.utils.storage import Folder

TRAINING_PAIRS, TEST_PAIRS = 10_000, 200
PROMPT = 'The "for" statement'


def run(out: str, steps: int | None = None) -> Iterator[str]:
    """Yields paragraphs to print as they are ready. It never reuses an earlier demo's folder."""
    folders = (Folder(out if n == 1 else f"{out}-{n}") for n in itertools.count(1))
    folder = next(f for f in folders if not (f.fs.exists(f.path) and f.fs.ls(f.path)))
    yield from _translator(folder, steps or 300)
    yield from _language_model(folder, steps or 500)


def _translator(folder: Folder, steps: int) -> Iterator[str]:
    pairs = sentence_pairs(TEST_PAIRS + TRAINING_PAIRS)
    for name, part in (("test.tsv", pairs[:TEST_PAIRS]), ("train.tsv", pairs[TEST_PAIRS:])):
        folder.write(name, "".join(f"{english}\t{german}\n" for english, german in part))
    yield "1. A translator, on synthetic English-German sentences from a small grammar."
    settings = {
        "data": {"train": folder / "train.tsv", "test": folder / "test.tsv"},
        "model": {"layers": 2, "width": 64, "dropout": 0.0},
        "train": {"steps": steps, "batch_tokens": 1024},
    }
    trained = api.train("translation", folder / "translation", settings)
    translate = api.load(trained)
    english, german = zip(*pairs[:4], strict=True)
    for source, output, reference in zip(english, translate(english), german, strict=True):
        yield f"English    {source}\nmodel      {output}\nreference  {reference}"
    scores = translate.evaluate()
    yield (
        f"BLEU {scores['bleu']:.1f} and chrF {scores['chrf']:.1f} on {scores['examples']} unseen "
        f"synthetic sentences. Real text is much harder.\nReport: {trained.report}"
    )


def _language_model(folder: Folder, steps: int) -> Iterator[str]:
    # Topics repeat each other's paragraphs, which would put training text into validation.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    folder.write("python-docs.txt", "\n\n".join(paragraphs))
    yield "2. A language model, on the documentation that ships inside Python."
    settings = {
        "data": {"train": folder / "python-docs.txt"},
        "model": {"layers": 2, "width": 96, "heads": 3, "context": 64},
        "train": {"steps": steps, "batch_tokens": 1024},
    }
    trained = api.train("language-model", folder / "language-model", settings)
    yield PROMPT + api.load(trained)(PROMPT, max_new_tokens=60)
    yield f"Validation perplexity {trained.scores['perplexity']:.1f}.\nReport: {trained.report}"
