"""Tensor subclasses that wrap other tensors. DTensor is in `tests/support/ranks_dtensor.py`."""

import copy
import functools
import gc
import pickle
import sys
import weakref
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

import tracefuse
from tests.support.harness import Executor, assert_same, computed_by_torch
from tracefuse.tracer.subclasses import Structure, is_wrapper, plain_parts


class Scaled(Tensor):
    """Integers and a scale. Products round their other operand too, which autograd does not see."""

    @staticmethod
    def __new__(cls, codes, scale, step=0.25):
        return Tensor._make_wrapper_subclass(
            cls, codes.shape, strides=codes.stride(), dtype=scale.dtype, device=scale.device
        )

    def __init__(self, codes, scale, step=0.25):
        self.codes, self.scale, self.step = codes, scale, step

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes", "scale"], [self.step]

    @classmethod
    def __tensor_unflatten__(cls, parts, context, shape, strides):
        return cls(parts["codes"], parts["scale"], *context)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return cls(func(args[0].codes), args[0].scale, args[0].step)
        if func is torch.ops.aten.mm.default and type(args[0]) is not cls:
            args = (args[0] / args[1].step).round() * args[1].step, args[1]
        return func(*tree_map_only(cls, lambda x: x.codes * x.scale * FACTOR[0], args), **(kwargs or {}))


FACTOR = [1.0]


