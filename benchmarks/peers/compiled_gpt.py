"""A training step of GPT-2 or Llama under `torch.compile`, with fused attention and optimizer.

It takes the faster of PyTorch's fused attention kernels, and the fewest microbatches that fit.
Usage: python compiled_gpt.py SHAPE_AS_JSON. Prints one JSON object.
"""

import json
import statistics
import sys
from collections.abc import Callable

import torch
from gpt_block import Block
from stopwatch import time_calls
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
NARROW = torch.bfloat16 if not GPU or torch.cuda.get_device_capability()[0] >= 8 else torch.half


class LlamaBlock(nn.Module):
    def __init__(
        self, width: int, heads: int, kv_heads: int, feed_forward: int, context: int
    ) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.sizes = [width, kv_heads * self.head_dim, kv_heads * self.head_dim]
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.project = nn.Linear(width, sum(self.sizes), bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, feed_forward, bias=False) for _ in range(2))
        self.down = nn.Linear(feed_forward, width, bias=False)
        rates = 10_000 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.arange(context)[:, None, None] * rates
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).type_as(x)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(self.norms[0](x)).split(self.sizes, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        heads = (own.transpose(1, 2) for own in (self.rotate(query), self.rotate(key), value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Model(nn.Module):
    def __init__(self, family: str, layers: int, vocabulary: int, **shape: int) -> None:
        super().__init__()
        width, is_llama = shape["width"], family == "llama"
        self.tokens = nn.Embedding(vocabulary + -vocabulary % 128, width)  # the fast size on a GPU
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.output = nn.Parameter(self.tokens.weight.detach().clone()) if is_llama else None
        self.positions = 0 if is_llama else nn.Parameter(torch.zeros(shape["context"], width))
        self.blocks = nn.ModuleList(
            LlamaBlock(**shape) if is_llama else Block(width, shape["heads"], True, "tanh")
            for _ in range(layers)
        )
        self.norm = nn.RMSNorm(width, 1e-5) if is_llama else nn.LayerNorm(width)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x)
        logits = self.norm(x) @ (self.tokens.weight if self.output is None else self.output).T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def seconds_of(call: Callable[[], object], count: int) -> float:
    def repeated() -> None:
        for _ in range(count):
            call()
        if GPU:
            torch.cuda.synchronize()

    return statistics.median(time_calls(repeated, 3)["seconds"]) / count


def fastest_attention(heads: int, kv_heads: int, width: int, context: int) -> SDPBackend:
    if not GPU or torch.half == NARROW:
        return SDPBackend.EFFICIENT_ATTENTION if GPU else SDPBackend.FLASH_ATTENTION
    shapes = ((8, count, context, width // heads) for count in (heads, kv_heads, kv_heads))
    inputs = [
        torch.randn(shape, dtype=NARROW, device=DEVICE, requires_grad=True) for shape in shapes
    ]

    def attend() -> None:
        output = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        torch.autograd.grad(output, inputs, output)

    times = {}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            times[backend] = seconds_of(attend, 20)
    return min(times, key=times.get)


def main(batch: int, **shape: int) -> None:
    with torch.device(DEVICE):
        model = Model(**shape)
    compiled = torch.compile(model, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=torch.half == NARROW)
    windows = torch.randint(shape["vocabulary"], (batch, shape["context"] + 1), device=DEVICE)
    backend = fastest_attention(
        *(shape[name] for name in ("heads", "kv_heads", "width", "context"))
    )
    microbatches, seconds = 1, None

    def step() -> None:
        optimizer.zero_grad()
        for rows in windows.chunk(microbatches):
            with torch.autocast(DEVICE, NARROW, enabled=GPU), sdpa_kernel(backend):
                loss = compiled(rows)
            scaler.scale(loss / microbatches).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    while seconds is None:
        try:
            seconds = seconds_of(step, 3 if shape["family"] == "llama" else 15)
        except torch.OutOfMemoryError:
            if (microbatches := 2 * microbatches) > batch:
                raise
    result = {"tokens_per_second": batch * shape["context"] / seconds, "accumulate": microbatches}
    print(json.dumps(result | {"attention": backend.name, "torch": torch.__version__}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
