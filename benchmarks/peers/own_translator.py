"""Gives CTranslate2 the weights and the tokenizer of a translator that this package has trained.

Its block has RMSNorm before each part, sinusoidal positions, ReLU and no biases.
"""

from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from ctranslate2.specs import TransformerSpec


class Pieces:
    """The few methods of a transformers tokenizer that the peer calls."""

    def __init__(self, run: str) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{run}/tokenizer.json")
        ids = self.tokenizer.get_vocab()
        self.names = sorted(ids, key=ids.get)

    def __call__(self, texts: list[str]) -> dict[str, list[list[int]]]:
        found = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {"input_ids": [encoding.ids for encoding in found]}

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self.names[i] for i in ids]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.tokenizer.decoder.decode(tokens)


def convert(job: dict[str, Any], pieces: Pieces, folder: Path) -> None:
    weights = dict(np.load(job["weights"]))
    spec = TransformerSpec.from_config(job["layers"], job["heads"], rms_norm=True)

    def attention(target: Any, name: str, *groups: str) -> None:
        target.layer_norm.gamma = weights[f"{name}_norm.scale"]
        for linear, group in zip(target.linear, [*groups, "output"], strict=True):
            linear.weight = np.vstack([weights[f"{name}.{part}.kernel"] for part in group.split()])

    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.layer_norm.gamma = weights[f"{side}.norm.scale"]
        stack.position_encodings.encodings = weights["positions"]
        for index, layer in enumerate(stack.layer):
            block = f"{side}.blocks.{index}"
            attention(layer.self_attention, f"{block}.mixer", "query key value")
            if side == "decoder":
                attention(layer.attention, f"{block}.cross_attention", "query", "key value")
            layer.ffn.layer_norm.gamma = weights[f"{block}.feed_forward_norm.scale"]
            layer.ffn.linear_0.weight = weights[f"{block}.feed_forward.up.kernel"]
            layer.ffn.linear_1.weight = weights[f"{block}.feed_forward.down.kernel"]
    for table in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        table.weight = weights["embedding.table"]
    spec.register_source_vocabulary(pieces.names)
    spec.register_target_vocabulary(pieces.names)
    start, end = pieces.convert_ids_to_tokens([job["start"], job["end"]])
    spec.config.bos_token = spec.config.decoder_start_token = start
    spec.config.eos_token, spec.config.unk_token = end, pieces.names[0]
    spec.config.add_source_eos, spec.config.layer_norm_epsilon = True, 1e-5
    spec.validate()
    spec.optimize()
    folder.mkdir(parents=True)
    spec.save(str(folder))
