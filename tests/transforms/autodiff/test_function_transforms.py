"""`grad`, `vjp`, `jvp` and `vmap` against `torch.func`."""

import warnings
from types import SimpleNamespace

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

import tracefuse
from tests.support.harness import assert_same, computed_by_torch
from tracefuse.transforms.autodiff.jvp import jvp
from tracefuse.transforms.autodiff.vmap import vmap

TORCH = SimpleNamespace(
    **{name: getattr(torch.func, name) for name in ("grad", "vjp", "jvp", "vmap")},
    value_and_grad=lambda *a, **k: lambda *args: torch.func.grad_and_value(*a, **k)(*args)[::-1],
)


def randn(*shape, **options):
    return torch.randn(shape, dtype=torch.float64, **options)


def agree(executor, build, *args, fused=True, **options):
    """`build(api)` gives the same under `jit` with our transforms as eagerly with torch's."""
    ours, theirs = (
        [x.detach().clone().to(executor.device).requires_grad_(x.requires_grad) for x in args] for _ in "ab"
    )
    compiled = executor.jit(build(tracefuse), **options)
    got, want = compiled(*ours), build(TORCH)(*theirs)
    assert_same((got, ours), (want, theirs))
    if fused and executor.fuses:
        assert computed_by_torch(compiled) == []
    return compiled


def energy(x, w):
    return (torch.tanh(x * w) * x.softmax(-1)).sum() + x.square().mean()


def assigned(x, w):
    y = x * w
    y[1:3] = x[:2].sin()
    y[torch.tensor([0, 3], device=x.device)] = w[1:3] ** 2
    y[0].mul_(2)
    return y.exp_().sum()


COMPOSITIONS = {
    "grad": lambda t, f: t.grad(f, argnums=(1, 0)),
    "value_and_grad": lambda t, f: t.value_and_grad(lambda x, w: (f(x, w), {"a": x * 2}), -1, has_aux=True),
    "second derivative": lambda t, f: t.grad(lambda x, w: t.grad(f)(x, w).square().sum(), argnums=(0, 1)),
    "hvp": lambda t, f: lambda x, w: t.jvp(lambda x: t.grad(f)(x, w), (x,), (w,)),
    "grad of jvp": lambda t, f: t.grad(lambda x, w: t.jvp(f, (x, w), (w, x))[1], argnums=(0, 1)),
    "jvp of jvp": lambda t, f: lambda x, w: t.jvp(lambda x: t.jvp(f, (x, w), (w, x))[1], (x,), (w,)),
    "vmap of grad": lambda t, f: lambda x, w: t.vmap(t.grad(f, 1), (1, None), 1)(x[:, None] * w[:3], w),
    "grad of vmap": lambda t, f: t.grad(lambda x, w: t.vmap(f, (None, 0))(x, w[:3, None] * x).sum(), (0, 1)),
    "jacobian": lambda t, f: lambda x, w: t.vmap(t.vjp(t.grad(f), x, w)[1])(torch.diag(w)),
    "vmap of jvp": lambda t, f: lambda x, w: t.vmap(lambda v: t.jvp(f, (x, w), (v, x)))(torch.diag(w)),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transforms_compose(executor, name):
    def both(t):
        return lambda x, w: [COMPOSITIONS[name](t, f)(x, w) for f in (energy, assigned)]

    agree(executor, both, randn(4), randn(4))


def network():
    layers = (
        nn.Conv2d(2, 4, 3),
        nn.GroupNorm(2, 4),
        nn.GELU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    return nn.Sequential(*layers).double()


def test_per_sample_gradients_of_a_module(executor):
    model = network().to(executor.device)
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, (x[None],)), y[None])

    def per_sample(t):
        return lambda x, y: t.vmap(t.grad(loss), in_dims=(None, 0, 0))(params, x, y)

    agree(executor, per_sample, randn(5, 2, 6, 6), torch.randint(3, (5,)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_through_attention_and_embeddings(cpu):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 8), layer).double()
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params, tokens):
        return functional_call(model, params, (tokens[None],))[..., 0].square().sum()

    compiled = agree(
        cpu, lambda t: lambda x: t.vmap(t.grad(loss), (None, 0))(params, x), torch.randint(11, (3, 5))
    )
    assert "each_" not in str(tracefuse.last_traces(compiled)[-1])


