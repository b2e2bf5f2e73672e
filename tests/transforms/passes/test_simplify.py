import torch

import tracefuse
from tracefuse.tracer.rewrite import dce
from tracefuse.transforms.passes.simplify import simplify


def recorded(cpu, fn, *args):
    return tracefuse.last_traces(cpu.check(fn, *args, fused=False))[0]


def names(trace):
    return [op.symbol.name.rpartition(".")[2] for op in trace.ops]


def test_dce_drops_unused_work_but_not_random_draws(cpu):
    def fn(x):
        x.cos()
        torch.randn(3)
        return x.sin()

    assert names(dce(recorded(cpu, fn, torch.randn(3)))) == ["randn", "sin"]


def test_cse_tells_signed_zeros_and_random_draws_apart(cpu):
    def fn(x):
        return x.exp() + x.exp(), 1 / (x * 0.0), 1 / (x * -0.0), (torch.randn(3) == torch.randn(3)).any()

    found = names(simplify(recorded(cpu, fn, torch.rand(3))))
    assert (found.count("exp"), found.count("mul"), found.count("randn")) == (1, 2, 2)


def test_equal_outputs_stay_separate_tensors(executor):
    first, second = executor.jit(lambda x: (x + 1, x + 1))(torch.zeros(3, device=executor.device))
    first.zero_()
    assert second.tolist() == [1, 1, 1]
