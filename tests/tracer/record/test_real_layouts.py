"""Results lie in memory as in eager, also where fake tensors say otherwise."""

import itertools

import pytest
import torch
import torch.nn.functional as F

POINTWISE = {
    "unary": lambda x, y: (x.exp(), F.gelu(x), F.hardswish(x), x.isnan()),
    "with a number": lambda x, y: (x + 1, x.clamp(0, 1), x**2, 2 - x, x > 0),
    "binary": lambda x, y: (x * y, y // x, torch.where(x > y, y, x), x.lerp(y, 0.5), x + y[:1].expand_as(x)),
    "chained": lambda x, y: (x.sin().expand(-1, -1, 3, -1) * 2, y.tanh() + x),
}


@pytest.mark.parametrize("name", POINTWISE)
def test_dims_of_size_one_get_eagers_strides(executor, name):
    def fn(pairs):
        return [y for pair in pairs for y in POINTWISE[name](*pair)]

    types = [((6, 40, 1, 1), torch.float32), ((1, 6, 1, 9), torch.bfloat16)]
    orders = [(0, 2, 3, 1), (3, 1, 0, 2), (2, 0, 1, 3)]
    pairs = [
        [torch.empty_permuted(shape, order, dtype=dtype, device=executor.device).normal_() for order in two]
        for (shape, dtype), two in itertools.product(types, itertools.pairwise(orders))
    ]
    assert [y.stride() for y in executor.jit(fn)(pairs)] == [y.stride() for y in fn(pairs)]
