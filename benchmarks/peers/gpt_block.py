"""GPT-2's block in PyTorch, with one product for queries, keys and values, and fused attention."""

from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, bias: bool, approximate: str, dropout: float = 0
    ) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width, bias=bias)
        self.project = nn.Linear(width, 3 * width, bias=bias)
        self.merge = nn.Linear(width, width, bias=bias)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width, bias=bias),
            nn.Linear(width, 4 * width, bias=bias),
            nn.GELU(approximate),
            nn.Linear(4 * width, width, bias=bias),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(self.norm(x)).split(x.shape[-1], dim=-1)
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.merge(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))
