"""The PyTorch baseline on tiny Shakespeare, with nanoGPT's published CPU settings.

4 layers, 4 heads, width 128, context 64, batch 12, 2,000 steps, no dropout, no biases, a tied head,
no compilation; AdamW (0.9, 0.99) with decay 0.1 and clipping at 1; 100 steps of warm-up to 1e-3,
then a cosine to 1e-4; 20 batches of each split scored every 250 steps.

Usage: python char_gpt.py input.txt. Prints one JSON object.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
from gpt_block import Block
from torch import Tensor, nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.body = nn.Sequential(
            *(Block(WIDTH, HEADS, False, "none") for _ in range(LAYERS)),
            nn.LayerNorm(WIDTH, bias=False),
        )
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                residual = name.endswith(("merge.weight", "feed_forward.3.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if residual else 1))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss on windows of CONTEXT + 1 characters."""
        logits = self.body(self.tokens(windows[:, :-1]) + self.positions) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def draw(ids: Tensor) -> Tensor:
    return ids[torch.randint(len(ids) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]


def rate(step: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / (WARMUP + 1)
    return 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP)))


def main(path: str) -> None:
    torch.manual_seed(1337)
    text = Path(path).read_text(encoding="utf-8")
    number = {character: i for i, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([number[character] for character in text])
    train, valid = ids.tensor_split([int(0.9 * len(ids))])
    model = Model(len(number))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS):
        if step % 250 == 0:
            with torch.no_grad():
                losses = [sum(model(draw(part)) for _ in range(20)) / 20 for part in (train, valid)]
            print(f"step {step}: train {losses[0]:.3f}, valid {losses[1]:.3f}", file=sys.stderr)
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        model(draw(train)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # Scoring the whole split is not part of the recipe, so its time is reported for subtraction.
    started = time.perf_counter()
    with torch.no_grad():
        parts = valid.unfold(0, CONTEXT + 1, CONTEXT).split(64)
        loss = sum(model(part).item() * len(part) for part in parts) / sum(map(len, parts))
    scoring = time.perf_counter() - started
    print(json.dumps({"valid_loss": loss, "scoring_seconds": scoring, "torch": torch.__version__}))


if __name__ == "__main__":
    main(sys.argv[1])
