"""A training step of the preset `gpt2-124m` or `transformer-base` in PyTorch, at a given size.

It is timed eagerly and under `torch.compile`, and also in bfloat16 where the CPU has instructions
for it. The fastest counts. Usage: python training.py JOB.json. Prints one JSON object.
"""

import functools
import itertools
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from gpt_block import Block
from stopwatch import time_calls
from torch import Tensor, nn
from torch.nn import functional

Job = dict[str, Any]


class LanguageModel(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        width, shape = job["width"], (job["width"], job["heads"], True, "tanh", job["dropout"])
        self.tokens = nn.Embedding(job["vocabulary"], width)
        self.positions = nn.Parameter(torch.zeros(job["context"], width))
        blocks = (Block(*shape) for _ in range(job["layers"]))
        self.body = nn.Sequential(nn.Dropout(job["dropout"]), *blocks, nn.LayerNorm(width))

    def forward(self, source: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.body(self.tokens(inputs) + self.positions) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.merge = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.project = nn.Linear(width, 2 * width, bias=False)

    def forward(self, x: Tensor, read: Tensor, causal: bool) -> Tensor:
        parts = self.query(x), *self.project(read).chunk(2, dim=-1)
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=causal)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class PostNormBlock(nn.Module):
    """PyTorch's own layers also drop attention weights and hidden units, which would cost more."""

    def __init__(self, job: Job, cross: bool) -> None:
        super().__init__()
        width, self.dropout = job["width"], nn.Dropout(job["dropout"])
        self.attentions = nn.ModuleList(Attention(width, job["heads"]) for _ in range(1 + cross))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + cross))
        wide = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(*wide)

    def forward(self, x: Tensor, encoded: Tensor | None = None) -> Tensor:
        x = self.norms[0](x + self.dropout(self.attentions[0](x, x, encoded is not None)))
        if encoded is not None:
            x = self.norms[1](x + self.dropout(self.attentions[1](x, encoded, False)))
        return self.norms[-1](x + self.dropout(self.feed_forward(x)))


class Translator(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        width, layers = job["width"], range(job["layers"])
        self.tokens, self.scale = nn.Embedding(job["vocabulary"], width), width**0.5
        angles = torch.arange(job["context"])[:, None] / 1e4 ** (torch.arange(0, width, 2) / width)
        self.positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        self.dropout = nn.Dropout(job["dropout"])
        self.encoder = nn.Sequential(*(PostNormBlock(job, False) for _ in layers))
        self.decoder = nn.ModuleList(PostNormBlock(job, True) for _ in layers)

    def forward(self, source: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        encoded, x = (
            self.dropout(self.tokens(ids) * self.scale + self.positions) for ids in (source, inputs)
        )
        encoded = self.encoder(encoded)
        for block in self.decoder:
            x = block(x, encoded)
        logits = x.flatten(0, 1) @ self.tokens.weight.T
        return functional.cross_entropy(logits, targets.flatten(), label_smoothing=0.1)


def main(job: Job) -> None:
    translates = job["preset"] == "transformer-base"
    model = (Translator if translates else LanguageModel)(job)
    nn.init.normal_(model.tokens.weight, std=job["width"] ** -0.5)
    decay = 0 if translates else 0.1
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=decay, fused=True)
    batch = torch.randint(job["vocabulary"], (3, job["batch"], job["context"]))

    def step(forward: Any, precision: str) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward(*batch)
        loss.backward()
        if not translates:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    precisions = ["float32", *["bfloat16"] * torch.cpu._is_avx512_bf16_supported()]
    ways = {"eager": model, "torch.compile": torch.compile(model)}
    found = [
        time_calls(functools.partial(step, ways[way], precision), job["repeats"])
        | {"way": way, "precision": precision}
        for way, precision in itertools.product(ways, precisions)
    ]
    medians = {f"{x['way']}, {x['precision']}": statistics.median(x["seconds"]) for x in found}
    best = min(found, key=lambda own: statistics.median(own["seconds"]))
    print(json.dumps(best | {"ways": medians}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
