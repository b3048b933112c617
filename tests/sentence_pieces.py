"""Tiny SentencePiece tokenizers, in the files of the models that are published with one."""

import io
import json

import sentencepiece

ENGLISH = ["the cat sat on a mat.", "we go on, and they stay", "a dog runs in the park!"]
GERMAN = ["die Katze saß auf der Matte.", "wir gehen weiter", "ein Hund läuft über die Straße!"]


def learn(texts, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 3),
        model_writer=model,
        **{"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        | options,
    )
    return model.getvalue()


def processor(path):
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def _write(folder, models, settings, first=None, last=()):
    """With `first`, also a vocab.json whose order is not that of the models."""
    folder.mkdir(exist_ok=True)
    pieces = set()
    for name, model in models.items():
        (folder / name).write_bytes(model)
        read = processor(folder / name)
        pieces |= {read.id_to_piece(n) for n in range(3, len(read))}
    if first:
        vocabulary = {piece: n for n, piece in enumerate([*first, *sorted(pieces), *last])}
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def marian(folder, tags=()):
    models = {"source.spm": learn(ENGLISH), "target.spm": learn(GERMAN)}
    settings = {"source_lang": "en", "target_lang": "de"}
    return _write(folder, models, settings, ["</s>", "<unk>", *tags], ["<pad>"])


def m2m_100(folder):
    models = {"sentencepiece.bpe.model": learn(ENGLISH + GERMAN, model_type="bpe")}
    return _write(folder, models, {"src_lang": None}, ["<s>", "<pad>", "</s>", "<unk>"])


def mt5(folder):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    return _write(folder, {"spiece.model": learn(ENGLISH + GERMAN, **ids)}, {"extra_ids": 0})