def test_an_ensemble_updates_its_own_batch_norm_statistics(cpu):
    models = [nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)).double() for _ in range(2)]

    def run(vmap, x):
        params, buffers = torch.func.stack_module_state(models)
        y = vmap(lambda p, b, x: functional_call(models[0], (p, b), (x,)), (0, 0, None))(params, buffers, x)
        return y, buffers, torch.autograd.grad(y.sin().sum(), list(params.values()))

    x = randn(5, 4)
    assert_same(run(lambda f, dims: cpu.jit(tracefuse.vmap(f, dims)), x), run(torch.func.vmap, x))


def test_results_are_differentiable_by_autograd_as_in_torch(executor):
    def inner_step(x, w):
        return energy(x, w - 0.1 * torch.func.grad(energy, 1)(x, w)), torch.func.grad(energy)(
            x.detach(), w.detach()
        )

    executor.check(inner_step, randn(4, requires_grad=True), randn(4, requires_grad=True))


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian"])
def test_torch_func_inside_jit_is_one_graph(cpu, name):
    cpu.check(getattr(torch.func, name)(lambda x: (x.sin() * x.sum()).cumsum(0)), randn(3))


def test_no_grad_stops_gradients_and_only_detach_stops_tangents(cpu):
    def f(x):
        with torch.no_grad():
            a = x.sin()
        b = torch.zeros(3, dtype=x.dtype)
        b[1] = x[0]
        return (a * x + x.detach() * x + x.detach().cos() + b * x).sum()

    agree(
        cpu, lambda t: lambda x: (t.grad(f)(x), t.jvp(f, (x,), (x,)), t.jvp(t.grad(f), (x,), (x,))), randn(3)
    )


@pytest.mark.filterwarnings("ignore:tracefuse")
def test_data_stops_only_the_innermost_derivative(cpu):
    f, x = lambda x: (x * x * x.data).sum(), randn(3)
    agree(cpu, lambda t: lambda x: (t.grad(f)(x), t.jvp(f, (x,), (x,))), x)
    agree(cpu, lambda t: lambda x: t.jvp(t.grad(f), (x,), (x,)), x, fused=False, fullgraph=False)


def test_grad_works_under_no_grad_and_its_result_has_no_graph(cpu):
    def f(x):
        with torch.no_grad():
            g = torch.func.grad(lambda x: x.sin().sum())(x)
        return g, g * x

    cpu.check(f, randn(3, requires_grad=True))


def test_closures_are_constants_to_the_inner_derivative(cpu):
    agree(cpu, lambda t: t.grad(lambda x: x * t.grad(lambda y: x * y * y + x)(x)), randn())


class Clipped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return x * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return (g * w).clamp(-0.1, 0.1), g * x * 3


def test_a_custom_backward_is_kept_under_vmap(executor):
    def f(x, w):
        return Clipped.apply(x, w).sum()

    def both(t):
        outside = t.grad(lambda x, w: t.vmap(f, (0, None))(x, w).square().sum(), (0, 1))
        return lambda x, w: (t.vmap(t.grad(f, (0, 1)), (0, None))(x, w), outside(x, w))

    agree(executor, both, randn(3, 4), randn(4))


