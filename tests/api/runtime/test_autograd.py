"""A compiled function in torch's autograd graph."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.harness import assert_same


def mixed(x):
    y = (x * 2).tanh()
    return torch.cat([y[1:].softmax(-1), y[:1] @ x.t() @ x]).sum(0)


def test_vectorised_jacobians(cpu):
    x = torch.randn(3, 4)
    jacobian = torch.autograd.functional.jacobian
    assert_same(jacobian(cpu.jit(mixed), x, vectorize=True), jacobian(mixed, x))


def test_gradcheck_and_gradgradcheck(cpu):
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(cpu.jit(mixed), x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(cpu.jit(mixed), x)


def test_cotangents_of_any_layout(executor):
    x = torch.randn(4, 6, device=executor.device, requires_grad=True)
    compiled, big = executor.jit(torch.sin), torch.randn(40, 40, device=executor.device)
    layouts = [big[:6, :4].t(), big[0, :6].expand(4, 6), big[0, 0].expand(4, 6)]
    if executor.device == "cpu":  # the stand-in for a GPU has no sparse tensors
        layouts.append(big[:4, :6].to_sparse())
    for cotangent in (*layouts, *(big[1 : 1 + 4 * n : n, 1:7] for n in range(1, 10))):
        assert_same(torch.autograd.grad(compiled(x), x, cotangent)[0], x.cos() * cotangent.to_dense())


def test_create_graph_through_an_op_that_has_no_second_derivative(cpu):
    q = torch.randn(1, 2, 4, 8, requires_grad=True)
    fn = lambda q: F.scaled_dot_product_attention(q, q, q).sum()  # noqa: E731
    assert_same(*(torch.autograd.grad(f(q), q, create_graph=True) for f in (cpu.jit(fn), fn)))


def test_a_second_backward_raises_as_in_eager(cpu):
    out = cpu.jit(torch.sin)(torch.randn(3, requires_grad=True)).sum()
    out.backward()
    with pytest.raises(RuntimeError, match="second time"):
        out.backward()


def test_backward_lets_go_of_the_inputs(cpu):
    hidden = torch.randn(5, requires_grad=True) * 2
    out, reference = cpu.jit(lambda x: x.exp().sum())(hidden), weakref.ref(hidden)
    del hidden
    out.backward()
    assert reference() is None


def test_a_checkpoint_around_it_keeps_nothing(cpu):
    x, references = torch.randn(3, 4, requires_grad=True), []
    compiled = cpu.jit(mixed)

    def block(x):
        hidden = x + 1
        references.append(weakref.ref(hidden))
        return compiled(hidden)

    out = checkpoint(block, x, use_reentrant=False)
    assert references[0]() is None
    assert_same(torch.autograd.grad(out.sum(), x), torch.autograd.grad(mixed(x + 1).sum(), x))


def test_gradients_that_are_equal_do_not_share_memory(executor):
    x, y = (torch.randn(2, 3, device=executor.device, requires_grad=True) for _ in range(2))
    out = executor.jit(lambda x, y: x * 2 + y * 2)(x, y)
    first, second = torch.autograd.grad(out, (x, y), torch.ones_like(out))
    first.zero_()
    assert second.eq(2).all()


def test_a_result_may_be_changed_in_place(executor):
    x, w = (torch.randn(shape, device=executor.device, requires_grad=True) for shape in ((2, 3, 4), (4, 4)))

    def gradients(fn):
        with torch.no_grad():
            constant = fn(x, w)
        return torch.autograd.grad(constant.add_(fn(x, w).relu_()).sum(), (x, w))

    assert_same(gradients(executor.jit(torch.matmul)), gradients(torch.matmul))


def test_independent_outputs_run_backward_one_after_the_other(executor):
    def gradients(fn):
        a, b, shared = (
            torch.full((3,), n, device=executor.device, requires_grad=True) for n in (1.0, 2.0, 3.0)
        )
        first, second = fn(a, b, shared)
        first.backward()
        with torch.no_grad():
            a.sub_(a.grad)  # as an optimizer would, between the two
        second.backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
        return a.grad, b.grad, shared.grad

    fn = lambda a, b, shared: ((a * shared).sin().sum(), (b * shared).exp().sum())  # noqa: E731
    assert_same(gradients(executor.jit(fn)), gradients(fn))


def features_and_score(x, w):
    first = (x * w).tanh()
    second = first.exp() + x
    return first, second, (second * first).sum() + w.sum()


@pytest.mark.parametrize("how", ["grad", "create_graph", "retain_grad", "hook", "unwatched"])
def test_the_gradient_of_an_output_that_feeds_another(executor, how):
    def gradients(fn):
        x, w = (torch.linspace(-1, n, 4, device=executor.device, requires_grad=True) for n in (1, 2))
        first, second, score = fn(x, w)
        if how == "grad":
            return torch.autograd.grad(score, (first, second))
        if how == "create_graph":
            (slope,) = torch.autograd.grad(score, first, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), (x, w))
        if how == "retain_grad":
            first.retain_grad()
        if how == "hook":
            second.register_hook(lambda g: g * 3)
        (score + second.sum()).backward()
        return x.grad, w.grad, first.grad if first.retains_grad else None

    assert_same(gradients(executor.jit(features_and_score)), gradients(features_and_score))


def test_a_hook_outlives_the_output_that_it_was_put_on(cpu):
    def gradient(fn):
        x, w = (torch.linspace(-1, n, 4, requires_grad=True) for n in (1, 2))
        first, _, score = checkpoint(fn, x, w, use_reentrant=False)
        first.register_hook(lambda g: None if g is None else -g)
        del first
        score.backward()
        return x.grad, w.grad

    assert_same(gradient(cpu.jit(features_and_score)), gradient(features_and_score))


def test_saved_tensors_that_come_back_in_another_layout(fusing):
    def gradients(fn):
        base = torch.linspace(0, 1, 600, device=fusing.device).view(6, 100).requires_grad_()
        w = torch.linspace(1, 2, 48, device=fusing.device).view(8, 6).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
            hooked = fn(base[:, :8].t(), w)
        plain = fn(base[:, :8].t(), w)
        w.data = w.data.t().contiguous().t()
        return torch.autograd.grad(hooked.sum() + plain.sum(), (base, w))

    fn = lambda x, w: x.sin() * w  # noqa: E731
    assert_same(gradients(fusing.jit(fn)), gradients(fn))


def test_a_gradient_penalty_through_spectral_norm(cpu):
    def gradient(jit):
        torch.manual_seed(0)
        layer, x = torch.nn.utils.spectral_norm(torch.nn.Linear(4, 3)), torch.randn(2, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(jit(layer)(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight_orig), layer.weight_u

    assert_same(gradient(cpu.jit), gradient(lambda layer: layer))


def test_a_gradient_is_not_the_callers_cotangent(executor):
    x, cotangent = (
        torch.ones(2, 3, device=executor.device, requires_grad=True),
        torch.ones(6, device=executor.device),
    )
    compiled = executor.jit(lambda x: (x * 1.0).view(-1))
    for _ in range(3):
        compiled(x).backward(cotangent)
    assert cotangent.eq(1).all() and x.grad.eq(3).all()


def test_what_only_an_unused_output_needs_may_be_changed(cpu):
    def gradient(fn):
        x = torch.linspace(0, 1, 9).view(3, 3).requires_grad_()
        loss, probabilities = fn(x)
        probabilities.detach().clamp_(min=0.4)
        return torch.autograd.grad(loss, x)

    fn = lambda x: ((z := x @ x).square().sum(), z.softmax(-1))  # noqa: E731
    assert_same(gradient(cpu.jit(fn)), gradient(fn))


def test_a_backward_that_conjugates_lazily(cpu):
    cpu.check(torch.fft.hfft, torch.randn(5, 6, requires_grad=True), fused=False)


def test_create_graph_needs_no_input_whose_values_the_gradient_does_not_read(executor):
    x = torch.randn(3, 2, device=executor.device, requires_grad=True)
    y = executor.jit(lambda x, index: x.take(index).sin().sum())(x, x.new_zeros(0, dtype=torch.int64))
    assert torch.equal(torch.autograd.grad(y, x, create_graph=True)[0], torch.zeros_like(x))


@pytest.mark.parametrize("inside", [False, True])
def test_a_second_derivative_stops_at_a_detach_in_a_custom_backward(executor, inside):
    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            scaled = g.clone()
            scaled.detach().mul_(2)
            return g * x.t().detach().t().cos() * x + x.data * g.detach() + scaled

    def loss(x):
        return Surrogate.apply(x).square().sum()

    def second(loss, x):
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return first.detach(), torch.autograd.grad(first.square().sum(), x)

    x = torch.randn(3, 2, device=executor.device, requires_grad=True)
    got = executor.jit(second)(loss, x) if inside else second(executor.jit(loss), x)
    torch.testing.assert_close(got, second(loss, x))


def with_backward(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    custom = type("Custom", (torch.autograd.Function,), methods)
    return lambda x: custom.apply(x)  # from torch 2.14 on, an alias of `apply` breaks the graph


def in_a_no_grad_block(ctx, g):
    (x,) = ctx.saved_tensors
    scaled = g * x
    with torch.no_grad():
        slope, (top, bottom) = x.cos(), x.chunk(2)
        assert scaled.mul_(x) is scaled
        with torch.enable_grad():
            square = x * x
    return g * slope * square * torch.cat([bottom, top]) + scaled


def by_the_grad_mode(ctx, g):
    slope = ctx.saved_tensors[0].cos()
    return g * slope * (2 if torch.is_grad_enabled() else 1)


def by_another_function(ctx, g):
    return with_backward(lambda ctx, g: g * 5)(g * ctx.saved_tensors[0])


def by_itself(ctx, g):
    return g * with_backward(by_itself)(ctx.saved_tensors[0] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("backward", [in_a_no_grad_block, by_the_grad_mode, by_another_function, by_itself])
@pytest.mark.parametrize("around", [lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=False)])
def test_a_second_derivative_follows_a_custom_backward_as_autograd_does(cpu, backward, around):
    custom, x = with_backward(backward), torch.randn(4, 2, requires_grad=True)

    def loss(x):
        return around(lambda x: custom(x.tanh()), x).square().sum()

    def derivatives(loss):
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return torch.autograd.grad(loss(x), x), torch.autograd.grad(first.sum(), x)

    jit = functools.partial(cpu.jit, fullgraph=backward is in_a_no_grad_block)
    torch.testing.assert_close(derivatives(jit(loss)), derivatives(loss))
    torch.testing.assert_close(jit(derivatives)(loss), derivatives(loss))


def only_once(ctx, g):
    return g * ctx.saved_tensors[0].cos()


def test_a_backward_that_allows_no_second_derivative(cpu):
    backward = torch.autograd.function.once_differentiable(only_once)
    custom, x = with_backward(backward), torch.randn(4, requires_grad=True)
    f = cpu.jit(lambda x: custom(x).square().sum())
    torch.testing.assert_close(torch.autograd.grad(f(x), x)[0], 2 * x.sin() * x.cos())
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(f(x), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[:0].narrow(1, 1, 2) * 2,
        lambda x: x[:0].gather(0, torch.zeros(0, 3, dtype=torch.int64)),
        lambda x: x[0].expand(0, 4),
    ],
)
def test_a_second_derivative_reaches_an_empty_cotangent(cpu, f):
    x = torch.randn(3, 4, requires_grad=True)
    cotangent = torch.ones_like(y := cpu.jit(f)(x), requires_grad=True)
    (first,) = torch.autograd.grad(y, x, cotangent, create_graph=True)
    assert not first.any() and torch.autograd.grad(first.sum(), cotangent)[0].shape == y.shape


def test_a_second_derivative_reaches_an_empty_input(cpu):
    x = torch.randn(0, 3, requires_grad=True)
    (first,) = torch.autograd.grad(cpu.jit(lambda x: x.cos().sum())(x), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].shape == x.shape


def test_a_constant_cotangent_passes_a_once_differentiable_backward(cpu):
    custom = with_backward(torch.autograd.function.once_differentiable(only_once))
    x = torch.randn(4, requires_grad=True)
    (first,) = torch.autograd.grad(cpu.jit(lambda x: (custom(x) + x**3).sum())(x), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x)
