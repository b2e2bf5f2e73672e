"""A number that varies is fixed at the values which eager's kernel refuses, or treats in a way of its own."""

import functools
import math
import sys
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import leaves

from .numbers import hint
from .symbolic import Symbols

_POWERS = frozenset((0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5))  # the last for its derivative
_SPECIAL = {("pow", "exponent"): _POWERS, ("pow", "self"): frozenset((0, 1))}


def _is_special(number: float, special: frozenset[float], low: float, high: float) -> bool:
    return number in special or (not low <= number <= high and (type(low) is int or math.isfinite(number)))


@functools.cache
def _scalars(op: OpOverload) -> list[tuple[int, str]]:
    """The arguments that the kernel converts to its dtype with a check. It wraps a number for a tensor."""
    arguments = enumerate(op._schema.arguments)
    return [(position, x.name) for position, x in arguments if str(x.type) in ("number", "Optional[number]")]


def with_special_values_fixed(symbols: Symbols, op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    args, kwargs = list(args), dict(kwargs)
    for position, name in _scalars(op):
        holder, key = (args, position) if position < len(args) else (kwargs, name)
        number = holder[key] if holder is args else kwargs.get(name)
        if not isinstance(number, SymInt | SymFloat):
            continue
        special = _SPECIAL.get((op.overloadpacket.__name__.rstrip("_"), name), frozenset())
        default = torch.int64 if isinstance(number, SymInt) else torch.get_default_dtype()
        dtype = kwargs.get("dtype") or next((x.dtype for x in leaves(args, Tensor)), default)
        dtype = torch.float64 if dtype == torch.bool else dtype.to_real()
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        always_fits = limits.max >= (2**63 - 1 if isinstance(number, SymInt) else sys.float_info.max)
        if always_fits and not special:
            continue
        if symbols.derive(_is_special, number, special, limits.min, limits.max):
            symbols.derive(repr, number)
            holder[key] = hint(number)
    return tuple(args), kwargs
