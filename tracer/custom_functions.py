"""`torch.autograd.Function`: neither recorder sees `apply`, so we intercept it and record its backward."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from . import prims
from .aliasing import Alias
from .errors import Unsupported
from .recorder import Recorder
from .torch_private import _SingleLevelFunction
from .trace import Trace, Value, flatten

_NO_RULE = torch.autograd.Function.vmap


@contextmanager
def intercepted(recorder: Recorder) -> Iterator[None]:
    """Up to torch 2.13 `Function.apply` ends in `super().apply`, so a method on its base sees every call.

    Later it is native and is replaced itself. A call through an earlier alias then splits the program.
    """
    native = vars(torch._C._FunctionBase)["apply"]
    is_native = vars(torch.autograd.Function)["apply"] is native
    owner: Any = torch.autograd.Function if is_native else _SingleLevelFunction
    thread = threading.get_ident()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original = native.__get__(None, cls)
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        if recorder.operators.forward_levels:
            raise Unsupported("jvp meets an autograd.Function")
        if recorder.autograd.transforms_running and getattr(cls, "vmap", _NO_RULE) is not _NO_RULE:
            raise Unsupported("a function transform meets an autograd.Function with a `vmap` of its own")
        with recorder.quietly():
            args = recorder.swapped(args)
            tracking = torch.is_grad_enabled()
            inputs = {
                position: recorder.operators.read(arg)
                for position, arg in enumerate(args)
                if isinstance(arg, Tensor) and arg.requires_grad and tracking
            }
        if cls is CheckpointFunction and inputs:
            return _checkpointed(recorder, args[0], args[2:])
        packed = len(recorder.saved)
        recorder.functions_running += 1
        try:
            result = original(*args, **kwargs)
        finally:
            recorder.functions_running -= 1
        # In torch 2.11 a checkpoint saves its arguments through a Function whose backward never runs.
        if inputs and cls.__name__ != "_NoopSaveInputs":
            _attach_backward(recorder, inputs, result if isinstance(result, tuple) else (result,), packed)
        return result

    owner.apply = classmethod(apply)
    try:
        yield
    finally:
        if is_native:
            owner.apply = native
        else:
            del owner.apply


def _checkpointed(recorder: Recorder, function: Any, args: tuple[Any, ...]) -> Any:
    """The backward of a reentrant checkpoint runs the engine, to the same end as our own recomputation."""
    outer = recorder.checkpoint
    recorder.checkpoint = outer or object()
    try:
        return function(*args)
    finally:
        recorder.checkpoint = outer


def _attach_backward(
    recorder: Recorder, inputs: dict[int, Value], results: tuple[Any, ...], packed: int
) -> None:
    """`packed` is how many tensors had been saved before the call."""
    operators, builder = recorder.operators, recorder.builder
    with recorder.quietly():
        outputs = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
        if not outputs:
            return
        node = outputs[0].grad_fn
        if not isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Unsupported("an autograd.Function changes a view in place")
        if len(outputs) > 1 and recorder.watcher.has_named("materialize_grads"):
            raise Unsupported("an autograd.Function asks which of its outputs get a gradient")
        raw = tuple(operators.read(fake, with_gradient=False) for fake in outputs)
        linked = tuple(Value(value.type) for value in raw)
        for fake, value in zip(outputs, linked):
            _rebind(recorder, fake, value)
        recorder.autograd.note_saved(linked, recorder.saved[packed:])
        cotangents = [Value(value.type.dense(), "cotangent") for value in raw]
    with builder.nested() as body, _ahead_of_time(recorder):
        with recorder.quietly():
            given = iter(cotangents)
            fakes = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in results]
            for result, fake in zip(results, fakes):
                if fake is not None and result.requires_grad:
                    operators.bind(fake, Alias.fresh(next(given)))
        gradients = node.apply(*fakes)
        with recorder.quietly():
            gradients = recorder.swapped(gradients if isinstance(gradients, tuple) else (gradients,))
            returned = tuple(None if gradients[i] is None else operators.read(gradients[i]) for i in inputs)
    defined = {*cotangents, *linked, *(value for op in flatten(body) for value in op.outputs)}
    used = (*(value for op in flatten(body) for value in op.inputs), *filter(None, returned))
    residuals = tuple(dict.fromkeys(value for value in used if value not in defined))
    backward = Trace("backward", (*cotangents, *linked, *residuals), tuple(flatten(body)), returned)
    builder.add(prims.custom_gradient, (raw, tuple(inputs.values()), residuals, backward), {}, linked)


def _rebind(recorder: Recorder, fake: Tensor, value: Value) -> None:
    alias = recorder.operators.alias(fake)
    if alias.parent is None:
        alias.storage.value = value
        alias.storage.version += 1
    else:
        fresh = Alias.fresh(value)
        fresh.storage.sealed = alias.storage.sealed = (
            "a view that an autograd.Function returned is changed later"
        )
        recorder.operators.bind(fake, fresh)
    recorder.operators.varying.add(value)


@contextmanager
def _ahead_of_time(recorder: Recorder) -> Iterator[None]:
    """Record code that eager runs later, and only perhaps: it may change nothing that exists now."""
    operators = recorder.operators
    aliases = [alias for _, alias in operators.aliases.values()]
    views = [(alias, alias.value, alias.version) for alias in aliases]
    seals = {alias.storage: alias.storage.sealed for alias in aliases}
    for storage in seals:
        storage.sealed = "the backward of an autograd.Function changes a tensor in place"
    follows, operators.follows_autograd = operators.follows_autograd, False
    try:
        with recorder.watcher.sealed(), torch.no_grad(), torch._C._DisableAutocast():
            yield
    finally:
        operators.follows_autograd = follows
        for storage, seal in seals.items():
            storage.sealed = seal
        for alias, value, version in views:
            alias.value, alias.version = value, version
