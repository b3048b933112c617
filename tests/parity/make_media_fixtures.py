"""Writes the tiny random checkpoints of tests/pretrained/media, with transformers' outputs.

Run it in the peers' environment, as make_fixtures.py is run.
"""

import json
import shutil

import numpy as np
import reference
import soundfile
import tokenizers
import torch
import transformers
from make_fixtures import BART, BERT, FIXTURES, LETTERS, randomise
from PIL import Image

MEDIA = FIXTURES.with_name("media")
CLASSES = {"id2label": dict(enumerate(["red", "green", "blue"]))}
SWIN = {"image_size": 16, "patch_size": 2, "window_size": 4, "embed_dim": 8, "mlp_ratio": 2.0}
SWIN |= {"depths": [2, 2], "num_heads": [2, 4]}
RESNET = {"embedding_size": 2, "hidden_sizes": [8, 16, 32, 64], "depths": [1, 2, 1, 1]}
BOXES = {"class_labels": [2, 0], "boxes": [[0.3, 0.4, 0.2, 0.5], [0.7, 0.6, 0.4, 0.3]]}
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
PIECES = ["Ġ", *LETTERS, *(f"<|{name}|>" for name in SPECIAL)]
ID = {name: PIECES.index(f"<|{name}|>") for name in SPECIAL}
ENDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ID["endoftext"])
ENDS |= {
    "decoder_start_token_id": ID["startoftranscript"],
    "begin_suppress_tokens": [0, ID["endoftext"]],
}
WHISPER = BART | ENDS | {"vocab_size": len(PIECES), "num_mel_bins": 20, "encoder_layers": 1}
WHISPER |= {"max_source_positions": 50, "max_target_positions": 32}


def whisper(folder):
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**WHISPER))
    model.generation_config = transformers.GenerationConfig(
        **ENDS,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ID[code] for code in ("en", "de")},
        task_to_id={name: ID[name] for name in ("translate", "transcribe")},
        forced_decoder_ids=[[1, None], [2, ID["transcribe"]]],
        no_timestamps_token_id=ID["notimestamps"],
        suppress_tokens=[ID[name] for name in SPECIAL[1:]],
    )
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(PIECES)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(PIECES[-len(SPECIAL) :])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return model, transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)


def detr(folder):
    resnet = transformers.ResNetConfig(**RESNET, out_features=["stage4"])
    config = transformers.DetrConfig(**BART, **CLASSES, backbone_config=resnet, num_queries=6)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 66, "longest_edge": 110})
    return transformers.DetrForObjectDetection(config), processor


def vit(folder):
    config = transformers.ViTConfig(**BERT, **CLASSES, image_size=16, patch_size=4)
    return transformers.ViTForImageClassification(config), transformers.ViTImageProcessor(size=16)


def swin(folder):
    model = transformers.SwinForImageClassification(transformers.SwinConfig(**SWIN, **CLASSES))
    return model, transformers.ViTImageProcessor(size=16, resample=3, image_mean=[0.4, 0.5, 0.6])


def main():
    shutil.rmtree(MEDIA, ignore_errors=True)
    chance = np.random.default_rng(0)
    for make in (vit, swin, detr, whisper):
        torch.manual_seed(0)
        folder = MEDIA / make.__name__
        folder.mkdir(parents=True)
        model, processor = make(folder)
        randomise(model, 0.2 if make is detr else 0.4)
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        job = {"file": "input.flac" if make is whisper else "input.png"}
        if make is whisper:
            soundfile.write(
                folder / job["file"], 0.3 * np.sin(np.arange(6000) ** 1.5 / 150), 16_000
            )
        else:
            Image.fromarray(chance.integers(256, size=(9, 13, 3), dtype=np.uint8)).save(
                folder / job["file"]
            )
        job |= {"labels": BOXES} if make is detr else {}
        (folder / "job.json").write_text(json.dumps(job))
        found = reference.media_outputs(folder, **job | {"file": folder / job["file"]})
        np.savez_compressed(folder / "expected.npz", **found)


if __name__ == "__main__":
    main()
