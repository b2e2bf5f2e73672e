"""One compiled function for all the closures that a piece of code makes.

A recording guards a function by identity, so each new lambda would be compiled again. Here a closure is taken
apart into its code, which picks the compiled function, and the values that it holds, which become arguments.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from tracefuse.tracer.errors import is_user_file
from tracefuse.tracer.state.bytecode import writes_nonlocal
from tracefuse.tracer.torch_private import pytree

from .function import JitFunction, Settings

MOST_SHARED = (
    128  # the least recently used is dropped, and with it the modules that its recordings keep alive
)
_writes_nonlocal = functools.lru_cache(maxsize=1024)(writes_nonlocal)


@dataclass(frozen=True)
class _Shape:
    """`make(*parts)` gives the value again. Without `make` it is the next value that was taken out."""

    key: Hashable
    parts: tuple["_Shape", ...] = ()
    make: Callable[..., Any] | None = field(default=None, compare=False)

    def rebuilt(self, values: Iterator[Any]) -> Any:
        return self.make(*[part.rebuilt(values) for part in self.parts]) if self.make else next(values)


class _SharedVariable(Exception):
    """A closure assigns to a variable, which must then stay where the others see it."""


def _shape(value: Any, name: str, taken: list[tuple[str, Any]], outer: tuple[Any, ...]) -> _Shape:
    """Adds to `taken` what it takes out. `outer` are the functions that hold `value`."""
    if isinstance(value, JitFunction) and not value.settings.transforms:
        return _shape(value.__wrapped__, name, taken, outer)
    if type(value) is functools.partial and not vars(value):
        names, inner = tuple(value.keywords), (*outer, value)
        held = [("func", value.func), *((name, x) for x in value.args), *value.keywords.items()]
        parts = tuple(_shape(x, key, taken, inner) for key, x in held)
        return _Shape(names, parts, functools.partial(_partial, names))
    if _is_local_function(value) and not any(value is holder for holder in outer):
        code, names = value.__code__, tuple(value.__kwdefaults__ or ())
        if _writes_nonlocal(code):
            raise _SharedVariable
        held = [
            ("code", code),
            *zip(code.co_freevars, (cell.cell_contents for cell in value.__closure__ or ())),
        ]
        held += [*(("default", x) for x in value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()]
        parts = tuple(_shape(x, key, taken, (*outer, value)) for key, x in held)
        return _Shape(
            (id(value.__globals__), names), parts, functools.partial(_function, value.__globals__, names)
        )
    taken.append((name, value))
    # Calls that share a key share the recompile limit. The guards tell them apart in any case.
    if isinstance(value, types.BuiltinFunctionType | types.CodeType | type) or _is_global_function(value):
        return _Shape(id(value))
    holder = outer[-1] if outer else None
    is_option = isinstance(holder, types.FunctionType) and not is_user_file(holder.__code__.co_filename)
    if is_option and all(type(x) in (int, bool, str, type(None)) for x in pytree.tree_leaves(value)):
        return _Shape(repr(value))  # such as `in_dims`
    return _Shape(type(value).__name__ if isinstance(value, nn.Module) else None)


def _is_global_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and "<" not in value.__code__.co_qualname


def _is_local_function(value: Any) -> bool:
    """One with attributes of its own is more than its code and closure, unless it is a wrapper of torch's."""
    if not isinstance(value, types.FunctionType) or _is_global_function(value):
        return False
    return not (vars(value) and is_user_file(value.__code__.co_filename))


def _partial(names: tuple[str, ...], *held: Any) -> Any:
    count = len(held) - len(names)
    return functools.partial(*held[:count], **dict(zip(names, held[count:])))


def _function(globals_: dict[str, Any], names: tuple[str, ...], code: types.CodeType, *held: Any) -> Any:
    closed, count = len(code.co_freevars), len(held) - len(names)
    cells = tuple(map(types.CellType, held[:closed]))
    function = types.FunctionType(code, globals_, None, held[closed:count] or None, cells)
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
def _function_for(key: _Key) -> JitFunction:
    def call(*args: Any, **kwargs: Any) -> Any:
        function = key.shape.rebuilt(iter([kwargs.pop(name) for name in key.names]))
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = key.label
    return JitFunction(call, key.settings)


def shared_function(
    fn: Callable[..., Any], settings: Settings, label: str
) -> tuple[JitFunction, dict[str, Any]]:
    """A compiled function that does what `fn` does, when it is also given these keywords."""
    taken: list[tuple[str, Any]] = []
    try:
        shape = _shape(fn, "function", taken, ())
    except (_SharedVariable, ValueError):  # the latter for a variable that has no value yet
        shape, taken = _Shape(None), [("function", fn)]
    closed_over = {f"_{name}_{position}": value for position, (name, value) in enumerate(taken)}
    options = (getattr(settings, option.name) for option in fields(settings))
    frozen = tuple(tuple(map(id, x)) if isinstance(x, tuple | list) else x for x in options)
    shared = _function_for(_Key(shape, label, frozen, tuple(closed_over), settings))
    if not shared.entries and not shared.refusals:
        with contextlib.suppress(TypeError, ValueError):  # so that the trace names its inputs as `fn` does
            shared.__wrapped__.__signature__ = inspect.signature(fn)  # type: ignore[attr-defined]
    return shared, closed_over
