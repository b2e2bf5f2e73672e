"""Runs the submodules of a program that is not one graph, and their methods, from recordings of their own."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from torch import nn

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.record import patches
from tracefuse.tracer.record.function_mode import is_inside_a_function
from tracefuse.tracer.record.symbolic import is_compiling
from tracefuse.tracer.state import disabled, torch_state
from tracefuse.tracer.state.values import unpatched

from .barriers import has_distributed_hooks

_FEWEST_CALLS = 4  # of torch, in a method that is worth a try
UNDER_A_MODE = "after a graph break, calls in a checkpoint, an autograd.Function or a mode run eagerly"


class Method(NamedTuple):
    """A function of a class of modules."""

    owner: type
    name: str
    function: FunctionType

    @property
    def is_in_place(self) -> bool:
        return unpatched(vars(self.owner).get(self.name)) is self.function


class ModuleHost(Protocol):
    """What compiles for a `Diverter`. `function` is `_call_impl` or another method, unbound."""

    def is_worth_recording(self, module: nn.Module, function: Any) -> bool: ...

    def run_module(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        """Its result, or `NotImplemented` if it is not one graph and has not run."""

    def note_eager(self, reason: str) -> None:
        """A module that is worth recording is about to run as it comes."""


class _Thread(threading.local):
    diverter: "Diverter | None" = None


_current = _Thread()


def modes() -> tuple[Any, ...]:
    """What a program changes when it enters a mode, a checkpoint or an `autograd.Function`."""
    hooks = private.saved_tensor_hooks(True)
    return hooks, is_inside_a_function(), *[setting.get() for setting in torch_state.MODES]


class Diverter:
    """Takes the place of `Module._call_impl` during one call. It costs the program's other calls nothing."""

    def __init__(
        self, host: ModuleHost, aside: Callable[[str], AbstractContextManager] = nullcontext
    ) -> None:
        """A diverted module runs inside `aside(reason)`."""
        self.host, self._aside = host, aside
        self._ambient = modes()
        self._caller = id(sys._getframe(1))

    @contextmanager
    def active(self, methods: Sequence[Method] = (), modules: bool = True) -> Iterator[None]:
        """Divert these methods, and perhaps the calls of modules."""
        chosen = [patches.diverted(method.owner, method.name) for method in methods if method.is_in_place]
        with patches.patched(chosen + patches.MODULE_CALLS if modules else chosen, self), diverting(self):
            yield

    def bind(self, module: nn.Module, name: str, function: Any) -> Callable[..., Any]:
        """What `getattr(module, name)` is to give, in place of the bound `function`."""
        if _current.diverter is not self or is_compiling():
            return MethodType(function, module)
        if name == "_call_impl" and module._forward_pre_hooks and has_distributed_hooks(module):
            return functools.partial(self._call_sharded, module, function)
        if not self.host.is_worth_recording(module, function):
            return MethodType(function, module)

        def diverted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, function, args, kwargs)

        diverted.__name__, vars(diverted)["__wrapped__"] = name, function  # for `pickle` and `inspect`
        return MethodType(diverted, module)

    def _call(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        if _current.diverter is self and not is_compiling():
            with self._aside(f"{type(module).__name__} is tried as one graph"), diverting(None):
                if (obstacle := self._obstacle()) is not None:
                    self.host.note_eager(obstacle)
                elif (result := self.host.run_module(module, function, args, kwargs)) is not NotImplemented:
                    return result
        return function(module, *args, **kwargs)

    def _obstacle(self) -> str | None:
        if modes() != self._ambient:
            return UNDER_A_MODE
        wrappers = filter(disabled.is_disabling, disabled.callers(sys._getframe(1), self._caller))
        return next((disabled.refusal(wrapper).reason for wrapper in wrappers), None)

    def _call_sharded(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its hooks run as they are, around a recording of `forward`, which `_call_impl` looks up first."""
        fields, forward = vars(module), type(module).forward
        if "forward" in fields or not self.host.is_worth_recording(module, forward):
            return call(module, *args, **kwargs)

        def diverted(*args: Any, **kwargs: Any) -> Any:
            del fields["forward"]
            return self._call(module, forward, args, kwargs)

        fields["forward"] = diverted
        try:
            return call(module, *args, **kwargs)
        finally:
            if fields.get("forward") is diverted:
                del fields["forward"]


class diverting:
    """Inside this block, only `diverter` diverts the modules that this thread calls."""

    def __init__(self, diverter: Diverter | None) -> None:
        self.diverter = diverter

    def __enter__(self) -> None:
        self._outer, _current.diverter = _current.diverter, self.diverter

    def __exit__(self, *error: object) -> None:
        _current.diverter = self._outer


class MethodFinder:
    """Finds the outermost methods of modules in which a call in pieces met nothing that ends a graph."""

    def __init__(self) -> None:
        self.found: list[Method] = []
        self.calls = 0  # of torch, that a recording could hold
        self.running: dict[FrameType, tuple[int, int]] = {}  # `calls` and `len(found)` when each began

    def enter(self, frame: FrameType) -> None:
        self.running[frame] = self.calls, len(self.found)

    def stop(self) -> None:
        """None of the methods that are running is one graph."""
        self.running.clear()

    def leave(self, frame: FrameType) -> None:
        calls, inner = self.running.pop(frame)
        if self.calls - calls < _FEWEST_CALLS:
            return
        cls, code = type(frame.f_locals.get("self")), frame.f_code
        for owner in cls.__mro__ if issubclass(cls, nn.Module) else ():
            function = vars(owner).get(code.co_name)
            if type(function) is FunctionType and function.__code__ is code and issubclass(owner, nn.Module):
                self.found[inner:] = [Method(owner, code.co_name, function)]
