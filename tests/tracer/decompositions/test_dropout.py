"""After one seed, a compiled call draws what eager draws, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import assert_same, computed_by_torch, run


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return F.dropout(g, 0.5) + torch.randn(g.shape, device=g.device)


def filled(x):
    y = x.detach().clone()
    y[:, ::2].normal_()
    y[1:, 1::4].bernoulli_(0.4)
    y.T[3:9:2].uniform_()
    y.T[20:].exponential_()
    return x * y + x.detach().T.clone().normal_().T


def masks(x):
    y = F.dropout(F.dropout(x.sin(), 0.3).T + 1, 0.1).T
    F.dropout(x, 0.2)  # unused, but it moves the generator
    y = y + torch.native_dropout(x.T, 0.4, True)[0].T + F.dropout(x[1:, 3:], 0.5).sum()
    return (
        y * torch.bernoulli(x.detach().T, 0.7).T
        + F.dropout(x.double(), 0.5).float()
        + F.dropout(x.clone(), inplace=True)
    )


def layers(x):
    images = x.view(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    heads = x.view(1, 2, 15, 7)
    return (
        F.dropout2d(images, 0.5) + F.dropout(images, 0.2) + F.alpha_dropout(images, 0.2, True),
        F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3),
        F.rrelu(x, training=True),
    )


def checkpointed(x):
    return F.dropout(checkpoint(lambda x: F.dropout(x.cos(), 0.5).sin(), x, use_reentrant=False), 0.5)


def seeded(fn, x, device):
    torch.manual_seed(5)
    return run(fn, (x,), device), torch.rand(4, device=device)


@pytest.mark.parametrize("fn", [masks, filled, layers, checkpointed])
def test_draws_are_eagers(executor, fn):
    x = torch.randn(6, 35, requires_grad=True)
    assert_same(seeded(executor.jit(fn), x, executor.device), seeded(fn, x, executor.device))


def test_a_custom_backward_draws_when_backward_runs(cpu):
    def step(fn):
        torch.manual_seed(5)
        x = torch.ones(40, requires_grad=True)
        y, between = fn(x), torch.rand(3)
        return between, torch.autograd.grad(y.sum(), x), torch.rand(3)

    fn = lambda x: Noisy.apply(F.dropout(x, 0.5))  # noqa: E731
    assert_same(step(cpu.jit(fn, fullgraph=False)), step(fn))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_draws_as_torchs_does(cpu, randomness):
    fn, x = lambda x: F.dropout(x.T, 0.5), torch.randn(3, 4, 9)
    ours, torchs = (vmap(fn, randomness=randomness) for vmap in (tracefuse.vmap, torch.func.vmap))
    got, want = (seeded(f, x, "cpu") for f in (cpu.jit(ours), torchs))
    assert_same((got[0]["results"], got[1]), (want[0]["results"], want[1]))


def test_the_work_around_a_mask_is_one_kernel_and_the_mask_is_saved_as_bytes(fusing):
    compiled = fusing.jit(lambda x: F.dropout((x + 1).T, 0.2) * 3 + 1)
    compiled(torch.ones(200, 100, device=fusing.device, requires_grad=True)).sum().backward()
    report = tracefuse.explain(compiled)
    assert computed_by_torch(compiled) == [] and len(report.kernels) == 2  # one is the backward
    assert sum(saved.bytes for saved in report.saved) == 200 * 100


@pytest.mark.parametrize("words", [0, 1, 623, 624])
def test_large_masks_on_the_cpu_from_any_place_in_the_stream(cpu, words):
    def fn(x):
        return [F.dropout(y, p) for y, p in ((x, 0.1), (x.T, 0.999), (x[:, :78], 1e-9), (x.bfloat16(), 0.5))]

    def step(fn):
        torch.manual_seed(words)
        torch.rand(words)
        torch.randn(1)  # the generator keeps a second normal number
        return [y != 0 for y in fn(torch.ones(64, 129))], torch.randn(3), torch.get_rng_state()

    compiled = cpu.jit(fn)
    assert_same(step(compiled), step(fn))
    assert "draw_mask" in str(tracefuse.last_traces(compiled)[-1])
