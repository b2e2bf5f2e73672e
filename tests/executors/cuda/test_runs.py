"""Runs of small CUDA kernels that one native call launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same
from tracefuse.executors.cuda import runs
from tracefuse.executors.fusion.executor import is_region


def chain(x, scale=2.0):
    for _ in range(3):
        x = (x * scale).softmax(0).softmax(1)
    return x


def launches(trace):
    return [op.symbol.name for op in trace.ops if is_region(op)]


def test_forward_and_backward_are_one_call_each(cuda):
    compiled = cuda.check(chain, torch.randn(24, 64, requires_grad=True))
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"]
    assert launches(tracefuse.last_backward_traces(compiled)[-1]) == ["kernels"]


def test_sizes_numbers_alignment_streams_and_threads_may_vary(cuda):
    compiled = cuda.jit(chain, dynamic=True)
    calls = [(torch.randn(rows, 64, device="cuda"), rows / 7) for rows in (24, 9, 300)]
    calls.append((torch.randn(24 * 64 + 1, device="cuda")[1:].view(24, 64), 0.5))
    assert_same([compiled(*args) for args in calls], [chain(*args) for args in calls])
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(compiled(*calls[0]), chain(*calls[0]))
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(compiled, *calls[1]).result(), chain(*calls[1]))


def test_a_run_stays_on_one_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    compiled = cuda.jit(lambda x, y: (chain(x), chain(y)))
    x, y = torch.randn(24, 64, device="cuda:0"), torch.randn(24, 64, device="cuda:1")
    assert_same(compiled(x, y), (chain(x), chain(y)))
    assert launches(tracefuse.last_traces(compiled)[-1]) == ["kernels"] * 2


@pytest.mark.parametrize("offset", [0, 1])
def test_inputs_are_written_in_place(cuda, offset):
    def step(cache, total, at, x):
        cache.index_copy_(0, at, chain(x)[:1])
        total.add_(chain(cache).sum(0))

    cache, total = torch.randn(512 * 64 + offset)[offset:].view(512, 64), torch.randn(64 + offset)[offset:]
    compiled = cuda.check(step, cache, total, torch.tensor([3]), torch.randn(24, 64))
    assert "kernels" in launches(tracefuse.last_traces(compiled)[-1])


def test_without_a_host_compiler_kernels_are_launched_one_by_one(cuda, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        found = runs._native.__wrapped__()
    monkeypatch.setattr(runs, "_native", lambda: found)
    assert "kernels" not in launches(tracefuse.last_traces(cuda.check(chain, torch.randn(24, 64)))[-1])


@pytest.mark.real_gpu("torch.cuda.CUDAGraph")
def test_the_callers_graph_records_a_run(cuda):
    compiled, x = cuda.jit(chain), torch.randn(24, 64, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.normal_()
    graph.replay()
    assert_same(result, chain(x))
