"""Temporary patches of Python and torch: gone after a call, and unseen by other threads."""

import builtins
import inspect
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import tracefuse
from tracefuse.tracer.record import patches
from tracefuse.tracer.record.symbolic import Symbols

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def members():
    """All that the patched classes and modules hold, so that a patch outside the list shows too."""
    return {
        patch.owner: {name: x for name, x in vars(patch.owner).items() if not inspect.ismodule(x)}
        for patch in patches.PATCHES
    }


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_nothing_stays_patched():
    scripted = torch.jit.trace(torch.sin, torch.ones(1))

    def whole(x, scale):
        return Doubled.apply(torch.vmap(torch.cos)(x)) * math.sqrt(scale) * len(x)

    def split(x, scale):
        time.time()
        return scripted(x * scale)

    def failing(x, scale):
        raise KeyError(scale)

    before = members()
    for size in (3, 4, 5):
        for program in (whole, split):
            x, compiled = torch.randn(size), tracefuse.jit(program, executors=["torch"], dynamic=True)
            torch.testing.assert_close(compiled(x, size / 2), program(x, size / 2))
        with pytest.raises(KeyError):
            tracefuse.jit(failing, dynamic=True)(x, size)
    assert members() == before
    assert not any(isinstance(x, patches._Member) for held in before.values() for x in held.values())


def test_other_threads_get_the_originals():
    """The subject is a mock, so a replacement that ran would fail or show."""
    x, size = torch.ones(3), Symbols(varying=True).size(7)
    scripted, module = torch.jit.trace(torch.sin, x), torch.jit.trace(torch.nn.Tanh(), x)

    def results():
        return {
            "members": [
                getattr(patch.owner, patch.name, None) is not None
                for patch in patches.PATCHES
                if isinstance(patch.owner, type) and not hasattr(type, patch.name)
            ],
            "math": [math.sqrt(4.0), math.log(8, 2), math.isnan(1)],
            "pickled": pickle.loads(pickle.dumps(math.sqrt))(4.0),
            "len": (len(x), builtins.len([1])),
            "symbol": (isinstance(size, int), size.__class__, repr(size), f"{size}", str(np.add(size, 1))),
            "function": Doubled.apply(x).tolist(),
            "vmap": [torch.vmap(torch.sin, chunk_size=n)(x).tolist() for n in (None, 2)],
            "grad": torch.func.grad(torch.sum)(x).tolist(),
            "vjp": torch.func.vjp(torch.sin, x)[1](x)[0].tolist(),
            "jvp": torch.func.jvp(torch.sin, (x,), (x,))[1].tolist(),
            "script": (scripted(x).tolist(), module(x).tolist()),
        }

    expected, before = results(), members()
    with patches.patched(patches.PATCHES, Mock()):
        assert all(vars(p.owner)[p.name] is not before[p.owner].get(p.name) for p in patches.PATCHES)
        assert elsewhere(results) == expected
    assert members() == before


@pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: f"{patch.owner.__name__}.{patch.name}")
def test_a_replacement_is_never_run_by_another_thread(patch):
    def marker(*args):
        return builtin_len(*args) if args else marker

    builtin_len = len  # which this thread still needs
    marked = patch._replace(make=lambda *_: staticmethod(marker))

    def is_replaced():
        member = vars(patch.owner)[patch.name]
        try:
            if isinstance(patch.owner, type):
                return member.__get__(None, patch.owner) is marker
            return member() is marker
        except (TypeError, AttributeError):  # the original wants arguments, or there is none
            return False

    with patches.patched([marked]):
        assert (is_replaced(), elsewhere(is_replaced)) == (True, False)


def test_a_patch_lasts_until_its_last_thread_leaves():
    patch = patches.Patch(math, "cbrt", lambda subject, original: lambda x: subject)
    original = math.cbrt

    def visit():
        with patches.patched([patch], "theirs"):
            return math.cbrt(8)

    with patches.patched([patch], "ours"):
        assert (elsewhere(visit), math.cbrt(8)) == ("theirs", "ours")
    assert math.cbrt is original
