"""A recording keeps alive nothing that the program has dropped."""

import gc
import weakref

import pytest
import torch
from torch import nn

import tracefuse

X = torch.ones(3)


def jit(fn, **options):
    return tracefuse.jit(fn, **{"executors": ["torch"], "on_error": "raise", "fullgraph": True, **options})


def is_freed(ref):
    if ref() is None:
        return True
    gc.collect()
    return ref() is None


@pytest.mark.parametrize("holder", [lambda x: [x], lambda x: {0: x}])
def test_a_dropped_optimizer_frees_its_state(holder):
    weight = nn.Parameter(X.clone())
    weight.grad = X.clone()
    held = holder(torch.optim.Adam([weight]))
    step = jit(lambda: held[0].step())
    step(), step()
    moment = weakref.ref(held[0].state[weight]["exp_avg"])
    held[0] = torch.optim.SGD([weight], lr=1.0)
    assert is_freed(moment)
    before = weight.detach().clone()
    step()
    torch.testing.assert_close(weight.detach(), before - 1)


class Remembering(nn.Linear):
    def forward(self, x):
        self.output = super().forward(x).detach()
        return self.output, self


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_module_that_was_an_argument_is_freed(is_compiled):
    g, model = jit(lambda model, x: model(x)), Remembering(3, 3)
    model = jit(model) if is_compiled else model
    assert [g(model, X)[1] == model for _ in range(3)] == [True] * 3
    tensors = [weakref.ref(model.weight), weakref.ref(model.output)]
    del model
    assert all(map(is_freed, tensors))
    assert tracefuse.last_traces(g) and "prologue" in str(tracefuse.last_prologue_traces(g))
    other = Remembering(3, 3)
    assert g(other, X)[1] is other


def test_a_call_may_drop_what_it_is_guarded_by():
    held, log = [nn.Linear(3, 3)], []

    def f(x):
        y = held.pop()(x)
        log.append(y)
        return y

    weight = weakref.ref(held[0].weight)
    with torch.no_grad():
        assert jit(f)(X) is log[0] and not held
    assert is_freed(weight)


def test_a_recording_outlives_the_patches_that_it_met():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    g = jit(lambda x: Doubled.apply(x))
    g(X), gc.collect(), g(X)
    assert (tracefuse.cache_misses(g), tracefuse.cache_hits(g)) == (1, 1)


class Cache:
    def __init__(self):
        self.layers = [{"keys": X.clone()}]


HOLDERS = {
    "list": (lambda: [X.clone()], lambda held: held[0]),
    "dict": (lambda: {"layer": (X.clone(), 1)}, lambda held: held["layer"][0]),
    "cache": (Cache, lambda held: held.layers[0]["keys"]),
    "models": (lambda: [nn.Linear(3, 3)], lambda held: held[0].bias),
    "optimizers": (
        lambda: (torch.optim.SGD([nn.Parameter(X.clone())]),),
        lambda held: held[0].param_groups[0]["params"][0],
    ),
    "closure": (lambda: (lambda x: lambda: x)(X.clone()), lambda held: held()),
    "method": (lambda: nn.Linear(3, 3).parameters, lambda held: next(held())),
}


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("kind", HOLDERS)
def test_what_the_program_drops_is_freed_before_the_next_call(kind, is_argument):
    (make, tensor_of), owner = HOLDERS[kind], nn.Module()
    g = jit(lambda given: tensor_of(owner.held if given is None else given) * 2)
    for _ in range(4):
        owner.held = make()
        assert torch.equal(g(owner.held if is_argument else None), tensor_of(owner.held) * 2)
        tensor = weakref.ref(tensor_of(owner.held))
        owner.held = None
        assert is_freed(tensor)
    assert tracefuse.cache_misses(g) <= 3


def test_a_cache_that_is_emptied_is_freed():
    cache = Cache()
    g = jit(lambda: cache.layers[0]["keys"] * 2)
    g()
    keys = weakref.ref(cache.layers[0]["keys"])
    cache.layers.clear()
    assert is_freed(keys)


def test_a_model_that_refers_to_itself_is_freed():
    class Probed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.finish = nn.Linear(3, 3), self.doubled
            self.inner.register_forward_hook(lambda module, args, y: self.doubled(y))

        def doubled(self, y):
            return y * 2

        def forward(self, x):
            return self.finish(self.inner(x))

    g, model = jit(lambda model, x: model(x)), Probed()
    with torch.no_grad():
        assert torch.equal(g(model, X), model(X))
    weight = weakref.ref(model.inner.weight)
    del model
    assert is_freed(weight)
