"""What masked pre-training gives a small encoder on SST-2, beside the same encoder without it.

The encoder is pre-trained on the training texts without their labels. Both sides then learn from
one labelled row in twenty, with the same tokenizer and passes, each with its default optimizer.
"""

import argparse
import json
import tempfile
from pathlib import Path

import transformer_jax as tj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sst2", type=Path, help="the folder with train.tsv and dev.tsv")
    sst2 = parser.parse_args().sst2
    tj.tune_process()
    header, *rows = (sst2 / "train.tsv").read_text("utf-8").splitlines(keepends=True)

    with tempfile.TemporaryDirectory() as name:
        folder, small = Path(name), {"model.layers": 2, "model.context": 64}
        (folder / "few.tsv").write_text("".join([header, *rows[::20]]), "utf-8")
        texts = {"data.train": sst2 / "train.tsv", "data.columns": header.split("\t")[0]}
        encoder = tj.train("masked-lm", folder / "encoder", small | texts | {"train.epochs": 3})
        starts = {
            "pre-trained": {"model.pretrained": encoder.path},
            "from scratch": small | {"data.tokenizer": encoder.path},
        }
        labelled = {
            "data.train": folder / "few.tsv",
            "data.test": sst2 / "dev.tsv",
            "train.epochs": 5,
        }
        labelled["train.eval_every"] = 25
        accuracies: dict[str, list[float]] = {side: [] for side in starts}
        for side, start in starts.items():
            for seed in range(3):
                settings = start | labelled | {"train.seed": seed}
                run = tj.train("classification", folder / f"{side} {seed}", settings)
                accuracies[side].append(tj.evaluate(run)["accuracy"])
    print(json.dumps({"masked_perplexity": encoder.scores["perplexity"], **accuracies}, indent=2))


if __name__ == "__main__":
    main()
