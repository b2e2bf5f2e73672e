"""Trains one model in three distributed ways, and compares each with a single eager process.

    torchrun --nproc-per-node 2 examples/distributed.py

It uses gloo on the CPU. On GPUs, use "nccl" and move the model and the data to the rank's device.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import tracefuse

WIDTH, HIDDEN, ROWS, STEPS = 16, 48, 24, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def data_parallel(model, mesh):
    return DistributedDataParallel(tracefuse.jit(model, fullgraph=True))


def sharded(model, mesh):
    for i, block in enumerate(model):
        model[i] = fully_shard(tracefuse.jit(block, fullgraph=True), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    """Each rank has a share of each weight, as a DTensor, and between the blocks its own rows."""
    plan = {
        "norm": SequenceParallel(sequence_dim=0),
        "up": ColwiseParallel(input_layouts=Shard(0)),
        "down": RowwiseParallel(output_layouts=Shard(0)),
    }
    for block in model:
        parallelize_module(block, mesh, plan)
    return tracefuse.jit(model, fullgraph=True)  # one graph, with its collectives


def train(model, batches, lr=0.1, compile_step=True):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=lr), []
    step = tracefuse.jit(optimizer.step, fullgraph=True) if compile_step else optimizer.step
    for x in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x.sin())
        loss.backward()
        step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, batches = nn.Sequential(Block(), Block()), torch.randn(STEPS, ROWS, WIDTH)
    want, ranks, gaps = train(copy.deepcopy(model), batches, compile_step=False), dist.get_world_size(), []
    mesh, mine = init_device_mesh("cpu", (ranks,)), batches.chunk(ranks, dim=1)[dist.get_rank()]
    # DDP and FSDP2 average the ranks' gradients. Tensor parallelism adds them up.
    ways = [
        ("DDP", data_parallel, 0.1),
        ("FSDP2", sharded, 0.1),
        ("tensor parallel", tensor_parallel, 0.1 / ranks),
    ]
    for name, distribute, lr in ways:
        losses = train(distribute(copy.deepcopy(model), mesh), mine, lr) / ranks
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
