"""What each of two gloo processes checks. Run with RANK FOLDER EXECUTOR..., it writes the verdicts.

Both ranks draw the same models and data from one seed, so each can work out a single process's result.
"""

import contextlib
import copy
import datetime
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support import ranks_dtensor  # noqa: F401
from tests.support.harness import Executor, assert_same, run
from tests.support.rank_checks import CHECKS, Block, assert_fused, check, mine, started

all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)
reduce_scatter = getattr(collectives, "reduce_scatter_single", collectives.reduce_scatter_tensor)


def train(model, batches, share=lambda x: x, no_sync=contextlib.nullcontext):
    """Steps of two micro-batches each. Returns the gradients of each step."""
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.1), []
    for first, second in batches:
        optimizer.zero_grad()
        with no_sync():
            model(share(first)).float().square().mean().backward()
        model(share(second)).float().square().mean().backward()
        whole = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
        gradients.append(whole)
        optimizer.step()
    return gradients


# Data parallel


@check("inside", "outside", "blocks")
def ddp(executor, where):
    model, batches = nn.Sequential(Block(), Block()), torch.randn(3, 2, 8, 8)
    want = train(copy.deepcopy(model), batches)
    if where == "inside":
        wrapped = DDP(compiled := executor.jit(model))
    elif where == "outside":
        wrapped = compiled = executor.jit(DDP(model, gradient_as_bucket_view=True))
    else:
        wrapped = DDP(nn.Sequential(executor.jit(model[0]), compiled := executor.jit(model[1])))
    assert_same(train(wrapped, batches, mine, wrapped.no_sync), want)
    assert_fused(executor, compiled)
    assert tracefuse.cache_misses(compiled) == 1
    before = started()
    with wrapped.no_sync():
        wrapped(mine(batches[0, 0])).sum().backward()
    assert started() == before
    assert list(wrapped.state_dict()) == [f"module.{key}" for key in model.state_dict()]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.experts = nn.BatchNorm1d(4), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, expert):
        return {"y": self.experts[expert](self.norm(x)).tanh(), "extra": self.experts[2](x).detach()}


@check("module", "step", "backend", only="cpu")
def ddp_with_buffers_and_unused_parameters(executor, where):
    model, batches, results = Routed(), torch.randn(3, 8, 4), []
    for is_compiled in (True, False):
        wrapped = call = DDP(copy.deepcopy(model), find_unused_parameters=True)
        if is_compiled and where == "module":
            call = executor.jit(wrapped)
        if is_compiled and where == "backend":
            call = torch.compile(wrapped, backend="tracefuse", options={"on_error": "raise"})

        def step(x, call=call):
            call(x.sin() * 2, dist.get_rank())["y"].square().sum().backward()

        step = executor.jit(step, fullgraph=False) if is_compiled and where == "step" else step
        for x in batches:
            step(mine(x))
        results.append(([p.grad for p in wrapped.parameters()], list(wrapped.buffers())))
    assert_same(*results)


@check(only="cpu")
def ddp_in_buckets_under_torch_compile(executor):
    class Deep(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = layer(x).tanh()
            return x

    model = Deep([nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(3))])
    batches, traces = torch.randn(2, 2, 8, 8), []
    want = train(copy.deepcopy(model), batches)
    options = {"on_error": "raise", "transforms": [lambda trace: traces.append(trace) or trace]}
    wrapped = torch.compile(DDP(model, bucket_cap_mb=1), backend="tracefuse", options=options)
    assert_same(train(wrapped, batches, mine, wrapped.no_sync), want)
    assert len(traces) > 1, traces


@contextlib.contextmanager
def without_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


@check("compile-first", "shard-first", "whole")
def fsdp(executor, order):
    model, batches = nn.Sequential(Block(), Block(), nn.Linear(8, 3)), torch.randn(3, 2, 8, 8)
    want, mesh = train(copy.deepcopy(model), batches), init_device_mesh("cpu", (2,))
    for i in range(2):
        if order == "compile-first":
            model[i] = executor.jit(model[i])
        fully_shard(model[i], mesh=mesh)
        if order == "shard-first":
            model[i] = executor.jit(model[i])
    fully_shard(model, mesh=mesh)
    model = executor.jit(model, fullgraph=False) if order == "whole" else model
    assert_same(train(model, batches, mine, lambda: without_sync(model)), want)
    assert isinstance(model[0], FSDPModule) and model[0].up.weight.to_local().shape == (8, 8)
    if order == "whole":
        recorded = [trace for trace in tracefuse.last_traces(model) if trace.stage == "record"]
        assert sum("gelu" in str(trace) and "layer_norm" in str(trace) for trace in recorded) == 2
    else:
        assert_fused(executor, model[1])
        assert tracefuse.cache_misses(model[1]) == 1


@check(only="cpu")
def fsdp_with_mixed_precision_and_checkpoints(executor):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=False)

    model, batches, results = Net(Block(), Block()), torch.randn(2, 2, 8, 8), []
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.float64)}
    for jit in (executor.jit, lambda block: block):
        net = Net(*(fully_shard(jit(block), **options) for block in copy.deepcopy(model)))
        results.append(train(fully_shard(net, **options), batches, mine))
    assert_same(*results)


