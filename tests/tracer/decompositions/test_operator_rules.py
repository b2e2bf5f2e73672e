"""Operator rules where OpInfo's samples do not reach: edges, second derivatives, lists, varying sizes."""

import math

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tests.support.harness import assert_same, computed_by_torch

INDEX = torch.tensor([0, 1, 1, 3, 0])


def leaf(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def with_ties(*shape):
    return torch.randint(-1, 2, shape).float().requires_grad_()


def test_pools_break_ties_as_eager_does(executor):
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, (2, 3), 2, (0, 1), (2, 1), ceil_mode=True, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        )

    x = with_ties(2, 3, 7, 9).detach()
    x[0, 0], x[0, 1, 2:4, 3] = -math.inf, math.nan
    executor.check(pools, x.contiguous(memory_format=torch.channels_last).requires_grad_())


def test_windows_fuse_with_their_gradients(executor):
    def windows(x):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (4, 2)),
            F.interpolate(x, scale_factor=1.7),
            F.interpolate(x.detach(), (5, 11), mode="bilinear", align_corners=True),
            F.pad(x, (2, -1, 0, 3), "reflect") + F.pad(x, (-1, 2, 3, 0), "replicate"),
            x.unfold(3, 3, 2).sum(-1),
        )

    executor.check(windows, leaf(2, 2, 6, 20))


def test_short_sorts_are_stable_and_put_nan_last(executor):
    x = with_ties(4, 9).detach()
    x[1, 2] = x[1, 6] = math.nan
    executor.check(
        lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.cummax(1)), x
    )


def test_one_compilation_serves_other_sizes(cpu):
    def fn(x):
        pooled = F.max_pool2d(F.pad(x, (1, 1, 2, 2), "reflect"), 3, 1, 1)
        return pooled, F.interpolate(x, scale_factor=2.0, mode="bilinear"), F.elu(x).std(3), x.cumprod(1)

    compiled = cpu.jit(fn, dynamic=True)
    for shape in (2, 3, 8, 10), (4, 5, 9, 13):
        x = leaf(*shape)
        gots, wants = compiled(x), fn(x)
        assert_same(gots, wants)
        assert_same(*(torch.autograd.grad(sum(y.sum() for y in ys), x) for ys in (gots, wants)))
    assert tracefuse.cache_misses(compiled) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: x.scatter_reduce(0, INDEX, s, "amax") + x.scatter_reduce(0, INDEX, s, "mean"),
        lambda x, s: x.scatter_reduce(0, INDEX, s, "prod") + x.index_fill(0, INDEX, s[0]),
        lambda x, s: (x * torch.tensor([1.0, 0, 1, 0])).cumprod(0) + s.prod(),
        lambda x, s: F.logsigmoid(x) + F.softplus(x) + s.std() + s.norm() + x.sort()[0],
    ],
)
def test_second_derivatives_of_torchs_formulas(cpu, fn):
    inputs = leaf(4), leaf(5)

    def derivatives(f):
        first = torch.autograd.grad(f(*inputs).sin().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    assert_same(derivatives(cpu.jit(fn)), derivatives(fn))


def test_a_gradient_that_reads_values_runs_in_backward(executor):
    mask = torch.tensor([True, False, True, True])
    executor.check(lambda x, v, m: x.sin().index_put((m,), v, True), leaf(4), leaf(3), mask, fused=False)


def test_a_sparse_gradient_stays_sparse(cpu):
    table = leaf(4, 3)
    with pytest.warns(tracefuse.TracefuseWarning):
        cpu.jit(lambda w: F.embedding(INDEX, w, sparse=True), fullgraph=False)(table).sum().backward()
    assert table.grad.is_sparse


def test_complex_gradients(cpu):
    a, b = (leaf(3, dtype=torch.complex64) for _ in range(2))
    cpu.check(lambda a, b: (a.conj() * b).real + (a * b).abs() + b.imag, a, b)


def test_an_unused_result_with_a_zero_gradient_gives_none(executor):
    x, y = leaf(3), leaf(3)
    executor.jit(lambda x, y: (x.floor(), y.sign(), y * 2))(x, y)[2].sum().backward()
    assert x.grad is None
    assert y.grad.tolist() == [2, 2, 2]


def test_foreach_operators_fuse(executor):
    def step(params, grads, means):
        torch._foreach_lerp_(means, grads, 0.1)
        norms = torch.stack(torch._foreach_norm(grads))
        roots = torch._foreach_sqrt(torch._foreach_mul(grads, grads))
        torch._foreach_add_(roots, [1.0, 2.0])
        torch._foreach_mul_(roots, norms.sum())
        torch._foreach_addcdiv_(params, means, roots, -0.5)
        torch._foreach_addcmul_(params, means, grads, [0.25, 2])
        torch._foreach_maximum_(means, params)
        torch._foreach_add_([params[0], params[0]], [grads[0], means[0]], alpha=2)
        return norms

    executor.check(step, *([torch.randn(5, 3), torch.randn(7)] for _ in range(3)))


def test_foreach_gradients(cpu):
    cpu.check(lambda xs, ys: torch._foreach_pow(torch._foreach_sub(xs, ys, alpha=2), 2), [leaf(3)], [leaf(3)])


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (torch.abs, torch.ones(2**17, dtype=torch.bool)),
        (lambda x: x.softmax(0), torch.ones(3, dtype=torch.int64)),
        (lambda x: F.binary_cross_entropy(x, x), torch.tensor([0.5, 1.5])),
        (lambda x: x.masked_scatter(x > 0, x[:1]), torch.ones(3)),
    ],
)
def test_errors_that_only_real_kernels_raise(executor, fn, x):
    if executor.device == "cuda" and x.is_floating_point():
        pytest.skip("a device-side assert would end the process's use of the GPU")
    with pytest.raises(RuntimeError) as eager:
        fn(x)
    with pytest.raises(type(eager.value)) as compiled:
        executor.jit(fn)(x.to(executor.device))
    assert not isinstance(compiled.value, tracefuse.TracefuseError)


