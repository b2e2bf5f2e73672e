"""Masks that kernels compute from a seed are those that torch draws.

Without a GPU, torch's part is played by a model of its CUDA kernel, which goes thread by thread.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.executors.cuda.test_schedules import executor, launches, randn  # noqa: F401
from tests.support.harness import Executor, assert_same, run
from tracefuse.executors.cuda import dropout, nvrtc
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.tracer import philox, reference

THREADS = 256


@pytest.fixture(autouse=True)
def small_masks(monkeypatch):
    monkeypatch.setattr(CudaExecutor, "choices", replace(CudaExecutor.choices, least_seeded=0))
    monkeypatch.setattr(philox, "_is_as_modelled", {})


class Card:
    """A generator with a seed and an offset, and the dropout kernel that draws from it."""

    def __init__(self, threads=THREADS):
        self.threads, self.offset, self.masks = threads, 2**34 - 8, 0

    def initial_seed(self):
        return 0xFEDCBA9876543210

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset

    def dropout_mask(self, shape, strides, dtype, device, p, x):
        count, width = torch.Size(shape).numel(), 16 // dtype.itemsize
        width //= 2 if count % width else 1
        key, threads, turns = torch.tensor(self.initial_seed() - 2**64), torch.arange(self.threads), []
        counter = self.offset // 4
        for _ in range(0, count, self.threads * width):
            drawn = []
            for _ in range(width // 4):
                drawn += philox.words(key, torch.full_like(threads, counter), threads)
                counter += 1
            turns.append(torch.stack(drawn, 1).flatten())
        self.offset += ((count - 1) // (self.threads * 4) + 1) * 4
        self.masks += 1
        uniform = torch.cat(turns)[:count].float() * 2**-32 + 2**-33
        return (uniform < 1 - p).as_strided(shape, strides)


def install(monkeypatch, card):
    monkeypatch.setattr(philox, "generator_of", lambda device: card)
    monkeypatch.setattr(reference, "dropout_mask", card.dropout_mask)
    monkeypatch.setattr(dropout, "_THREADS_OF_AN_H100", THREADS)


def drop(x):
    return torch.native_dropout(x, 0.3, True)[0]


PROGRAMS = {
    "softmax": (lambda drop, x: drop((x / 8).softmax(-1)), lambda: randn(30, 512, dtype=torch.bfloat16)),
    "norm": (lambda drop, x: F.layer_norm(drop(x) + x, (100,)), lambda: randn(41, 100, dtype=torch.float16)),
    "twice": (lambda drop, x: drop(drop(x).tanh()), lambda: randn(36, 77)),
    "transposed": (lambda drop, x: drop(x.t()).contiguous(), lambda: randn(40, 72)),
    "shifted": (lambda drop, x: F.pad(drop(x)[:, 3:], (5, 2, 1, 1)).sum(0), lambda: randn(40, 72)),
}


def test_philox_gives_the_known_answers():
    """The test vectors of Salmon et al.'s Random123."""
    for number, answer in [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ]:
        assert [int(word) for word in philox.words(*[torch.tensor(number)] * 3)] == answer


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("threads", [THREADS, 2 * THREADS], ids=["as modelled", "another launch"])
def test_kernels_compute_the_masks_of_the_modelled_card(monkeypatch, name, threads):
    fn, make = PROGRAMS[name]
    ours, eagers, x = Card(threads), Card(threads), make().requires_grad_()

    def modelled(x):
        kept = eagers.dropout_mask(x.shape, x.stride(), x.dtype, x.device, 0.3, x)
        return (x.float() * kept * (1 / 0.7)).to(x.dtype)

    install(monkeypatch, ours)
    compiled = Executor("cuda-sim").jit(lambda x: fn(drop, x))
    for _ in range(2):
        assert_same(run(compiled, [x], "cpu"), run(lambda x: fn(modelled, x), [x], "cpu"))
        assert ours.offset == eagers.offset
    assert ours.masks == (1 if threads == THREADS else eagers.masks)
    kernels = launches(compiled)
    assert not any(x.dtype == torch.bool for k in kernels for x in (*k.kernel.reads, *k.kernel.writes))
    for arch in ("sm_80", "sm_90") if nvrtc.available() else ():
        cubins = nvrtc.compile_all([nvrtc.PRELUDE + k.body for k in kernels], arch)
        assert not any(cubin.spill_bytes or cubin.stack_bytes for cubin in cubins)


def second_derivative(fn, x):
    (gradient,) = torch.autograd.grad(fn(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def offloaded(fn, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return torch.autograd.grad(fn(x).sum(), x)


def checkpointed(fn, x):
    return torch.autograd.grad(checkpoint(fn, x, use_reentrant=False).sum(), x)


def misaligned(fn, x):
    return fn(torch.cat([x.flatten(), x.flatten()])[1 : x.numel() + 1].view_as(x))


@pytest.mark.parametrize("use", [second_derivative, offloaded, checkpointed, misaligned])
def test_masks_are_eagers(executor, use):  # noqa: F811
    def fn(x):
        return drop(drop(x).tanh())

    x, compiled = randn(24, 40).to(executor.device).requires_grad_(), executor.jit(fn)
    for seed in range(2):
        results = []
        for function in (compiled, fn):
            torch.manual_seed(seed)
            results.append((use(function, x), torch.rand(2, device=executor.device)))
        assert_same(*results)
    assert "prims.dropout_seed" in [fallback.op for fallback in tracefuse.explain(compiled).fallbacks]


@pytest.mark.parametrize(("shape", "dtype"), [((7, 9), torch.float32), ((8, 8), torch.float64)])
def test_masks_that_eager_draws_in_another_order_are_left_to_it(shape, dtype):
    report = tracefuse.explain(drop, randn(*shape, dtype=dtype), target="sm_90")
    assert [fallback.op for fallback in report.fallbacks] == ["prims.dropout_mask"]
