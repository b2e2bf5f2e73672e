"""A model with a scan over time, a loop that runs until it settles, and a branch, all in one graph."""

import torch
from torch import nn
from torch._higher_order_ops import scan

import tracefuse


class Model(nn.Module):
    def __init__(self, size: int = 32) -> None:
        super().__init__()
        self.cell, self.refine = nn.GRUCell(size, size), nn.Linear(size, size)

    def forward(self, xs: torch.Tensor) -> torch.Tensor:
        def step(h, x):
            h = self.cell(x, h)
            return h, h.norm(dim=-1)

        last, norms = scan(step, xs.new_zeros(xs.shape[1:]), xs)

        def refine(z, change):
            new = torch.tanh(0.5 * self.refine(z) + last)
            return new, (new - z).detach().abs().max()

        z, _ = torch.while_loop(lambda z, change: change > 1e-3, refine, (last.clone(), xs.new_ones(())))
        return torch.cond(norms.mean() > 2, lambda: z / norms.mean(), lambda: z * 2).square().sum()


def loss_and_gradients(model: nn.Module, xs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    loss = model(xs)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


torch.manual_seed(0)
model = Model()
compiled = tracefuse.jit(model, fullgraph=True, dynamic=True)
batches = [torch.randn(20, 4, 32), torch.randn(7, 4, 32) * 5]
expected = [loss_and_gradients(model, xs) for xs in batches]
torch.testing.assert_close(
    [loss_and_gradients(compiled, xs) for xs in batches], expected, rtol=1e-3, atol=1e-4
)
assert tracefuse.cache_misses(compiled) == 1  # for any length, number of iterations and branch
print(tracefuse.last_traces(compiled)[0])
