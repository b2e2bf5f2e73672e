"""Float8 tensors as storage: kernels move them, and cast with torch's bits."""

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import computed_by_torch
from tracefuse.tracer.ops import FLOAT8

E4M3, E5M2 = FLOAT8[:2]


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def assert_same_bits(executor, fn, *args, fused=True):
    """A NaN that is not float8 may have any payload."""
    args = [x.to(executor.device) for x in args]
    compiled = executor.jit(fn)
    for got, want in zip(compiled(*args), fn(*args), strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        if want.dtype in FLOAT8:
            got, want = got.view(torch.uint8), want.view(torch.uint8)
        elif want.is_floating_point():
            assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert not fused or computed_by_torch(compiled) == []
    return compiled


def test_every_code_is_read(fusing):
    def widen(*tensors):
        dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool
        return [x.to(dtype) for x in tensors for dtype in dtypes]

    assert_same_bits(fusing, widen, *map(every_code, FLOAT8))


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_rounding_at_ties_and_beside_them(fusing, source):
    """Each tie, limit and subnormal of float8 is a bfloat16. This has them all, and their neighbours."""
    high = torch.arange(1 << 16, dtype=torch.int32)
    if source.itemsize == 2:
        x = high.to(torch.int16).view(source)
    else:
        x = torch.cat([(high << 16) + offset for offset in (-1, 0, 1)]).view(torch.float32).to(source)
        x = x * (1 + 2**-40) if source == torch.float64 else x  # eager rounds to float32 first
    assert_same_bits(fusing, lambda x: [x.to(dtype) for dtype in FLOAT8], x[~x.isnan()])


def test_nans_integers_and_other_float8s(fusing):
    def narrow(*tensors):
        return [x.to(dtype) for x in tensors for dtype in FLOAT8]

    nans = torch.tensor([0x7FC00000, 0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert_same_bits(fusing, narrow, nans, torch.arange(-600, 600), torch.arange(2) > 0, every_code(E4M3))


@pytest.mark.parametrize("dtype", [E5M2, FLOAT8[2]], ids=str)
def test_moves_keep_the_bits(fusing, dtype):
    def move(x, rows):
        chosen = torch.where(rows[:, None] > 3, x[rows], x.flip(0)[:5])
        padded = F.pad(x, (1, 2), value=1.5)
        return (
            chosen,
            padded,
            x.t().contiguous(),
            torch.cat([x[1::2], torch.ones_like(x)]),
            F.embedding(rows, x),
        )

    assert_same_bits(fusing, move, every_code(dtype).view(8, 32), torch.tensor([7, 0, 3, 3, 4]))


def test_a_quantiser_is_one_kernel(fusing):
    def quantize(x):
        scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
        return (x / scale).clamp(-448, 448).to(E4M3), scale

    compiled = assert_same_bits(fusing, quantize, torch.randn(33, 200, dtype=torch.bfloat16))
    assert len(tracefuse.explain(compiled).kernels) == 1


def test_a_cache_is_written_in_place(fusing):
    def append(cache, at, keys):
        cache[:, at] = (keys * 2).to(cache.dtype)
        cache[0, :2] = 0.3
        return cache.float().amax(-1), cache

    cache, at, keys = torch.randn(4, 64, 128).to(E4M3), torch.tensor([5, 9]), torch.randn(4, 2, 128)
    assert_same_bits(fusing, lambda cache, *rest: append(cache.clone(), *rest), cache, at, keys)
    ours = cache.to(fusing.device, copy=True)
    fusing.jit(append)(ours, at.to(fusing.device), keys.to(fusing.device))
    assert torch.equal(ours.cpu().view(torch.uint8), append(cache, at, keys)[1].view(torch.uint8))


def test_gradients_are_rounded_as_in_eager(executor):
    executor.check(lambda x: (x * 3).to(E5M2).float() * x, torch.randn(5, 40, requires_grad=True))


@pytest.mark.parametrize("rows", [1, 70])
def test_weights_of_a_product(executor, rows):
    def linear(x, weight, scale):
        return x.to(E4M3).float() @ (weight.float() * scale).t(), x @ weight.float().t()

    executor.check(linear, torch.randn(rows, 256), torch.randn(96, 256).to(E4M3), torch.rand(96, 1))


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x,
        torch.neg,
        torch.sum,
        torch.tril,
        lambda x: x.float() * x,
        lambda x: x.masked_fill(x != x, 0),
    ],
)
def test_what_eager_refuses_raises(cpu, fn, size):
    x = torch.randn(size, size).to(E4M3)
    with pytest.raises(RuntimeError) as eager:
        fn(x)
    with pytest.raises(type(eager.value)):
        tracefuse.jit(lambda x: fn(x).float() + 1)(x)
