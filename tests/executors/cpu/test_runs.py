"""Runs of small kernels that one native call launches."""

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same
from tracefuse.executors.fusion.executor import is_region
from tracefuse.transforms import profiler_ranges


def layers(x, w, count=6):
    for _ in range(count):
        x = (x @ w).softmax(-1) + x
    return x


def launches(trace):
    return [op.symbol.name for op in trace.ops if is_region(op)]


def test_forward_and_backward_are_one_call_each(cpu):
    compiled = cpu.check(layers, *(torch.randn(16, 16, requires_grad=True) for _ in range(2)))
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"]
    assert launches(tracefuse.last_backward_traces(compiled)[-1]) == ["kernels"]
    assert sum(kernel.phase == "forward" for kernel in tracefuse.explain(compiled).kernels) >= 12


def test_sizes_and_numbers_may_vary_and_results_stay_apart(cpu):
    def fn(x, w, scale):
        y = layers(x * scale, w)
        return y.T, layers(y[1:], w)

    compiled, w = cpu.jit(fn, dynamic=True), torch.randn(16, 16)
    calls = [(torch.randn(rows, 16), w, rows / 7) for rows in (5, 6, 3000, 9)]
    assert_same([compiled(*args) for args in calls], [fn(*args) for args in calls])
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"]
    assert tracefuse.cache_misses(compiled) <= 2


def test_large_values_are_not_held_by_a_run(cpu):
    compiled = cpu.check(layers, torch.randn(8192, 16), torch.randn(16, 16))
    assert "kernels" not in launches(tracefuse.last_traces(compiled)[-1])


def test_a_fault_undoes_the_writes_before_it(cpu):
    def fn(cache, at, x, w, ids):
        cache.index_add_(0, at, layers(x, w))
        return layers(cache[:9] @ w, w)[(cache.sum() * 0).long() + ids]

    def arguments(last):
        torch.manual_seed(0)
        return (
            torch.randn(4096, 16),
            torch.tensor([3]),
            torch.randn(1, 16),
            torch.randn(16, 16),
            torch.tensor([last]),
        )

    compiled = cpu.check(fn, *arguments(0))
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"]
    ours, eager = arguments(99), arguments(99)
    for function, args in ((compiled, ours), (fn, eager)):
        with pytest.raises(IndexError):
            function(*args)
    assert_same(ours, eager)  # added once, not twice


def test_a_run_goes_on_after_attention_that_torch_had_to_do(cpu):
    def fn(x, w, values):
        q = layers(x, w)
        return layers(F.scaled_dot_product_attention(q, q, values, is_causal=True).nan_to_num(1, 2, 3), w)

    x, values = torch.randn(2, 1, 2, 12, 16)
    values[0, 1, 7, 3] = torch.inf
    compiled = cpu.check(fn, x, torch.randn(16, 16), values)
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"]


def test_the_last_trace_shows_the_kernels_of_a_run_and_still_runs(cpu):
    x, w = torch.randn(2, 16, 16)
    trace = tracefuse.last_traces(cpu.check(layers, x, w))[-1]
    assert str(trace).count(" = product_") == 6
    exec(str(trace), namespace := {})
    assert_same(namespace["layers"](x, w), (layers(x, w),))


def test_a_transform_that_wraps_each_kernel_gets_them_one_by_one(cpu):
    compiled = cpu.jit(layers, transforms=[profiler_ranges()])
    compiled(*torch.randn(2, 16, 16))
    with torch.profiler.profile() as profile:
        compiled(*torch.randn(2, 16, 16))
    assert sum("product_" in event.name for event in profile.events()) == 6
