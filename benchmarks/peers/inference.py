"""One piece of inference by transformers or CTranslate2.

Usage: python inference.py JOB.json. Prints one JSON object.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from stopwatch import time_calls

Job = dict[str, Any]


def with_transformers(job: Job, tokenizer: Any) -> Callable[[], list[str]]:
    import torch

    kind = getattr(transformers, f"AutoModelFor{job['head']}")
    model, texts = kind.from_pretrained(job["model"]).eval(), job["texts"]

    def encoded(part: list[str]) -> Any:
        return tokenizer(part, padding=True, return_tensors="pt")

    @torch.inference_mode()
    def classify() -> list[str]:
        lengths = list(map(len, tokenizer(texts).input_ids))
        order, labels = sorted(range(len(texts)), key=lengths.__getitem__), {}
        for first in range(0, len(order), 32):
            chosen = order[first : first + 32]
            best = model(**encoded([texts[i] for i in chosen])).logits.argmax(-1).tolist()
            labels |= zip(chosen, best, strict=True)
        return [model.config.id2label[labels[i]] for i in range(len(texts))]

    @torch.inference_mode()
    def generate() -> list[str]:
        batch = encoded(texts)
        how = {"do_sample": False, "pad_token_id": tokenizer.pad_token_id, **job["decode"]}
        found = model.generate(**batch, num_beams=how.pop("beams"), **how)
        skipped = 0 if model.config.is_encoder_decoder else batch.input_ids.shape[1]
        return tokenizer.batch_decode(found[:, skipped:], skip_special_tokens=True)

    return generate if "decode" in job else classify


def with_ctranslate2(job: Job, tokenizer: Any) -> Callable[[], list[str]]:
    import ctranslate2

    folder, decode = Path(job["scratch"], "ctranslate2", job["model"]), job["decode"]
    if not folder.exists():
        converter = ctranslate2.converters.TransformersConverter(job["model"])
        converter.convert(str(folder), quantization="int8")
    kind = ctranslate2.Generator if job["head"] == "CausalLM" else ctranslate2.Translator
    model = kind(str(folder), compute_type="int8", intra_threads=os.cpu_count())
    least, most = decode.get("min_new_tokens", 0), decode["max_new_tokens"]

    def generate() -> list[str]:
        pieces = list(map(tokenizer.convert_ids_to_tokens, tokenizer(job["texts"]).input_ids))
        if kind is ctranslate2.Generator:
            how = {"min_length": least, "max_length": most, "include_prompt_in_result": False}
            return [
                tokenizer.decode(x.sequences_ids[0]) for x in model.generate_batch(pieces, **how)
            ]
        found = model.translate_batch(pieces, beam_size=decode["beams"], max_decoding_length=most)
        return [tokenizer.convert_tokens_to_string(x.hypotheses[0]) for x in found]

    return generate


def main(job: Job) -> None:
    side = "left" if job["head"] == "CausalLM" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prepare = with_ctranslate2 if job["precision"] == "int8" else with_transformers
    print(json.dumps(time_calls(prepare(job, tokenizer), job["repeats"])))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
