"""Arithmetic on shapes and strides."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from .expr import Size, hint

Shape: TypeAlias = tuple[Size, ...]


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape, order: tuple[int, ...] | None = None) -> Shape:
    """Strides that leave no gaps, with dims laid out in `order` from slowest to fastest."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step = step * (1 if shape[dim] == 0 else shape[dim])
    return tuple(strides)


@lru_cache(maxsize=4096)
def memory_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """Dims from slowest to fastest in memory. Size-1 and broadcast dims stay where they are."""
    moving = [dim for dim in range(len(shape)) if shape[dim] != 1 and strides[dim] != 0]
    ranked = iter(sorted(moving, key=lambda dim: -hint(strides[dim])))
    return tuple(next(ranked) if dim in moving else dim for dim in range(len(shape)))


def same_layout(shape: Sequence[Size], a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether strides `a` and `b` put every element at the same place."""
    return 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b))


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """Whether two elements may lie at one place: some dim does not step over all the faster ones."""
    reach: Size = 0
    for dim in () if 0 in shape else reversed(memory_order(shape, strides)):
        if shape[dim] != 1 and strides[dim] <= reach:
            return True
        reach = reach + strides[dim] * (shape[dim] - 1)
    return False


@lru_cache(maxsize=4096)
def view_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides of a reshaped view, or None if reshaping needs a copy."""
    if same_layout(shape, strides, dense_strides(shape)):
        return dense_strides(new_shape)
    runs: list[tuple[Size, Size]] = []  # (size, stride) of each evenly spaced run of dims, fastest first
    for size, stride in zip(reversed(shape), reversed(strides)):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    result: list[Size] = []
    covered: Size = 1
    for size in reversed(new_shape):
        if size != 1 and covered == runs[0][0]:
            runs, covered = runs[1:], 1
        if not runs:
            return None
        result.append(runs[0][1] * covered)
        covered = covered * size
    return tuple(reversed(result)) if len(runs) == 1 and covered == runs[0][0] else None


def span(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Elements from the first to the last of a tensor that is not empty, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def replaced(items: Sequence[Size], position: int, item: Size) -> Shape:
    return (*items[:position], item, *items[position + 1 :])
