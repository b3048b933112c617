"""What transformers gives. It runs in the peers' environment, and never imports our package.

Usage: python reference.py FUNCTION JOB.json OUT. A job holds the function's arguments.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

torch.set_grad_enabled(False)


def load(place):
    config = transformers.AutoConfig.from_pretrained(place)
    kind = getattr(transformers, config.architectures[0])
    # Its default attention would leave Gemma 2's cap on the scores out.
    how = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    if hasattr(config, "num_experts_per_tok") and config.hidden_size % 8:
        how["experts_implementation"] = "eager"  # Its default takes no odd shapes.
    model, report = kind.from_pretrained(
        place, dtype=torch.float32, output_loading_info=True, **how
    )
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
    translates = model.config.is_encoder_decoder and model.can_generate()
    extra = {"decoder_input_ids": batch["input_ids"]} if translates else {}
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
            # An export's own max_new_tokens would win over a search's max_length.
            tokens = model.generate(**prompts, **{"max_new_tokens": None, **options})
            start = 1 if model.config.is_encoder_decoder else prompts["input_ids"].shape[1]
            found |= {f"search{number}.{part + i}": row[start:] for i, row in enumerate(tokens)}
    return {name: x.numpy() for name, x in found.items()}


def exact_outputs(place, text):
    """The ids and logits of one text, computed in float64."""
    model, tokenizer = load(place)
    ids = tokenizer(text, return_tensors="pt").input_ids
    return {"ids": ids.numpy(), "logits": model.double()(ids).logits.numpy()}


def chat_ids(place, conversations):
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    return [tokenizer.apply_chat_template(c, return_dict=False) for c in conversations]


def text_ids(place, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def labels(place, texts):
    return [
        result["label"] for result in transformers.pipeline("text-classification", place)(texts)
    ]


def written(place, inputs, options):
    """The new text for each input, which is a text or a conversation."""
    (model, tokenizer), found = load(place), []
    for given in inputs:
        if isinstance(given, str):
            most = getattr(model.config, "max_position_embeddings", None)
            batch = tokenizer(given, truncation=True, max_length=most, return_tensors="pt")
        else:
            batch = tokenizer.apply_chat_template(
                given, add_generation_prompt=True, return_tensors="pt"
            )
        start = 0 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]
        tokens = model.generate(**batch, **options)[0, start:]
        found.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return found


def converted(place, texts, options):
    """The translations of a model that CTranslate2 has converted."""
    import ctranslate2

    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    folder = ctranslate2.converters.TransformersConverter(place).convert(f"{place}-converted")
    sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
    results = ctranslate2.Translator(folder).translate_batch(sources, **options)
    return [tokenizer.decode(tokenizer.convert_tokens_to_ids(r.hypotheses[0])) for r in results]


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


def contacts(place, sequence):
    model, tokenizer = load(place)
    model.set_attn_implementation("eager")
    batch = tokenizer(sequence, return_tensors="pt")
    return model.predict_contacts(batch["input_ids"], batch["attention_mask"])[0].tolist()


def load_media(place):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(place).architectures[0])
    model, report = kind.from_pretrained(place, output_loading_info=True)
    assert not report["missing_keys"], report
    is_speech = model.config.model_type == "whisper"
    return model.eval(), (
        transformers.AutoFeatureExtractor if is_speech else transformers.AutoImageProcessor
    ).from_pretrained(place)


def media_outputs(place, file, labels=None):
    """The prepared picture or sound, and the model's outputs for it."""
    model, processor = load_media(place)
    if model.config.model_type == "whisper":
        samples, rate = soundfile.read(file)
        sound = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
        ids = torch.arange(1, 6)[None]
        found = {
            "sound": sound.mT,
            "ids": ids,
            "logits": model(sound, decoder_input_ids=ids).logits,
        }
        found["tokens"] = model.generate(sound, max_new_tokens=10)[0]
        return {name: x.numpy() for name, x in found.items()}
    pixels = processor(Image.open(file).convert("RGB"), return_tensors="pt").pixel_values
    targets = labels and [{name: torch.tensor(x) for name, x in labels.items()}]
    result = model(pixels, labels=targets)
    found = {name: result[name] for name in ("logits", "pred_boxes", "loss") if name in result}
    return {name: x.numpy() for name, x in {"pixels": pixels.permute(0, 2, 3, 1), **found}.items()}


def top_classes(place, files):
    return [
        found[0]["label"] for found in transformers.pipeline("image-classification", place)(files)
    ]


def detections(place, files, annotations):
    """Each picture's objects, and the mean loss of the annotated ones, each a batch by itself."""
    # The processor on torchvision rounds a few pixels otherwise, which moves scores by up to 0.01.
    processor = transformers.DetrImageProcessorPil.from_pretrained(place)
    model, found, losses = load_media(place)[0], [], []
    coco = json.loads(Path(annotations).read_text())
    numbers = {image["file_name"]: image["id"] for image in coco["images"]}
    for file in files:
        picture, number = Image.open(file).convert("RGB"), numbers.get(Path(file).name)
        own = [one for one in coco["annotations"] if one["image_id"] == number]
        labelled = {"annotations": {"image_id": number, "annotations": own}} if own else {}
        result = model(**processor(picture, **labelled, return_tensors="pt"))
        losses += [result.loss.item()] if own else []
        (kept,) = processor.post_process_object_detection(result, 0.5, [picture.size[::-1]])
        rows = zip(*(kept[name].tolist() for name in ("scores", "labels", "boxes")), strict=True)
        found.append([[score, model.config.id2label[label], box] for score, label, box in rows])
    return {"objects": found, "loss": sum(losses) / len(losses)}


def transcripts(place, files):
    (model, extractor), tokenizer = (
        load_media(place),
        transformers.AutoTokenizer.from_pretrained(place),
    )
    sound = extractor(
        [soundfile.read(file)[0] for file in files], sampling_rate=16_000, return_tensors="pt"
    )
    return [
        text.strip()
        for text in tokenizer.batch_decode(model.generate(**sound), skip_special_tokens=True)
    ]


if __name__ == "__main__":
    name, job, out = sys.argv[1:]
    result = globals()[name](**json.loads(Path(job).read_text()))
    if name.endswith("outputs"):
        with open(out, "wb") as file:
            np.savez_compressed(file, **result)
    else:
        Path(out).write_text(json.dumps(result))
