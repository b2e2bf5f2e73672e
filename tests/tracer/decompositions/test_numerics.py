"""Values at which a formula that is right on paper gives another result than eager's kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.harness import assert_same, run

LEVELS = torch.tensor([0.1, 0.7, 3.3, 1000.1, -1e9 / 3, 1e-7])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_elements_have_no_spread(executor, dtype):
    def fn(rows, columns):
        return (
            *(x.std(dim) for x, dim in ((rows, 1), (columns, 0))),
            torch.var_mean(rows, 1)[1] - rows[:, 0],
            F.layer_norm(rows, (771,), eps=1e-12),
            F.group_norm(rows[None], 6, eps=1e-12),
            F.batch_norm(columns, None, None, training=True, eps=1e-12),
        )

    rows = (LEVELS.to(executor.device, dtype) / 3)[:, None].repeat(1, 771).requires_grad_()
    found = executor.jit(fn)(rows, rows.detach().T.contiguous().requires_grad_())
    assert not any(y.any() for y in found[:-1])
    assert not executor.fuses or not found[-1].any()  # torch's own kernel rounds here
    assert not torch.autograd.grad(found[0].sum(), rows)[0].any()


@pytest.mark.parametrize(("spread", "mean"), [(300, 1.7e9), (1e20, 0), (1e-25, 0), (1e35, 1e37)])
def test_the_spread_of_extreme_data_and_its_gradient_are_accurate(executor, spread, mean):
    if executor.device != "cpu" and spread != 300:
        pytest.skip("eager adds up in float32 there")
    fn = lambda x: (x.std(0), x.std(1))  # noqa: E731
    x = (torch.randn(400, 40) * spread + mean).requires_grad_()
    got, want = run(executor.jit(fn), (x,), executor.device), run(fn, (x.double(),), executor.device)
    torch.testing.assert_close(got["results"], want["results"], rtol=1e-5, atol=0, check_dtype=False)
    if executor.fuses:
        assert_same(got["gradients"][0], want["gradients"][0].float())


def test_running_statistics_of_data_with_a_large_mean(executor):
    def fn(x, mean, variance):
        F.batch_norm(x, mean, variance, training=True, momentum=1.0)
        return mean, variance

    x = torch.randn(400, 8, device=executor.device) * 300 + 1.7e9
    got = executor.jit(fn)(x, x.new_zeros(8), x.new_ones(8))
    if executor.fuses:
        assert_same(got, (x.double().mean(0).float(), x.double().var(0).float()))
    assert_same(got[0], x.mean(0))


def test_powers_at_the_edges_whether_the_exponent_is_fixed_or_varies(executor):
    x = torch.tensor([-math.inf, -2.0, -0.0, 0.0, 0.3, math.inf], requires_grad=True)
    exponents = (1.5, 2.5, 0.0, 1.0, 2.0, 0.5, -0.5, -1.0, 3.0, -2.0)

    def powers(x):
        return [x**exponent for exponent in exponents]

    def with_gradients(fn, x):
        x = x.detach().to(executor.device).requires_grad_()
        results = fn(x)
        return results, [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in results]

    compiled = executor.jit(lambda x, exponent: x**exponent)
    want = with_gradients(powers, x)
    assert_same(with_gradients(lambda x: [compiled(x, exponent) for exponent in exponents], x), want)
    separate = executor.jit(lambda *xs: [x**exponent for x, exponent in zip(xs, exponents)])
    xs = [x.detach().to(executor.device, copy=True).requires_grad_() for _ in exponents]
    results = separate(*xs)
    assert_same((results, list(torch.autograd.grad([y.sum() for y in results], xs))), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scalar_is_rounded_to_a_half_type_where_eager_rounds_it(executor, dtype, dynamic):
    if executor.device != "cpu":
        pytest.skip("only the CPU's kernels round a scalar first")

    def fn(x, wide, number, count):
        by_number = x + number, x - number, number - x, x * number, x / number, torch.div(number, x)
        by_tensor = x - wide, wide - x, x * wide, wide * x, x / wide, wide / x, x / count
        return *by_number, *by_tensor, torch.addcmul(x, x, wide), torch.add(x, x, alpha=number)

    x = torch.linspace(0.25, 0.35, 64, device=executor.device).to(dtype)
    args = x, torch.tensor(0.3, dtype=torch.float64), 0.3, torch.tensor(2051)
    for got, want in zip(executor.jit(fn, dynamic=dynamic)(*args), fn(*args), strict=True):
        assert torch.equal(got, want)
