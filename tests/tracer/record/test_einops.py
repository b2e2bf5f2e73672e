"""Sizes stay generic through einops."""

import sys

import pytest
import torch
from torch import nn

import tracefuse
from tests.support.harness import assert_same, run

pytest.importorskip("einops")

from einops import EinopsError, einsum, pack, parse_shape, rearrange, reduce, repeat, unpack
from einops.layers.torch import EinMix, Rearrange, Reduce


def packed(x):
    joined, shapes = pack([x[:, 0], x, x.unflatten(1, (-1, 2))], "b * d")
    return unpack(joined.tanh(), shapes, "b * d")


def with_given_lengths(x):
    flat = rearrange(x, "b n d -> (b n) d").relu()
    return rearrange(flat, "(b n) d -> n b d", **parse_shape(x, "_ n _")) + 1


LAYERS = nn.Sequential(
    Rearrange("b (n p) d -> b n (p d)", p=2),
    EinMix("b n (p d) -> b n e", weight_shape="p d e", bias_shape="e", p=2, d=8, e=5),
    Reduce("b n e -> b e", "max"),
)
PROGRAMS = {
    "rearrange": lambda x: rearrange(x, "b n (h d) -> b h n d", h=4).softmax(-1),
    "list": lambda x: rearrange([x, x * 2], "k ... d -> ... (k d)"),
    "reduce": lambda x: reduce(x, "b (n 2) d -> b n", "mean"),
    "repeat": lambda x: repeat(x[:, 0], "b d -> b n d", n=x.shape[1]) * x,
    "einsum": lambda x: einsum(x, x, "b i d, b j d -> b i j"),
    "pack": packed,
    "lengths": with_given_lengths,
    "layers": LAYERS,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_lengths_share_a_compilation(name):
    f = PROGRAMS[name]
    g = tracefuse.jit(f, executors=["torch"], on_error="raise", fullgraph=True)
    for length in range(4, 20, 2):
        args = (torch.randn(3, length, 8, requires_grad=True),)
        expected = run(f, args, "cpu")
        assert_same(run(g, args, "cpu"), expected)
    assert tracefuse.cache_misses(g) <= 3


def test_a_length_that_does_not_fit_raises_as_in_eager():
    g = tracefuse.jit(PROGRAMS["reduce"], executors=["torch"], on_error="raise")
    for length in (4, 6, 8):
        g(torch.ones(3, length, 8))
    with pytest.raises(EinopsError, match="length 7"):
        g(torch.ones(3, 7, 8))


def test_the_first_use_of_einops_is_one_graph(monkeypatch):
    for table in ("_loaded_backends", "_type2backend"):
        monkeypatch.setattr(f"einops._backends.{table}", {})
    monkeypatch.delitem(sys.modules, "cupy", raising=False)  # einops would look into its opaque classes first
    f, x = PROGRAMS["rearrange"], torch.randn(3, 4, 8)
    g = tracefuse.jit(f, executors=["torch"], on_error="raise", fullgraph=True)
    assert_same([g(x), g(x), g(x)], [f(x)] * 3)
    assert tracefuse.cache_misses(g) == 2
