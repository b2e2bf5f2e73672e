"""Python numbers that vary between calls, as the user's code sees them while it is recorded.

Only exact integer arithmetic is left to sympy. Python works out all else, again on each call.

`len(x)`, `torch.tensor(step)`, slice bounds and an index into a list of numbers leave a number generic. It is
fixed by `int` and `float`, and as a loop bound, a `dim`, a string, a key, an element of a NumPy array, or an
option that torch takes as a plain number.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import SymBool, SymFloat, SymInt

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.state.proxies import real_type
from tracefuse.tracer.state.unread import Unhashable
from tracefuse.tracer.state.values import Origin, file_origin, package_of
from tracefuse.tracer.torch_private import FakeTensor

if TYPE_CHECKING:
    from .symbolic import Symbols

SYMBOLIC = (SymInt, SymFloat, SymBool)
MATH = "sqrt exp expm1 log log1p log2 log10 pow sin cos tan tanh atan erf fabs isnan isinf isfinite".split()
_PLAIN = {SymInt: int, SymFloat: float, SymBool: bool}
_BINARY = {name: getattr(operator, name) for name in "add sub mul truediv floordiv mod lshift rshift".split()}
_BINARY |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "pow": pow}
_OTHERS = {
    **{name: getattr(operator, name) for name in "neg pos abs invert lt le gt ge eq ne".split()},
    **{function.__name__: function for function in (round, math.floor, math.ceil, math.trunc)},
}
# By the name of the method: the function that calls it, and whether `self` is its second operand.
_OPERATORS = {f"__{name}__": (function, False) for name, function in (_BINARY | _OTHERS).items()}
_OPERATORS |= {f"__r{name}__": (function, True) for name, function in _BINARY.items()}
_RING = {getattr(operator, name) for name in "add sub mul neg lt le gt ge eq ne".split()}
# Given sizes that cannot be hashed, these work out the result that they would have had from a cache.
_DOING_WITHOUT_CACHE = {("einops", "_apply_recipe")}

Replacement = Callable[[Any, Any], Any]  # from the `Symbols` and the original member


class Number(SymFloat):
    """A float that the prologue works out again on each call, by the very operations that made it.

    Torch's own symbols would be simplified as real numbers, to which `a - a` is 0 even if `a` is infinite.
    """

    def __init__(self, symbols: Symbols, name: str, value: float) -> None:
        # Not `name` and `value`, which programs look for to tell a number from a member of an enum.
        self.symbols, self.variable, self.recorded = symbols, name, value

    @functools.cached_property
    def node(self) -> Any:  # type: ignore[override]
        return self.symbols.float_node(self)

    def __float__(self) -> float:
        self.symbols.derive(float.hex, self)
        return float(self.recorded)

    def __repr__(self) -> str:
        return repr(plain(self)) if _asked_by_program() else self.variable

    def __hash__(self) -> int:
        return hash(float(self))


def _derived(symbols: Symbols, function: Callable[..., Any], reflected: bool, *operands: Any) -> Any:
    operands = operands[:1] if function is round and operands[-1] is None else operands
    if not all(isinstance(x, (numbers.Number, *SYMBOLIC)) for x in operands):
        return NotImplemented
    return symbols.derive(function, *(operands[::-1] if reflected else operands))


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: _derived(self.symbols, function, reflected, self, *others)


for _name, _operator in _OPERATORS.items():
    setattr(Number, _name, _method(*_operator))
for _name, _function in (("__bool__", bool), ("__int__", int), ("is_integer", float.is_integer)):
    setattr(Number, _name, _method(_function))  # type: ignore[arg-type]


def plain(item: Any) -> Any:
    """Its value, which is fixed from now on."""
    return real_type(item)(_PLAIN.get(type(item), float)(item)) if isinstance(item, SYMBOLIC) else item


def hint(number: Any) -> Any:
    """The value that a number has in the recorded call. Reading it assumes nothing."""
    if type(number) is Number:
        return number.recorded
    return number.node.pytype(number.node.hint) if isinstance(number, SYMBOLIC) else number


def _asked_by_program() -> bool:
    """Whether the caller's caller is the user's code, perhaps through NumPy or the standard library."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        origin, module = file_origin(frame.f_code.co_filename), frame.f_globals.get("__name__", "")
        if origin is not Origin.STDLIB and not module.startswith(("numpy.", f"{__package__}.patches")):
            return origin is Origin.USER
        frame = frame.f_back
    return False


