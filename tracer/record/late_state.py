"""Whether the backward of an `autograd.Function` reads Python state.

Such a backward cannot be recorded with the forward: eager runs it later, when the state may have changed.
Functions, classes and modules are taken to stay as they are.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.state.bytecode import names_in
from tracefuse.tracer.state.values import Sort, is_library, sort_of

from .numbers import SYMBOLIC


def late_state(ctx: Any, is_fresh: Callable[[Tensor], bool]) -> str | None:
    """The name of something that the backward of `ctx` may read, and that may change before it runs.

    `is_fresh` tells the tensors that the program has made itself.
    """
    scan = _Scan(is_fresh)
    found = next(scan.value("backward", ctx._forward_cls.backward, frozenset()), None)
    if found is None and "is_grad_enabled" in scan.attributes:
        return "the grad mode"
    stored = ((name, value) for name, value in vars(ctx).items() if name in frozenset(scan.attributes))
    return found or next((f"ctx.{name}" for name, value in list(stored) if not scan.is_fixed(value)), None)


def operator_formula(ctx: Any) -> Any:
    """For an operator of `torch.library`, the object on which its backward is registered."""
    cells = _cells(ctx._forward_cls.backward).values()
    return next((value for value in cells if hasattr(value, "_backward_fn")), None)


def _cells(function: Any) -> dict[str, Any]:
    """A cell that is still empty holds itself, which counts as state."""
    if not isinstance(function, types.FunctionType):
        return {}
    pairs = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell if cell == types.CellType() else cell.cell_contents for name, cell in pairs}


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


class _Scan:
    def __init__(self, is_fresh: Callable[[Tensor], bool]) -> None:
        self.is_fresh = is_fresh
        self.attributes: set[str] = set()  # that the user's code names
        self._seen: set[tuple[int, frozenset[str]]] = set()

    def is_fixed(self, value: Any) -> bool:
        """For a value that the forward has put on `ctx`, where nobody else can replace it."""
        if isinstance(value, tuple):
            return all(map(self.is_fixed, value))
        if isinstance(value, SYMBOLIC) or sort_of(value) in (Sort.ATOM, Sort.LEAF):
            return True
        return next(self.value("", value, frozenset(self.attributes)), None) is None

    def value(self, name: str, value: Any, attributes: frozenset[str]) -> Iterator[str]:
        """The names of state in `value`, of which code that names `attributes` has got hold."""
        if (id(value), attributes) in self._seen:
            return
        self._seen.add((id(value), attributes))
        if isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, staticmethod | classmethod) or hasattr(type(value), "_tracefuse_opaque"):
            yield from self.value(name, value.__wrapped__, attributes)
        elif isinstance(value, functools.partial):
            is_fixed = self.is_fixed((value.func, *value.args, *value.keywords.values()))
            yield from () if is_fixed else [name]
        elif isinstance(value, types.ModuleType | type):
            for owner in value.__mro__ if isinstance(value, type) else [value]:
                if not is_library(owner.__module__ if isinstance(owner, type) else owner.__name__):
                    for attribute in sorted(attributes.intersection(vars(owner))):
                        yield from self.value(f"{name}.{attribute}", vars(owner)[attribute], attributes)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.value(name, item, attributes)
        elif isinstance(value, Tensor):
            yield from () if self.is_fresh(value) else [name]
        elif not _is_library_function(value):
            yield name

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        if is_library(function.__globals__.get("__name__")):  # a decorator, or what `torch.library` generates
            for name, value in _cells(function).items():
                inner = getattr(value, "_backward_fn", value)
                if isinstance(inner, types.FunctionType):
                    yield from self.value(name, inner, frozenset())
            return
        names = [names_in(code) for code in _with_nested(function.__code__)]
        attributes = frozenset(name for used in names for name in used.attributes)
        scope = function.__globals__
        self.attributes.update(attributes, *(used.globals for used in names))
        # pytest's rewritten asserts use globals that no program can spell, only to report a failure.
        named = (name for used in names for name in used.globals if name.isidentifier())
        reachable = {name: scope[name] for name in named if name in scope}
        for name, value in (reachable | _cells(function)).items():
            yield from self.value(name, value, attributes)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not self.is_fixed(defaults):
            yield f"a default of {function.__name__}"


def _is_library_function(value: Any) -> bool:
    """A method is bound to an object, which is state."""
    owner = getattr(value, "__self__", None)
    is_bound = owner is not None and not isinstance(owner, types.ModuleType | type)
    is_function = callable(value) and not isinstance(value, torch.nn.Module)
    return is_function and not is_bound and is_library(type(value).__module__)
