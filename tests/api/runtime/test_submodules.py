"""Methods and submodules that are one graph are compiled, in a program that is not."""

import gc
import inspect
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tracefuse
from tests.support.harness import assert_same, run


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(8))

    def forward(self, x, edges):
        for _ in range(10):
            edges = edges[:, edges[0] != edges[1]]
        return self.propagate(x, edges)

    def propagate(self, x, edges):
        return x.index_add(0, edges[1], self.message(x[edges[0]])) / 8

    def message(self, x, slope=0.5):
        for _ in range(6):
            x = (x * self.scale).abs() - x * slope
        return x


def names_of_graphs(f):
    return [trace.name for trace in tracefuse.last_traces(f) if trace.stage == "record"]


@pytest.fixture
def network(cpu):
    """A compiled network that has settled, the original, a source of batches, and what it does on the way."""
    torch.manual_seed(0)
    layers, sizes, errands = [Layer() for _ in range(3)], itertools.count(30), []

    def net(x, edges):
        for layer in layers:
            x = layer(x, edges)
            for errand in errands:
                errand(layer)
        return x

    def batch():
        return torch.randn(n := next(sizes), 8, requires_grad=True), torch.randint(n, (2, 3 * n))

    f = cpu.jit(net, fullgraph=False)
    for _ in range(12):
        f(*batch())
    return f, net, batch, errands


def test_layers_share_one_compiled_method(network):
    f, net, batch, _ = network
    compilations = tracefuse.cache_misses(f)
    for _ in range(3):
        args = batch()
        assert_same(run(f, args, "cpu"), run(net, args, "cpu"))
    assert names_of_graphs(f) == ["propagate"] and tracefuse.cache_misses(f) == compilations <= 6
    x, edges = batch()
    with pytest.raises(IndexError):
        f(x, edges + len(x))
    assert inspect.isfunction(vars(Layer)["propagate"])


def test_a_changed_method_is_noticed(network, monkeypatch):
    f, net, batch, errands = network
    args, halved = batch(), lambda self, x, edges: x / 2
    monkeypatch.setattr(Layer.message, "__defaults__", (2.0,))
    assert_same(f(*args), net(*args))
    monkeypatch.setattr(Layer, "propagate", Layer.propagate)
    errands.append(lambda layer: setattr(Layer, "propagate", halved))
    f(*args)
    assert Layer.propagate is halved
    assert_same(f(*args), args[0] / 8)


def test_a_diverted_method_looks_like_itself(network):
    f, _, batch, errands = network
    args = batch()

    def look(layer):
        assert [*inspect.signature(layer.propagate).parameters] == ["x", "edges"]
        expected = Layer.propagate(layer, *args)
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(layer.propagate, *args).result(), expected)
        assert_same(pickle.loads(pickle.dumps(layer.propagate))(*args), expected)

    errands.append(look)
    f(*args)
    assert names_of_graphs(f) == ["propagate"]


def test_a_dropped_model_is_not_kept(cpu):
    f = cpu.jit(lambda model, x: model(x * x.max().tolist()), fullgraph=False)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh())
    with torch.no_grad():
        f(model, torch.ones(3))
    assert "Sequential" in names_of_graphs(f)
    alive = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [ref() for ref in alive] == [None, None]
