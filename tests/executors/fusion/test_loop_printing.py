"""The loop IR as text."""

import pytest
import torch
import torch.nn.functional as F

import tracefuse

SOFTMAX = """\
row(in0: f32[4, 8]) -> out0: f32[4, 8]
for i0 < 4, parallel
for i1 < 8, inner
  t0: f32 = in0[i0 * 8 + i1]
  t1: f32 = reduce amax(t0) over i1
  t2: f32 = sub(t0, t1)
  t3: f32 = exp(t2)
  t4: f32 = reduce sum(t3) over i1
  t5: f32 = div(1.0, t4)
  t6: f32 = mul(t3, t5)
  out0[i0 * 8 + i1] = t6"""


def printed(fn, *args, **options):
    return [kernel.loop_ir for kernel in tracefuse.explain(fn, *args, **options).kernels]


def test_a_softmax_prints_as_the_manual_shows(cpu):
    assert printed(lambda x: x.softmax(-1), torch.ones(4, 8)) == [SOFTMAX]


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize(
    ("fn", "parts"),
    [
        (lambda x, i: x[i] * 2, ["= check(", "= clamp("]),
        (lambda x, i: x.cumsum(0), ["serial", "= scan sum(t0) over i0"]),
        (lambda x, i: F.pad(x, (1, 1)).flatten().bfloat16(), [" // 10)", "] if t", "torch.bfloat16)"]),
        (lambda x, i: x.index_add(0, i, x[:3]), ["scatter(", "] sum= t"]),
        (lambda x, i: x.repeat(2503, 1).sum(0), ["while i", "reduce sum"]),
    ],
)
def test_each_kind_of_node_is_shown(cpu, fn, parts, target):
    text = "\n".join(printed(fn, torch.ones(4, 8), torch.tensor([0, 1, 1]), target=target))
    assert [part for part in parts if part not in text] == []


def test_a_packed_launch_shows_each_of_its_kernels():
    (text,) = printed(lambda x, y: (x.exp(), y.sum(1)), torch.ones(7), torch.ones(4, 8), target="sm_90")
    assert sorted(part.partition("(")[0] for part in text.split("\n\n")) == ["pointwise", "row"]


def test_sizes_that_vary_have_the_names_of_the_source(cpu):
    (kernel,) = tracefuse.explain(cpu.jit(torch.exp, dynamic=True), torch.ones(9)).kernels
    assert "for i0 < n0, inner" in kernel.loop_ir and "n0" in kernel.body
