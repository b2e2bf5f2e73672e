"""The forms that large CPU kernels take: each gives eager's result, and is the form that was meant."""

import platform
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.fuzzer.sweep import sweep
from tests.support.harness import assert_same
from tracefuse.executors.cpu.codegen import fetching, lanes, render, strips
from tracefuse.executors.cpu.executor import CpuExecutor

BF16 = torch.bfloat16


def interleaved(x, y):
    return torch.stack([x[:, ::2] * y[:, 1::2], x[:, 1::2] - y[:, ::2]], -1).flatten(1)


def rotated(x, y):
    return torch.cat([-x[:, 33:], x[:, :33]], 1) * y


# A program, the shape and dtype of its two arguments, and text that one of its kernels must have.
FORMS = {
    "short rows": (lambda x, y: (x * y).log_softmax(-1), (5000, 10), None, "tf::opaque<i64>(10)"),
    "three columns": (lambda x, y: x * y.amax(-1, True), (20_000, 3), None, "* 3 + 2]"),
    "interleaved": (interleaved, (500, 66), None, "* 2 + 1] ="),
    "pooled": (lambda x, y: F.avg_pool2d(x * y, 2), (4, 8, 34, 36), None, "* 2 + 1] ="),
    "groups": (lambda x, y: x * y[:, :4].repeat_interleave(16, 1), (600, 64), None, "< 16;"),
    "transposed": (lambda x, y: x + y.t(), (203, 203), None, "panel0["),
    "transposed halves": (lambda x, y: (x * y).permute(2, 0, 1).contiguous(), (3, 70, 45), BF16, "panel1["),
    "transposed rows": (lambda x, y: F.layer_norm(x + y.t(), (203,), y[0]), (203, 203), None, "panel0[16]"),
    "transposed columns": (lambda x, y: (x * y.t()).sum(0), (203, 203), None, "panel0[16]"),
    "three sums": (
        lambda x, y: (x[:, None] * (x[:, None] - y).norm(dim=2, keepdim=True)).sum(1),
        (150, 3),
        None,
        "tile2[",
    ),
    "pairs": (
        lambda x, y: x * y * y.float().mean(-1, keepdim=True).exp().bfloat16().detach(),
        (100, 334),
        BF16,
        "tf::store_pair",
    ),
    "pairs across an odd edge": (rotated, (500, 66), BF16, "tf::store_pair"),
    "pairs under a mask": (lambda x, y: torch.cat([x, y]) * 3, (300, 66), BF16, "tf::first_bf16"),
    "float16": (lambda x, y: F.silu(x) * y.softmax(-1), (30, 203), torch.float16, "tf::write_f16"),
    "turns": (lambda x, y: F.layer_norm(x, (4100,), y[0], y[1]), (70, 4100), None, "omp ordered"),
    "turns of columns": (lambda x, y: (x.amax(0), (x * y).sum(0)), (1000, 4500), None, "omp ordered"),
    "library calls": (lambda x, y: (x.exp() % y).tanh(), (77, 130), None, "staged1["),
    "prefetched": (lambda x, y: F.rms_norm(x + y, (1100,)), (1000, 1100), None, "tf::prefetch"),
    "small integers": (lambda x, y: torch.where(x > y, 3, -1) * y, (9, 130), None, "i32(-1)"),
}


@pytest.mark.parametrize("name", FORMS)
def test_form(cpu, name):
    fn, shape, dtype, text = FORMS[name]
    compiled = cpu.check(fn, *(torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(2)))
    assert any(text in kernel.body for kernel in tracefuse.explain(compiled).kernels)


# The same for sizes that vary.
VARYING = {
    "cuts": (lambda x: torch.cat([x * 2, x[:, 1:].exp(), -x], 1), torch.float32, "tf::maximum<i64>(start, n"),
    "interleaved": (lambda x: torch.stack([x, -x], -1).flatten(1) * 3, torch.float32, "* 2 + 1] ="),
    "pairs": (lambda x: torch.stack([x, -x], -1).flatten(1) * 3, BF16, "tf::store_pair"),
}


@pytest.mark.parametrize("name", VARYING)
def test_form_for_varying_sizes(cpu, name):
    fn, dtype, text = VARYING[name]
    compiled = cpu.jit(fn, dynamic=True)
    for shape in ((300, 200), (7, 3), (2, 4099)):
        x = torch.randn(shape, dtype=dtype)
        torch.testing.assert_close(compiled(x), fn(x))
    assert tracefuse.cache_misses(compiled) == 1
    assert any(text in kernel.body for kernel in tracefuse.explain(compiled).kernels)


