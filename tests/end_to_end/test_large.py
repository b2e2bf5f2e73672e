"""Tensors past 2**31 elements, and traces of many ops.

`PYTHONPATH=tests python tests/end_to_end/test_large.py` times traces of 20,000 ops.
"""

import cProfile
import os
import re
import sys

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same, run

FAR = 2**32 + 2**20


@pytest.fixture
def vast(fusing):
    """Four gigabytes of address space, of which only the pages that a test touches take memory."""
    try:
        buffer = torch.empty(FAR, dtype=torch.uint8, device=fusing.device)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GB")
    buffer[:: 2**28] = torch.arange(1, 18, dtype=torch.uint8)
    return buffer


MARKS = torch.arange(1, 18)


@pytest.mark.parametrize(
    ("fn", "want"),
    [
        (lambda x, index: x[:: 2**28] + 1, MARKS + 1),
        (lambda x, index: x[:: 2**28].flip(0).cumsum(0), MARKS.flip(0).cumsum(0)),
        (lambda x, index: x[: 2**32].view(4, 4, -1)[:, :, 0].sum(0), MARKS[:16].view(4, 4).sum(0)),
        (lambda x, index: x[: 2**32].view(4, 4, -1)[:, :, 0].amax(1), MARKS[3::4]),
        (lambda x, index: x[index] * 2, MARKS * 2),
        (lambda x, index: x.view(-1, 2**20)[index // 2**20, 0] * 2, MARKS * 2),
        (lambda x, index: torch.cat([x, x])[index + FAR] * 2, MARKS * 2),
        (lambda x, index: torch.arange(FAR, device=x.device)[:: 2**28] + 1, (MARKS - 1) * 2**28 + 1),
    ],
)
def test_offsets_past_32_bits(fusing, vast, fn, want):
    compiled = fusing.jit(fn)
    assert compiled(vast, (MARKS.to(fusing.device) - 1) * 2**28).tolist() == want.tolist()
    assert tracefuse.explain(compiled).kernels


def test_a_loop_of_more_than_2_to_the_31_points(cpu):
    compiled = cpu.jit(lambda column, row: (column * row).sum())
    column, row = torch.ones(2**16 + 1, 1, dtype=torch.uint8), torch.ones(2**15, dtype=torch.uint8)
    assert compiled(column, row) == 2**31 + 2**15


@pytest.mark.parametrize(
    "fn", [lambda x: x + 1, lambda x: x.amax(0), lambda x: x.amax(1), lambda x: x.T.contiguous()]
)
def test_cuda_indices_widen_with_the_tensor(fn):
    def has_narrow_indices(rows):
        x = torch.empty(rows, 2**15, dtype=torch.uint8, device="meta")
        return bool(
            re.search(r"i32 \w+ = blockIdx", tracefuse.explain(fn, x, target="sm_90").kernels[0].body)
        )

    assert has_narrow_indices(2**10) and not has_narrow_indices(2**16 + 1)


# Each of these makes about `count` torch calls.


def chain(x, y, count):
    for _ in range(count // 2):
        x = x * 0.5 + y
    return x


def views(x, y, count):
    for i in range(count // 4):
        x = x + y if i % 300 == 0 else x  # on fake tensors, torch itself is quadratic in an unbroken chain
        x = x.t()[None][0].narrow(0, 0, 8)
    return x * 2


def reshuffles(x, y, count):
    x = (x + y)[:6, :5]
    for _ in range(count // 2):
        x = x.t().reshape(6, 5)
    return x * 2


def writes_through_a_view(x, y, count):
    x = x.clone()
    view = x[1:].t()[::2]
    for _ in range(count):
        view.add_(1)
    return x * y


def writes_of_elements(x, y, count):
    x = x.clone()
    for i in range(count // 4):
        x[i % 8, i // 8 % 8] = y[i % 7, i % 5] + x[(i + 3) % 8, 1]
    return x


def wide_sum(x, y, count):
    return sum([x * (i / count) * y for i in range(count // 3)])


def many_outputs(x, y, count):
    return [(x + i).sum(i % 2) for i in range(count // 2)]


LONG = [chain, views, reshuffles, writes_through_a_view, writes_of_elements, wide_sum, many_outputs]


def operands():
    return [torch.randint(4, (8, 8)).double().requires_grad_() for _ in range(2)]


def calls_to_compile(fn, count):
    """A measure of work that does not depend on the machine."""
    with cProfile.Profile(builtins=False, subcalls=False) as profile:
        tracefuse.explain(fn, *operands(), count)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("fn", LONG)
def test_work_grows_linearly(fn):
    tracefuse.explain(fn, *operands(), 20)
    assert calls_to_compile(fn, 400) < 6 * calls_to_compile(fn, 100)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [chain, views, reshuffles])
def test_a_trace_longer_than_the_recursion_limit(cpu, fn):
    cpu.check(fn, *operands(), 1200)


if __name__ == "__main__":
    for fn in (fn for fn in LONG if fn.__name__ in sys.argv or len(sys.argv) == 1):
        for count in (2_000, 20_000):
            start, args = sum(os.times()[:4]), (*operands(), count)
            compiled = tracefuse.jit(fn, on_error="raise", fullgraph=True)
            got = run(compiled, args, "cpu")
            seconds = sum(os.times()[:4]) - start
            assert_same(got, run(fn, args, "cpu"))
            print(f"{fn.__name__:24}{count:>7} ops {seconds:7.1f} s of CPU, forward and backward", flush=True)