class Linearly(Scaled):
    """As torchao's weights, it takes `F.linear` before autograd does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return (args[0] @ args[1].codes.t().to(args[0].dtype)) * args[1].scale + args[1].step
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@pytest.fixture
def unfused():
    """For what is settled before any kernel is written."""
    return Executor("torch")


def two(*shape, device="cpu", grad=True):
    return TwoTensor(torch.randn(shape).to(device), torch.randn(shape).to(device)).requires_grad_(grad)


def scaled(cls, *shape, device="cpu"):
    return cls(torch.randint(-8, 8, shape, dtype=torch.int8).to(device), torch.rand(()).to(device))


def opened(tree):
    """Wrappers as their structures and plain parts, so that they can be compared."""
    return tree_map(lambda x: (repr(Structure.of(x)), plain_parts(x)) if is_wrapper(x) else x, tree)


def observe(fn, make):
    torch.manual_seed(0)
    args = make()
    results = fn(*args)
    tensors = [x for x in tree_leaves(results) if isinstance(x, Tensor)]
    facts = [(x.requires_grad, x.shape, x.stride()) for x in tensors]
    if outputs := [x for x in tensors if x.requires_grad]:
        torch.autograd.backward([x.sin().sum() for x in outputs])
    held = [x for arg in args for x in (arg.parameters() if isinstance(arg, nn.Module) else [arg])]
    return facts, opened((results, held, [x.grad for x in held if x.is_leaf])), [x._version > 0 for x in held]


def agree(executor, fn, make, **options):
    compiled = executor.jit(fn, **options)
    for _ in range(2):
        assert_same(observe(compiled, make), observe(fn, make))
    assert tracefuse.cache_misses(compiled) == 1
    assert not executor.fuses or computed_by_torch(compiled) == []
    return compiled


def in_place(x, y):
    z = x * y
    z[1:].mul_(2).add_(y[1:])
    return z.relu_()


def without_grad(x, y):
    with torch.no_grad():
        x.mul_(2).add_(y)
    return x * 3


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.save_for_backward(x)
        return x.sin() * factor

    @staticmethod
    def backward(ctx, grad):
        return None, grad * ctx.saved_tensors[0] * 2


PROGRAMS = {
    "pointwise": lambda x, y: (x * y).tanh() + x,
    "product": lambda x, y: F.gelu(x @ y.t()).softmax(-1),
    "broadcast": lambda x, y: (x + y[0].double()).mean(0),
    "two_results": lambda x, y: {"a": x.exp(), "b": [y.cos(), x.detach() * 2]},
    "split": lambda x, y: x.split(2)[1] * y.chunk(2)[0],
    "unused": lambda x, y: ((y * 2).sum(), x.sin())[1],
    "itself": lambda x, y: (x, y * 2),
    "view": lambda x, y: (x * y).t()[1:],
    "in_place": in_place,
    "without_grad": without_grad,
    "batch_norm": lambda x, y: F.batch_norm(x, y[0].detach().clone(), y[1].detach().exp(), training=True) * y,
    "function": lambda x, y: Doubled.apply(3.0, x * y).cos(),
    "checkpoint": lambda x, y: checkpoint(lambda z: (z * y).sin(), x.exp(), use_reentrant=False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_on_wrappers(unfused, name):
    agree(unfused, PROGRAMS[name], lambda: [two(4, 6) for _ in range(2)])


@pytest.mark.parametrize("name", ["product", "two_results", "in_place", "without_grad"])
def test_programs_in_kernels(executor, name):
    agree(executor, PROGRAMS[name], lambda: [two(4, 6, device=executor.device) for _ in range(2)])


@pytest.mark.parametrize("name", ["pointwise", "in_place", "without_grad", "view"])
def test_without_gradients(unfused, name):
    agree(unfused, PROGRAMS[name], lambda: [two(4, 6, grad=False) for _ in range(2)])


def test_wrappers_in_wrappers(unfused):
    def make():
        return [TwoTensor(two(4, 6, grad=False), two(4, 6, grad=False)).requires_grad_() for _ in range(2)]

    agree(unfused, PROGRAMS["product"], make)


def test_a_plain_tensor_gets_a_gradient_that_is_a_wrapper(unfused):
    def make():
        return two(4, 6), torch.randn(4, 6, requires_grad=True)

    agree(unfused, lambda x, y: (x * y.sin().exp() + y, (y * y).cos()), make)


def test_inputs_with_a_history(unfused):
    compiled = unfused.jit(f := PROGRAMS["pointwise"])
    got, want = (
        observe(lambda x, y, g=g: g(x.sin(), g(x, y)), lambda: (two(3), two(3))) for g in (compiled, f)
    )
    assert_same(got, want)


@pytest.mark.parametrize("cls", [Scaled, Linearly])
def test_frozen_weights_pass_gradients_as_in_eager(executor, cls):
    def f(x, w, b):
        return F.linear(F.linear(x.tanh(), w).relu() + b, w).sin() + x

    def make():
        x, b = (torch.randn(n, 8).to(executor.device).requires_grad_() for n in (5, 1))
        return x, scaled(cls, 8, 8, device=executor.device), b

    agree(executor, f, make)


def test_wrappers_made_inside(unfused):
    state = nn.ParameterList([torch.randn(3), torch.randn(3)]).requires_grad_(False)

    def f(x, y):
        made = TwoTensor(x.sin(), y) * TwoTensor(*state)
        return made, made.a + made.b

    agree(unfused, f, lambda: (torch.randn(3), torch.randn(3)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(two(6, 6)), nn.Parameter(two(6))
        self.register_buffer("seen", two(6, grad=False))

    def forward(self, x):
        y = F.layer_norm(F.linear(x, self.weight, self.bias), (6,))
        self.seen += y.detach().mean(0)
        return y * GLOBAL


GLOBAL = two(6, grad=False)


def test_parameters_buffers_and_globals(executor):
    if executor.device != "cpu":
        pytest.skip("the global is on the CPU")
    model = Net()
    twin, compiled, x = copy.deepcopy(model), executor.jit(model), two(4, 6, grad=False)
    for net in (compiled, twin, compiled, twin):
        net(x).sin().sum().backward()
    assert_same(*(opened([*net.state_dict().values(), net.weight.grad]) for net in (model, twin)))
    assert tracefuse.cache_misses(compiled) == 1
    for again in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(opened(again(x)), opened(twin(x)))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_whole_training_step(unfused, optimizer):
    def train(jit):
        torch.manual_seed(0)
        model = Net()
        steps = optimizer(model.parameters(), lr=0.1)

        @jit
        def step(x):
            steps.zero_grad()
            (loss := model(x).sin().sum()).backward()
            steps.step()
            return loss

        losses = [step(two(4, 6, grad=False)) for _ in range(4)]
        return opened([losses, [*model.parameters()], model.bias.grad]), losses[0].requires_grad

    assert_same(train(unfused.jit), train(lambda f: f))


def test_autograd_grad_inside(unfused):
    def f(x, y):
        return torch.autograd.grad((x * y.sin()).exp().sum(), (x, y))

    agree(unfused, f, lambda: (two(3), torch.randn(3, requires_grad=True)))


def test_guards(unfused):
    def f(x, w):
        return x @ w

    compiled, x, w = unfused.jit(f), torch.randn(3, 4), scaled(Scaled, 4, 4)

    def compilations(weight):
        assert_same(compiled(x, weight), f(x, weight))
        return tracefuse.cache_misses(compiled)

    assert [compilations(w), compilations(scaled(Scaled, 4, 4))] == [1, 1]
    w.step = 2.0
    assert compilations(w) == 2
    w.codes = w.codes.to(torch.int16)
    assert compilations(w) == 3
    assert compilations(torch.randn(4, 4)) == 4
    FACTOR[0] = 2.0  # which `__torch_dispatch__` reads
    try:
        assert compilations(w) == 5
    finally:
        FACTOR[0] = 1.0


def with_backward_hook(hook):
    """A wrapper whose `__torch_dispatch__` calls `hook` only in backward, on the gradient of `tanh`."""

    class Hooked(TwoTensor):
        @staticmethod
        def __tensor_unflatten__(parts, context, shape, strides):
            return Hooked(parts["a"], parts["b"])

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            a, b = (func(*tree_map_only(cls, attrgetter(name), args), **(kwargs or {})) for name in "ab")
            return cls(hook(a), hook(b)) if func is torch.ops.aten.tanh_backward.default else cls(a, b)

    return Hooked(torch.ones(3), torch.ones(3)).requires_grad_()


def test_what_only_its_backward_reads_is_guarded(unfused):
    options, doubled = SimpleNamespace(factor=1, shift=0), functools.cache(lambda n: 2 * n)
    x = with_backward_hook(lambda g: g * options.factor + options.shift)

    def fn(x):
        import math

        options.shift = doubled(2) + math.e
        return x.tanh()

    compiled, modules = unfused.jit(fn), set(sys.modules)
    for factor in (1, 1, 3):
        found = []
        for f in (compiled, fn):
            options.factor, options.shift = factor, 0
            found.append(opened(torch.autograd.grad(f(x).sum(), x)))
        assert_same(*found)
    assert tracefuse.cache_misses(compiled) == 2 and modules <= sys.modules.keys()


def test_what_its_backward_writes_is_written_once(unfused):
    log = []
    x = with_backward_hook(lambda g: log.append(1) or g)
    with pytest.warns(tracefuse.TracefuseWarning, match="writes to log"):
        y = unfused.jit(lambda x: x.tanh(), fullgraph=False)(x)
    assert log == []
    y.sum().backward()
    assert log == [1, 1]


def test_generic_sizes(cpu):
    compiled = cpu.jit(f := PROGRAMS["product"])
    for rows in (3, 4, 5, 9):

        def make(rows=rows):
            return two(rows, 6), two(7, 6)

        assert_same(observe(compiled, make), observe(f, make))
    assert tracefuse.cache_misses(compiled) == 2


def test_a_plain_gradient_for_a_wrapper(unfused):
    x, g = two(3), torch.randn(3)
    got, want = (torch.autograd.grad(f(x), x, g) for f in (unfused.jit(torch.sin), torch.sin))
    assert_same(opened(got), opened(want))


def test_a_second_derivative_is_refused(unfused):
    with pytest.raises(tracefuse.TracefuseError, match="create_graph=True is not supported"):
        torch.autograd.grad(unfused.jit(lambda x: x.sin().sum())(x := two(3)), x, create_graph=True)


@pytest.mark.parametrize("changed", ["input", "frozen", "result", "unsaved"])
def test_a_write_before_backward(cpu, changed):
    def outcome(fn):
        torch.manual_seed(0)
        x, frozen, unsaved = two(3), two(3, grad=False), two(3, grad=False)
        y = fn(x, frozen, unsaved)
        with torch.no_grad():
            {"input": x, "frozen": frozen, "result": y, "unsaved": unsaved}[changed].mul_(2)
        try:
            return opened(torch.autograd.grad(y.sum(), x))
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)

    def f(x, frozen, unsaved):
        return (x.sin() * frozen + unsaved).exp()

    assert_same(outcome(cpu.jit(f)), want := outcome(f))
    assert (want is True) == (changed != "unsaved")


def test_a_result_that_gets_no_gradient(cpu):
    x, y = two(3), two(3)
    first, second = cpu.jit(lambda x, y: (x.sin(), y.cos()))(x, y)
    first.sum().backward()
    assert y.grad is None
    second.sum().backward()
    assert_same(opened([x.grad, y.grad]), opened([x.detach().cos(), -y.detach().sin()]))


class Tagged(Tensor):
    pass


def tagged(x, y):
    (z := x * y).tag = 1
    return z


def replaced_part(x, y):
    x.a = x.a * 2
    return x * y


def feeding_another(x, y):
    return (z := x * y), z.sin()


def through_a_part(x, y):
    z = y.exp()
    TwoTensor(z.detach(), z.detach().clone()).mul_(2)
    return z


LEFT_TO_EAGER = {
    "autograd does not notice": (through_a_part, lambda: (two(3), torch.randn(3, requires_grad=True))),
    "a subclass of Tensor without": (
        lambda x, y: x * y,
        lambda: (torch.randn(3).as_subclass(Tagged), torch.randn(3)),
    ),
    "'tag' of a TwoTensor": (tagged, lambda: (two(3), two(3))),
    "changes what x is made of": (replaced_part, lambda: (two(3), two(3))),
    "other results depend on it": (feeding_another, lambda: (two(3), two(3))),
    "a view of another": (lambda x, y: x[1:], lambda: (two(3, grad=False), two(3))),
    "gets a history in place": (lambda x, y: x.mul_(y) + 1, lambda: (two(3, grad=False), two(3))),
    "this use of a TwoTensor": (
        lambda x, y: torch.func.vmap(torch.mul)(x, y),
        lambda: (two(3, grad=False), two(3, grad=False)),
    ),
}


@pytest.mark.parametrize("reason", LEFT_TO_EAGER)
def test_what_is_not_supported_runs_eagerly_with_one_warning(unfused, reason):
    fn, make = LEFT_TO_EAGER[reason]
    compiled = unfused.jit(fn, fullgraph=False)
    with pytest.warns(tracefuse.TracefuseWarning, match=reason) as caught:
        for _ in range(3):
            assert_same(observe(compiled, make), observe(fn, make))
    assert len(caught) == 1


def test_a_graph_break(unfused):
    def f(x, w):
        y = F.linear(x.sin(), w)
        return F.linear(y.cos(), w) if y.sum() > 0 else y.exp()

    def make():
        return torch.randn(3, 4, requires_grad=True), scaled(Scaled, 4, 4)

    assert_same(observe(unfused.jit(f, fullgraph=False), make), observe(f, make))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes(unfused, mode):
    x, y, f = two(4, 6), two(6, 4), lambda x, y: F.gelu(x @ y).softmax(-1)
    with mode():
        assert_same(opened(unfused.jit(f)(x, y)), opened(f(x, y)))


def test_tools(cpu, tmp_path):
    compiled, x = cpu.jit(Net()), two(4, 6)
    assert "gradient" not in str(tracefuse.check(compiled, x))
    compiled(x).sum().backward()
    assert tracefuse.explain(compiled).graphs == 1
    assert "TwoTensor" not in str(tracefuse.last_traces(compiled)[-1])
    with pytest.raises(tracefuse.TracefuseError, match="tensor subclass"):
        tracefuse.export(compiled, tmp_path / "net.py", x)


def test_a_gradient_in_a_branch_is_refused(unfused):
    def f(x, w):
        return torch.cond(x.sum() > 0, lambda x: F.linear(x, w), lambda x: x.sin(), (x,))

    with pytest.raises(tracefuse.GraphBreakError, match="a branch"):
        unfused.jit(f)(torch.randn(3, 4, requires_grad=True), scaled(Scaled, 4, 4))


def test_weights_are_not_kept_alive(unfused):
    model = Net()
    compiled, parts = unfused.jit(model), [weakref.ref(model.weight), weakref.ref(model.weight.a)]
    compiled(two(4, 6)).sum().backward()
    del model, compiled
    gc.collect()
    assert [part() for part in parts] == [None, None]
