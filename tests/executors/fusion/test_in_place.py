"""A write to a few elements of a large tensor costs what it changes."""

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same, like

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


def kernels_beside_products(compiled):
    return [kernel for kernel in tracefuse.explain(compiled).kernels if not kernel.name.startswith("product")]


def copies_of_large_tensors(compiled):
    copies = [f for f in tracefuse.explain(compiled).fallbacks if f.reason.endswith("back")]
    return copies + [
        kernel for kernel in kernels_beside_products(compiled) if kernel.bytes > ROWS * WIDTH * 2
    ]


@pytest.mark.parametrize("write", WRITES)
def test_an_input_is_written_in_place(fusing, write):
    def f(bank, rows, x):
        return write(bank, rows, x), bank[:3] * x[0]

    compiled = fusing.check(f, *arguments(fusing.device))
    assert not copies_of_large_tensors(compiled)
    bank, *rest = arguments(fusing.device)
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
    assert sum(k.bytes for k in kernels_beside_products(compiled)) < 2.5 * 32 * 64 * 64 * 4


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
        bank.index_add_(0, bad + (bank[0] @ x[0] > 1e9), x[:1] * 2)  # known only after the first write

    given = [*arguments(), torch.tensor([ROWS])]
    twins = [like(x, "cpu") for x in given]
    for fn, args in ((cpu.jit(f), given), (f, twins)):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fn(*args)
    assert_same(given, twins)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_repeated_indices(fusing, dtype):
    def f(bank, other, rows, x):
        bank[rows] = x
        other.index_add_(0, rows.flatten(), x.flatten(0, 1))

    bank, other, x = (torch.randint(9, shape).to(dtype) for shape in [(ROWS, WIDTH)] * 2 + [(2, 3, WIDTH)])
    compiled = fusing.check(f, bank, other, torch.tensor([[4, 9, 4], [9, 4, 0]]).t().contiguous().t(), x)
    assert sum(kernel.bytes for kernel in tracefuse.explain(compiled).kernels) < bank.nbytes // 2


def test_a_gradient_passes_through_a_write_into_an_input(fusing):
    def f(bank, rows, x):
        bank[rows] = x.tanh()
        return bank[:8] * 2

    bank, rows, x = arguments()
    compiled = fusing.check(f, bank, rows, x.requires_grad_())
    forward = [kernel for kernel in tracefuse.explain(compiled).kernels if kernel.phase == "forward"]
    assert sum(kernel.bytes for kernel in forward) < bank.nbytes // 8


def test_a_product_is_written_in_place(fusing):
    def f(x, w, rows):
        y = x @ w
        y[2:][rows] = 0
        y[:, 0] += 1
        return y @ w

    x, rows, _ = arguments()
    assert not copies_of_large_tensors(fusing.check(f, x, torch.randn(WIDTH, WIDTH), rows))


def test_an_input_with_gaps(fusing):
    bank, rows, x = arguments()
    compiled = fusing.check(
        lambda bank, rows, x: by_rows(bank, rows, x) or bank[7].clone(), bank[::3], rows, x
    )
    assert not copies_of_large_tensors(compiled)


def test_a_decode_step_needs_no_journal(fusing):
    def step(caches, position, x, w):
        for cache in caches:
            cache.index_copy_(1, position, x[:, None].tanh())
            x = (x[:, None] @ w @ cache.mT @ cache)[:, 0]
        return x

    caches, x, w = [torch.randn(2, 8, 16) / 4 for _ in range(3)], torch.randn(2, 16), torch.randn(16, 16)
    compiled = fusing.check(step, caches, torch.tensor([5]), x, w)
    assert "note_for_undo" not in str(tracefuse.last_traces(compiled)[-1])
    assert len(kernels_beside_products(compiled)) == 1 + len(caches)


def test_a_hook_that_raises_finds_the_write_unmade(cpu):
    def f(bank, rows, x):
        y = x.tanh()
        bank.index_add_(0, rows, y.detach())
        return y * y

    def refuse(tensor):
        raise ValueError("no room")

    bank, rows, x = arguments()
    compiled, before = cpu.jit(f), bank.clone()
    with (
        torch.autograd.graph.saved_tensors_hooks(refuse, lambda x: x),
        pytest.raises(ValueError, match="room"),
    ):
        compiled(bank, rows, x.requires_grad_())
    assert_same(bank, before)


def test_a_copy_that_is_taken_between_two_writes(fusing):
    def f(bank, rows, x):
        bank[rows] = x
        between = bank.clone()
        bank[rows + 1] = x * 2
        return between

    fusing.check(f, *arguments(fusing.device))


def test_backward_does_not_see_a_later_write_to_a_result(cpu):
    def f(bank, rows, x):
        whole = bank @ bank[:WIDTH]
        part = whole[:WIDTH]
        part[rows % WIDTH] = 1.5
        copy = part.clone()
        return whole, copy, (x @ copy).sum()

    def gradient(fn):
        torch.manual_seed(0)
        bank, rows, x = arguments()
        whole, _, loss = fn(bank, rows, x.requires_grad_())
        whole.zero_()
        return torch.autograd.grad(loss, x)

    assert_same(gradient(cpu.jit(f)), gradient(f))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_torch_assigns_in_place_what_no_kernel_can(cpu, dtype):
    def f(bank, mask, x):
        bank[mask] = x * 2
        return mask.sum()

    bank, rows, x = arguments()
    args = bank.to(dtype), torch.zeros(ROWS, dtype=torch.bool).index_fill(0, rows, True), x.to(dtype)
    compiled = cpu.check(f, *args, fused=False)
    assert not copies_of_large_tensors(compiled)
    before = args[0].clone()
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(args[0], ~args[1], args[2])
    assert_same(args[0], before)
