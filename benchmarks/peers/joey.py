"""JoeyNMT on Multi30k, with a model of the `multi30k` preset's size, until it reaches a BLEU.

Usage: python joey.py JOB.json. Prints one JSON object.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from joeynmt.config import parse_global_args, set_validation_args
from joeynmt.prediction import prepare
from joeynmt.training import TrainManager

Job = dict[str, Any]
PIECES, WIDTH = 4000, 128


def data_settings(data: Path, folder: Path) -> dict[str, Any]:
    """Learns the pieces that both languages share."""
    texts, model = [data / "train.en", data / "train.de"], str(folder / "pieces.model")
    how = {"vocab_size": PIECES, "model_type": "bpe", "character_coverage": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=texts, model_prefix=folder / "pieces", **how)
    pieces = sentencepiece.SentencePieceProcessor(model).id_to_piece(list(range(3, PIECES)))
    (listed := folder / "pieces.txt").write_text("\n".join(pieces), "utf-8")
    side = {"level": "bpe", "voc_file": listed, "tokenizer_cfg": {"model_file": model}}
    splits = {"train": str(data / "train"), "dev": str(data / "val")}
    return {**splits, "src": side | {"lang": "en"}, "trg": side | {"lang": "de"}}


def settings(job: Job, folder: Path) -> dict[str, Any]:
    stack = {"type": "transformer", "hidden_size": WIDTH, "ff_size": 4 * WIDTH, "num_heads": 4}
    stack |= {"embeddings": {"embedding_dim": WIDTH, "scale": True}}
    stack |= {"layer_norm": "pre", "dropout": 0.0}  # So short a run does not overfit.
    training = {
        "optimizer": "adam",
        "adam_betas": [0.9, 0.98],
        "learning_rate": job["rate"],
        "learning_rate_min": 1e-8,
        "scheduling": "warmupinversesquareroot",
        "learning_rate_warmup": 200,
        "clip_grad_norm": 1.0,
        "label_smoothing": 0.1,
        "normalization": "tokens",
        "batch_type": "token",
        "batch_size": 2560,
        "epochs": 20,
        "updates": job.get("steps", 10**6),
        "validation_freq": 200,
        "early_stopping_metric": "bleu",
    }
    return {
        "name": "multi30k",
        "model_dir": folder / "run",
        "use_cuda": False,
        "data": data_settings(Path(job["data"]), folder),
        "training": training,
        "testing": {"batch_size": 64, "max_output_length": 50, "eval_metrics": ["bleu"]},
        "model": {
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": stack | {"num_layers": 3},
            "decoder": stack | {"num_layers": 2},
        },
    }


class Trainer(TrainManager):
    """Stops at the first validation that reaches the goal, and keeps the time that they take."""

    job: Job
    scoring_seconds = 0.0

    def _validate(self, valid_data: Any) -> None:
        if self.stats.steps < self.job["scored_from"]:
            return
        began = time.perf_counter()
        super()._validate(valid_data)
        self.scoring_seconds += time.perf_counter() - began
        self.stats.is_max_update |= self.stats.best_ckpt_score >= self.job["bleu"]


def main(job: Job, folder: Path) -> None:
    torch.set_flush_denormal(True)
    (folder / "run").mkdir()
    args = parse_global_args(settings(job, folder))
    model, train, valid, _ = prepare(args, rank=0, mode="train")
    shared = "model_dir", "device", "n_gpu", "num_workers", "autocast", "seed"
    trainer = Trainer(
        rank=0,
        model=model,
        train_args=args.train,
        dev_args=set_validation_args(args.test),
        **{name: getattr(args, name) for name in shared},
    )
    trainer.job = job
    trainer.train_and_validate(train, valid)
    found = {"bleu": trainer.stats.best_ckpt_score, "steps": trainer.stats.steps}
    print(json.dumps(found | {"scoring_seconds": trainer.scoring_seconds}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(json.loads(Path(sys.argv[1]).read_bytes()), Path(scratch))
