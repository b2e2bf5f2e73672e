"""`nn.RNN`, `nn.GRU` and `nn.LSTM`: one kernel call for each pass over a sequence of any length."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import tracefuse
from tests.support.harness import assert_same

LAYERS = [nn.GRU, nn.LSTM, nn.RNN, partial(nn.RNN, nonlinearity="relu")]


def with_gradients(fn, layer, *args, create_graph=False):
    torch.manual_seed(1)
    outputs = tree_leaves(fn(*args))
    loss = sum((y * torch.linspace(-1, 2, y.shape[-1])).sin().sum() for y in outputs)
    sources = [*(x for x in tree_leaves(args) if x.requires_grad), *layer.parameters()]
    gradients = torch.autograd.grad(loss, sources, create_graph=create_graph)
    if create_graph:
        gradients = torch.autograd.grad(sum(g.square().sum() for g in gradients), sources)
    return outputs, [y.stride() for y in outputs], gradients


def passes(compiled):
    return str(tracefuse.last_traces(compiled)[-1]).count("recurrence_forward(")


@pytest.mark.parametrize("kind", LAYERS)
def test_lengths_and_batches_that_vary(cpu, kind):
    layer = kind(5, 21)
    compiled = cpu.jit(layer, dynamic=True)
    for steps, batch in [(7, 3), (4, 8), (30, 55)]:
        x = torch.randn(steps, batch, 5, requires_grad=True)
        assert_same(with_gradients(compiled, layer, x), with_gradients(layer, layer, x))
    assert tracefuse.cache_misses(compiled) == 1 and passes(compiled) == 1


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_stacked_layers_in_both_directions(cpu, kind):
    layer = kind(4, 6, 2, bias=kind is nn.LSTM, batch_first=True, dropout=0.3, bidirectional=True)
    state = [torch.randn(3, 4, 6).transpose(0, 1).requires_grad_() for _ in "hc"]
    args, compiled = (torch.randn(3, 5, 4), tuple(state) if kind is nn.LSTM else state[0]), cpu.jit(layer)
    assert_same(with_gradients(compiled, layer, *args), with_gradients(layer, layer, *args))
    assert passes(compiled) == 4


def test_a_wide_layer_without_gradients(cpu):
    layer, x = nn.LSTM(3, 200), torch.randn(5, 3)
    compiled = cpu.jit(layer)
    with torch.no_grad():
        assert_same([compiled(x), compiled(x[:1])], [layer(x), layer(x[:1])])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_second_derivative(cpu, kind):
    layer, x = kind(2, 3).double(), torch.randn(4, 2, 2, dtype=torch.float64, requires_grad=True)
    got, want = (with_gradients(fn, layer, x, create_graph=True) for fn in (cpu.jit(layer), layer))
    assert_same(got, want)


def test_a_weight_that_changes_before_backward(cpu):
    layer = nn.GRU(5, 21)
    loss = cpu.jit(layer)(torch.randn(7, 3, 5))[0].sum()
    nn.init.zeros_(layer.weight_hh_l0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
