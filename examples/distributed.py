"""Trains one model in three distributed ways, and compares each with a single eager process.

    torchrun --nproc-per-node 2 examples/distributed.py

It uses gloo on the CPU. On GPUs, use "nccl" and move the model and the data to the rank's device.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tracefuse

WIDTH, HIDDEN, ROWS, STEPS = 16, 48, 24, 5
# The names that torch 2.13 introduced, or else the earlier ones.
all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)
reduce_scatter = getattr(collectives, "reduce_scatter_single", collectives.reduce_scatter_tensor)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(F.rms_norm(x, (WIDTH,)))))


class ParallelBlock(nn.Module):
    """A column-parallel layer, then a row-parallel one. Between blocks each rank has its own rows."""

    def __init__(self, block):
        super().__init__()
        self.up = nn.Parameter(share(block.up.weight).clone())
        self.bias = nn.Parameter(share(block.up.bias).clone())
        self.down = nn.Parameter(share(block.down.weight, dim=1).clone())

    def forward(self, x):
        rows = all_gather(F.rms_norm(x, (WIDTH,)), 0, dist.group.WORLD)
        partial = F.linear(F.gelu(F.linear(rows, self.up, self.bias)), self.down)
        return x + reduce_scatter(partial, "sum", 0, dist.group.WORLD)


def share(tensor, dim=0):
    return tensor.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]


def data_parallel(model):
    return DistributedDataParallel(tracefuse.jit(model, fullgraph=True))


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for i, block in enumerate(model):
        model[i] = fully_shard(tracefuse.jit(block, fullgraph=True), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model):
    return tracefuse.jit(nn.Sequential(*map(ParallelBlock, model)), fullgraph=True)


def train(model, batches, lr=0.1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=lr), []
    for x in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, batches = nn.Sequential(Block(), Block()), torch.randn(STEPS, ROWS, WIDTH)
    want, ranks, gaps = train(copy.deepcopy(model), batches), dist.get_world_size(), []
    # DDP and FSDP2 average the ranks' gradients. The collectives' own gradients add them up.
    ways = [
        ("DDP", data_parallel, 0.1),
        ("FSDP2", sharded, 0.1),
        ("tensor parallel", tensor_parallel, 0.1 / ranks),
    ]
    for name, distribute, lr in ways:
        losses = train(distribute(copy.deepcopy(model)), share(batches, dim=1), lr) / ranks
        dist.all_reduce(losses)
        gaps.append((losses - want).abs().max().item())
        if dist.get_rank() == 0:
            print(
                f"{name}: loss {losses[0]:.5f} to {losses[-1]:.5f}, largest gap to one process {gaps[-1]:.1e}"
            )
    dist.destroy_process_group()
    return int(not max(gaps) <= 1e-5)


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # After FSDP2, compiled or not, gloo's threads outlive the group and can abort Python's shutdown.
    os._exit(status)
