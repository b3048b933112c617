"""A training step of GPT-2's shape under `torch.compile`, with fused attention and optimizer.

Usage: python compiled_gpt.py SHAPE_AS_JSON. Prints one JSON object.
"""

import json
import sys
import time

import torch
from gpt_block import Block
from torch import Tensor, nn
from torch.nn import functional


class Model(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary + -vocabulary % 64, width)  # the fast size on a GPU
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.ModuleList(Block(width, heads, True, "tanh") for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x)
        logits = self.norm(x) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def main(batch: int, **shape: int) -> None:
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    narrow = torch.bfloat16 if not gpu or torch.cuda.get_device_capability()[0] >= 8 else torch.half
    model = Model(**shape).to(device)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(device, enabled=narrow == torch.half)
    windows = torch.randint(shape["vocabulary"], (batch, shape["context"] + 1), device=device)
    for steps in (5, 30):  # The first round compiles.
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(device, narrow, enabled=gpu):
                loss = compiled(windows)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        loss.item()  # waits for the device
    result = {
        "tokens_per_second": steps * batch * shape["context"] / (time.perf_counter() - began),
        "device": torch.cuda.get_device_name() if gpu else "cpu",
        "device_peak_gb": torch.cuda.max_memory_allocated() / 1e9 if gpu else None,
        "torch": torch.__version__,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
