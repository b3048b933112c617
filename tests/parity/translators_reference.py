"""transformers' side of test_translators.py. It runs in the peers' environment.

Usage: translators_reference.py JOBS OUT, where JOBS is a JSON list of a function and its arguments.
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

torch.set_grad_enabled(False)

SHAPE = {"d_model": 16, "max_position_embeddings": 128, "init_std": 0.5, "dropout": 0.0}
SHAPE |= {
    f"{side}coder_{key}": n
    for side in ("en", "de")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}


def _byte_pairs(texts, splitter, special, alphabet=()):
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = splitter
    options = {"special_tokens": special, "initial_alphabet": list(alphabet)}
    size = len(special) + len(alphabet) + 70
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    learner.train_from_iterator(texts, trainer)
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def make_tokenizer(place, kind, texts):
    """Writes a tokenizer with the class that a published family has."""
    splitters, special = tokenizers.pre_tokenizers, ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "Qwen2Tokenizer":
        splitter = splitters.ByteLevel(add_prefix_space=False)
        learned = _byte_pairs(texts, splitter, ["<|endoftext|>"], splitter.alphabet())
    else:
        in_bytes = [f"<0x{byte:02X}>" for byte in range(256) if kind != "NllbTokenizer"]
        learned = _byte_pairs(texts, splitters.Metaspace(), special + in_bytes)
    getattr(transformers, kind)(**learned).save_pretrained(place)


def make_model(place, family):
    """Writes random weights beside a tokenizer."""
    torch.manual_seed(0)
    size = len(json.loads(Path(place, "vocab.json").read_text())) if family == "marian" else 400
    if family == "marian":
        ids = {"pad_token_id": size - 1, "decoder_start_token_id": size - 1, "eos_token_id": 0}
        config = transformers.MarianConfig(vocab_size=size, **SHAPE, **ids)
    elif family == "m2m_100":
        config = transformers.M2M100Config(vocab_size=size, **SHAPE)
    else:
        shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = transformers.MT5Config(vocab_size=size, **shape)
    config.save_pretrained(place)
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    if family == "m2m_100" and hasattr(tokenizer, "lang_token_to_id"):  # As the published one has.
        path = Path(place, "tokenizer_config.json")
        codes = {"additional_special_tokens": list(tokenizer.lang_token_to_id)}
        path.write_text(json.dumps(json.loads(path.read_text()) | codes))
        tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    config.vocab_size = len(tokenizer)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(place)


def ids(place, texts):
    """Each text's ids as a source and as a target, and the former decoded again."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    tokenizer.tgt_lang = getattr(tokenizer, "src_lang", None)  # M2M-100 needs one to be set.
    sources = tokenizer(texts, add_special_tokens=False)["input_ids"]
    targets = tokenizer(text_target=texts, add_special_tokens=False)["input_ids"]
    return [sources, targets, [tokenizer.decode(x, skip_special_tokens=True) for x in targets]]


def translations(place, pairs, languages, options):
    """The translation of each source, and the log-probability of each target."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(place, **languages)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(place).eval()
    texts, logprobs = [], []
    for source, target in pairs:
        batch = tokenizer(source, text_target=target, return_tensors="pt")
        logprobs.append(-float(model(**batch).loss) * batch["labels"].numel())
        first = int(batch.pop("labels")[0, 0])
        forced = {"forced_bos_token_id": first} if languages else {}
        output = model.generate(**batch, **forced, **options)[0]
        texts.append(tokenizer.decode(output, skip_special_tokens=True))
    return [texts, logprobs]


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([globals()[name](*rest) for name, *rest in jobs]))
