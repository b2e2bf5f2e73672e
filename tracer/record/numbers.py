"""Python numbers that vary between calls, as the user's code sees them while it is recorded."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import SymBool, SymFloat, SymInt

from tracefuse.tracer.state.effects import asked_by_user
from tracefuse.tracer.state.stores import namespace
from tracefuse.tracer.state.values import MISSING
from tracefuse.tracer.torch_private import FakeTensor

if TYPE_CHECKING:
    from .symbolic import Symbols

SYMBOLIC = (SymInt, SymFloat, SymBool)
_PLAIN = {SymInt: int, SymFloat: float, SymBool: bool}
_MATH = "sqrt exp expm1 log log1p log2 log10 pow sin cos tan tanh atan erf fabs isnan isinf isfinite".split()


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
        return self.name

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
    return asked_by_user(sys._getframe(2))  # perhaps through `abc` or `singledispatch`


def _length(sized: Any, /, builtin: Any = len) -> Any:
    """`len` must give an int, which would fix the size."""
    return (
        sized.shape[0] if type(sized) is FakeTensor and _asked_by_program() and sized.ndim else builtin(sized)
    )


def _disguises(cls: type) -> dict[str, Any]:
    own_repr = cls.__repr__

    def kind(self: Any) -> type:
        return _plain_type(self) if _asked_by_program() else type(self)

    def text(self: Any) -> str:
        return repr(_plain(self)) if _asked_by_program() else own_repr(self)  # type: ignore[call-arg]

    def formatted(self: Any, spec: str) -> str:
        return format(_plain(self), spec) if _asked_by_program() else own_repr(self)  # type: ignore[call-arg]

    def shown(self: Any) -> str:
        return str(_plain(self)) if _asked_by_program() else own_repr(self)  # type: ignore[call-arg]

    return {"__class__": property(kind), "__repr__": text, "__str__": shown, "__format__": formatted}


@contextmanager
def patch_builtins(symbols: Symbols) -> Iterator[None]:
    """Let symbols answer `isinstance`, formatting, `math` and NumPy as numbers would, and `len` give one."""

    def generic(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            return symbols.derive(function, *args) if any(map(symbols.owns, args)) else function(*args)

        return call

    def ufunc(self: Any, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        args = tuple(x[()] if type(x) is np.ndarray and not x.ndim else x for x in args)
        if method == "__call__" and not kwargs and all(isinstance(x, (int, float, *SYMBOLIC)) for x in args):
            return symbols.derive(function, *args)
        return getattr(function, method)(*map(_plain, args), **kwargs)

    patches: dict[Any, dict[str, Any]] = {math: {name: generic(getattr(math, name)) for name in _MATH}}
    patches |= {cls: _disguises(cls) | {"__array_ufunc__": ufunc} for cls in (*_PLAIN, Number)}
    patches[builtins] = {"len": _length}
    old = {owner: {name: vars(owner).get(name, MISSING) for name in new} for owner, new in patches.items()}
    try:
        _apply(patches)
        yield
    finally:
        _apply(old)


def _apply(patches: dict[Any, dict[str, Any]]) -> None:
    for owner, members in patches.items():
        for name, member in members.items():
            if name == "__class__":  # `setattr` would set the metaclass; the writes after it refresh the type
                namespace(owner).pop(name, None)
                namespace(owner).update({} if member is MISSING else {name: member})
            elif member is MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, member)