def test_vmap_options(cpu):
    def f(pair, scale, *, shift):
        return {"sum": pair["a"] + pair["b"] * scale + shift, "fixed": shift * 2, "same": shift}

    def mapped(t):
        dims = {"sum": -1, "fixed": 0, "same": None}
        whole = t.vmap(f, ({"a": -1, "b": None}, None), dims)
        chunked = t.vmap(t.vmap(torch.dot, (0, None)), (None, 1), chunk_size=2)
        return lambda a, b: (whole({"a": a, "b": b}, 2.0, shift=b), chunked(a.T, a))

    agree(cpu, mapped, randn(4, 5), randn(4))


def test_vmap_writes_to_its_arguments(executor):
    agree(executor, lambda t: t.vmap(lambda x, y: x.add_(y).sin(), (1, 0)), randn(3, 4), randn(4, 3))


def test_vmap_fills_a_tensor_that_the_function_made(cpu):
    def f(x):
        y = torch.zeros(4, dtype=x.dtype)
        y[1:] = x
        return y

    x = randn(2, 3)
    assert_same(cpu.jit(tracefuse.vmap(f))(x), torch.stack([f(row) for row in x]))


@pytest.mark.parametrize("draw", [lambda x: F.dropout(x, 0.5), lambda x: x + torch.randn(64)])
def test_vmap_randomness(executor, draw):
    x = torch.ones(3, 64)
    same, different = (executor.jit(tracefuse.vmap(draw, randomness=how))(x) for how in ("same", "different"))
    assert torch.equal(same[0], same[1]) and not torch.equal(same, x)
    assert not torch.equal(different[0], different[1])
    with pytest.raises(RuntimeError, match="randomness error mode"):
        executor.jit(tracefuse.vmap(draw))(x)


