"""Sizes and scalars that vary between calls: torch's symbols while recording, ours in the trace."""

from __future__ import annotations

import functools
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import SymBool, SymInt, Tensor

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import SourceLine, Unsupported, user_line
from tracefuse.tracer.expr import Expr, Size, Variable, to_symint
from tracefuse.tracer.layout import memory_order
from tracefuse.tracer.printing import define
from tracefuse.tracer.state import History
from tracefuse.tracer.state.limits import MOST_OPERATIONS, TooLarge
from tracefuse.tracer.state.values import FLOATS
from tracefuse.tracer.subclasses import is_jagged
from tracefuse.tracer.torch_private import (
    ConstantSource,
    DelayedError,
    DimDynamic,
    FakeTensor,
    FakeTensorMode,
    FloorDiv,
    PythonPrinter,
    ShapeEnv,
    SingletonInt,
)
from tracefuse.tracer.trace import Float, TensorType, Trace, map_leaves

from .fakes import FakeMode
from .numbers import SYMBOLIC, Number, hint

_MOST_TESTS = 64  # each new guard costs sympy time in proportion to those that it has
_LARGEST = 2**62  # of the ints that may vary: kernels take them in 64 bits


class NeedsSymbols(Unsupported):
    """Something varies, and the recording was begun without symbols."""


@dataclass
class Varying:
    """The inputs that a recording is to be generic in, by their paths."""

    dims: dict[str, set[int]] = field(default_factory=dict)
    numbers: set[str] = field(default_factory=set)
    ragged: dict[str, int] = field(default_factory=dict)  # a dim of each part of a jagged tensor
    all_arguments: bool = False  # every dim of every tensor among the arguments
    marks: bool = False  # the dims that tensors are marked dynamic in
    history: History = field(default_factory=History)  # of the rest of the state

    def __bool__(self) -> bool:
        return bool(self.dims or self.numbers or self.all_arguments or self.marks)

    def dims_of(self, real: Tensor, path: str, is_argument: bool) -> set[int]:
        """The generic dims of an input. A mark also holds for later calls, whose tensor may have none."""
        dynamic, static = private.marked_dims(real)
        if dynamic and self.marks:
            self.dims.setdefault(path, set()).update(dynamic)
        everywhere = self.all_arguments and is_argument and not isinstance(real, torch.nn.Parameter)
        return set(range(real.ndim) if everywhere else self.dims.get(path, ())) - static


# A call that fails on fake tensors is made again on real ones, so torch's log of the failure is noise.
logging.getLogger(FakeTensor.__module__).addFilter(lambda record: _active.get() is None)


class _Env(ShapeEnv):
    """It notes where each symbol came to have one value."""

    fixed: dict[Any, tuple[int, SourceLine | None]]

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        if tgt.is_Integer:
            self.fixed.setdefault(a, (int(tgt), user_line()))
        super()._set_replacement(a, tgt, msg)


