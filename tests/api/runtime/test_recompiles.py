"""Sizes and numbers that change between calls."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support.harness import assert_same, computed_by_torch, run
from tracefuse.function import RECOMPILE_LIMIT


def agree(compiled, fn, *args, device="cpu"):
    assert_same(run(compiled, args, device), run(fn, args, device))


def test_one_kernel_serves_every_size_and_scalar(executor):
    def f(x, scale):
        return (x * scale).tanh().sum(dim=-1) / x.shape[1]

    g = executor.jit(f)
    sources = set()
    for step, length in enumerate([5, 7, 2, 33, 64, 131]):
        agree(g, f, torch.randn(3, length, requires_grad=True), 0.5 + step, device=executor.device)
        sources.add(tuple(kernel.body for kernel in tracefuse.explain(g).kernels))
    assert tracefuse.cache_misses(g) == 2
    if executor.fuses:
        assert len(sources) == 2 and computed_by_torch(g) == []


@pytest.mark.slow
def test_fifty_lengths_cost_at_most_three_compilations(executor):
    def f(x, w):
        scores = (x @ w) @ x.mT
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        return F.layer_norm(scores.masked_fill(~causal, -1e9).softmax(-1) @ x, (8,))[:, 1:]

    g, w = executor.jit(f), torch.randn(8, 8, requires_grad=True) / 4
    for length in range(3, 53):
        agree(g, f, torch.randn(2, length, 8, requires_grad=True), w, device=executor.device)
    assert tracefuse.cache_misses(g) <= 3


@pytest.mark.parametrize(("dynamic", "compilations"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic_option(cpu, dynamic, compilations):
    def f(x, y):
        return (x + y).relu()

    g = cpu.jit(f, dynamic=dynamic)
    for rows, columns in [(4, 4), (5, 3), (6, 9), (3, 7)]:
        agree(g, f, torch.randn(rows, columns), torch.randn(columns))
    assert tracefuse.cache_misses(g) == compilations


def test_sizes_of_zero_and_one_and_branches_on_sizes(cpu):
    def f(x):
        return (x.sum(0), x.shape[0] // 2) if x.shape[0] > 4 else (x.squeeze(0) * 2, len(x))

    g = cpu.jit(f)
    for rows in (6, 7, 1, 0, 3, 9, 4, 5, 1):
        agree(g, f, torch.randn(rows, 3, requires_grad=True))


def test_a_changing_attribute_is_a_kernel_argument(cpu):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * (1 - self.rate) + self.rate**2

    model = Scaled()
    g = cpu.jit(model)
    for step in range(20):
        model.rate = 0.9**step
        agree(g, model, torch.randn(4, requires_grad=True))
    assert tracefuse.cache_misses(g) == 2


@pytest.mark.parametrize("value", [0.0, -0.0, float("inf"), float("nan"), 1e-320, 1e300])
def test_a_varying_float_may_take_any_value(cpu, value):
    def f(x, a):
        return 1 / (x * a), x + (a - a), x * (a * 0.1 * 3), x + (1 if a > 0 else 2), a + 0.1

    g = cpu.jit(f)
    for a in (2.0, 3.0, value, 0.7):
        x = torch.rand(3, dtype=torch.float64) + 1
        torch.testing.assert_close(g(x, a), f(x, a), rtol=1e-14, atol=0, equal_nan=True)


def test_a_value_that_is_specialised_on_leaves_the_others_generic(cpu):
    def f(x, scale, dim):
        return (x * scale).sum(dim)

    g = cpu.jit(f)
    for step in range(40):
        agree(g, f, torch.randn(3, 4 + step), 1.5 + step, step % 2)
    assert tracefuse.cache_misses(g) <= 4


def test_past_the_limit_one_warning_names_the_guard():
    def f(x, name):
        return x + len(name)

    g, x = tracefuse.jit(f, executors=["torch"]), torch.ones(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(RECOMPILE_LIMIT + 5):
            assert torch.equal(g(x, "a" * length), x + length)
    assert len(caught) == 1 and "name changed" in str(caught[0].message)
    g(x, "a")
    assert tracefuse.cache_hits(g) == 1


def test_symbols_pass_for_plain_numbers(cpu):
    def f(x, a):
        assert isinstance(a, float) and isinstance(x.shape[0], int)
        return x * math.cos(a) / math.sqrt(x.shape[0])

    def label(x, a):
        return x + 1, f"{x.shape} {a:.2f} {a}"

    g, h = cpu.jit(f), cpu.jit(label)
    for step in range(5):
        x = torch.randn(3 + step)
        agree(g, f, x, step / 3)
        agree(h, label, x, step / 3)
    assert tracefuse.cache_misses(g) == 2


def test_a_cache_that_one_call_fills_for_the_next_is_no_unstable_state():
    def step(cache, x):
        cache["total"] = cache["total"] + x if cache["is_filled"] else x * 2
        cache["is_filled"] = True

    f = tracefuse.jit(step, executors=["torch"], on_error="raise")
    for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
        cache = {"is_filled": False, "total": None}
        for _ in range(2):
            f(cache, torch.ones(2, dtype=dtype))
            assert tracefuse.explain(f).cause is None
        assert cache["total"].tolist() == [3, 3]
