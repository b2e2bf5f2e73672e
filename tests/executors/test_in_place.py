"""A write to a few elements of a large tensor costs what it changes."""

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same, like
from tracefuse.executors import in_place

ROWS, WIDTH = 1024, 64


def by_rows(bank, rows, x):
    bank[rows] = x.tanh()


def by_slice(bank, rows, x):
    bank[5:9, ::2] = x[:, :32] * 2


def by_position(bank, rows, x):
    bank[rows[1]] = x[0] + 1


def through_a_flat_view(bank, rows, x):
    bank.view(-1)[rows * 7] = x[:, 0].exp()


def through_a_transposed_part(bank, rows, x):
    bank.view(2, -1, WIDTH)[1].t().index_copy_(1, rows, x.t() * 3)


def accumulating(bank, rows, x):
    bank.index_add_(0, rows // 8, x.sin())


def scattering(bank, rows, x):
    bank.scatter_(0, rows[:, None].expand(4, WIDTH), x + 1).scatter_add_(1, rows[None] % WIDTH, x[:1] * 2)


def filling(bank, rows, x):
    bank.index_fill_(0, rows - 8, 2.5)[-1].zero_()


def updating(bank, rows, x):
    bank[3] += x.sum(0)
    bank[rows] *= x


def from_itself(bank, rows, x):
    bank[1:5] = bank[0:4].clone()


def after_a_read(bank, rows, x):
    old = bank[rows]
    bank[rows] = x.cos()
    return (old + x) @ bank[:WIDTH] + old


def through_data(bank, rows, x):
    bank.data[rows] = x * 2


WRITES = [
    *(by_rows, by_slice, by_position, through_a_flat_view, through_a_transposed_part, accumulating),
    *(scattering, filling, updating, from_itself, after_a_read, through_data),
]


def arguments(device="cpu"):
    given = torch.randn(ROWS, WIDTH), torch.tensor([7, 1, 300, 20]), torch.randn(4, WIDTH)
    return [x.to(device) for x in given]


def copies_of_large_tensors(compiled):
    report = tracefuse.explain(compiled)
    copies = [f for f in report.fallbacks if "in a copy" in f.reason or f.reason.endswith("back")]
    return copies + [kernel for kernel in report.kernels if kernel.bytes > ROWS * WIDTH * 2]


@pytest.mark.parametrize("write", WRITES)
def test_an_input_is_written_in_place(executor, write):
    def f(bank, rows, x):
        return write(bank, rows, x), bank[:3] * x[0]

    compiled = executor.check(f, *arguments(executor.device), fused=False)
    assert not copies_of_large_tensors(compiled)
    bank, *rest = arguments(executor.device)
    compiled(bank, *rest)
    assert (bank._version > 0) == (write is not through_data)


def test_a_position_that_varies(cpu):
    def f(bank, position, x):
        bank[position : position + 4] = x * 2
        bank[None, -position, ..., 1] = 5
        bank.t()[:, position - 1] += x[0]
        return bank[position].sum() + bank.view(2, -1, 8)[x[0, :2].sign().long(), position, 2:]

    compiled, (bank, _, x) = cpu.jit(f), arguments()
    twin = bank.clone()
    for position in range(3, 1000, 90):
        assert_same((compiled(bank, position, x), bank), (f(twin, position, x), twin))
    assert not copies_of_large_tensors(compiled) and tracefuse.cache_misses(compiled) <= 3


def test_a_buffer_that_the_program_fills(fusing):
    def f(x, w):
        states = x.new_zeros(32, *x.shape)
        for step in range(12):
            states[step] = (x := (x @ w).tanh())
        return states

    compiled = fusing.check(f, *(torch.randn(64, 64, device=fusing.device) / 8 for _ in "xw"), fused=False)
    assert sum(op.symbol is in_place.write for op in tracefuse.last_traces(compiled)[-1].ops) == 10


def test_old_values_that_are_needed_later_stay(cpu):
    def f(bank, rows, x):
        before = bank.clone()
        bank[rows] = x
        return before - bank.flip(0)

    cpu.check(f, *arguments(), fused=False)


@pytest.mark.parametrize("reads_the_bank", [False, True])
def test_a_memory_bank_in_training(cpu, reads_the_bank):
    def f(bank, rows, x):
        y = x.tanh()
        score = y @ bank.clone().t() if reads_the_bank else y
        bank[rows] = y.detach()
        return score.square().sum()

    bank, rows, x = arguments()
    compiled = cpu.check(f, bank, rows, x.requires_grad_(), fused=False)
    assert reads_the_bank or not copies_of_large_tensors(compiled)


def test_rows_of_a_parameter_are_updated(cpu):
    def f(table, rows, x):
        with torch.no_grad():
            table[rows] -= x
        return table[rows + 1].sum()

    table, rows, x = arguments()
    cpu.check(f, table.requires_grad_(), rows, x, fused=False)


@pytest.mark.parametrize("write", WRITES)
def test_a_call_that_fails_later_writes_once_as_in_eager(cpu, write):
    def f(bank, rows, x, bad):
        write(bank, rows, x)
        bank.index_add_(0, bad, x[:1] * 2)

    given = [*arguments(), torch.tensor([ROWS])]
    twins = [like(x, "cpu") for x in given]
    for fn, args in ((cpu.jit(f), given), (f, twins)):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fn(*args)
    assert_same(given, twins)
