"""Writes that change a small part of a large tensor. They stay one op, which can later run in place."""

import math
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import indexing
from tracefuse.tracer.expr import Size, hint
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Value, leaves

from .functionalize import Alias

_LARGE_BYTES = 2**17  # below this, a kernel rebuilds the whole tensor as fast as torch is called
_SMALL_SHARE = 8  # at most one element in so many changes
_EARLIER_WRITES = 2  # the first few into a tensor that the program made fuse with the kernel that makes it

_BY_ROWS = {aten.index_copy_.default, aten.index_add_.default, aten.index_fill_.int_Scalar}
_BY_ELEMENTS = {aten.scatter_.src, aten.scatter_.value, aten.scatter_add_.default}


def as_method_call(func: Any, operands: tuple[Any, ...]) -> tuple[Size, str, tuple[Any, ...]] | None:
    """For an operator that writes through an index: how many elements, the method, and its arguments."""
    if func not in (*_BY_ROWS, *_BY_ELEMENTS) or operands[0].rank == 0:
        return None
    x, dim, index, *_ = operands
    rest = math.prod(size for at, size in enumerate(x.shape) if at != dim % x.rank)
    count = index.numel * rest if func in _BY_ROWS else index.numel
    return count, func.overloadpacket.__name__, operands[1:]


def count_assigned(target: Tensor, index: tuple[Any, ...]) -> Size | None:
    """How many elements `target[index] = ...` changes, at the recorded sizes. None for a mask."""
    if any(x.dtype in (torch.bool, torch.uint8) for x in leaves(index, Tensor)):
        return None
    return target[index].numel()


def may_stay_whole(alias: Alias) -> bool:
    """Whether the tensor is large, and `alias` shows its elements plainly."""
    storage, whole = alias.storage, alias.storage.value.type
    if whole.nbytes < _LARGE_BYTES or not (storage.is_input or storage.version >= _EARLIER_WRITES):
        return False
    is_plain = all(
        view.type.dtype == whole.dtype and not view.unreadable and step.symbol.run is not aten._conj.default
        for view, step, _ in alias.chain()
    )
    return is_plain and whole == alias.root.type and whole.is_dense and not storage.sealed


def is_small(count: Size, whole: Value) -> bool:
    return 0 < hint(count) * _SMALL_SHARE <= hint(whole.numel)


def written(whole: Value, window: indexing.Window, method: str, args: tuple[Any, ...]) -> Value:
    return indexing.copy_with_write(whole, whole.type.strides, window, method, *args)
