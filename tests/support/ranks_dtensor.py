"""The checks of `ranks.py` for DTensor. Each compares with eager on two ranks, and most with one process."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils._pytree import tree_map_only

import tracefuse
from tests.support.harness import assert_same
from tests.support.rank_checks import Block, assert_fused, check, mine, started

VOCABULARY, WIDTH = 11, 8


def line():
    return init_device_mesh("cpu", (2,))


def local(tree):
    """Each DTensor as its placements and this rank's share."""
    return tree_map_only(DTensor, lambda x: (str(x.placements), x.shape, x.to_local().detach() + 0), tree)


def whole(tree):
    return tree_map_only(DTensor, lambda x: x.full_tensor() + 0, tree)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.attention, self.block, self.head = Attention(), Block(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        logits = self.head(self.block(x + self.attention(self.norm(x))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def plan(name):
    between = Shard(1) if name.startswith("sequence") else Replicate()
    is_local = name != "sequence-dtensors"
    styles = {
        "embed": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=between, use_local_output=is_local
        ),
        **{f"attention.{layer}": ColwiseParallel() for layer in "qkv"},
        "attention.out": RowwiseParallel(output_layouts=between, use_local_output=is_local),
        "block.up": ColwiseParallel(input_layouts=between, use_local_output=is_local),
        "block.down": RowwiseParallel(output_layouts=between, use_local_output=is_local),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if name.startswith("sequence"):
        styles |= {"norm": SequenceParallel(), "block.norm": SequenceParallel()}
        styles["attention"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
    if name == "loss":
        styles["head"] = ColwiseParallel(use_local_output=False)
    return styles


@check("sequence")
@check("loss", only="cpu")
@check("tensor", "sequence-dtensors", only="torch")
def parallelized(executor, name):
    def train(model):
        results, before = [], started()
        for tokens in batches:
            with loss_parallel() if name == "loss" else contextlib.nullcontext():
                (loss := model(tokens)).backward()
            results.append(loss.detach())
        return results, [p.grad for p in model.parameters()], started() - before

    single, batches = Transformer(), [torch.randint(VOCABULARY, (3, 6)) for _ in range(2)]
    eager, model = (parallelize_module(copy.deepcopy(single), line(), plan(name)) for _ in range(2))
    got = train(compiled := executor.jit(model))
    assert_same(local(got), local(train(eager)))
    assert_same(whole(got[:2]), train(single)[:2])
    assert_fused(executor, compiled)
    assert tracefuse.cache_misses(compiled) == 1


@check(only="cpu")
def parallelized_with_generic_sizes(executor):
    single, styles = Block(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    compiled = executor.jit(parallelize_module(copy.deepcopy(single), line(), styles))
    for rows in (3, 5, 6, 9):
        x, results = torch.randn(rows, WIDTH, requires_grad=True), []
        for model in (compiled, single):
            y = model(x)
            results.append((y + 0, torch.autograd.grad(y.sin().sum(), (x, *model.parameters()))))
        assert_same(whole(results[0]), results[1])
    assert tracefuse.cache_misses(compiled) == 2


@check(only="torch")
def a_whole_parallel_step(executor):
    def train(model, jit):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @jit
        def step(tokens):
            optimizer.zero_grad()
            (loss := model(tokens)).backward()
            optimizer.step()
            return loss

        return [step(tokens).detach() for tokens in batches], [*model.parameters()]

    single, batches = Transformer(), [torch.randint(VOCABULARY, (3, 6)) for _ in range(3)]
    got = train(parallelize_module(copy.deepcopy(single), line(), plan("sequence")), executor.jit)
    assert_same(whole(got), train(single, lambda f: f))


OPTIMIZERS = {
    "adamw": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-3, foreach=False),
    "foreach": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-3, foreach=True),
    "fused": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-3, fused=True),
    "sgd": lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9, weight_decay=0.01),
}


@check("foreach", only="cpu")
@check("adamw", "fused", "sgd", only="torch")
def an_optimizer_on_shards(executor, name):
    def train(model, jit, share):
        optimizer, norms = OPTIMIZERS[name](model.parameters()), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @jit
        def step():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=name == "foreach")
            optimizer.step()
            optimizer.zero_grad()
            return norm

        for x in batches:
            model(share(x)).square().mean().backward()
            norms.append(step())
            schedule.step()
        return step, (norms, [*model.parameters()])

    single, batches = nn.Sequential(Block(), nn.Linear(WIDTH, 3), nn.Linear(3, 1)), torch.randn(6, 8, WIDTH)
    eager, model = (fully_shard(copy.deepcopy(single), mesh=line()) for _ in range(2))
    step, got = train(model, executor.jit, mine)
    assert_same(local(got), local(train(eager, lambda f: f, mine)[1]))
    assert_same(whole(got), train(single, lambda f: f, lambda x: x)[1])
    if model[2].weight.to_local().numel():  # the other rank's shard is empty, which is left to torch
        assert_fused(executor, step)
    assert tracefuse.cache_misses(step) <= 3  # without state, with it, and for any learning rate