@torch.library.custom_op("function_transforms::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, g: g * 2)


def test_operators_without_a_rule_of_ours(cpu):
    def f(a):
        square = a @ a.T + torch.eye(3, dtype=a.dtype)
        spectrum = torch.fft.rfft(a).abs().sum()
        return torch.linalg.cholesky(square).sum() + spectrum + a.sort().values[0].prod() * square.trace()

    def all_of_them(t):
        return lambda a: (t.vmap(t.grad(f))(a), t.jvp(t.vmap(f), (a,), (a.cos(),)), t.vmap(twice)(a))

    agree(cpu, all_of_them, randn(2, 3, 4), fused=False)


def test_the_batch_size_may_vary(cpu):
    build, w = (lambda t: t.vmap(t.grad(lambda w, x: (w @ x).tanh().sum()), (None, 0))), randn(3, 4)
    compiled = cpu.jit(build(tracefuse))
    for size in (5, 6, 7, 9):
        x = randn(size, 4)
        assert_same(compiled(w, x), build(TORCH)(w, x))
    assert tracefuse.cache_misses(compiled) == 2


STEPS = [
    lambda x: x.softmax(1),
    lambda x: F.layer_norm(x, (4,)),
    lambda x: x @ x.T @ x,
    lambda x: x.flip(0).cumsum(1),
    lambda x: x[[2, 0, 0]] * x,
    lambda x: x.index_add(1, torch.tensor([3, 3, 0, 1], device=x.device), x.sin()),
    lambda x: torch.cat([x[:, 1:], x.amax(1, keepdim=True)], 1),
    lambda x: F.gelu(x) / (1 + x.var(0)),
    lambda x: x.log_softmax(0).clamp(min=-1.2),
    lambda x: x.slice_scatter(x[:1].exp(), 0, 1, 2),
    lambda x: F.elu(x).logcumsumexp(0),
]


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_jvp_and_vjp_are_adjoint(executor, steps):
    def f(x):
        for step in steps:
            x = step(x)
        return x

    def products(x, v, u):
        forward, (backward,) = tracefuse.jvp(f, (x,), (v,))[1], tracefuse.vjp(f, x)[1](u)
        return (u * forward).sum(), (backward * v).sum()

    torch.manual_seed(0)
    assert_same(*executor.jit(products)(*(randn(3, 4, device=executor.device) for _ in "xvu")))


def test_per_sample_gradient_norms_never_store_the_gradients(fusing):
    w, x = torch.randn(64, 64, device=fusing.device), torch.randn(32, 1, 64, device=fusing.device)

    def norms(t):
        return t.vmap(lambda x: t.grad(lambda w: (x @ w).tanh().sum())(w).norm())

    compiled = agree(fusing, norms, x)
    assert sum(kernel.bytes for kernel in tracefuse.explain(compiled).kernels) < len(x) * w.nbytes / 4


def test_the_rules_are_functions_from_trace_to_trace(cpu):
    compiled, x, w = cpu.jit(energy), randn(3, 4), randn(4)
    compiled(x[0], w)
    trace = next(trace for trace in tracefuse.last_traces(compiled) if trace.stage == "decompose")
    mapped = vmap(jvp(trace, [True, False]), 3, [True, False, True])
    want = torch.func.vmap(lambda x: torch.func.jvp(lambda x: energy(x, w), (x,), (x.cos(),)))(x)
    assert_same(mapped.python_callable()(x, w, x.cos()), want)


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_a_graph_of_dynamos_that_holds_transforms_runs():
    def f(x):
        return torch.func.jvp(torch.func.vmap(torch.func.grad(lambda x: x.sin().sum())), (x,), (x,))

    x = randn(3, 4)
    assert_same(torch.compile(f, backend="tracefuse")(x), f(x))


# Without `jit`


def test_chunks_share_one_compilation():
    x, mapped = randn(3, 81), tracefuse.vmap(tracefuse.grad(lambda x: x.sin().sum()), 1, 1, chunk_size=2)
    assert_same(mapped(x), x.cos())
    assert (tracefuse.cache_misses(mapped), tracefuse.cache_hits(mapped)) == (2, 39)


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_a_pull_back_may_outlive_the_compiled_call(cpu):
    x = randn(3)
    _, pull_back = cpu.jit(lambda x: tracefuse.vjp(torch.sin, x), fullgraph=False)(x)
    assert_same(pull_back(x), (x * x.cos(),))


def test_a_bare_transform_compiles_once_for_all_the_closures_of_one_line():
    misses = 0
    for _ in range(3):
        x, w = randn(3, 4), randn(4)
        compiled = tracefuse.vmap(tracefuse.grad(lambda x: energy(x, w)))  # noqa: B023
        assert_same(compiled(x), torch.func.vmap(torch.func.grad(energy), (0, None))(x, w))
        misses += tracefuse.cache_misses(compiled)
    assert misses == 1 and tracefuse.explain(compiled).kernels and computed_by_torch(compiled) == []


def test_a_bare_transform_sees_its_closure_change_and_writes_to_it():
    scale, calls = 2.0, 0

    def counted(x):
        nonlocal calls
        calls += 1
        return (x * scale).sum()

    x, plain, counting = randn(2), tracefuse.grad(lambda x: (x * scale).sum()), tracefuse.grad(counted)
    for scale in (2.0, 3.0, 4.0):
        assert plain(x).tolist() == counting(x).tolist() == [scale] * 2
    assert calls == 3


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
def test_a_bare_transform_reads_what_a_hook_has_assigned():
    layer, kept = nn.Tanh(), torch.zeros(())

    def keep(module, args, result):
        nonlocal kept
        kept = result

    layer.register_forward_hook(keep)
    for x in randn(2, 3):
        assert_same(tracefuse.grad(lambda x: (layer(x) * kept).sum())(x), 2 * x.tanh() * (1 - x.tanh() ** 2))


def test_a_transform_of_a_compiled_function_takes_its_options(executor):
    x, w = randn(3, 4, device=executor.device), randn(4, device=executor.device)
    compiled = tracefuse.vmap(tracefuse.grad(executor.jit(energy)), (0, None))
    assert_same(compiled(x, w), torch.func.vmap(torch.func.grad(energy), (0, None))(x, w))
    assert {kernel.executor for kernel in tracefuse.explain(compiled).kernels} == {executor.name} - {"torch"}


@pytest.mark.parametrize("requires_grad", [False, True])
def test_bare_vjp_and_jvp(requires_grad):
    x, w = randn(4), randn(4, requires_grad=requires_grad)

    def run(t):
        def f(x, unused):
            return {"y": (x * w).sin()}, x + 1

        y, pull_back, aux = t.vjp(f, x, x, has_aux=True)
        results = y["y"], *pull_back({"y": x}), t.vmap(pull_back)({"y": torch.diag(x)})[0]
        results += (t.jvp(f, (x, x), (x, x), has_aux=True)[1]["y"],)
        second = torch.autograd.grad(sum(r.sum() for r in results), w) if requires_grad else None
        return results, aux, [r.requires_grad for r in results], second

    with warnings.catch_warnings(action="ignore", category=tracefuse.TracefuseWarning):
        assert_same(run(tracefuse), run(TORCH))


def test_a_function_that_cannot_be_recorded_gives_torchs_result():
    def f(x):
        return x.sin().sum() if x.sum() > 0 else x.cos().sum()

    x = randn(3)
    with warnings.catch_warnings(action="ignore", category=tracefuse.TracefuseWarning):
        for x in (x, -x):  # noqa: B020
            assert_same(tracefuse.value_and_grad(f)(x), TORCH.value_and_grad(f)(x))
            assert_same(tracefuse.jvp(f, (x,), (x,)), TORCH.jvp(f, (x,), (x,)))


MISTAKES = {
    "not a scalar": lambda t, x: t.grad(torch.sin)(x),
    "integers": lambda t, x: t.grad(torch.sum)(x.long()),
    "no aux": lambda t, x: t.grad(torch.sum, has_aux=True)(x),
    "argnums": lambda t, x: t.grad(torch.sum, 1)(x),
    "leaf written": lambda t, x: t.grad(lambda x: x.add_(1).sum())(x),
    "sizes": lambda t, x: t.vmap(torch.add)(x, x[:2]),
    "batched with None": lambda t, x: t.vmap(torch.sin, out_dims=None)(x),
    "write to unbatched": lambda t, x: t.vmap(lambda a, b: b.add_(a), (0, None))(x, x.sum()),
    "item": lambda t, x: t.vmap(lambda a: a * a.item())(x),
    "tangent": lambda t, x: t.jvp(torch.sin, (x,), (x[:2],)),
    "strict": lambda t, x: t.jvp(lambda a: x * 2, (x.clone(),), (x,), strict=True),
}


@pytest.mark.filterwarnings("ignore::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_raise_torchs_errors(name):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        MISTAKES[name](TORCH, randn(3))
    with pytest.raises(expected.type) as raised:
        MISTAKES[name](tracefuse, randn(3))
    assert str(raised.value) == str(expected.value)


def _spd(x):
    return x @ x.T + torch.eye(3, dtype=x.dtype, device=x.device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [lambda x: torch.linalg.solve(_spd(x), x), lambda x: _spd(x).logdet(), lambda x: _spd(x).det() / 99]
)
def test_second_derivatives_do_not_go_through_a_saved_factorization(executor, f):
    loss, x, v = lambda x: f(x).sin().sum(), randn(3, 4), randn(3, 4)
    agree(executor, lambda api: api.grad(lambda x: api.grad(loss)(x).square().sum()), x, fused=False)
    agree(executor, lambda api: lambda x, v: api.jvp(api.grad(loss), (x,), (v,)), x, v, fused=False)

    def penalty_gradient(loss):
        leaf = x.to(executor.device).detach().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)

    assert_same(penalty_gradient(executor.jit(loss)), penalty_gradient(loss))


@pytest.mark.parametrize("fill", ["exponential_", "cauchy_", "log_normal_", "uniform_", "random_"])
def test_each_example_fills_a_new_tensor_with_its_own_numbers(executor, fill):
    draw = tracefuse.vmap(lambda x: getattr(torch.empty_like(x), fill)(), randomness="different")
    assert len(executor.jit(draw)(torch.ones(3, 16, device=executor.device)).unique(dim=0)) == 3


def test_a_gradient_that_torch_works_out_at_run_time_requires_none_itself(executor):
    gradient = executor.jit(tracefuse.grad(lambda x: x.cumprod(0).sum()))
    assert not gradient(randn(4, device=executor.device)).requires_grad


@pytest.mark.filterwarnings("ignore:tracefuse")
def test_a_function_with_its_own_vmap_rule_is_batched_by_that_rule(cpu):
    class Centered(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 0)
        setup_context = staticmethod(lambda *_: None)
        vmap = staticmethod(lambda info, dims, x: (x - x.mean(dims[0], keepdim=True), dims[0]))

    agree(cpu, lambda t: t.vmap(Centered.apply), randn(3, 2), fused=False, fullgraph=False)


CONVOLUTIONS = {
    "strided": lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1),
    "pooled": lambda x, w, b: F.pixel_shuffle(F.max_pool2d(F.conv2d(x, w, b, padding=1), 2)[0], 2),
    "grouped": lambda x, w, b: F.conv1d(x.flatten(2), w[:, :2, 0], b, dilation=2, groups=2),
    "transposed": lambda x, w, b: F.conv_transpose2d(x, w[:, :2], b, stride=2, output_padding=1, groups=2),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("in_dims", [(0, None, None), (0, 0, 0), (None, None, 0)])
def test_per_sample_convolution_gradients_at_any_batch_size(name, in_dims):
    def per_sample(t):
        return t.vmap(t.grad(lambda *a: CONVOLUTIONS[name](*a).sin().sum(), (0, 1, 2)), in_dims)

    compiled = tracefuse.jit(per_sample(tracefuse), executors=["torch"], fullgraph=True, on_error="raise")
    for size in (2, 5, 7):
        shapes = (2, 4, 5, 5), (4, 4, 3, 3), (4,)
        args = [randn(*([] if dim is None else [size]), *shape) for shape, dim in zip(shapes, in_dims)]
        assert_same(compiled(*args), per_sample(TORCH)(*args))
    assert tracefuse.cache_misses(compiled) == 2


def test_vmap_under_autocast_has_torchs_dtypes(cpu):
    linear, conv, x = nn.Linear(4, 4), nn.Conv1d(3, 2, 2), torch.randn(5, 3, 4)

    def f(x):
        shared = linear(F.linear(x, linear.weight)[0].detach()) * linear(linear.weight)
        return linear(x).relu_(), linear(x[0]), x @ shared, shared, conv(x), F.log_softmax(x.bfloat16(), 0)

    with torch.autocast("cpu"):
        assert_same(cpu.jit(tracefuse.vmap(f))(x), torch.func.vmap(f)(x))


@pytest.mark.parametrize("op", [F.binary_cross_entropy_with_logits, torch.fmax, torch.addcmul])
def test_the_gradient_of_a_tangent_where_another_argument_has_none(cpu, op):
    def build(t):
        def tangent(w, x):
            others = [x] * (1 + (op is torch.addcmul))
            return t.jvp(lambda w: op(*others, w.sigmoid()).sum(), (w,), (w.cos(),))[1]

        return t.grad(tangent)

    agree(cpu, build, randn(4), randn(4), fused=False)


def test_per_sample_hessians_of_a_linear_solve(cpu):
    def f(b, a):
        return torch.linalg.solve(a, b).square().sum()

    a, b = randn(2, 3, 3) + 3 * torch.eye(3), randn(2, 3)
    for outer in (torch.func.jacrev, torch.func.jacfwd):
        got = cpu.jit(torch.func.vmap(outer(torch.func.jacrev(f))))(b, a)
        torch.testing.assert_close(got, 2 * (a @ a.mT).inverse())
