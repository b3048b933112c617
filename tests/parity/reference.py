"""What transformers gives. It runs in the peers' environment, and never imports our package.

Usage: python reference.py FUNCTION JOB.json OUT. A job holds the function's arguments.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

torch.set_grad_enabled(False)


def load(place):
    config = transformers.AutoConfig.from_pretrained(place)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(place, dtype=torch.float32, output_loading_info=True)
    missing = [name for name in report["missing_keys"] if "pooler" not in name]
    assert not missing, missing
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return model.eval(), tokenizer


def outputs(place, texts, seconds=None, searches=()):
    """Ids, logits and generated tokens for one padded batch."""
    model, tokenizer = load(place)
    tokenizer.padding_side = "right"
    batch = tokenizer(texts, seconds, padding=True, return_tensors="pt")
    if getattr(model.config, "type_vocab_size", 0) < 2:
        batch.pop("token_type_ids", None)
    extra = {"decoder_input_ids": batch["input_ids"]} if model.config.is_encoder_decoder else {}
    result = model(**batch, **extra)
    spans = "start_logits" in result
    found = {**batch, "logits": torch.stack(result[:2], -1) if spans else result[0]}
    tokenizer.padding_side = "right" if model.config.is_encoder_decoder else "left"
    for number, options in enumerate(searches):
        # Rules about the prompt's length or its tokens would count padding in transformers.
        alone = not model.config.is_encoder_decoder and len(options) > 2
        for part, group in enumerate([[text] for text in texts] if alone else [texts]):
            prompts = tokenizer(
                group, padding=True, return_tensors="pt", return_token_type_ids=False
            )
            tokens = model.generate(**prompts, **options)
            start = 1 if model.config.is_encoder_decoder else prompts["input_ids"].shape[1]
            found |= {f"search{number}.{part + i}": row[start:] for i, row in enumerate(tokens)}
    return {name: x.numpy() for name, x in found.items()}


def labels(place, texts):
    return [
        result["label"] for result in transformers.pipeline("text-classification", place)(texts)
    ]


def written(place, inputs, options):
    """The new text for each input, which is a text or a conversation."""
    (model, tokenizer), found = load(place), []
    for given in inputs:
        if isinstance(given, str):
            batch = tokenizer(given, truncation=True, return_tensors="pt")
        else:
            batch = tokenizer.apply_chat_template(
                given, add_generation_prompt=True, return_tensors="pt"
            )
        start = 0 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]
        tokens = model.generate(**batch, **options)[0, start:]
        found.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return found


def entities(place, texts):
    tagger = transformers.pipeline("token-classification", place, aggregation_strategy="first")
    return [[[e["entity_group"], e["start"], e["end"]] for e in found] for found in tagger(texts)]


def filled(place, texts):
    filler = transformers.pipeline("fill-mask", place)
    texts = [text.replace("[MASK]", filler.tokenizer.mask_token) for text in texts]
    return [[[c["token_str"].strip(), c["score"]] for c in filler(text)] for text in texts]


def answers(place, pairs):
    """The best span by trying each one. transformers 5 has no pipeline for this task."""
    (model, tokenizer), found = load(place), []
    how = {"truncation": "only_second", "max_length": 384, "stride": 128}
    how |= {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    for question, context in pairs:
        windows, spans = tokenizer(question.strip(), context, **how), []
        for number, (ids, places) in enumerate(
            zip(windows.input_ids, windows.offset_mapping, strict=True)
        ):
            starts, ends = (x[0].tolist() for x in model(torch.tensor([ids]))[:2])
            inside = [i for i, part in enumerate(windows.sequence_ids(number)) if part == 1]
            spans += [
                (starts[i] + ends[j], context[places[i][0] : places[j][1]])
                for i in inside
                for j in range(i, min(i + 30, inside[-1] + 1))
            ]
        found.append(max(spans)[1])
    return found


def vectors(place, texts):
    """The recipe on the model card of all-MiniLM-L6-v2."""
    model, tokenizer = load(place)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    real = batch["attention_mask"][..., None]
    return torch.nn.functional.normalize((model(**batch)[0] * real).sum(1) / real.sum(1)).tolist()


def perplexity(place, path):
    model, tokenizer = load(place)
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), return_tensors="pt").input_ids
    windows = ids.split(model.config.n_positions, dim=1)
    total = sum(model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    return math.exp(total / (ids.shape[1] - len(windows)))


if __name__ == "__main__":
    name, job, out = sys.argv[1:]
    result = globals()[name](**json.loads(Path(job).read_text()))
    if name == "outputs":
        with open(out, "wb") as file:
            np.savez_compressed(file, **result)
    else:
        Path(out).write_text(json.dumps(result))
