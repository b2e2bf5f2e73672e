"""Calls for which torch reads a tensor's value, or fixes a number, though the trace need not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.state.proxies import real_type
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import leaves, map_leaves

from .numbers import SYMBOLIC

_MOST_NUMBERS = 256


def is_position(item: Any) -> bool:
    """Whether this is a 0-d index whose value is not known."""
    is_index = isinstance(item, Tensor) and item.ndim == 0 and item.dtype in (torch.int32, torch.int64)
    return is_index and getattr(item, "constant", None) is None


def is_basic(item: Any) -> bool:
    """Whether this item of an index is an int, None, an ellipsis or a slice of those."""
    parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return all(type(part) in (int, torch.SymInt, type(None), type(...)) for part in parts)


def has_only_positions(index: tuple[Any, ...]) -> bool:
    """Whether `index` has a position, and would have no tensor, list or bool if that were an int."""
    others = [item for item in index if not is_position(item)]
    return len(others) < len(index) and all(map(is_basic, others))


def picked(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """A copy of `x[index]`, if the index `has_only_positions`."""
    view = x[tuple(slice(None) if is_position(item) else item for item in index)]
    made = [item for item in index if not isinstance(item, int | torch.SymInt)]
    at = next((i for i, item in enumerate(made) if item is ...), len(made))
    dims = [*made[:at], *[None] * (view.ndim - len(made) + 1), *made[at + 1 :]][: view.ndim]
    return aten.index(view, [item if is_position(item) else None for item in dims])


def selected(x: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """Apply the ints of `index` that vary, which torch's indexing would fix, and leave the rest of it."""

    def is_one_dim(item: Any) -> bool:
        return is_basic(item) or (isinstance(item, Tensor) and item.dtype in (torch.int32, torch.int64))

    if not (any(type(item) is torch.SymInt for item in index) and all(map(is_one_dim, index))):
        return x, index
    named = sum(item is not None and item is not ... for item in index)
    if named > x.ndim or sum(item is ... for item in index) > 1:
        return x, index  # torch raises
    skipped, dim, rest = x.ndim - named, 0, []
    for item in index:
        if type(item) is torch.SymInt:
            x = x.select(dim, item)
        else:
            rest.append(item)
            dim += skipped if item is ... else item is not None
    return x, tuple(rest) or (...,)


def has_few_varying_numbers(data: Any) -> bool:
    """Whether `spelled_out` is for this. Each number costs it an op."""
    numbers = list(leaves(data, (int, float, Tensor, *SYMBOLIC)))
    is_few = len(numbers) <= _MOST_NUMBERS and not any(isinstance(item, Tensor) for item in numbers)
    return is_few and any(isinstance(item, SYMBOLIC) for item in numbers)


def spelled_out(make: Callable[[Any], Tensor], data: Any) -> Tensor:
    """`make(data)`, as in `torch.tensor([step, 1])`, for numbers that vary."""
    like = make(map_leaves(data, SYMBOLIC, lambda number: real_type(number)(0)))

    def build(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([*map(build, item)])
        return like.new_full((), item)

    return build(data)
