"""lm-eval with transformers, on local files. Usage: python harness.py JOB. Prints JSON."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

FORMATS: dict[str, dict[str, Any]] = {
    "multiple-choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
    "last-word": {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": " {{continuation}}",
    },
}


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, dict[str, float]]:
    began, cpu_began = time.perf_counter(), time.process_time()
    result = function(*arguments)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    return result, {"seconds": seconds, "cpu_seconds": cpu_seconds}


def local_task(name: str, path: str | Path, settings: dict[str, Any]) -> Any:
    """A task of lm-eval on the rows of a JSON Lines file. It contacts no hub."""
    import datasets
    from lm_eval.api.task import ConfigurableTask

    rows = datasets.Dataset.from_list(list(map(json.loads, Path(path).read_bytes().splitlines())))
    config = {"task": name, "custom_dataset": lambda **_: {"test": rows}, "test_split": "test"}
    return ConfigurableTask(config=config | {"num_fewshot": 0} | settings)


def main(job: dict[str, Any]) -> None:
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    model = HFLM(job["model"], device="cpu", dtype=job["precision"], batch_size=job["batch"])
    found = {}
    for name, path in job["files"].items():
        settings = FORMATS[job["kinds"][name]] | {"metric_list": [{"metric": "acc"}]}
        tasks = {name: local_task(name, path, settings)}
        results, times = time_call(lambda x: lm_eval.evaluate(model, x, bootstrap_iters=0), tasks)
        samples = results["samples"][name]
        logprobs = [[logprob for logprob, _ in x["filtered_resps"]] for x in samples]
        found[name] = {"logprobs": logprobs, "right": [bool(x["acc"]) for x in samples], **times}
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
