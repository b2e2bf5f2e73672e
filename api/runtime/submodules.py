"""The submodules of a function that is not one graph, and their methods, each compiled if that pays."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import nn

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.lazy.modules import Method
from tracefuse.tracer.record.capture import Capture

from . import payoff

if TYPE_CHECKING:
    from tracefuse.function import JitFunction

    from .graph_breaks import Parts

_MOST = 256
_SUBMODULES = 4  # that a module must have to be tried at first sight


class TooSmall(Unsupported):
    """A module is one graph, but one run of it gains too little for a compilation."""

    def __init__(self, promise: float) -> None:
        super().__init__("it is too small to gain from compiling")
        self.promise = promise


class Submodules:
    """Each large module has a compiled function of its own. A method has one for all its modules.

    They take the module as an argument, and so do not keep it alive.
    """

    def __init__(self, parts: Parts) -> None:
        self.functions: dict[Hashable, JitFunction] = {}  # by `key`
        self.methods: dict[Any, Method] = {}  # by their functions
        self.runs: Counter[Hashable] = Counter()  # of each, in the latest call
        self._parts = parts

    def key(self, module: nn.Module, function: Any) -> Hashable:
        return function if function in self.methods else (id(module), function)

    def add_methods(self, methods: list[Method]) -> None:
        self.methods = self.methods | {method.function: method for method in methods}

    def is_worth_a_try(self, module: nn.Module, function: Any, sizes_vary: bool) -> bool:
        key = self.key(module, function)
        if key not in self.functions:
            is_large = module._modules and any(itertools.islice(module.named_modules(), _SUBMODULES, None))
            is_new = module is not self._parts.whole.__wrapped__ and len(self.functions) < _MOST
            if not (key is function or (is_large and is_new)):
                return False
            self._add(key, module, function, sizes_vary)
        compiled = self.functions[key]
        if type(last := compiled._last) is TooSmall:  # it may pay when it is called often
            if last.promise * (self.runs[key] + 1) <= self._parts.price:
                self.runs[key] += 1
                return False
            compiled.refusals.clear()
        return True

    def _add(self, key: Hashable, module: nn.Module, function: Any, sizes_vary: bool) -> None:
        whole = self._parts.whole
        compiled = whole._piece(as_function(module, function), optional=True)
        if not whole.settings.transforms:
            compiled.settings = replace(whole.settings, on_record=functools.partial(self._admit, key))
        self.functions[key] = compiled
        if key is function:  # what it would otherwise learn from two more compilations
            varying = compiled._auto_dynamic.varying
            varying.history.objects.add("self")
            varying.all_arguments |= sizes_vary and whole.settings.dynamic is None
        else:
            weakref.finalize(module, _forget, weakref.ref(self), key).atexit = False

    def _admit(self, key: Hashable, recorded: Capture, args: Any, kwargs: Any) -> None:
        """Let a recording be compiled, if it promises enough."""
        promise, settings = payoff.promise_of_recording(recorded), self._parts.whole.settings
        if promise * self.runs[key] <= self._parts.price:
            raise TooSmall(promise)
        if settings.on_record is not None:
            settings.on_record(recorded, args, kwargs)


def _forget(owner: weakref.ref[Submodules], key: Hashable) -> None:
    if (submodules := owner()) is not None:
        submodules.functions.pop(key, None)


def as_function(module: nn.Module, call: Any) -> Any:
    """A method to compile. For `_call_impl`, a copy with the names of the module's class and arguments."""
    if type(call) is not FunctionType or call.__name__ != "_call_impl":
        return call
    copy: Any = FunctionType(call.__code__, call.__globals__, None, call.__defaults__, call.__closure__)
    copy.__name__ = copy.__qualname__ = type(module).__name__
    with contextlib.suppress(TypeError, ValueError):
        copy.__signature__ = inspect.signature(type(module).forward)
    return copy
