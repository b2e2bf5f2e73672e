"""One compiled function for all the closures that a piece of code makes.

A recording guards a function by identity, so each new lambda would be compiled again. Here a closure is taken
apart into its code, which picks the compiled function, and the values that it holds, which become arguments.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from tracefuse.function import JitFunction
from tracefuse.settings import Settings
from tracefuse.tracer.errors import Unsupported, is_user_file
from tracefuse.tracer.record.symbolic import is_compiling
from tracefuse.tracer.state.bytecode import writes_nonlocal
from tracefuse.tracer.torch_private import pytree

MOST_SHARED = 128  # the least recently used is dropped


class _Shape(NamedTuple):
    """`make(key, *parts)` gives the value again. Without `make` it is the next value that was taken out."""

    key: Hashable
    parts: tuple["_Shape", ...] = ()
    make: Callable[..., Any] | None = None

    def rebuilt(self, values: Iterator[Any]) -> Any:
        return (
            self.make(self.key, *[part.rebuilt(values) for part in self.parts]) if self.make else next(values)
        )


class _Globals:
    """A function's globals, compared by identity."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names

    def __hash__(self) -> int:
        return id(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Globals) and other.names is self.names


class _SharedVariable(Exception):
    """A closure assigns to a variable, which must then stay where the others see it."""


class Closure:
    """`shared(*args, **kwargs, **values)`, called inside `with`, does what `fn(*args, **kwargs)` does."""

    def __init__(self, fn: Callable[..., Any], settings: Settings, label: str) -> None:
        self.fn = fn
        self.values: dict[str, Any] = {}
        self.cells: list[tuple[types.CellType, Any]] = []  # those that were read, with their contents
        try:
            shape = self._shape(fn, "function", ())
        except (_SharedVariable, ValueError):  # the latter for a variable that has no value yet
            shape, self.values, self.cells = _Shape(None), {"_function": fn}, []
        options = (getattr(settings, option.name) for option in fields(settings))
        frozen = tuple(tuple(map(id, x)) if isinstance(x, tuple | list) else x for x in options)
        self.shared = _shared_function(_Key(shape, label, frozen, tuple(self.values), settings))
        if not self.shared._misses:
            with contextlib.suppress(TypeError, ValueError):  # so that a trace names its inputs as `fn` does
                self.shared.__wrapped__.__signature__ = inspect.signature(fn)  # type: ignore[attr-defined]

    def __enter__(self) -> None:
        self._token = _running.set(self)

    def __exit__(self, *error: object) -> None:
        _running.reset(self._token)

    def _shape(self, value: Any, name: str, outer: tuple[Any, ...]) -> _Shape:
        """`outer` are the functions that hold `value`."""
        if isinstance(value, JitFunction) and not value.settings.transforms:
            return self._shape(value.__wrapped__, name, outer)
        if type(value) is functools.partial and not vars(value):
            held = [("func", value.func), *((name, x) for x in value.args), *value.keywords.items()]
            return _Shape(tuple(value.keywords), self._parts(held, (*outer, value)), _partial)
        if _is_local_function(value) and not any(value is holder for holder in outer):
            code, keywords = value.__code__, value.__kwdefaults__ or {}
            if _assigns_outside(code):
                raise _SharedVariable
            cells = [(cell, cell.cell_contents) for cell in value.__closure__ or ()]
            self.cells += cells
            held = [("code", code), *zip(code.co_freevars, (contents for _, contents in cells))]
            held += [*(("default", x) for x in value.__defaults__ or ()), *keywords.items()]
            return _Shape(
                (_Globals(value.__globals__), *keywords), self._parts(held, (*outer, value)), _function
            )
        self.values[f"_{name}_{len(self.values)}"] = value
        # Calls that share a key share the recompile limit. The guards tell them apart in any case.
        if isinstance(value, types.BuiltinFunctionType | types.CodeType | type) or _is_global_function(value):
            return _Shape(id(value))
        is_option = (
            isinstance(value, int | str | tuple) and outer and not _is_users(outer[-1])
        )  # as `in_dims`
        if is_option and all(isinstance(x, int | str | None) for x in pytree.tree_leaves(value)):
            return _Shape(repr(value))
        return _Shape(id(type(value)))

    def _parts(self, held: list[tuple[str, Any]], outer: tuple[Any, ...]) -> tuple[_Shape, ...]:
        return tuple([self._shape(value, name, outer) for name, value in held])


_running: ContextVar[Closure] = ContextVar("closure")


@functools.lru_cache(maxsize=1024)
def _assigns_outside(code: types.CodeType) -> bool:
    inner = (
        c for c in code.co_consts if isinstance(c, types.CodeType) and {*c.co_freevars} & {*code.co_freevars}
    )
    return writes_nonlocal(code) or any(map(_assigns_outside, inner))


def _is_users(function: Any) -> bool:
    return not isinstance(function, types.FunctionType) or is_user_file(function.__code__.co_filename)


def _is_global_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and "<" not in value.__code__.co_qualname


def _is_local_function(value: Any) -> bool:
    """One with attributes of its own is more than its code and closure, unless it is a wrapper of torch's."""
    is_local = isinstance(value, types.FunctionType) and not _is_global_function(value)
    return is_local and not (vars(value) and _is_users(value))


def _partial(names: tuple[str, ...], func: Any, *held: Any) -> Any:
    count = len(held) - len(names)
    return functools.partial(func, *held[:count], **dict(zip(names, held[count:])))


def _function(key: tuple[Any, ...], code: types.CodeType, *held: Any) -> Any:
    globals_, *names = key
    closed, count = len(code.co_freevars), len(held) - len(names)
    cells = tuple(map(types.CellType, held[:closed]))
    function = types.FunctionType(code, globals_.names, None, held[closed:count] or None, cells)
    function.__kwdefaults__ = dict(zip(names, held[count:])) or None
    return function


@dataclass(frozen=True)
class _Key:
    shape: _Shape
    label: str
    options: Hashable
    names: tuple[str, ...]
    settings: Settings = field(compare=False)


@functools.lru_cache(maxsize=MOST_SHARED)
def _shared_function(key: _Key) -> JitFunction:
    def call(*args: Any, **kwargs: Any) -> Any:
        closure, values = _running.get(), [kwargs.pop(name) for name in key.names]
        if not is_compiling():
            return closure.fn(*args, **kwargs)
        result = key.shape.rebuilt(iter(values))(*args, **kwargs)
        for cell, contents in closure.cells:  # as by a hook that keeps an activation
            if not any(cell.cell_contents is known for known in (contents, *values)):
                raise Unsupported(
                    "another function assigns to a variable that the transformed one closes over"
                )
        return result

    call.__name__ = call.__qualname__ = key.label
    return JitFunction(call, key.settings)
