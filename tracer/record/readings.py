"""Records a program that reads values out of tensors, by what it read in an earlier call.

A bool or an int is taken to be the same again, and the trace checks that. A float stays in a tensor,
through arithmetic, `max`, `min`, `math.sqrt`, `math.isnan` and comparisons.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.trace import leaves, map_leaves

from .numbers import SYMBOLIC, Number, hint

Site = tuple[CodeType, int]
Log = dict[Site, list[Any]]  # the values that each line read, in order

READERS = ("__bool__", "item", "__int__", "__index__", "allclose")
expected: ContextVar[Log | None] = ContextVar("expected_readings", default=None)

_COMPARISONS = {getattr(operator, name) for name in "lt le gt ge eq ne".split()}
_TESTS = {math.isnan: torch.isnan, math.isinf: torch.isinf, math.isfinite: torch.isfinite}
_ARITHMETIC: dict[Any, Callable[..., Tensor]] = {
    **{function: function for function in (*_COMPARISONS, pow, operator.truediv)},
    **{getattr(operator, name): getattr(torch, name) for name in "add sub mul neg abs".split()},
    **_TESTS,
    math.sqrt: torch.sqrt,
    max: lambda a, b: torch.where(b > a, b, a),
    min: lambda a, b: torch.where(b < a, b, a),
}
_PARTIAL = (pow, math.sqrt)  # Python raises where these are not finite
# To these a 0-d tensor of the operands' dtype is what a number is.
_TAKE_TENSORS = {
    pattern.format(name)
    for name in "add sub mul div truediv lerp addcmul addcdiv lt le gt ge".split()
    for pattern in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__", "_foreach_{}", "_foreach_{}_")
}


def site(frame: FrameType) -> Site:
    return frame.f_code, frame.f_lineno


class Reading(Number):
    """A float that is `held` in a float64 tensor of the trace. The earlier call read `recorded`."""

    def __init__(self, readings: Readings, tensor: Tensor, value: float) -> None:
        super().__init__(readings, "reading", value)  # type: ignore[arg-type]
        self.held = tensor


# Python asks a subclass before `Number` only if it has reflected methods of its own.
for _name in ("__radd__", "__rsub__", "__rmul__", "__rtruediv__", "__rpow__"):
    setattr(Reading, _name, lambda self, other, name=_name: getattr(Number, name)(self, other))


class Recorder(Protocol):
    """What readings need of the recorder."""

    operators: Any

    def can_assume(self, condition: Any) -> bool: ...
    def assume(self, condition: Any, answer: bool) -> bool: ...
    def checked(self, x: Tensor, valid: Tensor) -> Tensor: ...
    def quietly(self) -> AbstractContextManager[None]: ...


class Readings:
    """Those of one recording. To a `Reading` it is what `Symbols` is to a `Number`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._upcoming: dict[Site, Iterator[Any]] = {
            place: iter(values) for place, values in (expected.get() or {}).items()
        }
        self.has_floats = any(type(x) is float for values in (expected.get() or {}).values() for x in values)

    def next_at(self, frame: FrameType) -> Any:
        """What this line read last time; None if that is not known."""
        return next(self._upcoming.get(site(frame), iter(())), None)

    def read(self, tensor: Tensor, name: str, earlier: Any) -> Any:
        """What the program gets for `tensor.item()` or its kin; None if it cannot go on."""
        if not self._recorder.can_assume(tensor) or tensor.is_complex():
            return None
        is_float, is_bool = tensor.is_floating_point(), tensor.dtype is torch.bool
        wanted = {"__bool__": bool, "item": float if is_float else bool if is_bool else int}.get(name, int)
        if type(earlier) is not wanted or (wanted is int and is_float):
            return None
        if wanted is float:
            return Reading(self, tensor.detach().to(torch.float64, copy=True).reshape(()), earlier)
        condition = tensor if wanted is bool else tensor.long() == earlier
        self._recorder.assume(condition, bool(earlier) if wanted is bool else True)
        return earlier

    def allclose(self, args: Any, kwargs: Any, earlier: Any) -> bool | None:
        """The same for `torch.allclose`."""
        is_known = type(earlier) is bool and self._recorder.assume(
            torch.isclose(*args, **kwargs).all(), earlier
        )
        return earlier if is_known else None

    def derive(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)` on tensors. Where Python would raise, the trace fails."""
        if function is bool:
            return self.derive(operator.ne, *operands, 0.0)
        if function not in _ARITHMETIC or not all(map(_is_double, operands)):
            raise self._refusal()
        try:
            value = function(*map(_earlier, operands))
        except (ArithmeticError, TypeError, ValueError):
            raise self._refusal() from None
        like = next(x.held for x in operands if type(x) is Reading)
        with self._recorder.quietly():
            if not self._recorder.can_assume(like) or type(value) is complex:
                raise self._refusal()
            tensors = [x.held if type(x) is Reading else like.new_full((), x) for x in operands]
            result = _ARITHMETIC[function](*tensors)
            if function in _COMPARISONS or function in _TESTS:
                self._recorder.assume(result, bool(value))
                return bool(value)
            if function is operator.truediv and isinstance(operands[1], SYMBOLIC):
                self._recorder.assume(tensors[1] != 0, True)
            elif function in _PARTIAL:
                self._recorder.assume(result.isfinite(), True)
        return Reading(self, result, value)

    def as_tensors(self, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of the torch function `name`, with a tensor for each `Reading`."""
        if not (self.has_floats and any(True for _ in leaves((args, kwargs), Reading))):
            return args, kwargs
        types = {(x.dtype, x.device) for x in leaves((args, kwargs), Tensor)}
        dtype, device = types.pop() if len(types) == 1 else (None, None)
        # A number is not rounded to a half type, as a tensor would be.
        if name not in _TAKE_TENSORS or dtype not in (torch.float32, torch.float64):
            raise self._refusal()

        def convert(reading: Reading) -> Tensor:
            if not self._recorder.can_assume(reading.held) or reading.held.device != device:
                raise self._refusal()
            rounded = reading.held.to(dtype)
            # Torch refuses a factor that overflows, and wraps any other number.
            is_factor = "lerp" in name or "addc" in name or reading is kwargs.get("alpha")
            if not is_factor or dtype is torch.float64:
                return rounded
            size = reading.held.abs()
            return self._recorder.checked(rounded, ~((size > torch.finfo(dtype).max) & (size < math.inf)))

        return map_leaves((args, kwargs), Reading, convert)

    def owns(self, item: Any) -> bool:
        return type(item) is Reading

    def float_node(self, number: Reading) -> Any:
        raise self._refusal()

    def _refusal(self) -> Unsupported:
        refusal = self._recorder.operators.failure = Unsupported("the program needs a tensor's float value")
        return refusal


def _is_double(operand: Any) -> bool:
    """Whether arithmetic on it is that of Python's floats."""
    value = _earlier(operand)
    return type(value) is float or (type(value) is int and abs(value) < 2**53)


def _earlier(operand: Any) -> Any:
    return operand.recorded if type(operand) is Reading else hint(operand)


def choosing(subject: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`max` or `min`, which need not assume which of two floats wins."""

    def call(*args: Any, **kwargs: Any) -> Any:
        reading = next((x for x in args if type(x) is Reading), None)
        if reading is None or kwargs or len(args) != 2 or any(type(_earlier(x)) is not float for x in args):
            return function(*args, **kwargs)
        return reading.symbols.derive(function, *args)

    return call
