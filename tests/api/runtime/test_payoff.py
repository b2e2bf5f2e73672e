"""A program with graph breaks stays in pieces only while they gain more than queueing costs."""

import torch
from torch import nn

import tracefuse
from tests.support.harness import assert_same


def iterate(a):
    x = a.clone()
    for _ in range(10):
        x = 0.5 * (x + a / x) + (x * 0).tanh()
        if x.max() < 0:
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


def test_a_loop_over_a_recorded_module_stays_compiled(cpu):
    net = nn.Sequential(*(layer for _ in range(8) for layer in (nn.LayerNorm(8), nn.Tanh(), nn.Softplus())))

    def decode(x):
        for _ in range(10):
            x = net(x)
            if x.max() < 0:
                break
        return x

    f = cpu.jit(decode, fullgraph=False)
    for _ in range(30):
        f(torch.randn(2, 8))
    assert tracefuse.explain(f).kernels
