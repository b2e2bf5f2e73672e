"""A call that comes with ever new sizes is predicted by a rule, and as the real call turns out."""

import pytest
import torch
import torch.nn.functional as F

from tracefuse.tracer.lazy import predictions
from tracefuse.tracer.lazy.infer import Layout, take_apart

CALLS = {
    "broadcast": lambda n: (torch.mul, torch.ones(n, 1), torch.ones(n + 2)),
    "transposed": lambda n: (torch.add, torch.ones(3, n).t(), 1.5),
    "gaps": lambda n: (torch.Tensor.t, torch.ones(n, 2 * n)[:, ::2]),
    "linear": lambda n: (F.linear, torch.ones(n, 4), torch.ones(5, 4, requires_grad=True)),
    "index": lambda n: (torch.Tensor.__getitem__, torch.ones(7, 3), torch.zeros(n, dtype=torch.long)),
    "slice": lambda n: (torch.Tensor.__getitem__, torch.ones(30, 3), slice(2, n)),
    "new": lambda n: (torch.Tensor.new_zeros, torch.ones(2), (n, 3)),
    "cat": lambda n: (torch.cat, [torch.ones(n, 2), torch.ones(2 * n + 1, 2)]),
    "view": lambda n: (torch.Tensor.view, torch.ones(n, 6), -1, 2),
    "chunk": lambda n: (torch.chunk, torch.ones(2 * n, 3), 2),
}


def predicted(func, *args):
    tensors, numbers = [], []
    form = take_apart((args, {}), tensors, numbers)
    return predictions.predict(func, form, tuple(map(Layout.of, tensors)), numbers, "a test's settings")


def described(x):
    strides = x.strides if isinstance(x, Layout) else x.stride()
    return tuple(x.shape), [s for s, n in zip(strides, x.shape) if n > 1], x.dtype, x.requires_grad


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_rule_gives_the_real_layouts(call, monkeypatch):
    def check(sizes):
        for func, *args in map(call, sizes):
            real = func(*args)
            expected = real if isinstance(real, tuple) else [real]
            assert [*map(described, predicted(func, *args).results)] == [*map(described, expected)]

    check([8, 9, 10, 11])
    with monkeypatch.context() as patch:
        patch.setattr(predictions, "infer", None)
        check(range(12, 24))
    check([1, 2, 3, 40, 41])


def test_a_rule_does_not_cover_a_call_that_raises():
    for n in range(5, 10):
        assert predicted(torch.sub, torch.ones(n), torch.ones(n))
    assert predicted(torch.sub, torch.ones(11), torch.ones(12)) is None
