"""Complex tensors in kernels, as pairs of reals."""

import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same, computed_by_torch, run

C64, C128 = torch.complex64, torch.complex128


def leaf(*shape, dtype=C64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def rotary(x, freqs_cis):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * freqs_cis[:, None]).flatten(3).type_as(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rotary_embedding_is_one_kernel_each_way_for_any_length(fusing, dtype):
    compiled = fusing.jit(rotary, dynamic=True)
    for length in (70, 9):
        x = torch.randn(2, length, 4, 64, dtype=dtype, device=fusing.device, requires_grad=True)
        freqs_cis, g = torch.randn(length, 32, dtype=C64, device=fusing.device), torch.randn_like(x)
        got, want = (fn(x, freqs_cis) for fn in (compiled, rotary))
        assert_same((got, torch.autograd.grad(got, x, g)), (want, torch.autograd.grad(want, x, g)))
    assert len(tracefuse.explain(compiled).kernels) == 2
    assert computed_by_torch(compiled) == []


PROGRAMS = {
    "arithmetic": lambda z, w, x: (z * w - 2j) / (w + x) + torch.sub(1.5 - z, x, alpha=2 - 1j) - z**2 * w**-1,
    "parts": lambda z, w, x: z.abs() * w.angle() + (z * w.conj()).imag - z.conj().imag * w.conj().real,
    "polar": lambda z, w, x: torch.polar(x.abs(), z.real).exp() * torch.complex(x, w.imag) + z.sgn(),
    "sums": lambda z, w, x: (
        (z * w).sum(0),
        (z / z.mean()).mean(-1, keepdim=True),
        x.detach().sum(dtype=C64),
    ),
    "moves": lambda z, w, x: torch.cat([z.t().flip(0)[1:], torch.where(x > 0, z, 1j).t() * 2, x.t()]),
    "pads": lambda z, w, x: F.pad(z.tril(), (1, 2)).masked_fill(z[:, :1] == w[0], 2 - 1j),
    "scalars": lambda z, w, x: (x * 1j).exp() / (2 + 1j) * (0.5j * z).sum() * 1j,
    "rows": lambda z, w, x: z.detach()[(x[:, 0] > 0) * 3] * w,
    "casts": lambda z, w, x: (z.to(C64) * x.half(), z.to(C128), x.to(C64) + torch.full_like(z, 0.1 + 0.2j)),
    "split": lambda z, w, x: torch.stack([a * b for a, b in zip(z.chunk(2), (w, w.conj()))], -1).flatten(1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_eager(fusing, name):
    dtype = C128 if name in ("arithmetic", "split") else C64
    z = leaf(20, 6, dtype=dtype).t().detach().requires_grad_()
    fusing.check(PROGRAMS[name], z, leaf(20, dtype=dtype), leaf(6, 20, dtype=dtype.to_real()))


def test_parts_that_are_read_under_a_mask(cpu):
    """GCC 12 vectorised these loops, and read each part in place of the other."""

    def padded(z, w):
        return F.pad(z, (1, 2), value=2).roll(1, 0) * F.pad(w, (2, 1))

    def written(z, w):
        out = torch.zeros(5, 8, dtype=C64)
        out[:4, :3] = z[:, :3] * w[:, :3].conj()
        out[4] = 1j
        return out

    for fn in (padded, written):
        cpu.check(fn, leaf(4, 6), leaf(4, 6))


def test_extreme_values_neither_overflow_nor_turn_into_nan(fusing):
    def fn(z, w):
        return z / w, z * w, z + w, z - 1, z.abs(), z.angle(), z.exp(), z == w

    numbers = [0.0, -0.0, 1.0, -3e30, 1e-30, 89.0, math.inf, -math.inf, math.nan]
    z = torch.view_as_complex(torch.tensor([*itertools.product(numbers, numbers)], device=fusing.device))
    for got, want in zip(fusing.jit(fn)(z[:, None], z), fn(z[:, None], z)):
        got, want = (torch.view_as_real(x.to(C128)) for x in (got, want))
        size = want.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True) + 1e-32  # a part may cancel
        torch.testing.assert_close(got / size, want / size, rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("length", [200, 1 << 15])
def test_products_are_rounded_before_they_are_added(cpu, length):
    """Or a value that is recomputed would have other bits than one that was stored."""
    z = torch.randn(length, dtype=C64)
    assert not cpu.jit(lambda z, w: z * w.conj())(z, z.clone()).imag.any()
    assert not cpu.jit(lambda z, w: -z * w)(z, torch.complex(z.imag, z.real)).real.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_large_transposed_and_half_pairs(fusing, dtype):
    def fn(x, w):
        z = torch.view_as_complex(x.float())
        return torch.view_as_real(z * w).to(dtype), (z.t() * 2).contiguous()

    fusing.check(fn, torch.randn(130, 201, 2, dtype=dtype), torch.randn(201, dtype=C64))


def test_a_slice_of_a_large_input_is_written_in_place(fusing):
    def step(state, z):
        state[3, 1:] = z * z

    compiled = fusing.check(step, torch.randn(64, 101, dtype=C64), torch.randn(100, dtype=C64))
    assert "write_in_place(" in str(tracefuse.last_traces(compiled)[-1])


def test_constants_keep_double_precision(fusing):
    z = torch.ones(3, dtype=C128, device=fusing.device)
    got = fusing.jit(lambda z: z * torch.tensor(0.1 + 0.7j, dtype=C128) + torch.full_like(z, 0.3j))(z)
    assert got.tolist() == [0.1 + 0.7j + 0.3j] * 3


def test_inputs_with_a_lazy_sign(executor):
    def fn(z, x):
        return z * x + z.imag, z.mT @ z, x[1:], z.is_conj()

    compiled, base = executor.jit(fn), leaf(4, 4).to(executor.device)
    for z, x in itertools.product([base * 1, base.conj()], [base.imag, base.conj().imag]):
        got, want = compiled(z, x), fn(z, x)
        assert got[2].data_ptr() == want[2].data_ptr()
        gradients = (
            torch.autograd.grad(sum(y.abs().sum() for y in r[:3]), base, retain_graph=True)
            for r in (got, want)
        )
        assert_same((got, next(gradients)), (want, next(gradients)))


def test_an_input_with_a_lazy_sign_is_written_eagerly(cpu):
    z = torch.randn(5, dtype=C64)
    want = torch.complex(z.real, z.imag * 2 - 1)
    with pytest.warns(match="lazily"):
        tracefuse.jit(lambda x: x.mul_(2).add_(1))(z.conj().imag)
    assert_same(z, want)


def test_writes_through_views(executor):
    def fn(z, x):
        torch.view_as_complex(x).mul_(z)
        z.imag[1:] += 1
        z.conj().imag[0] = 3
        z[2] = z[3] * 1j
        return z.conj().mul_(2 + 1j).real * 1

    executor.check(fn, torch.randn(6, dtype=C64), torch.randn(6, 2), fused=False)


def test_results_share_memory_as_in_eager(fusing):
    def fn(z):
        w = z * 2
        return w, torch.view_as_real(w), z.clone(), z.real.clone(), z[:1].imag * 1, z * 2, z.real

    z = leaf(4).to(fusing.device)
    got, want = (
        [x.untyped_storage().data_ptr() for x in (*r, z)] for r in [*(f(z) for f in (fusing.jit(fn), fn))]
    )
    assert [*map(got.index, got)] == [*map(want.index, want)]
    for x in (z, z.detach()):
        result = fusing.jit(lambda z: z * z)(x)
        assert not result._is_view()
        result.mul_(2)


def test_libraries_get_the_kernels_results_without_copies(fusing):
    def convolve(u, kernel, mixing):
        spectrum = torch.fft.rfft(u) * torch.fft.rfft(kernel).conj() * 0.5
        return torch.fft.irfft(mixing.mH @ spectrum)

    args = torch.randn(8, 64), torch.randn(64), torch.randn(8, 8, dtype=C64)
    report = tracefuse.explain(compiled := fusing.check(convolve, *args, fused=False))
    assert len(report.kernels) == 1
    assert all("fft" in op for op in computed_by_torch(compiled))
    fusing.check(convolve, *(x.requires_grad_() for x in args), fused=False)


def test_a_lone_product_between_ffts_stays_with_torch(cpu):
    def convolve(u, kernel):
        return torch.fft.irfft(torch.fft.rfft(u) * torch.fft.rfft(kernel))

    compiled = cpu.check(convolve, torch.randn(8, 64), torch.randn(64), fused=False)
    assert not tracefuse.explain(compiled).kernels


@pytest.mark.parametrize("view", [torch.Tensor.t, torch.Tensor.conj], ids=["t", "conj"])
def test_a_large_input_that_only_we_save_may_be_written_before_backward(cpu, view):
    def fn(z):
        return (z + 1) * (z * 2)

    z, found = leaf(130, 130), []
    for f in (cpu.jit(fn), fn):
        given = view(z * 1)
        y = f(given)
        given.detach().zero_()
        found.append(torch.autograd.grad(y.abs().sum(), z))
    assert_same(*found)


def test_numbers_and_sizes_that_vary_stay_generic(cpu):
    def fn(z, step):
        return torch.sub(step - z * step, z / z.shape[0], alpha=step) / step

    compiled = cpu.jit(fn, dynamic=True)
    for length, step in ((5, 0.3), (7, 0.7), (9, -2.5), (11, 4.5)):
        args = [leaf(length), step]
        assert_same(run(compiled, args, "cpu"), run(fn, args, "cpu"))
    assert tracefuse.cache_misses(compiled) <= 2


def test_higher_derivatives_and_batches(cpu):
    def energy(z, w):
        return ((z * w.conj()).exp() / (w + 3)).abs().sum()

    z, w = leaf(2, 3, dtype=C128), leaf(3, dtype=C128)
    assert torch.autograd.gradgradcheck(cpu.jit(energy), (z, w), check_undefined_grad=False, fast_mode=True)
    cpu.check(torch.func.vmap(torch.func.grad(energy), (0, None)), z.detach(), w.detach())
    cpu.check(lambda z, w: torch.func.jvp(energy, (z, w), (z * 1j, w)), z.detach(), w.detach())


def test_generic_sizes_in_a_convolution_by_fft(cpu):
    def convolve(u, kernel):
        return torch.fft.ifft(torch.fft.fft(u) * (kernel * 1j).exp()).abs().mean(-1)

    compiled = cpu.jit(convolve, dynamic=True)
    for rows, length in ((3, 40), (5, 301), (2, 7)):
        args = [leaf(rows, length), leaf(length, dtype=torch.float32)]
        assert_same(run(compiled, args, "cpu"), run(convolve, args, "cpu"))


def test_empty_and_single_elements(executor):
    def fn(z, w):
        return z * w, (z * w).sum(0), w.abs() * w, torch.cat([z.flatten(), w.view(1) * 2])

    executor.check(fn, leaf(0, 1), leaf(), fused=False)
    executor.check(fn, leaf(1, 1), leaf())


@pytest.mark.parametrize(
    "fn",
    [
        torch.floor,
        torch.amax,
        lambda z: z < 0,
        lambda z: z.real.masked_fill(z == z, 1j),
        lambda z: z.abs().mul_(z),
    ],
)
def test_what_eager_refuses_raises(cpu, fn):
    z = torch.randn(200, 200, dtype=C64)
    with pytest.raises(RuntimeError) as eager:
        fn(z)
    with pytest.raises(type(eager.value)), warnings.catch_warnings():
        warnings.simplefilter("ignore", tracefuse.TracefuseWarning)  # that it runs eagerly
        tracefuse.jit(lambda z: fn(z * 2) + 1)(z)
