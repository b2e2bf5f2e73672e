"""The smallest program for each kind of fault that the fuzzer has found."""

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same


def write_below_an_expand(x, y):
    x = x.clone()
    x[:, None].expand(2, -1, 3, -1)[0, :, 1].mul_(y)
    return x


def write_below_an_overlapping_unfold(x, y):
    x = x.clone()
    x.unfold(1, 3, 1)[:, 0].mul_(y[:3])
    return x


def writes_into_a_fresh_tensor(x, y):
    like, plain = torch.zeros_like(x), torch.ones(x.shape, device=x.device)
    for fresh in (like, plain):
        fresh[0] = y
        fresh[1:3] *= x[0]
    return like, plain


def writes_in_a_row_through_one_view(x, y):
    x = x.clone()
    view = x[1:].t()[::2]
    view.add_(1)
    between = x * 2
    view.mul_(3).add_(y[1:]).sub_(2)
    with torch.no_grad():
        view.mul_(5)
    return between, view.neg_()[1:] + 1, x


def stale_view_in_an_op_without_a_gradient(x, y):
    view = x.sin().reshape(2, 8)
    view[1].neg_()
    return torch.zeros_like(view), view * y[0]


def dense_unfold(x, y):
    return (x + y).unfold(-1, 2, 2)


PROGRAMS = [value for value in list(globals().values()) if getattr(value, "__module__", None) == __name__]


@pytest.mark.parametrize("program", PROGRAMS)
def test_matches_eager(executor, program):
    x, y = torch.randn(4, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    compiled = executor.check(program, x, y, fused=False)
    assert bool(tracefuse.explain(compiled).kernels) == executor.fuses


@pytest.mark.parametrize("repeating", [lambda x: x.expand(3, 4), lambda x: x.unfold(0, 2, 1)])
@pytest.mark.filterwarnings("ignore::tracefuse.tracer.errors.TracefuseWarning")
def test_write_to_part_of_an_input_whose_elements_share_memory(cpu, repeating):
    def fn(x):
        x[1].add_(1)
        return x * 2

    got, want = torch.arange(4.0), torch.arange(4.0)
    assert cpu.jit(fn, fullgraph=False)(repeating(got)).equal(fn(repeating(want))) and got.equal(want)


def test_strides_of_a_half_op_on_an_expanded_operand(executor):
    x = torch.randn(2, 32, 1, dtype=torch.float16).expand(2, 32, 4)
    executor.check(torch.sub, x, torch.randn(2, 2, 32, 4, dtype=torch.float16))


def test_index_fill_keeps_the_order_of_an_input_with_gaps(executor):
    executor.check(
        lambda x, index: x.index_fill(1, index, 3), torch.randn(3, 8).t()[::2], torch.tensor([0, 2])
    )


def test_the_old_value_of_a_mutated_input_with_gaps_reaches_backward(executor):
    def gradient(fn):
        base = torch.arange(80.0, device=executor.device, requires_grad=True)
        return torch.autograd.grad(fn((base * 1).as_strided((40, 1), (2, 0))).sum(), base)

    fn = lambda x: x.mul_(x.clone())  # noqa: E731
    assert_same(gradient(executor.jit(fn)), gradient(fn))


def test_a_symbolic_size_that_is_one_broadcasts(executor):
    fn = lambda x: (x / 2)[-2:3:2] + x  # noqa: E731
    executor.check(fn, torch.randn(3, 7, requires_grad=True), dynamic=True)
