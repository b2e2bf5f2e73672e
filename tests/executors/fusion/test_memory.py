import pytest
import torch

import tracefuse
from tests.support.harness import assert_same
from tracefuse.tracer.traits import has_product


def reused(trace):
    kernels = (k.kernel for op in trace.ops for k in getattr(op.symbol, "kernels", ()))
    return [store.reuses for kernel in kernels for store in kernel.stores if store.reuses]


def test_a_kernel_writes_over_a_dead_product(fusing):
    compiled = fusing.check(
        lambda x, w: torch.softmax(x @ w, -1) * 2, torch.randn(3, 5, 8), torch.randn(8, 8)
    )
    assert len(reused(tracefuse.last_traces(compiled)[-1])) == 1


@pytest.mark.parametrize(
    "read", [lambda y: y.t(), lambda y: y.flip(0), lambda y: y.roll(1, 1), lambda y: y[:1]]
)
def test_a_buffer_that_is_read_elsewhere_is_kept(fusing, read):
    def fn(x):
        y = x @ x
        return y + read(y)

    assert reused(tracefuse.last_traces(fusing.check(fn, torch.randn(8, 8)))[-1]) == []


def test_a_retained_graph_keeps_its_saved_tensors(fusing):
    x = torch.randn(8, 8, device=fusing.device, requires_grad=True)
    fn = lambda x: (x @ x).sin()  # noqa: E731
    compiled = fusing.jit(fn)
    (want,) = torch.autograd.grad(fn(x).sum(), x)
    total = compiled(x).sum()
    for keep in (True, True, False):
        assert_same(torch.autograd.grad(total, x, retain_graph=keep)[0], want)
        backward = tracefuse.last_backward_traces(compiled)[-1]
        assert set(reused(backward)).isdisjoint(backward.inputs) == keep


def test_an_update_is_written_straight_into_its_input(fusing):
    def step(weight, momentum, gradient):
        momentum.mul_(0.9).add_(gradient)
        weight.sub_(momentum, alpha=0.1)

    compiled = fusing.check(step, torch.randn(9, 4), torch.randn(9, 4), torch.randn(9, 4))
    assert {value.name for value in reused(tracefuse.last_traces(compiled)[-1])} == {"weight", "momentum"}
    weight, *others = (torch.randn(9, 4, device=fusing.device) for _ in range(3))
    compiled(weight, *others)
    assert weight._version > 0


def test_a_swap_reads_the_old_values(fusing):
    def swap(a, b):
        old = a.clone()
        a.copy_(b * 2)
        b.copy_(old + 1)

    fusing.check(swap, torch.randn(40), torch.randn(40))


def test_an_input_is_not_written_before_a_step_that_may_fault(cpu):
    def fn(total, x, index):
        total.add_(1)
        return (x @ x)[index]

    total, x = torch.zeros(5), torch.randn(3, 3)
    with pytest.raises(IndexError):
        cpu.jit(fn)(total, x, torch.tensor([7]))
    assert total.tolist() == [1] * 5  # once, as eager leaves it


def test_what_a_custom_op_has_seen_is_kept(cpu):
    seen = []

    @torch.library.custom_op("tracefuse_reuse_test::remember", mutates_args=())
    def remember(x: torch.Tensor) -> torch.Tensor:
        seen.append(x)
        return x + 1

    remember.register_fake(torch.empty_like)
    cpu.jit(lambda x: (y := x @ x) * remember(y))(torch.eye(4))
    assert torch.equal(seen[-1], torch.eye(4))


def test_a_column_sum_is_written_over_a_small_buffer_that_all_tasks_have_read(cpu):
    def fn(x, w):
        row = w[:1] @ torch.ones(4, 4096)
        return (x * row).sin().sum(0)

    def reads_it_last(x, w):
        row = w[:1] @ torch.ones(4, 4096)
        return (x * row).sin().sum(0) + row[0].flip(0)

    args = torch.randn(1024, 4096), torch.randn(4, 4)
    assert [x.numel for x in reused(tracefuse.last_traces(cpu.check(fn, *args))[-1])].count(4096) == 1
    cpu.check(reads_it_last, *args)


def test_of_two_products_the_one_that_frees_memory_comes_first(fusing):
    def fn(x, w, v):
        hidden = (x @ w).exp()
        return x @ v, hidden.t() @ x

    compiled = fusing.check(fn, torch.randn(64, 8), torch.randn(8, 32), torch.randn(8, 16))
    products = [op.result.shape for op in tracefuse.last_traces(compiled)[-1].ops if has_product(op)]
    assert products == [(64, 32), (32, 8), (64, 16)]
