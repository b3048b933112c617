"""Times every task's predictions, in Python and from the shell, on one input and on many.

python -m benchmarks.tasks DATA --runs FOLDER

FOLDER has the runs `ende`, `notes`, `etth1` and `shop`, as the manual trains them. Python goes
first, with an empty cache of compiled programs. The commands then find that cache filled.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import OURS, machine, measure

DISTILBERT = "distilbert/distilbert-base"
ESM = "facebook/esm2_t6_8M_UR50D"


class Case(NamedTuple):
    task: str
    model: object
    inputs: list[str]
    """Lines of text, or paths."""


def cases(data: Path, runs: Path) -> Iterator[Case]:
    def lines(name: str) -> list[str]:
        return list(filter(str.strip, (data / name).read_text("utf-8").splitlines()))

    def files(pattern: str) -> list[str]:
        return sorted(map(str, data.glob(pattern)))

    sentences = lines("multi30k/test_2016_flickr.en")
    news = [json.loads(x)["article"] for x in lines("summarisation/cnndm_250.jsonl")]
    paragraphs = [" ".join(text.split()[:150]) for text in news]
    topics = json.loads((data / "squad_sample/xquad.en.json").read_bytes())["data"]
    passages = [x for topic in topics for x in topic["paragraphs"]][:32]
    questions = [
        " ".join(x["qas"][0]["question"].split()) + "\t" + " ".join(x["context"].split())
        for x in passages
    ]
    proteins = [
        line.split(",")[0].replace(" ", "")[:200]
        for line in lines("protein_ss/CB513_HHblits.csv")[1:33]
    ]
    histories = [line.partition(" ")[2] for line in lines("amazon_beauty/Beauty.txt")[:5000]]
    masked = [f"[MASK] {text.partition(' ')[2]}" for text in sentences[:200]]
    yield Case("translation", runs / "ende", sentences)
    yield Case("language-model", runs / "notes", sentences[:64])
    yield Case("summarisation", "google-t5/t5-small", paragraphs[:8])
    yield Case("classification", f"{DISTILBERT}-uncased-finetuned-sst-2-english", sentences[:400])
    yield Case("tagging", "dslim/bert-base-NER", paragraphs[:16])
    yield Case("question-answering", f"{DISTILBERT}-cased-distilled-squad", questions)
    yield Case("masked-lm", f"{DISTILBERT}-uncased", masked)
    yield Case("embedding", "sentence-transformers/all-MiniLM-L6-v2", sentences)
    yield Case("contacts", ESM, proteins)
    yield Case(
        "image-classification",
        "google/vit-base-patch16-224",
        files("imagenet_sample/images/*")[-16:],
    )
    yield Case("detection", "facebook/detr-resnet-50", files("coco_sample/*.jpg")[:2])
    yield Case("speech-recognition", "openai/whisper-tiny", files("librispeech_clips/*.flac"))
    yield Case("forecasting", runs / "etth1", files("etth1/*.csv") * 8)
    yield Case("recommendation", runs / "shop", histories)


def in_python(model: str, task: str, inputs: list[str]) -> dict[str, Any]:
    import transformer_jax as tj

    tj.tune_process()
    predictor, seconds = tj.load(model, {"task": task}), []
    for given in (inputs[:1], inputs[:1], inputs, inputs):
        began = time.perf_counter()
        predictor.predict(given, **{"seed": len(seconds)} if task == "language-model" else {})
        seconds.append(time.perf_counter() - began)
    return {"seconds": seconds, "takes_files": predictor.task.takes_files}


def row(case: Case, folder: Path) -> list[float]:
    (job := folder / "job.json").write_text(json.dumps([str(case.model), case.task, case.inputs]))
    found = json.loads(measure(sys.executable, "-m", __spec__.name, job, cache=folder).output)
    for inputs in (case.inputs[:1], case.inputs):
        (folder / "lines.txt").write_text("\n".join(inputs) + "\n", "utf-8")
        paths = inputs if found["takes_files"] else [folder / "lines.txt"]
        given = [word for path in paths for word in ("--input", path)]
        command = *OURS, "predict", case.model, "--task", case.task, *given
        found["seconds"].append(measure(*command, cache=folder).seconds)
    return list(found["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--only", nargs="*", help="some of the tasks")
    args = parser.parse_args()
    print(json.dumps(machine()))
    print("| task | one: first call | again | many | first call | again | shell: one | many |")
    for case in cases(args.data, args.runs):
        if not args.only or case.task in args.only:
            with tempfile.TemporaryDirectory() as folder:
                cells = [f"{seconds:.2g}" for seconds in row(case, Path(folder))]
            cells.insert(2, f"{len(case.inputs):,}")
            print(f"| `{case.task}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].endswith("job.json"):
        print(json.dumps(in_python(*json.loads(Path(sys.argv[1]).read_bytes()))))
    else:
        main()
