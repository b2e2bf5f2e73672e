"""Python numbers that vary between calls, as the user's code sees them while it is recorded."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import SymBool, SymFloat, SymInt

from tracefuse.tracer.state.effects import asked_by_user
from tracefuse.tracer.torch_private import FakeTensor

if TYPE_CHECKING:
    from .symbolic import Symbols

SYMBOLIC = (SymInt, SymFloat, SymBool)
_PLAIN = {SymInt: int, SymFloat: float, SymBool: bool}
MATH = "sqrt exp expm1 log log1p log2 log10 pow sin cos tan tanh atan erf fabs isnan isinf isfinite".split()


class Number(SymFloat):
    """A float that the prologue works out again on each call, by the very operations that made it.

    Torch's own symbols would be simplified as real numbers, to which `a - a` is 0 even if `a` is infinite.
    """

    def __init__(self, symbols: Symbols, name: str, value: float) -> None:
        self.symbols, self.name, self.value = symbols, name, value

    @functools.cached_property
    def node(self) -> Any:  # type: ignore[override]
        return self.symbols.float_node(self)

    def __float__(self) -> float:
        self.symbols.derive(float.hex, self)
        return float(self.value)

    def __repr__(self) -> str:
        return repr(_plain(self)) if _asked_by_program() else self.name

    def __hash__(self) -> int:
        return hash(float(self))


def _derived(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, (int, float, *SYMBOLIC)) for other in others):
            return NotImplemented
        return self.symbols.derive(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Number, f"__r{_name}__", _derived(getattr(operator, _name), reflected=True))
for _name in "add sub mul truediv floordiv mod pow neg pos abs lt le gt ge eq ne".split():
    setattr(Number, f"__{_name}__", _derived(getattr(operator, _name)))
for _function in (bool, int, round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _derived(_function))


def _plain_type(number: Any) -> type:
    return type(number.value) if type(number) is Number else _PLAIN[type(number)]


def _plain(item: Any) -> Any:
    """Its value, which is fixed from now on."""
    return _plain_type(item)(_PLAIN.get(type(item), float)(item)) if isinstance(item, SYMBOLIC) else item


def _asked_by_program() -> bool:
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") == f"{__package__}.patches":
        frame = sys._getframe(3)
    return asked_by_user(frame)  # perhaps through `abc` or `singledispatch`


def generic_length(symbols: Symbols, builtin: Callable[[Any], int]) -> Callable[[Any], Any]:
    """`len` must give an int, which would fix the size."""

    def length(sized: Any, /) -> Any:
        is_fake = type(sized) is FakeTensor and _asked_by_program() and sized.ndim
        return sized.shape[0] if is_fake else builtin(sized)

    return length


def generic_function(symbols: Symbols, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: symbols.derive(function, *args) if any(map(symbols.owns, args)) else function(*args)


def _kind(self: Any) -> type:
    return _plain_type(self) if _asked_by_program() else type(self)


def _shown_by(show: Callable[..., str]) -> Callable[[Any, Any], Any]:
    def make(symbols: Symbols | None, original: Any) -> Callable[..., str]:
        return lambda self, *spec: show(_plain(self), *spec) if _asked_by_program() else original(self, *spec)

    return make


def _ufunc(symbols: Symbols, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    args = tuple(x[()] if type(x) is np.ndarray and not x.ndim else x for x in args)
    if method == "__call__" and not kwargs and all(isinstance(x, (int, float, *SYMBOLIC)) for x in args):
        return symbols.derive(function, *args)
    return getattr(function, method)(*map(_plain, args), **kwargs)


# The members that let a symbol pass for a number, each made from the `Symbols` and the original member.
DISGUISES: dict[str, Callable[[Any, Any], Any]] = {
    "__class__": lambda symbols, _: property(_kind),
    "__array_ufunc__": lambda symbols, _: lambda self, *args, **kwargs: _ufunc(symbols, *args, **kwargs),
    **{f"__{show.__name__}__": _shown_by(show) for show in (repr, str, format)},
}
