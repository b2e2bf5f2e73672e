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