def generic_length(symbols: Symbols, builtin: Callable[[Any], int]) -> Callable[[Any], Any]:
    """`len` must give an int, which would fix the size."""

    def length(sized: Any, /) -> Any:
        is_fake = type(sized) is FakeTensor and _asked_by_program() and sized.ndim
        return sized.shape[0] if is_fake else builtin(sized)

    return length


def generic_function(symbols: Symbols, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        owner = next((x.symbols for x in args if issubclass(type(x), Number)), symbols)
        return owner.derive(function, *args) if any(map(owner.owns, args)) else function(*args)

    return call


def _is_exact(function: Callable[..., Any], operands: tuple[Any, ...]) -> bool:
    """Whether sympy's result is Python's. It misplaces the sign of a divisor, and rounds no floats."""
    if not all(type(x) in (int, SymInt) for x in operands):
        return False
    if function in (operator.floordiv, operator.mod):
        return bool(operands[1] > 0)
    if function is pow:
        return len(operands) == 2 and type(operands[1]) is int and 0 <= operands[1] <= 4
    return function in _RING


def _as_python(function: Callable[..., Any], reflected: bool) -> Replacement:
    def make(symbols: Symbols, original: Any) -> Callable[..., Any]:
        def method(self: Any, *others: Any) -> Any:
            if not (_asked_by_program() and symbols.owns(self)):
                return original(self, *others) if original else NotImplemented
            others = tuple(int(x) if type(x) is bool else x for x in others)
            if not _is_exact(function, (*others, self) if reflected else (self, *others)):
                return _derived(symbols, function, reflected, self, *others)
            symbols.count_operation()
            result = original(self, *others)
            return symbols.decide(result, self) if type(result) is SymBool else result

        return method

    return make


def _when_asked(answer: Callable[..., Any]) -> Replacement:
    """The program gets `answer(number, ...)`, and torch the original."""

    def make(symbols: Symbols, original: Any) -> Callable[..., Any]:
        return lambda self, *args: (answer if _asked_by_program() else original)(self, *args)

    return make


def class_of(self: Any) -> type:
    """`__class__`, for a fake tensor too."""
    return real_type(self) if _asked_by_program() else type(self)


def _attribute(self: Any, name: str) -> Any:
    if name.startswith("__") or not hasattr(real_type(self), name) or not _asked_by_program():
        raise AttributeError(f"{real_type(self).__name__!r} object has no attribute {name!r}")
    return getattr(plain(self), name)


def _unhashable(self: Any) -> int:
    frame: Any = sys._getframe(1)
    while file_origin(frame.f_code.co_filename) is not Origin.USER:
        frame = frame.f_back
    if (package_of(frame.f_globals.get("__name__")), frame.f_code.co_name) in _DOING_WITHOUT_CACHE:
        raise Unhashable("a size that varies")
    raise Unsupported("a size or an int that varies is used as a key")


def _ufunc(symbols: Symbols, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    args = tuple(x[()] if type(x) is np.ndarray and not x.ndim else x for x in args)
    if method == "__call__" and not kwargs and all(isinstance(x, (int, float, *SYMBOLIC)) for x in args):
        return symbols.derive(function, *args)
    return getattr(function, method)(*map(plain, args), **kwargs)


def _divmod(symbols: Symbols, *operands: Any) -> Any:
    is_exact = _is_exact(operator.mod, operands)
    functions = operator.floordiv, operator.mod
    parts = tuple(f(*operands) if is_exact else _derived(symbols, f, False, *operands) for f in functions)
    return NotImplemented if parts[0] is NotImplemented else parts


def _always(member: Any) -> Replacement:
    return lambda symbols, original: member


# The members that let torch's symbolic ints and floats pass for Python's.
DISGUISES: dict[str, Replacement] = {
    **{name: _as_python(*details) for name, details in _OPERATORS.items()},
    "__divmod__": lambda symbols, _: lambda self, other: _divmod(symbols, self, other),
    "__rdivmod__": lambda symbols, _: lambda self, other: _divmod(symbols, other, self),
    "__class__": _always(property(class_of)),
    "__getattr__": _always(_attribute),
    "__hash__": _when_asked(_unhashable),
    "__repr__": _when_asked(lambda self: repr(plain(self))),
    "__str__": _when_asked(lambda self: str(plain(self))),
    "__format__": _when_asked(lambda self, spec: format(plain(self), spec)),
    "__reduce_ex__": _when_asked(lambda self, protocol: (real_type(self), (plain(self),))),
    "__array__": _always(lambda self, dtype=None, copy=None: np.array(plain(self), dtype)),
    "__array_ufunc__": lambda symbols, _: lambda self, *args, **kwargs: _ufunc(symbols, *args, **kwargs),
}
