"""Does attention remove the bottleneck? BLEU by source length on Multi30k."""

from pathlib import Path

import numpy as np
import sacrebleu
from matplotlib.figure import Figure

import transformer_jax as tj
from benchmarks.lab.common import Results, experiment, panels

PRESETS = ("rnn-plain", "rnn-bahdanau", "rnn-luong", "multi30k")
WORDS = {"all": (1, 99), "1-9": (1, 9), "10-12": (10, 12), "13-15": (13, 15), "16+": (16, 99)}
ALIKE = {"precision": "float32", "data.vocabulary": 4000, "train.epochs": 5}
PLAIN = {
    "data.copying": 0,
    "optimizer.weight_decay": 0,
    "train.batch_tokens": 2560,
    "decode.early_stopping": "never",
}
"""The Transformer gets no help from made-up pairs or weight decay."""
ALIGNED = "A man in a red shirt is trying to climb a steep rock."


def measure(data: Path, out: Path) -> Results:
    splits = {"data.train": "train", "data.valid": "val", "data.test": "test_2016_flickr"}
    files = {
        key: [data / f"multi30k/{name}.{language}" for language in ("en", "de")]
        for key, name in splits.items()
    }
    sources, references = (path.read_text("utf-8").splitlines() for path in files["data.test"])
    lengths = np.array([len(source.split()) for source in sources])
    groups = {
        name: np.flatnonzero((a <= lengths) & (lengths <= b)) for name, (a, b) in WORDS.items()
    }
    results: Results = {"sentences": {name: len(own) for name, own in groups.items()}}
    for preset in PRESETS:
        run = tj.train(
            preset, out / preset, files | ALIKE | (PLAIN if preset == "multi30k" else {})
        )
        translate = tj.load(run)
        outputs = translate(sources)
        results[preset] = {
            name: sacrebleu.corpus_bleu(
                [outputs[i] for i in own], [[references[i] for i in own]]
            ).score
            for name, own in groups.items()
        }
        if preset == "rnn-bahdanau":
            translate.attention(ALIGNED).save(out / "alignment.png")
    return results


def draw(results: Results) -> Figure:
    figure, (axes,) = panels(("words in the source", "BLEU"))
    for preset in PRESETS:
        name = "Transformer" if preset == "multi30k" else preset
        axes.plot(list(WORDS)[1:], list(results[preset].values())[1:], marker="o", label=name)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
