"""Adds ordinary torch code to the trace that is being built."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import torch_calls
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.record import patches
from tracefuse.tracer.record.function_mode import Recorder
from tracefuse.tracer.record.subclasses import Subclasses
from tracefuse.tracer.record.symbolic import Varying, active_symbols
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.state.libraries import Libraries
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import Op, Trace, Value, inline, leaves, map_leaves
from tracefuse.tracer.traits import has_gradient


class _NoState:
    """Replaces a recording's watcher: nothing is guarded, and a real tensor becomes a constant."""

    sealed = staticmethod(contextlib.nullcontext)

    def __init__(self) -> None:
        self.constants: dict[str, Tensor] = {}
        self.libraries = Libraries()

    def insist(self, refusal: Unsupported) -> None:
        pass

    def pause(self) -> None:
        pass

    resume = pause

    def setting(self, name: str, get: Callable[[], Any]) -> None:
        pass

    def has_named(self, attribute: str) -> bool:
        return False

    def path_of(self, tensor: Tensor) -> str:
        if tensor.requires_grad:
            raise Unsupported("it uses a tensor that requires a gradient and is not among its arguments")
        self.constants[path := f"constant{id(tensor)}"] = tensor
        return path


def record(function: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
    """`function(*args, **kwargs)` as a trace with an input for each `Value` among the arguments, and one
    output: its result."""
    symbols, state = active_symbols(), _NoState()
    recorder = Recorder(symbols, Varying(), Subclasses)
    recorder.watcher, operators = state, recorder.operators  # type: ignore[assignment]
    inputs: dict[Value, Tensor] = {}

    def fake_of(value: Value) -> Tensor:
        # With gradients, `detach`, `no_grad` and an `autograd.Function` mean what they do in eager.
        fake = symbols.fake_of(value.type).requires_grad_(has_gradient(value))
        inputs[operators.add_input(fake, Value(value.type))] = fake
        return fake

    with torch.inference_mode(False), torch.enable_grad(), _DisableAutocast():
        args, kwargs = symbols.for_torch(map_leaves((args, kwargs), Value, fake_of))
        try:
            with patches.patched(patches.FUNCTIONS, recorder), recorder.listening():
                result = recorder.swapped(function(*args, **kwargs))
            if any(operators.aliases[key][1].storage.version for key in operators.inputs):
                raise Unsupported("it changes an argument in place")
        except Unsupported as refusal:
            name = getattr(function, "__name__", type(function).__name__)
            raise TypeError(f"{name} cannot be added to a trace: {refusal}") from None
        outputs = (symbols.for_trace(map_leaves(result, Tensor, operators.read)),)
    constants = [
        Op(torch_calls.constant, (state.constants[path].detach(),), {}, operators.inputs[id(item.fake)])
        for path, item in recorder.inputs.items()
    ]
    ops = inline_escaping([*constants, *recorder.builder.ops], outputs)
    return decompose(Trace("call", tuple(inputs), tuple(ops), outputs))


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run torch code on a trace's values, adding its ops to the trace. Its tensors come back as values."""
    return inline(record(function, args, kwargs), list(leaves((args, kwargs), Value)))[0]


def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """In a transform, `torch.cos(value)` adds that call to the trace."""
    return call(function, *args, **(kwargs or {}))


Value.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
