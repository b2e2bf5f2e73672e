"""Closures and modules that give way to others like them are guarded by their structure."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tracefuse

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def jit(fn, **options):
    return tracefuse.jit(fn, **{"executors": ["torch"], "on_error": "raise", "fullgraph": True, **options})


def apply(fn, x):
    return fn(x) + 1


def scaled(scale, y):
    return y * scale


def closing_over(value):
    return lambda y: y * value


def nested(value):
    inner = closing_over(value)
    return lambda y: inner(y) + inner(y + 1)


def block(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(4, 4), activation(), nn.LayerNorm(4))


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def run(self, y):
        return y * self.scale


SHARED = block()
MAKERS = {
    "lambda": (lambda i: lambda y: y * 3, 2),
    "number": (lambda i: closing_over(i + 0.5), 3),
    "tensor": (lambda i: closing_over(X + i), 2),
    "nested": (lambda i: nested(i + 0.5), 3),
    "default": (lambda i: lambda y, k=i + 0.5: y * k, 3),
    "keyword default": (lambda i: lambda y, *, k=i + 0.5: y * k, 3),
    "no_grad": (lambda i: torch.no_grad()(closing_over(X + i)), 2),
    "partial": (lambda i: functools.partial(scaled, i + 0.5), 2),
    "partial of a lambda": (lambda i: functools.partial(lambda k, y: y * k, X + i), 2),
    "method": (lambda i: Scaler(i + 0.5).run, 2),
    "module": (lambda i: block(), 2),
    "module in a closure": (lambda i: (lambda net: lambda y: net(y))(block()), 3),
    "slice of a module": (lambda i: SHARED[:2], 2),
}


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_new_callable_on_each_call(kind, is_kept):
    (make, compilations), g, kept = MAKERS[kind], jit(apply), []
    for i in range(8):
        fn = make(i)
        kept += [fn] * is_kept
        assert_close(g(fn, X), apply(fn, X))
    assert tracefuse.cache_misses(g) <= compilations


def test_closures_differ_in_code_globals_names_and_cells():
    def template(y):
        return y * K  # noqa: F821

    def f(fn, x):
        return fn(x) + len(fn.__name__)

    g, scope = jit(f), {"K": 2}
    same = [types.FunctionType(template.__code__, scope) for _ in range(4)]
    same[3].__name__ = "t"
    others = [types.FunctionType(template.__code__, {"K": 5}), lambda y: y - 1, lambda y: y + 1]
    for fn in [*same, *others, *map(closing_over, (True, False, X, X[0]))]:
        assert_close(g(fn, X), f(fn, X))


def test_a_new_closure_writes_to_its_own_variables():
    def counter():
        total = X

        def add(y):
            nonlocal total
            total = total + y
            return total

        return add, lambda: total

    g = jit(apply)
    for i in range(5):
        add, read = counter()
        g(add, X * i)
        assert_close(read(), X + X * i)
    assert tracefuse.cache_misses(g) == 2


def tied(net):
    net[2].bias = net[0].bias


CHANGES = {
    "activation": lambda net: net.__setitem__(1, nn.Tanh()),
    "layer": lambda net: net.append(nn.Tanh()),
    "attribute": lambda net: setattr(net[2], "eps", 0.5),
    "no bias": lambda net: setattr(net[0], "bias", None),
    "hook": lambda net: net[0].register_forward_hook(lambda module, args, y: y.sin()),
    "forward": lambda net: setattr(net[1], "forward", torch.sin),
    "tied": tied,
    "frozen": lambda net: net[0].weight.requires_grad_(False),
}


def test_a_new_module_that_differs_is_noticed():
    g = jit(apply)
    for change in [lambda net: None] * 3 + [*CHANGES.values()]:
        net = block()
        change(net)
        weights = [p for p in net.parameters() if p.requires_grad]
        results = [(y, torch.autograd.grad((y * X).sum(), weights)) for y in (g(net, X), apply(net, X))]
        assert_close(*results)
    assert tracefuse.cache_misses(g) == 2 + len(CHANGES)


def test_a_new_module_gets_its_own_writes_and_may_be_a_known_one():
    teacher = nn.BatchNorm1d(4)

    def f(net, x):
        net.output = net(x)
        return net.output + (net is teacher)

    g = jit(f)
    for net in [*(nn.BatchNorm1d(4) for _ in range(4)), teacher]:
        y = g(net, X)
        assert_close(y, net.output + (net is teacher))
        assert_close(net.running_mean, X.mean(0) / 10)
    assert tracefuse.cache_misses(g) == 3


def test_an_adapter_is_swapped():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.adapters = block(), nn.ModuleDict()

        def forward(self, x):
            return self.base(x) + self.adapters["default"](x)

    model = Adapted()
    g, adapters = jit(model), [block() for _ in range(6)]
    for adapter in adapters * 2:
        model.adapters["default"] = adapter
        assert_close(g(X), model(X))
    assert tracefuse.cache_misses(g) == 2


def test_layers_of_other_widths_keep_their_sizes_fixed():
    g = jit(apply)
    layers = [nn.Linear(width, width) for width in range(2, 9)]
    for layer in layers:
        x = torch.ones(2, layer.in_features)
        assert_close(g(layer, x), apply(layer, x))
        assert not tracefuse.last_traces(g)[0].scalars


def test_new_modules_on_new_lengths():
    g = jit(apply)
    for length in range(2, 14):
        net, x = block(), torch.randn(length, 4)
        assert_close(g(net, x), apply(net, x))
    assert tracefuse.cache_misses(g) <= 5


def test_a_new_closure_may_stop_sharing_a_variable():
    scale = X + 2

    def f(fn, x):
        return fn(x) + later(x)

    def later(y):
        return y + scale

    g = jit(f)

    def make():
        return lambda y: y * scale

    code = make().__code__
    for cell in [*[make().__closure__[0]] * 3, types.CellType(X + 5)]:
        fn = types.FunctionType(code, globals(), closure=(cell,))
        assert_close(g(fn, X), f(fn, X))


def test_the_hash_of_a_module_is_its_own():
    g, modules = jit(lambda module, x: (module(x), hash((module, 1)))), [nn.ReLU() for _ in range(4)]
    for module in modules:
        assert g(module, X)[1] == hash((module, 1))
