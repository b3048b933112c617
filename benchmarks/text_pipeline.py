"""Text on its way to a model: lines of several sentences, many pairs, and one very long line.

Each corpus is generated, and prepared by one command from an empty cache. To compare with another
version, run this with that version first on PYTHONPATH, from another folder.
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import OURS, machine, measure

PAIRS = 1_700_000
LINE_CHARACTERS = 100_000_000
SENTENCES_A_LINE = 4
CORPORA = {"pairs.tsv": "translation", "line.txt": "language-model", "line.jsonl": "language-model"}


def write(path: Path) -> None:
    """Made-up words with Zipf's frequencies: pairs of twelve a side, or one line of them."""
    chance = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyzäé")
    words = np.array(
        ["".join(chance.choice(letters, n)) for n in chance.integers(2, 9, 20_000)], "O"
    )
    odds = 1 / np.arange(1, len(words) + 1)

    def texts(count: int) -> list[str]:
        return list(map(" ".join, chance.choice(words, (count, 12), p=odds / odds.sum()).tolist()))

    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".tsv":
            for _ in range(PAIRS // 10_000):
                file.writelines(map("{}\t{}\n".format, texts(10_000), texts(10_000)))
            return
        line = " ".join(texts(LINE_CHARACTERS // 50))[:LINE_CHARACTERS]
        is_json = path.suffix == ".jsonl"
        file.write(json.dumps({"text": line}, ensure_ascii=False) if is_json else line)


def prepare(name: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        # In a process of its own: a child's peak memory starts from its parent's.
        measure(sys.executable, "-m", __spec__.name, "write", path)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run = measure(*OURS, "prepare", CORPORA[name], f"data.train={path}", cache=Path(folder))
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return {"cpu_seconds": cpu_seconds, "seconds": run.seconds, "peak_gb": run.peak_gb}


def paragraphs(run: str, source: Path, target: Path) -> dict[str, float]:
    """Both kinds of output are scored against the joined references, so the figures compare."""
    import sacrebleu

    import transformer_jax as tj

    def joined(lines: list[str]) -> list[str]:
        starts = range(0, len(lines), SENTENCES_A_LINE)
        return [" ".join(lines[start : start + SENTENCES_A_LINE]) for start in starts]

    sources, targets = (
        path.read_text("utf-8").removesuffix("\n").split("\n") for path in (source, target)
    )
    translate = tj.load(run)
    outputs = {"singly": joined(translate(sources)), "joined": translate(joined(sources))}
    return {
        name: sacrebleu.corpus_bleu(own, [joined(targets)]).score for name, own in outputs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare").add_argument("corpus", choices=CORPORA)
    commands.add_parser("write").add_argument("path", type=Path)
    bleu = commands.add_parser("paragraphs")
    for name, kind in (("run", str), ("source", Path), ("target", Path)):
        bleu.add_argument(name, type=kind)
    args = parser.parse_args()
    if args.command == "write":
        write(args.path)
        return
    is_bleu = args.command == "paragraphs"
    result = paragraphs(args.run, args.source, args.target) if is_bleu else prepare(args.corpus)
    print(json.dumps(result | {"machine": machine()}, indent=2))


if __name__ == "__main__":
    main()
