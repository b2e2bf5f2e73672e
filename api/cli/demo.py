"""`tracefuse demo`: one training step of a small transformer, compiled, checked against eager and timed."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tracefuse.compile import jit, last_traces
from tracefuse.inspect.explaining import explain
from tracefuse.reproduce.compare import listed
from tracefuse.reproduce.trial import Trial

WIDTH, HEADS, LAYERS, VOCABULARY = 128, 4, 2, 8192


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = Norm(), Norm()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH, bias=False), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = Norm(), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        steps, pairs = (torch.arange(n, device=tokens.device) for n in (tokens.shape[1], WIDTH // HEADS // 2))
        angles = steps[:, None] * 10000.0 ** (-pairs / len(pairs))
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def _seconds(step: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def run(device: str) -> int:
    torch.manual_seed(0)
    model = Transformer().to(device)
    compiled = jit(model)
    text = torch.randint(VOCABULARY, (64 if device == "cuda" else 8, 129), device=device)

    def step(module: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        loss = module(text[:, :-1], text[:, 1:])
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    first = _seconds(lambda: step(compiled), device)
    verdict = Trial(model, (text[:, :-1], text[:, 1:]), {}).compare(compiled)
    rounds = [
        (_seconds(lambda: step(model), device), _seconds(lambda: step(compiled), device)) for _ in range(9)
    ]
    eager, fused = map(statistics.median, zip(*rounds))

    report = explain(compiled)
    print("The forward as it runs:", *last_traces(compiled)[-1:], sep="\n\n")
    print(report)
    for kernel in [kernel for kernel in report.kernels if "rsqrt" in kernel.name][1:2]:
        print(f"\nOne of the kernels, a residual sum and a norm:\n\n{kernel.body}")
    matches, found = verdict.kind is None, verdict.error or listed(verdict.differences)
    print("Loss and gradients", "match eager" if matches else f"DO NOT match eager:\n{found}")
    print(f"First step, with compilation: {first:.1f} s")
    print(
        f"Step on {device}: eager {eager * 1e3:.1f} ms, tracefuse {fused * 1e3:.1f} ms, "
        f"speed-up {eager / fused:.2f}x"
    )
    return 0 if matches else 1
