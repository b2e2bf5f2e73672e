"""Runs the submodules of a program that is not one graph from recordings of their own."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from torch import nn

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.record import patches
from tracefuse.tracer.record.function_mode import is_inside_a_function
from tracefuse.tracer.record.symbolic import is_compiling
from tracefuse.tracer.state import torch_state

from .barriers import has_distributed_hooks


class ModuleHost(Protocol):
    """What compiles for a `Diverter`."""

    def is_worth_recording(self, module: nn.Module) -> bool: ...

    def run_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Its result, or `NotImplemented` if it is not one graph and has not run."""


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

    @contextmanager
    def active(self) -> Iterator[None]:
        with patches.patched(patches.MODULE_CALLS, self), diverting(self):
            yield

    def bind(self, module: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
        """What to run in place of `call`, which is the module's own `_call_impl`."""
        if _current.diverter is not self or is_compiling() or not self.host.is_worth_recording(module):
            return call
        return functools.partial(
            self._call_sharded if has_distributed_hooks(module) else self._call, module, call
        )

    def _call(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _current.diverter is self:
            with self._aside(f"{type(module).__name__} is tried as one graph"), diverting(None):
                if modes() == self._ambient:
                    result = self.host.run_module(module, args, kwargs)
                    if result is not NotImplemented:
                        return result
        return call(*args, **kwargs)

    def _call_sharded(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its hooks run as they are, around a recording of `forward`, which `_call_impl` looks up first."""
        fields, forward = vars(module), module.forward
        before = {"forward": forward} if "forward" in fields else {}

        def restore() -> None:
            fields.pop("forward", None)
            fields.update(before)

        def diverted(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._call(module, forward, *args, **kwargs)

        fields["forward"] = diverted
        try:
            return call(*args, **kwargs)
        finally:
            restore()


class diverting:
    """Inside this block, only `diverter` diverts the modules that this thread calls."""

    def __init__(self, diverter: Diverter | None) -> None:
        self.diverter = diverter

    def __enter__(self) -> None:
        self._outer, _current.diverter = _current.diverter, self.diverter

    def __exit__(self, *error: object) -> None:
        _current.diverter = self._outer


def diverted_part(module: nn.Module) -> Callable[..., Any]:
    """What a host is to run for a module. A `__call__` of the module's own has already begun."""
    if has_distributed_hooks(module):
        return module.forward
    with diverting(None):
        return module if type(module).__call__ is nn.Module.__call__ else module._call_impl
