"""Products of few rows under "cuda-tuned", with timings that the tests dictate."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same, run
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor
from tracefuse.executors.cuda.tuning import TunedCudaExecutor

pytestmark = pytest.mark.skipif(SimulatedCudaExecutor().missing() is not None, reason="needs a C++ compiler")


class Tuned(TunedCudaExecutor, SimulatedCudaExecutor):
    least_bytes = 0
    choices = replace(SimulatedCudaExecutor.choices, least_shared_rows=1)
    render = SimulatedCudaExecutor.render

    def __init__(self, *ranking):
        self.ranking, self.timed = ranking, []

    def card(self, device):
        return f"likes {self.ranking}"

    def product_seconds(self, form, run, device):
        run()
        self.timed.append(form)
        return 1.0 + self.ranking.index(form)


FUSED, ALONE, TORCH = ("fused", "alone", "torch"), ("alone", "fused", "torch"), ("torch", "alone", "fused")


def rms_norm(x, scale):
    wide = x.float()
    return scale * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def layer_norm(x, scale):
    return F.layer_norm(x, scale.shape, scale, scale.flip(0))


def block(norm, x, scale, gate, up, down, bias):
    h = norm(x, scale)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down, bias)


def operands(*rows, dtype=torch.float32):
    shapes = (*rows, 40), (40,), (72, 40), (72, 40), (40, 72), (40,)
    return [(torch.randn(shape) / 4).to(dtype) for shape in shapes]


def checked(executor, fn, *args):
    compiled = tracefuse.jit(fn, executors=[executor], on_error="raise", fullgraph=True)
    assert_same(run(compiled, args, "cpu"), run(fn, args, "cpu"))
    return tracefuse.explain(compiled)


@pytest.mark.parametrize(
    ("norm", "rows", "dtype", "ranking", "kernels", "products"),
    [
        (rms_norm, (1, 1), torch.bfloat16, FUSED, 2, 0),
        (rms_norm, (4, 1), torch.float32, FUSED, 2, 0),
        (layer_norm, (1, 3), torch.float32, FUSED, 2, 0),
        (rms_norm, (2,), torch.float32, ALONE, 3, 0),
        (rms_norm, (1, 1), torch.float32, TORCH, 3, 3),
        (rms_norm, (5,), torch.float32, FUSED, 3, 3),
    ],
)
def test_the_fastest_form_takes_in_norm_gate_and_residual(norm, rows, dtype, ranking, kernels, products):
    report = checked(Tuned(*ranking), lambda *args: block(norm, *args), *operands(*rows, dtype=dtype))
    assert (len(report.kernels), len(report.fallbacks)) == (kernels, products)


def test_a_norm_that_is_needed_elsewhere_or_mixes_rows_is_not_repeated():
    def fn(x, scale, gate, up, *_):
        h = rms_norm(x, scale)
        return h, F.linear(h, gate), F.linear(x - x.mean(0), up)

    report = checked(Tuned(*FUSED), fn, *operands(3))
    assert not report.fallbacks and sum("rsqrt" in kernel.body for kernel in report.kernels) == 1


def test_rows_that_lie_across_memory_and_are_copied_on_the_way():
    def fn(x, scale, gate, *_):
        return F.linear(rms_norm(x.mT.contiguous().mT, scale).contiguous(), gate)

    x, *others = operands(3)
    assert not checked(Tuned(*FUSED), fn, x.mT.contiguous().mT, *others).fallbacks


def test_training():
    args = [x.requires_grad_() for x in operands(2)]
    assert checked(Tuned(*FUSED), lambda *args: block(rms_norm, *args), *args).kernels


def test_the_choice_is_kept_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path))
    for timed in (["torch", "alone", "fused"], []):
        executor = Tuned(*FUSED)
        report = checked(executor, lambda x, scale, w, *_: F.linear(rms_norm(x, scale), w), *operands(1))
        assert executor.timed == timed and len(report.kernels) == 1
