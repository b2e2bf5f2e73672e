"""A program with graph breaks stays in pieces only while they gain more than queueing costs."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, run


def iterate(a):
    x = a.clone()
    for _ in range(10):
        x = 0.5 * (x + a / x) + (x * 0).tanh()
        if x.max().tolist() < 0:  # no graph can go on from this
            break
    return x


def runs_eagerly(f):
    report = tracefuse.explain(f)
    return not report.kernels and any("gain less" in item.reason for item in report.fallbacks)


def test_small_tensors_end_up_in_eager_and_large_ones_stay_fused(cpu):
    f = cpu.jit(iterate, fullgraph=False, dynamic=True)
    for size, is_eager in ((256, True), (2**19, False), (300, True)):
        a = torch.rand(size) + 1
        for _ in range(8):
            assert_same(f(a), iterate(a))
        assert runs_eagerly(f) == is_eager


def test_equal_runs_change_over_at_the_same_call(cpu):
    def history():
        f, a = cpu.jit(iterate, fullgraph=False), torch.rand(64) + 1
        return [(f(a), runs_eagerly(f))[1] for _ in range(8)]

    first = history()
    assert first == history() and not first[0] and first[-1]


def block(depth=8):
    return nn.Sequential(
        *(layer for _ in range(depth) for layer in (nn.LayerNorm(8), nn.Tanh(), nn.Softplus()))
    )


def names_of_graphs(f):
    return {trace.name for trace in tracefuse.last_traces(f) if trace.stage == "record"}


def test_modules_stay_compiled_where_pieces_lose(cpu):
    net, small = block(), nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    def decode(x):
        for _ in range(3):
            x = iterate(net(x).abs() + 1)
        return small(x)

    f, alone, x = cpu.jit(decode, fullgraph=False), cpu.jit(net), torch.randn(2, 8, requires_grad=True)
    alone(x)
    for _ in range(12):
        assert_same(run(f, (x,), "cpu"), run(decode, (x,), "cpu"))
    (graph,) = (trace for trace in tracefuse.last_traces(f) if trace.stage == "record")
    assert "layer_norm" in str(graph) and any("gain less" in b.reason for b in tracefuse.explain(f).fallbacks)

    tracefuse.jit(lambda x: alone(decode(x)), executors=["torch"])(x)
    assert tracefuse.cache_misses(alone) == 1  # its guards take no notice of the diversion
    net[1].register_forward_hook(lambda module, args, out: out * 2)
    assert_same(f(x), decode(x))


def test_a_checkpoint_recomputes_a_module_as_it_first_ran(cpu):
    net = block()

    def fn(x):
        x = iterate(net(x).abs() + 1)
        return checkpoint(net, x, use_reentrant=False) + checkpoint(net, x, use_reentrant=True).detach()

    f, x = cpu.jit(fn, fullgraph=False), torch.randn(2, 8, requires_grad=True)
    for _ in range(12):
        assert_same(run(f, (x,), "cpu"), run(fn, (x,), "cpu"))
    assert names_of_graphs(f) == {"Sequential"}


def test_a_long_loop_stops_being_queued_in_its_first_call(cpu):
    net, modes = block(), []

    def loop(x):
        for _ in range(60):
            x = iterate(x)
            modes.append(torch.overrides.has_torch_function((x,)))
        with torch.device("cpu"):
            x = x + torch.ones(8)
        return net(x)

    f, x = cpu.jit(loop, fullgraph=False), torch.rand(8) + 1
    result = f(x)
    assert modes[0] and not modes[-1] and "Sequential" in names_of_graphs(f)
    assert not torch.overrides.has_torch_function((x,))
    assert_same(result, loop(x))


def loop_over_experts():
    experts = [nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8), nn.Dropout(0)) for _ in range(8)]
    router = nn.Linear(8, 8)

    def mix(x):
        weights, chosen = router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, rank = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, rank, None])
        return out

    return mix, lambda: (torch.randn(64, 8),)


def new_graph_each_batch():
    layers, sizes = [nn.Linear(8, 8) for _ in range(3)], itertools.count(30, 3)

    def propagate(x, edges):
        for layer in layers:
            source, target = edges[:, edges[0] != edges[1]]
            degree = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target)))
            x = x.index_add(0, target, layer(x)[source] / degree[target, None]).relu()
        return x

    return propagate, lambda: (torch.randn(n := next(sizes), 8), torch.randint(n, (2, 5 * n)))


@pytest.mark.parametrize("build", [loop_over_experts, new_graph_each_batch])
def test_sizes_that_depend_on_data_cost_few_compilations(cpu, build):
    torch.manual_seed(0)
    fn, batch = build()
    f, counts = cpu.jit(fn, fullgraph=False), []
    for _ in range(16):
        args = batch()
        assert_same(f(*args), fn(*args))
        counts.append(tracefuse.cache_misses(f))
    assert counts[2] == counts[-1] <= 7 and runs_eagerly(f)