# Collectives in a trace


@check()
def column_and_row_parallel(executor):
    """Each rank has half of the tokens and half of the hidden units."""
    x, up, down = (torch.randn(shape, requires_grad=True) for shape in ((6, 4), (10, 4), (4, 10)))
    whole = F.linear(F.gelu(F.linear(x.tanh(), up)), down).sin()
    want = torch.autograd.grad(whole.square().sum(), (x, up, down))

    def f(x, up, down, group):
        hidden = F.gelu(F.linear(all_gather(x.tanh(), 0, group), up))
        return reduce_scatter(F.linear(hidden, down), "sum", 0, group).sin()

    compiled, dims = executor.jit(f), (0, 0, 1)
    for group in (dist.group.WORLD, init_device_mesh("cpu", (2,))):
        shards = [mine(full, dim).detach().clone().requires_grad_() for full, dim in zip((x, up, down), dims)]
        before = started()
        y = compiled(*shards, group)
        got = torch.autograd.grad(y.square().sum(), shards)
        assert started() - before == 4
        assert_same((y, got), (mine(whole), tuple(map(mine, want, dims))))
        assert_fused(executor, compiled)


class CopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.contiguous())
        return grad


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


@check()
def parallel_layers_with_in_place_collectives(executor):
    """Each rank has all of the tokens, as in Megatron."""

    def f(x, up, down):
        return SumOverRanks.apply(F.linear(F.gelu(F.linear(CopyToRanks.apply(x.tanh()), up)), down)).sin()

    compiled = executor.jit(f)
    for rows in (6, 5, 7):
        x, up, down = (torch.randn(shape, requires_grad=True) for shape in ((rows, 4), (10, 4), (4, 10)))
        whole = F.linear(F.gelu(F.linear(x.tanh(), up)), down).sin()
        want = torch.autograd.grad(whole.sum(), (x, up, down))
        shards = [t.detach().clone().requires_grad_() for t in (x, mine(up), mine(down, 1))]
        y = compiled(*shards)
        assert_same(
            (y, torch.autograd.grad(y.sum(), shards)), (whole, (want[0], mine(want[1]), mine(want[2], 1)))
        )
        assert_fused(executor, compiled)
    assert tracefuse.cache_misses(compiled) == 2
    names = " ".join(op.symbol.name for op in tracefuse.last_backward_traces(compiled)[-1].ops)
    assert "aten.mm" in names[names.index("all_reduce") : names.index("wait_tensor")]


class Regathered(torch.autograd.Function):
    """Its backward has a collective that no gradient flows into."""

    @staticmethod
    def forward(ctx, x, shard):
        ctx.save_for_backward(shard)
        return x * all_gather(shard, 0, dist.group.WORLD)

    @staticmethod
    def backward(ctx, grad):
        return grad * all_gather(ctx.saved_tensors[0] + 1, 0, dist.group.WORLD), None


def unused_repeated_and_independent(x, y):
    world = dist.group.WORLD
    collectives.wait_tensor(collectives.all_reduce(y * 5, "sum", world))
    a, b = collectives.all_reduce(x, "sum", world), collectives.all_reduce(y.exp(), "sum", world)
    again = collectives.all_reduce(x, "sum", world)
    return b.sin() * again + a.cos() * collectives.all_reduce(y.detach(), "max", world)


def other_collectives(x, y):
    world = dist.group.WORLD
    swapped = collectives.all_to_all_single(x.sin(), None, None, world)
    return all_gather(swapped * y, 1, world).tanh(), collectives.broadcast(y.detach() + 1, 1, world) * x


def coalesced(x, y):
    a, b = collectives.all_reduce_coalesced([x * 2, y.exp()], "sum", dist.group.WORLD)
    return (a * b).tanh() + x


def in_place(x, y):
    total, first, part = x.detach().sin(), y.detach() * 2, x.new_empty(2, 4)
    dist.all_reduce(total, dist.ReduceOp.MAX)
    dist.broadcast(first, src=1, async_op=True).wait()
    dist.reduce_scatter_tensor(part, total * first)
    dist.all_gather_into_tensor(first, part)
    return (x * total + first) / dist.get_world_size() + dist.get_rank()


def of_constants(x, y):
    count, flags = torch.tensor(dist.get_rank() + 1.0), torch.tensor([dist.get_rank()])
    total = collectives.all_reduce(count * 3, "sum", dist.group.WORLD)
    dist.all_reduce(count)
    dist.all_reduce(flags[0])
    return x * y * total / count + flags


def of_a_constant_that_is_read(x, y):
    dist.all_reduce(count := torch.tensor(dist.get_rank() + 1))
    return (x * y).sin() / count.item()


def gathered_again_in_backward(x, y):
    return collectives.all_reduce(Regathered.apply(x.sin(), y.detach()[:2]), "sum", dist.group.WORLD).cos()