def test_the_strides_of_an_index_reach_the_result(executor):
    index = torch.randint(4, (3, 5)).t()
    executor.check(lambda x, i: (x[::3, i, :], x[0, 0][i], x[i, :, i], x.mT[:, i]), leaf(8, 6, 4), index)


def test_grouped_matrix_products_in_float32(cpu):
    offsets = torch.tensor([3, 3, 8], dtype=torch.int32)
    fn = lambda a, b, offsets: torch._grouped_mm(a.tanh(), b.mT, offsets).sin()  # noqa: E731
    cpu.check(fn, leaf(8, 4), leaf(3, 12, 4), offsets, fused=False)


SPECIAL = """digamma erfcx log_ndtr spherical_bessel_j0 i0 i1 i0e i1e modified_bessel_k0
    modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 bessel_j0 bessel_j1
    bessel_y0 bessel_y1"""


def test_special_functions_over_their_range(cpu):
    sizes = torch.cat(
        [torch.logspace(-30, 3, 400), torch.linspace(0, 30, 601), 1 - torch.logspace(-7, -1, 50)]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    names = SPECIAL.split()
    compiled = cpu.jit(lambda x: [getattr(torch.special, name)(x) for name in names])
    for name, got in zip(names, compiled(x)):
        single, double = (getattr(torch.special, name)(v) for v in (x, x.double()))
        want = torch.where(single.isfinite(), double.float(), single)
        floor = 1e-5 if name.startswith(("bessel", "digamma")) else 1e-37  # these cross zero
        torch.testing.assert_close(
            got, want, rtol=1e-5, atol=floor, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )
    assert computed_by_torch(compiled) == []


def test_weight_norm_fuses_with_its_gradient(cpu):
    cpu.check(
        lambda v, g, h: torch._weight_norm(v, g, 0) + torch._weight_norm(v, h, 1),
        leaf(3, 4),
        leaf(3, 1),
        leaf(1, 4),
    )


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_an_lstm_with_projections_trains(cpu):
    lstm = torch.nn.LSTM(4, 4, proj_size=2)
    cpu.check(lambda x: lstm(x.sin())[0].cos(), leaf(3, 2, 4), fused=False, fullgraph=False)


def test_repeated_half_precision_heads(executor):
    def repeat(x):
        return x.transpose(1, 2)[:, :, None].expand(2, 2, 2, 16, 8).reshape(2, 4, 16, 8)

    executor.check(repeat, torch.randn(2, 16, 2, 8).bfloat16().requires_grad_())


def test_roll_over_several_dims(executor):
    def rolled(x):
        return x.roll((1, -7), (0, 2)), x.roll(2), x.roll(4, 1), x.roll((1, 1), (1, 1))

    executor.check(rolled, torch.randn(3, 4, 5, requires_grad=True))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_scatter_of_one_element_to_a_row_is_one_pass(fusing, dim):
    def fn(x, source):
        return x.scatter(dim, x.argmax(dim, keepdim=True), source.narrow(dim, 1, 1))

    compiled = fusing.check(fn, *(torch.randn(5, 6, 7, requires_grad=True) for _ in range(2)))
    assert not any(
        "scatter" in kernel.name
        for kernel in tracefuse.explain(compiled).kernels
        if kernel.phase == "forward"
    )


@pytest.mark.parametrize("bad", [-1, 4])
def test_such_a_scatter_checks_its_index(cpu, bad):
    with pytest.raises(RuntimeError, match="out of bounds"):
        cpu.jit(lambda x, i: x.scatter(1, i, 1.0))(torch.zeros(2, 4), torch.tensor([[0], [bad]]))