@check(only="torch")
def dtensors_as_arguments_and_results(executor):
    def f(x, w):
        return (x.sin() @ w).tanh(), (x * x).sum(0)

    compiled, mesh = executor.jit(f), line()
    cases = [(Shard(0), Replicate()), (Shard(1), Shard(0)), (Replicate(), Shard(1))]
    for count, placements in enumerate(cases, 1):
        for _ in range(2):
            data, results = (torch.randn(5, 4), torch.randn(4, 6)), []
            for fn in (compiled, f):
                args = [distribute_tensor(x, mesh, [p]).requires_grad_() for x, p in zip(data, placements)]
                y, z = fn(*args)
                (y.square().sum() + z.sum().redistribute(placements=[Replicate()])).full_tensor().backward()
                results.append((local((y, z)), whole([x.grad for x in args])))
            assert_same(*results)
        assert tracefuse.cache_misses(compiled) == count


@check(only="torch")
def an_embedding_that_is_not_reduced(executor):
    """Its placement holds a mask, which DTensor shares between calls."""
    mesh, table, tokens = line(), torch.randn(10, 4), torch.randint(10, (5,))
    given = distribute_tensor(tokens, mesh, [Replicate()]), distribute_tensor(table, mesh, [Shard(0)])
    embed, reduce = (
        executor.jit(fn, fullgraph=False) for fn in (lambda t, w: F.embedding(t, w), DTensor.full_tensor)
    )
    with pytest.warns(tracefuse.TracefuseWarning, match="has not been reduced") as caught:
        for _ in range(2):
            assert_same(reduce(embed(*given)) + 0, table[tokens])
    assert len(caught) == 2


@check(only="torch")
def tensor_parallel_inside_fsdp(executor):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    block, x, results = Block(), torch.randn(4, WIDTH), []
    for jit in (executor.jit, lambda model: model):
        styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        model = fully_shard(
            jit(parallelize_module(copy.deepcopy(block), mesh["tensor"], styles)), mesh=mesh["data"]
        )
        for _ in range(2):
            model(x).sin().sum().backward()
        results.append(local([p.grad for p in model.parameters()]))
    assert_same(*results)


@check(only="torch")
def a_plain_argument_is_sharded(executor):
    def f(x):
        return DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(0)]).sin().to_local()

    compiled, mesh = executor.jit(f), line()
    for x in torch.randn(3, 5, 4, requires_grad=True):  # each at another offset
        assert_same(*((y := fn(x), torch.autograd.grad(y.sum(), x)[0] + 0) for fn in (compiled, f)))
    assert tracefuse.cache_misses(compiled) == 1


@check(only="torch")
def a_gradient_with_other_placements(executor):
    mesh, f = line(), lambda x: x.exp() * 2
    compiled, x = executor.jit(f), distribute_tensor(torch.randn(4, 6), mesh, [Shard(0)]).requires_grad_()
    for placement in (Shard(0), Shard(1), Replicate(), Partial()):
        g = distribute_tensor(torch.randn(4, 6), mesh, [placement])
        assert_same(*(whole(torch.autograd.grad(fn(x), x, g)) for fn in (compiled, f)))