UNCACHED = {
    "plain": (lambda x, y: x * y, (50, 320), None),
    "a ragged end": (lambda x, y: x * y, (9001,), None),
    "rows": (lambda x, y: (x + y).softmax(-1), (50, 320), None),
    "pairs": (lambda x, y: x * y, (256, 320), BF16),
    "an edge inside a line": (rotated, (50, 80), None),
    "transposed": (lambda x, y: x + y.t(), (272, 272), torch.float64),
    "masks": (lambda x, y: x < y, (50, 320), None),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 writes past the cache")
@pytest.mark.parametrize("name", UNCACHED)
def test_results_written_past_the_cache(cpu, name):
    fn, shape, dtype = UNCACHED[name]
    with mock.patch.object(strips, "_UNCACHED", 0):
        compiled = cpu.check(fn, *(torch.randn(shape, dtype=dtype) for _ in range(2)))
    assert all("tf::write_uncached" in kernel.body for kernel in tracefuse.explain(compiled).kernels)


def test_column_sums_in_turns_do_not_depend_on_the_thread_count(cpu):
    compiled, x, before = cpu.jit(lambda x: x.sum(0)), torch.randn(1024, 4096), torch.get_num_threads()
    try:
        sums = [(torch.set_num_threads(threads), compiled(x))[1] for threads in (1, 2, 3)]
    finally:
        torch.set_num_threads(before)
    assert len(tracefuse.explain(compiled).kernels) == 1
    assert torch.equal(sums[0], sums[1]) and torch.equal(sums[0], sums[2])


def test_layers_that_differ_only_in_their_random_numbers_share_a_kernel(fusing):
    compiled = fusing.jit(lambda x, w: F.dropout(F.dropout(x @ w) @ w))
    compiled(torch.randn(8, 8, device=fusing.device), torch.randn(8, 8, device=fusing.device))
    first, second = tracefuse.explain(compiled).kernels
    assert first.name == second.name


@contextmanager
def at_any_size():
    machine = replace(render.MACHINE, task_elements=4, longest_column=4, ordered_sum_elements=0)
    with (
        mock.patch.multiple(lanes, WORTH_UNROLLING=0, _LANES=3),
        mock.patch.multiple(render, _PANEL_HEIGHT=4, _PANEL_WIDTH=16, _ROWS_IN_PANEL=4, _TILE=6, _BLOCK=10),
        mock.patch.multiple(fetching, _STREAMED=0, _LINES=4, _LEAST_SIDE=2),
        mock.patch.multiple(strips, _UNCACHED=0, _LINE=1, _SHORTEST_RUN=2),
        mock.patch.object(CpuExecutor, "machine", machine),
    ):
        yield


@pytest.mark.slow
def test_random_programs_in_these_forms(cpu):
    with at_any_size():
        tally = sweep([*range(5000, 5050), 20440, 20502, 20685], "cpu", shrinks=25)
    assert tally.programs and not tally.failures


FORKING = """
import os, signal, torch, tracefuse
torch.set_num_threads(2)

def chain(x):
    for _ in range(12):
        x = x * 0.9 + 0.1
    return x

for compiled in (tracefuse.jit(chain, dynamic=dynamic, on_error="raise") for dynamic in (False, True)):
    compiled(torch.ones(32768))
if not os.fork():
    signal.alarm(20)
    os._exit(int(torch.ones(100_000).sum() != 100_000))
raise SystemExit(os.wait()[1] != 0)
"""


@pytest.mark.slow
def test_a_process_can_fork_after_a_call_for_which_eager_starts_no_threads(cpu):
    assert subprocess.run([sys.executable, "-c", FORKING], timeout=120).returncode == 0


def test_a_short_size_that_may_vary_has_a_version_of_its_own(cpu):
    def f(points, weights):
        return points / points.norm(dim=-1, keepdim=True) * weights, points.mean(0)

    compiled = cpu.jit(f, dynamic=True)
    for rows, width in [(20000, 3), (777, 3), (777, 5)]:
        args = torch.randn(rows, width), torch.randn(width)
        assert_same(compiled(*args), f(*args))
    assert tracefuse.cache_misses(compiled) == 1
    assert any("== 3)" in kernel.body for kernel in tracefuse.explain(compiled).kernels)


def test_columns_in_short_runs(cpu):
    points = torch.randn(300, 3, requires_grad=True)
    compiled = cpu.check(lambda p: (-(p[:, None] - p).square().sum(-1)).exp().sum(1), points)
    assert not any("omp ordered" in kernel.body for kernel in tracefuse.explain(compiled).kernels)


def test_a_reduction_over_many_short_runs_goes_across_them_first(cpu):
    x = torch.randn(2, 12, 12, 3, 5).permute(0, 3, 4, 1, 2)
    compiled = cpu.check(lambda x: (x.sum((2, 3, 4)), x.amax((2, 3, 4))), x)
    assert tracefuse.explain(compiled).kernels[0].name.startswith("column")


@pytest.mark.parametrize("channels, groups, dtype", [(48, 12, torch.float32), (70, 7, torch.float64)])
def test_a_channels_last_group_norm_takes_all_groups_in_one_loop(cpu, channels, groups, dtype):
    def fn(x, weight):
        return torch.nn.functional.group_norm(x, groups, weight).tanh()

    x = (torch.randn(2, 19, 21, channels) + torch.randn(2, 1, 1, channels)).to(dtype).permute(0, 3, 1, 2)
    compiled = cpu.check(fn, x.requires_grad_(), torch.randn(channels, dtype=dtype))
    forward = [k for k in tracefuse.explain(compiled).kernels if k.phase == "forward"]
    assert f" < {channels};" in forward[-1].body and "rsqrt" not in forward[-1].body


def test_indices_that_all_rows_share_are_checked_once(cpu):
    x, index = torch.randn(40, 50), torch.randint(50, (33,))
    compiled = cpu.check(lambda x, index: x[:, index] * 2, x, index)
    assert "i32 table0[33]" in tracefuse.explain(compiled).kernels[0].body
    with pytest.raises(IndexError):
        compiled(x, index + 50)
