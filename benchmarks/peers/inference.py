"""One piece of inference by transformers or CTranslate2, with its best threads and batch size.

Usage: python inference.py JOB.json. Prints one JSON object.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stopwatch import time_calls

Job = dict[str, Any]
Run = Callable[[list[str]], list[Any]]
"""Takes texts or the paths of files, and gives their outputs."""


def tokenizer_of(job: Job) -> Any:
    import transformers

    side = "left" if job["head"] == "CausalLM" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def with_transformers(job: Job) -> Iterator[tuple[str, Run]]:
    import torch
    import transformers

    head, name = job["head"], job["model"]
    kind = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    model = kind.from_pretrained(name, dtype=getattr(torch, job["precision"])).eval()
    if head in ("ImageClassification", "SpeechSeq2Seq"):
        processor = transformers.AutoProcessor.from_pretrained(name)
    else:
        processor = tokenizer_of(job)

    def encoded(inputs: list[str]) -> Any:
        if head == "ImageClassification":
            from PIL import Image

            return processor(
                [Image.open(path).convert("RGB") for path in inputs], return_tensors="pt"
            )
        if head == "SpeechSeq2Seq":
            import soundfile

            sounds = [soundfile.read(path)[0] for path in inputs]
            return processor(sounds, sampling_rate=16_000, return_tensors="pt")
        if job.get("decode", {}).get("chat"):
            turns = [[{"role": "user", "content": text}] for text in inputs]
            inputs = processor.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        return processor(inputs, padding=True, truncation=True, return_tensors="pt")

    @torch.inference_mode()
    def outputs(inputs: list[str]) -> list[Any]:
        batch = encoded(inputs)
        if "decode" in job:
            how = {"do_sample": "top_p" in job["decode"], "top_k": None, **job["decode"]}
            how.pop("chat", None)
            found = model.generate(**batch, num_beams=how.pop("beams"), **how)
            skipped = 0 if model.config.is_encoder_decoder else batch.input_ids.shape[1]
            texts = processor.batch_decode(found[:, skipped:], skip_special_tokens=True)
            return [text.strip() for text in texts]
        if head:
            return [model.config.id2label[i] for i in model(**batch).logits.argmax(-1).tolist()]
        sums = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(sums).argmax(-1).tolist()

    def run(inputs: list[str], size: int) -> list[Any]:
        order, found = sorted(range(len(inputs)), key=lambda i: len(inputs[i])), {}
        for first in range(0, len(order), size):
            chosen = order[first : first + size]
            found |= zip(chosen, outputs([inputs[i] for i in chosen]), strict=True)
        return [found[i] for i in range(len(inputs))]

    for size in job.get("batch_sizes", [len(job["texts"])]):
        yield f"batches of {size}", functools.partial(run, size=size)


def with_ctranslate2(job: Job) -> Iterator[tuple[str, Run]]:
    import ctranslate2

    folder, decode = Path(job["scratch"], "ctranslate2", Path(job["model"]).name), job["decode"]
    if "weights" in job:
        from own_translator import Pieces, convert

        tokenizer = Pieces(job["model"])
        folder.exists() or convert(job, tokenizer, folder)
    else:
        tokenizer = tokenizer_of(job)
        folder.exists() or ctranslate2.converters.TransformersConverter(job["model"]).convert(
            str(folder)
        )
    kind = ctranslate2.Generator if job["head"] == "CausalLM" else ctranslate2.Translator
    least, most = decode.get("min_new_tokens", 0), decode["max_new_tokens"]

    def run(texts: list[str], model: Any, size: int) -> list[str]:
        pieces = list(map(tokenizer.convert_ids_to_tokens, tokenizer(texts)["input_ids"]))
        if kind is ctranslate2.Generator:
            how = {"min_length": least, "max_length": most, "include_prompt_in_result": False}
            found = model.generate_batch(pieces, max_batch_size=size, **how)
            return [tokenizer.decode(x.sequences_ids[0]).strip() for x in found]
        how = {"beam_size": decode["beams"], "max_decoding_length": most, "max_batch_size": size}
        found = model.translate_batch(pieces, **how)
        return [tokenizer.convert_tokens_to_string(x.hypotheses[0]).strip() for x in found]

    cores, count = os.cpu_count() or 1, 1 if job.get("one_at_a_time") else len(job["texts"])
    for workers in sorted({1, cores}):
        threads = {"inter_threads": workers, "intra_threads": cores // workers}
        model = kind(str(folder), compute_type=job["precision"], **threads)
        for size in job.get("batch_sizes", [-(-count // workers)]):
            yield (
                f"{workers} worker(s), batches of {size}",
                functools.partial(run, model=model, size=size),
            )


def main(job: Job) -> None:
    texts = job["texts"]
    ways = dict((with_ctranslate2 if job.get("peer") == "ctranslate2" else with_transformers)(job))

    def call(way: str, inputs: list[str]) -> list[Any]:
        if job.get("one_at_a_time"):
            return [ways[way]([text])[0] for text in inputs]
        return ways[way](inputs)

    def trial_seconds(way: str) -> float:
        call(way, texts[:2])
        return time_calls(lambda: call(way, texts[: job.get("trial_inputs")]), 0)["first"]

    best = min(ways, key=trial_seconds) if len(ways) > 1 and job["repeats"] else next(iter(ways))
    print(json.dumps(time_calls(lambda: call(best, texts), job["repeats"]) | {"way": best}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