class Symbols:
    """The fake tensors and symbols of one compilation. With `varying=False`, everything is constant."""

    def __init__(self, varying: bool = False) -> None:
        options: Any = {"allow_scalar_outputs": False, "allow_dynamic_output_shape_ops": False}
        self.env = _Env(specialize_zero_one=True, duck_shape=False, **options) if varying else None
        self.fixed: dict[
            Any, tuple[int, SourceLine | None]
        ] = {}  # symbols that the program needs the value of
        if self.env is not None:
            self.env.fixed = self.fixed
        self.scalars: dict[Any, Variable | Float] = {}  # by sympy expression
        # The same in order. The traces share this list, as a later stage may need one more.
        self.parameters: Any = []
        self.recorded: dict[Any, Trace] = {}  # what torch did for a call, so that equal layers record once
        self.pins_attention = False  # the program chose attention's kernel, so no pass may pick another
        self._sizes: dict[int, list[Any]] = {}  # the inputs' symbols, by their values
        self._steps: list[str] = []  # the statements that work out the derived numbers
        self._derived: dict[Any, Any] = {}  # the results of `derive`
        self._operations = 0
        self._tests = 0  # comparisons in `decide` that have added a guard
        self._scope: dict[str, Any] = {"math": math, "torch": torch}

    @functools.cached_property
    def mode(self) -> FakeTensorMode:
        return FakeMode(shape_env=self.env, allow_fallback_kernels=False)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The caller's hooks for saved tensors are set aside: a checkpoint would count our fakes.

        So is its `no_dispatch()`, under which real kernels would be given them.
        """
        token, hooks = _active.set(self), []
        while (top := private.saved_tensor_hooks(True)) is not None:
            hooks.append(top)
            private._pop_saved_tensors_default_hooks()
        try:
            with private.python_dispatch_enabled():
                yield
        finally:
            for pack, unpack in reversed(hooks):
                private._push_saved_tensors_default_hooks(pack, unpack)
            _active.reset(token)

    # From real things to fake ones

    def size(self, value: int, shared: bool = True) -> Any:
        """A symbol for a size or stride: if `shared`, the one that has this value already. 0 and 1 stay."""
        assert self.env is not None
        known = self._sizes.setdefault(value, [])
        if not (shared and len(known) == 1):
            source = ConstantSource(f"size{len(self.env.var_to_range)}")
            symbol = self.env.create_symbol(value, source, DimDynamic.DYNAMIC)
            known.append(self.env.create_symintnode(symbol, hint=value))
        return known[-1]

    def ragged_size(self, real: Tensor, dim: int) -> Any:
        """Equal ones are so by chance. An empty tensor's is only a length to pass on, and may be 0 or 1."""
        assert self.env is not None
        source, value = ConstantSource(f"size{len(self.env.var_to_range)}"), real.shape[dim]
        is_length = real.shape[1:] == (0,)
        symbol = self.env.create_symbol(
            value, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=is_length
        )
        return self.env.create_symintnode(symbol, hint=value)

    def number(self, value: float) -> Any:
        symbolic = self._unspecified(value if isinstance(value, int) else float(value))
        if isinstance(value, int):
            return symbolic
        number = Number(self, str(symbolic.node.expr), value)
        number.node = symbolic.node
        return number

    def _unspecified(self, value: float) -> Any:
        assert self.env is not None
        source = ConstantSource(f"number{len(self.env.var_to_range)}")
        symbol = self.env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        create = self.env.create_symintnode if isinstance(value, int) else self.env.create_symfloatnode
        return create(symbol, hint=value)

    def float_node(self, number: Number) -> Any:
        node = self._unspecified(float(number.recorded)).node
        self._steps.append(f"{node.expr} = {number.variable}")
        return node

    def owns(self, item: Any) -> bool:
        return isinstance(item, SYMBOLIC) and (
            item.symbols is self if type(item) is Number else item.node.shape_env is self.env
        )

    def decide(self, condition: SymBool, number: SymInt) -> bool:
        """A comparison of `number` that the program makes. One that counts down a loop is soon fixed."""
        assert self.env is not None
        known, answer = len(self.env.guards), bool(condition)
        self._tests += len(self.env.guards) > known
        if self._tests > _MOST_TESTS:
            int(number)
            self._tests = 0
        return answer

    def count_operation(self) -> None:
        """The program computes with a number that varies."""
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise TooLarge("it exceeds", MOST_OPERATIONS, "operations on numbers that vary")

    def derive(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)`, which each call repeats. A number may then differ; anything else may not."""
        listener = sys.getprofile()
        sys.setprofile(None)  # or it would take sympy for part of the program
        try:
            texts = (self._text(x) if isinstance(x, SYMBOLIC) else (type(x), repr(x)) for x in operands)
            key = function, *texts
            if key not in self._derived:
                self._derived[key] = self._derive(function, operands)
            return self._derived[key]
        finally:
            sys.setprofile(listener)

    def _derive(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        self.count_operation()
        try:
            value = function(*map(hint, operands))
        except Exception:  # the program may catch it, and that path holds only for these values
            for operand in filter(self.owns, operands):
                self._derive(repr, (operand,))
            raise
        call = f"{self._bound(function)}({', '.join(map(self._text, operands))})"
        if type(value) in FLOATS:
            name = f"n{len(self._steps)}"
            self._steps.append(f"if type({name} := {call}) is not {self._bound(type(value))}: return None")
            return Number(self, name, value)
        if type(value) is int and function is not int and abs(value) < _LARGEST:
            symbol = self._unspecified(value)
            name = str(symbol.node.expr)
            test = f"type({name} := {call}) is not int or abs({name}) >= {_LARGEST}"
            self._steps.append(f"if {test}: return None")
            return symbol
        self._steps.append(f"if {call} != {self._bound(value)}: return None")
        return value

    def _text(self, operand: Any) -> str:
        if type(operand) is Number:
            return operand.variable
        return python_text(operand.node.expr) if isinstance(operand, SYMBOLIC) else self._bound(operand)

    def _bound(self, constant: Any) -> str:
        name = f"constant{len(self._scope)}"
        self._scope[name] = constant
        return name

    def geometry(
        self, real: Tensor, varying: Collection[int], ragged: int | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Sizes and strides like those of `real`, with symbols for `ragged` and the dims in `varying`."""
        shape = [
            self.size(size, shared=real.shape.count(size) == 1) if dim in varying and dim != ragged else size
            for dim, size in enumerate(real.shape)
        ]
        strides: list[Any] = list(real.stride())
        if ragged is not None:
            shape[ragged] = self.ragged_size(real, ragged)
        elif not varying:
            return shape, strides
        packed, step = 1, 1  # the stride that would leave no gap: its value, and in symbols
        for dim in reversed(memory_order(tuple(real.shape), real.stride())):
            if real.stride(dim) == packed:
                strides[dim] = step
            elif real.stride(dim):
                strides[dim] = self.size(real.stride(dim))
            if real.stride(dim) and real.shape[dim] > 1:
                packed, step = real.stride(dim) * real.shape[dim], strides[dim] * shape[dim]
        return shape, strides

    def fake(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return FakeTensor(self.mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)

    def fake_input(
        self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, grad: bool, is_leaf: bool
    ) -> Tensor:
        fake = self.fake(shape, strides, dtype, device).requires_grad_(grad)
        if is_leaf:
            return fake
        with torch.enable_grad():
            return DelayedError("", 1)(fake)

    def fake_of(self, type: TensorType) -> Tensor:
        return self.fake(self.for_torch(type.shape), self.for_torch(type.strides), type.dtype, type.device)

    def for_torch(self, tree: Any) -> Any:
        return map_leaves(tree, Expr | Float, lambda x: x.symfloat if isinstance(x, Float) else to_symint(x))

    def formulas(self, fake: Any) -> list[Any]:
        """A fake tensor's sizes and strides, or a number, in sympy; nothing if all are constant."""
        numbers = [*fake.shape, *fake.stride()] if isinstance(fake, Tensor) else [fake]
        if all(isinstance(number, int) for number in numbers) or is_jagged(fake):
            return []
        return [sympy.Integer(n) if isinstance(n, int) else n.node._expr for n in numbers]

    # From fake things to the trace

    def type_of(self, fake: Tensor) -> TensorType:
        shape, strides = tuple(fake.shape), fake.stride()
        if self.env is not None:
            shape, strides = self.for_trace((shape, strides))
        return TensorType(shape, fake.dtype, fake.device, strides)

    def for_trace(self, tree: Any) -> Any:
        return map_leaves(tree, SYMBOLIC, self._scalar)

    def _scalar(self, number: Any) -> Any:
        expression = number.node.expr
        if isinstance(number, SymBool):
            return bool(number)
        if isinstance(number, SymInt):
            return self._size(expression)
        if expression.is_number:
            return float(expression)
        if expression not in self.scalars:
            self._add_scalar(expression, Float(f"f{len(self.scalars)}", number))
        return self.scalars[expression]

    def _add_scalar(self, expression: Any, scalar: Variable | Float) -> None:
        self.scalars[expression] = scalar
        self.parameters.append(scalar)

    def _size(self, expression: Any) -> Size:
        assert self.env is not None
        if expression.is_Integer:
            return int(expression)
        if expression.is_Add or expression.is_Mul:
            if all(part.is_integer for part in expression.args):
                return (sum if expression.is_Add else math.prod)(map(self._size, expression.args))
        elif expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return math.prod([self._size(expression.base)] * int(expression.exp))
        elif isinstance(expression, FloorDiv) and self.env.bound_sympy(expression.args[1]).lower > 0:
            return self._size(expression.args[0]) // self._size(expression.args[1])
        elif isinstance(expression, sympy.Max | sympy.Min) or expression.func.__name__ in ("Max", "Min"):
            # Torch writes max(1, size) into strides. Choosing a side, under a guard, keeps them comparable.
            return (max if expression.func.__name__ == "Max" else min)(map(self._size, expression.args))
        if expression not in self.scalars:  # a symbol, or a formula that the prologue will work out
            if not self._nested_ints().keys().isdisjoint(expression.free_symbols):
                raise Unsupported("the ragged size of a jagged tensor is used as a number")
            value = int(expression.xreplace(self._values()))
            least = self.env.bound_sympy(expression).lower
            symint = self.env.create_symintnode(expression, hint=value)
            name = f"s{len(self.scalars)}"
            self._add_scalar(expression, Variable(name, value, int(least) if least >= 0 else None, symint))
        return self.scalars[expression].expr  # type: ignore[union-attr]

    def _values(self) -> dict[Any, Any]:
        return getattr(
            self.env, "backed_var_to_val" if hasattr(self.env, "backed_var_to_val") else "var_to_val"
        )

    def _nested_ints(self) -> dict[Any, Any]:
        """For each ragged size of a jagged tensor, a number that compares as it does: unlike any other."""
        symbols = [symbol for symbol, value in self._values().items() if isinstance(value, SingletonInt)]
        return {symbol: sympy.Integer(_LARGEST + at) for at, symbol in enumerate(symbols)}

    def settled(self, tree: Any) -> Any:
        """`tree` in view of the equalities between symbols that have been found since it was recorded."""
        return map_leaves(tree, Expr | Float, lambda x: self.for_trace(self.for_torch(x)))

    def scalars_function(self, inputs: Sequence[tuple[Any, list[Any], str]]) -> Callable[..., Any]:
        """From the inputs to the trace's scalars, or None if they break what was assumed of them.

        It is given each input's fake, its `formulas`, and the name of its `item()` if that was read.
        """
        assert self.env is not None
        parameters = ", ".join(f"input{position}" for position in range(len(inputs)))
        # Backward is compiled later, and may assume more.
        renewed = self._bound(functools.cache(lambda: self.scalars_function(inputs)))
        stale = f"len({self._bound(self.env.guards)}) != {len(self.env.guards)}"
        lines, bound = [f"if {stale}: return {renewed}()({parameters})"], set()
        checks: list[str] = []
        for position, (fake, formulas, item_name) in enumerate(inputs):
            name = f"input{position}"
            lines += [f"{item_name} = {name}.item()"] if item_name else []
            parts = [(name, formulas)] if formulas else []
            if formulas and isinstance(fake, Tensor):
                parts = [
                    (f"{name}.shape", formulas[: fake.ndim]),
                    (f"{name}.stride()", formulas[fake.ndim :]),
                ]
            for text, part in parts:
                at = "{}[{}]" if isinstance(fake, Tensor) else "{}"
                for dim, formula in enumerate(part):
                    if formula.is_Symbol and formula not in bound:
                        bound.add(formula)
                        lines.append(f"{formula} = {at.format(text, dim)}")
                expected = ", ".join(map(python_text, part))
                checks.append(f"{text} == ({expected}{',' if isinstance(fake, Tensor) else ''})")
        lines += self._steps
        lines += [f"if not ({check}): return None" for check in (*checks, *self.conditions())]
        lines.append(f"return ({''.join(f'{python_text(formula)}, ' for formula in self.scalars)})")
        body = "".join(f"        {line}\n" for line in lines)
        handler = "    except (ArithmeticError, IndexError, TypeError, ValueError):\n        return None\n"
        return define(f"def scalars({parameters}):\n    try:\n{body}{handler}", "scalars", self._scope)

    def conditions(self) -> list[str]:
        """All that the compilation assumed about its symbols, as Python over torch's names for them."""
        if self.env is None:
            return []
        relations = [guard.expr for guard in self.env.guards]
        relations += [
            sympy.Eq(symbol, value, evaluate=False) for symbol, value in self.env.replacements.items()
        ]
        if nested := self._nested_ints():
            relations = [relation.xreplace(nested) for relation in relations]
        ranges = [
            f"{symbol} {relation} {bound}"
            for symbol, known in self.env.var_to_range.items()
            for relation, bound in ((">=", known.lower), ("<=", known.upper))
            if isinstance(bound, sympy.Integer) and symbol not in nested
        ]
        return list(dict.fromkeys([*ranges, *map(python_text, relations)]))


class _ExactPrinter(PythonPrinter):
    def _print_Float(self, number: Any) -> str:
        return repr(float(number))


def python_text(expression: Any) -> str:
    return _ExactPrinter().doprint(expression)


_active: ContextVar[Symbols | None] = ContextVar("symbols", default=None)


def active_symbols() -> Symbols:
    return _active.get() or Symbols()


def is_compiling() -> bool:
    """Whether this thread is in a recording, or in a later stage of one."""
    return _active.get() is not None
