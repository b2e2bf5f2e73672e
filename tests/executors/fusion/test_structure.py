import pytest
import torch

import tracefuse
from tracefuse.executors.cpu.executor import CpuExecutor


@pytest.fixture
def renders(monkeypatch):
    found, render = [], CpuExecutor.render
    monkeypatch.setattr(CpuExecutor, "render", lambda *args: found.append(args[1]) or render(*args))
    return found


def test_equal_layers_are_written_once(renders):
    def network(x, weights):
        for w in weights:
            x = (x @ w).tanh()
        return x

    torch.manual_seed(0)
    x, weights = torch.randn(16, 32), [torch.randn(32, 32) / 6 for _ in range(5)]
    torch.testing.assert_close(tracefuse.jit(network, on_error="raise")(x, weights), network(x, weights))
    assert len(renders) == 1


NEARLY_EQUAL = {
    "sign of zero": (lambda x, y: x * 0.0, lambda x, y: x * -0.0),
    "constant": (lambda x, y: x + 2, lambda x, y: x + 3),
    "shared operand": (lambda x, y: x * y + x, lambda x, y: x * y + y),
    "one buffer or two": (lambda x, y: x * x.t(), lambda x, y: x * y.t()),
    "strides": (lambda x, y: x * y, lambda x, y: x * y.t()),
    "offset": (lambda x, y: x[1:] * y[1:], lambda x, y: x[1:] * y[:-1]),
    "divisor": (lambda x, y: x + torch.arange(32) // 3, lambda x, y: x + torch.arange(32) // 5),
    "rounding": (lambda x, y: x.half().float() * y, lambda x, y: x.bfloat16().float() * y),
    "reduced dim": (lambda x, y: x * y.sum(0, keepdim=True), lambda x, y: x * y.sum(1, keepdim=True)),
    "reduction": (lambda x, y: x * y.amax(1, keepdim=True), lambda x, y: x * y.amin(1, keepdim=True)),
    "side of a product": (lambda x, y: x @ y, lambda x, y: x @ y.t()),
}


@pytest.mark.parametrize("name", NEARLY_EQUAL)
def test_kernels_that_differ_in_one_thing_are_not_confused(name, renders):
    first, second = NEARLY_EQUAL[name]

    def both(a, b, c, d):
        # Torch runs the sorts. They keep the two apart, and give both the same kind of operands.
        return first(a.sort().values, b.sort().values), second(c.sort().values, d.sort().values)

    torch.manual_seed(0)
    args = [torch.randn(32, 32) for _ in range(4)]
    actual, expected = tracefuse.jit(both, on_error="raise")(*args), both(*args)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert all(torch.equal(x.signbit(), y.signbit()) for x, y in zip(actual, expected))
    assert len(renders) >= 2