def with_breaks(x, y):
    total = collectives.all_reduce(x.sin() * 2, "sum", dist.group.WORLD).tanh() + 1
    dist.barrier()
    box = y.detach().exp()
    box.mul_(2)
    dist.send(box, 1) if dist.get_rank() == 0 else dist.recv(box, 0)
    return total * box + collectives.all_reduce(x * y, "avg", dist.group.WORLD).detach()


PROGRAMS = [unused_repeated_and_independent, other_collectives, in_place, gathered_again_in_backward]
PROGRAMS += [coalesced, with_breaks, of_constants, of_a_constant_that_is_read]
# From 2.14 on, torch differentiates an operator that takes a list out of the recorder's sight.
IN_PIECES = [with_breaks, of_a_constant_that_is_read, *([coalesced] if torch.__version__ >= "2.14" else [])]


@check(*(fn.__name__ for fn in PROGRAMS))
def in_step_with_an_eager_rank(executor, name):
    """One rank runs eagerly, so a collective that the other moved, dropped or repeated would mismatch."""
    fn = globals()[name]
    compiled = executor.jit(fn, fullgraph=fn not in IN_PIECES)
    args = tuple(torch.randn(2, 4, 4)[dist.get_rank()].requires_grad_() for _ in range(2))
    before = started()
    want = run(fn, args, "cpu")
    count = started() - before
    for eager_rank in (0, 1):
        before = started()
        assert_same(run(fn if dist.get_rank() == eager_rank else compiled, args, "cpu"), want)
        assert started() - before == count
    assert tracefuse.explain(compiled).kernels or not executor.fuses


@check()
def a_collective_overlaps_what_does_not_read_it(executor):
    def f(x, w):
        whole = all_gather(x, 0, dist.group.WORLD).t()
        x.detach().mul_(2)  # while it is being sent
        return (w.sin() @ w).tanh() @ whole

    compiled, x, w = executor.jit(f), torch.randn(6, 4), torch.randn(4, 4)
    assert_same(compiled(mine(x).clone(), w), (w.sin() @ w).tanh() @ x.t())
    names = " ".join(op.symbol.name for op in tracefuse.last_traces(compiled)[-1].ops)
    assert names.index("all_gather") < names.index("aten.mm") < names.index("wait_tensor")


@check(only="cpu")
def a_checkpoint_communicates_again(executor):
    def f(x):
        return collectives.all_reduce(x.sin(), "sum", dist.group.WORLD).exp().cos()

    args = (mine(torch.randn(2, 5)).requires_grad_(),)
    want, before = run(f, args, "cpu"), started()
    compiled = executor.jit(lambda x: checkpoint(f, x * 1, use_reentrant=False), fullgraph=False)
    assert_same(run(compiled, args, "cpu"), want)
    assert started() - before == 3


@check(only="cpu")
def a_whole_step_that_averages_its_gradients(executor):
    model, batches = Block(), torch.randn(3, 8, 8)
    single = copy.deepcopy(model)

    def step(model, x, ranks):
        model.zero_grad()
        model(x).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if ranks > 1:
                    dist.all_reduce(parameter.grad)
                parameter -= parameter.grad * (0.1 / ranks)

    compiled = executor.jit(step)
    for x in batches:
        compiled(model, mine(x), 2)
        step(single, x, 1)
    assert_same(model.state_dict(), single.state_dict())
    assert tracefuse.explain(compiled).graphs == 1


@check(only="cpu")
def an_argument_in_flight(executor):
    compiled, x = executor.jit(lambda x: x.sin() * 2), mine(torch.randn(2, 5)).requires_grad_()
    results = [
        run(lambda x, fn=fn: fn(collectives.all_reduce(x, "sum", dist.group.WORLD)), (x,), "cpu")
        for fn in (compiled, compiled.__wrapped__)
    ]
    assert_same(*results)
    assert_fused(executor, compiled)


@check(only="cpu")
def a_failed_call_is_not_run_again(executor):
    compiled = executor.jit(lambda x, at: collectives.all_reduce(x, "sum", dist.group.WORLD)[at] * 2)
    before = started()
    with pytest.raises((RuntimeError, IndexError), match="index"):
        compiled(torch.ones(3), torch.tensor([5]))
    assert started() - before == 1


def main(rank, folder, *executors):
    warnings.simplefilter("error", tracefuse.TracefuseWarning)
    warnings.filterwarnings("ignore", ".* is deprecated", FutureWarning)  # the names that all releases have
    store = dist.FileStore(str(Path(folder, "store")), 2)
    dist.init_process_group(
        "gloo", store=store, rank=int(rank), world_size=2, timeout=datetime.timedelta(minutes=3)
    )
    verdicts = {}
    try:
        for executor in executors:
            for name, (fn, args, only) in CHECKS.items():
                if only in (None, executor):
                    torch.manual_seed(0)
                    try:
                        fn(Executor(executor), *args)
                    except Exception:  # the ranks may be out of step from here on
                        verdicts[f"{executor} {name}"] = traceback.format_exc()
                        return
                    verdicts[f"{executor} {name}"] = "passed"
    finally:
        Path(folder, f"{rank}.json").write_text(json.dumps(verdicts))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # After FSDP2, compiled or not, gloo's threads outlive the group and can abort Python's shutdown.
    os._exit(0)
