"""The table of what two gloo processes check, and what the checks share."""

import torch.distributed as dist
from torch import nn

import tracefuse
from tests.support.harness import computed_by_torch

CHECKS = {}


def check(*variants, only=None):
    """Register a check, once for each variant. Every executor runs it, or `only` one."""

    def register(fn):
        for variant in variants or [None]:
            name = fn.__name__ if variant is None else f"{fn.__name__}-{variant}"
            CHECKS[name] = fn, () if variant is None else (variant,), only
        return fn

    return register


def mine(x, dim=0):
    return x.chunk(2, dim)[dist.get_rank()]


def started():
    """How many collectives this rank has begun."""
    return dist.group.WORLD._get_sequence_number_for_group()


def assert_fused(executor, compiled):
    assert tracefuse.explain(compiled).graphs == 1
    left = computed_by_torch(compiled) if executor.fuses else []
    assert not left, left


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(8),
            nn.Linear(8, 16),
            nn.GELU(),
            nn.Linear(16, 8),
        )

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))
