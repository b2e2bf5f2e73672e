"""Cheaper arithmetic is used only where it cannot show, and stays within the bounds of docs/cuda.md."""

import math

import pytest
import torch

import tracefuse
from tests.executors.cuda.test_schedules import executor  # noqa: F401
from tracefuse.executors.cuda import executor as cuda
from tracefuse.tracer import prims
from tracefuse.tracer.rewrite import rewrite


def source(compiled):
    return "".join(kernel.body for kernel in tracefuse.explain(compiled).kernels)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_gives_the_nearest_result_or_its_neighbour(executor, dtype):  # noqa: F811
    def fn(x):
        return x.exp(), x.tanh(), x.sigmoid(), x / x.flip(0).roll(77)

    x, compiled = every_value(dtype), executor.jit(fn)
    results, exact = compiled(x.to(executor.device)), fn(x.double())
    exact[2][x < -88.73] = 0  # as in eager, where exp(-x) overflows
    for result, expected in zip(results, exact):
        result, expected = result.cpu(), expected.to(dtype)
        numbers = ~expected.isnan()
        assert torch.equal(result.isnan(), ~numbers)
        steps = (result.view(torch.int16).int() - expected.view(torch.int16).int())[numbers].abs()
        assert steps.max() <= 1 and steps.float().mean() < 1e-3
    assert all(f"approx_{name}(" in source(compiled) for name in ("exp", "tanh", "reciprocal", "div"))


@pytest.mark.parametrize(
    ("fn", "ends", "bound"),
    [
        (torch.exp, (-87, 88), lambda x: (10 + 1.5 * x.abs()) * 2**-24),
        (torch.tanh, (-10, 10), lambda x: 2**-18),
        (torch.tanh, (-0.4, 0.4), lambda x: 2**-18),
    ],
)
def test_errors_before_the_rounding(executor, monkeypatch, fn, ends, bound):  # noqa: F811
    def everywhere(trace, claimed):
        forms = {prims.exp: prims.approx_exp, prims.tanh: prims.approx_tanh}
        return rewrite(trace, "approximate", lambda op: forms[op.symbol](*op.args))

    monkeypatch.setattr(cuda, "cheaper_arithmetic", everywhere)
    x, compiled = torch.linspace(*ends, 20000), executor.jit(lambda x: fn(x))
    error = (compiled(x.to(executor.device)).cpu() / fn(x.double()) - 1).abs()
    assert "approx" in source(compiled) and (error <= bound(x)).all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.float().exp(),
        lambda x: (x.float().tanh().bfloat16(), x.float().tanh().sum()),
        lambda x: torch.where(x.float().exp() > 2, x, 0),
        lambda x: x.float().exp().floor().bfloat16(),
        lambda x: x.double().exp().bfloat16(),
    ],
)
def test_what_is_not_only_rounded_to_a_half_type_stays_accurate(executor, fn):  # noqa: F811
    assert "approx" not in source(executor.check(fn, torch.randn(64).bfloat16()))


def test_backward_recomputes_the_bits_of_forward(executor):  # noqa: F811
    """The maximum's gradient goes to the elements that equal it, though only forward needs all of `y`."""

    def fn(x):
        y = x.float().exp()
        return y.sum(), (y * 3).bfloat16().amax(-1)

    assert "approx_exp" not in source(executor.check(fn, torch.randn(9, 40).bfloat16().requires_grad_()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_division_by_a_number_is_a_multiplication(executor, dynamic):  # noqa: F811
    x, compiled = torch.randn(999), executor.jit(lambda x, by: x / by, dynamic=dynamic)
    for by in (3.0, 0.7, -49.0):
        assert torch.equal(compiled(x.to(executor.device), by).cpu(), x * (1 / by))


def test_divisions_that_a_reciprocal_would_spoil_stay(executor):  # noqa: F811
    x = torch.arange(1.0, 500) * 41
    compiled = executor.jit(lambda x: ((x / 41).floor(), x * 1e-30 / 1e-40, x / math.inf))
    whole, scaled, zeros = (y.cpu() for y in compiled(x.to(executor.device)))
    assert torch.equal(whole, torch.arange(1.0, 500)) and scaled.isfinite().all() and not zeros.any()
