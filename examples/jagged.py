"""Sequences of different lengths without padding: one compilation serves all batches."""

import torch
import torch.nn.functional as F
from torch import nn

import tracefuse


class Block(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        projected = (layer(normed) for layer in (self.query, self.key, self.value))
        q, k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in projected)
        return x + F.gelu(self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(-2)))


torch.manual_seed(0)
model = Block()
compiled = tracefuse.jit(model, fullgraph=True)

for lengths in [5, 17, 2], [30, 1], [8, 8, 3, 21, 13]:
    x = torch.nested.nested_tensor([torch.randn(n, 64) for n in lengths], layout=torch.jagged)
    y, expected = compiled(x), model(x)
    assert y.shape == x.shape  # the same ragged size, so eager can combine the two
    torch.testing.assert_close(y.values(), expected.values())
    gradients = [torch.autograd.grad(z.values().square().mean(), model.query.weight) for z in (y, expected)]
    torch.testing.assert_close(*gradients)

assert tracefuse.cache_misses(compiled) == 1
print("three batches of different lengths, one compilation, and eager's results and gradients")
