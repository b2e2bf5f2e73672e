"""`torch.autograd.Function`: neither recorder sees `apply`, so we intercept it and record its backward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from tracefuse.tracer import prims
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.state.values import is_library
from tracefuse.tracer.subclasses import has_wrapper, is_wrapper, plain_parts
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, flatten, leaves, map_leaves
from tracefuse.tracer.traits import draws

from .function_mode import Recorder
from .functionalize import Alias, ViewStep
from .late_state import late_state, operator_formula

_NO_RULE = torch.autograd.Function.vmap
_ONCE = torch.autograd.function.once_differentiable(print).__code__
# Up to torch 2.13 `Function.apply` ends in `super().apply`, so a method on its base sees every call.
# Later it is native and is replaced itself. A call through an earlier alias then splits the program.
_IS_NATIVE = vars(torch.autograd.Function)["apply"] is vars(private._FunctionBase)["apply"]
OWNER_OF_APPLY = torch.autograd.Function if _IS_NATIVE else private._SingleLevelFunction


def recorded_apply(recorder: Recorder, native: Any) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.operators.forward_levels:
            raise Unsupported("jvp meets an autograd.Function")
        if recorder.operators.transforms_running and getattr(cls, "vmap", _NO_RULE) is not _NO_RULE:
            raise Unsupported("a function transform meets an autograd.Function with a `vmap` of its own")
        if not (recorder.operators.follows_autograd or is_library(cls.__module__)):
            raise Unsupported("the backward of an autograd.Function calls a Function")
        with recorder.quietly():
            args = recorder.swapped(args)
            tracking = torch.is_grad_enabled()
            if tracking and recorder.operators.creates_graph:
                args = tuple(_requiring_grad(recorder, x) if isinstance(x, Tensor) else x for x in args)
            tracked = {
                i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad and tracking
            }
            inputs = {i: recorder.operators.read(x) for i, x in tracked.items() if not is_wrapper(x)}
            gradients = recorder.subclasses.gradients
            gradients.note_arguments([*tracked.values()], has_node=False)
        if cls is CheckpointFunction and tracked:
            return _checkpointed(recorder, args[0], args[2:], inputs.values())
        packed = len(recorder.saved)
        recorder.functions_running += 1
        try:
            with recorder.saving_plainly():
                result = native.__get__(None, cls)(*args, **kwargs)
        finally:
            recorder.functions_running -= 1
        # In torch 2.11 a checkpoint saves its arguments through a Function whose backward never runs.
        if not tracked or cls.__name__ == "_NoopSaveInputs":
            return result
        results = result if isinstance(result, tuple) else (result,)
        if len(inputs) == len(tracked) and not has_wrapper(results):
            _attach_backward(recorder, inputs, results, packed)
            return result
        with recorder.quietly():
            recorder.subclasses.require_main_line(is_tracked=recorder.operators.follows_autograd)
            gradients.note_results([x for x in results if isinstance(x, Tensor) and x.requires_grad], args)
            gradients.settle()
        return result

    return classmethod(apply)


def _checkpointed(recorder: Recorder, function: Any, args: tuple[Any, ...], given: Iterable[Value]) -> Any:
    """The backward of a reentrant checkpoint runs the engine, to the same end as our own recomputation."""
    outer, start = recorder.checkpoint, len(recorder.builder.ops)
    recorder.checkpoint = outer or object()
    try:
        return function(*args)
    finally:
        recorder.checkpoint = outer
        recorder.autograd.note_reentrant_checkpoint(recorder.builder.ops[start:], given)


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
        require_fixed_backward(recorder, node)
        raw = tuple(operators.read(fake, with_gradient=False) for fake in outputs)
        linked = tuple(Value(value.type) for value in raw)
        for fake, value in zip(outputs, linked):
            rebind(recorder, fake, value)
        recorder.autograd.note_saved(linked, recorder.saved[packed:])
        cotangents = [Value(value.type.dense(), "cotangent") for value in raw]

    def backward(create_graph: bool) -> tuple[list[Op], tuple[Value | None, ...]]:
        with builder.nested() as body, ahead_of_time(recorder, create_graph):
            with recorder.quietly():
                given = iter(cotangents)
                fakes = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in results]
                for result, fake in zip(results, fakes):
                    if fake is not None and result.requires_grad:
                        operators.bind(fake, Alias.fresh(next(given)))
            with torch.set_grad_enabled(create_graph), _Backward(recorder):
                found = node.apply(*fakes)
            with recorder.quietly():
                found = recorder.swapped(found if isinstance(found, tuple) else (found,))
                return body, tuple(None if found[i] is None else operators.read(found[i]) for i in inputs)

    with builder.nested() as body:
        once = getattr(node._forward_cls.backward, "__code__", None) is _ONCE  # type: ignore[attr-defined]
        returned = _either_way(recorder, backward, cotangents, once)
    if any(map(draws, flatten(body))):
        raise Unsupported("the backward of an autograd.Function draws random numbers")
    defined = {*cotangents, *linked, *(value for op in flatten(body) for value in op.outputs)}
    used = (*(value for op in flatten(body) for value in op.inputs), *filter(None, returned))
    residuals = tuple(dict.fromkeys(value for value in used if value not in defined))
    trace = Trace("backward", (*cotangents, *linked, *residuals), tuple(flatten(body)), returned)
    builder.add(prims.custom_gradient, (raw, tuple(inputs.values()), residuals, trace), {}, linked)


def require_fixed_backward(recorder: Recorder, ctx: Any) -> None:
    def is_fresh(x: Tensor) -> bool:
        return id(x) in recorder.operators.aliases and not recorder.operators.alias(x).storage.is_input

    name = late_state(ctx, is_fresh)
    if name is not None:
        raise Unsupported(f"the backward of {ctx._forward_cls.__name__} reads {name}, which may change first")
    formula = operator_formula(ctx)
    if formula is not None:
        recorder.watcher.setting(
            ctx._forward_cls.__name__, lambda: (formula._backward_fn, formula._setup_context_fn)
        )


def _either_way(recorder: Recorder, backward: Any, cotangents: list[Value], once: bool) -> tuple[Any, ...]:
    """The gradients of a run with `create_graph=True`, or if there can be none, those of a plain run."""
    builder, reason = recorder.builder, "it is marked with @once_differentiable"
    # The backward of a collective calls a Function, whose own is taken as it comes, or it would never end.
    is_outermost = recorder.operators.follows_autograd
    if is_outermost and not once:
        try:
            body, graphed = backward(True)
        except Exception as error:
            reason = f"with create_graph=True its backward raises {error!r}"
        else:
            builder.ops += body
            return graphed
    body, plain = backward(False)
    builder.ops += body
    with recorder.quietly(), builder:
        if once or is_outermost:  # the mark is an error only where a cotangent requires a gradient
            return tuple(g and _not_again(g, cotangents if once else [g], reason) for g in plain)
    return plain


def _raise(cotangent: Tensor, reason: str) -> None:
    raise RuntimeError(f"trying to differentiate twice an autograd.Function, but {reason}")


_refuse = Symbol("refuse", Kind.OPAQUE, _raise)


def _not_again(gradient: Value, sources: list[Value], reason: str) -> Value:
    """`gradient`, whose own derivative is an error if one of `sources` wants it."""
    cotangent, results = Value(gradient.type.dense()), tuple(Value(x.type.dense()) for x in sources)
    refusal = Op(_refuse, (cotangent, reason), {}, results)
    backward = Trace("backward", (cotangent, Value(gradient.type)), (refusal,), results)
    return prims.custom_gradient((gradient,), tuple(sources), (), backward)[0]


class _Backward(TorchFunctionMode):
    """Runs each call of a backward without autograd, and marks where a second derivative would stop."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.depth = recorder, private._len_torch_dispatch_stack()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        field = func.__self__.__name__ if getattr(func, "__name__", "") == "__get__" else None
        is_ours = (
            private._len_torch_dispatch_stack() < self.depth or not self.recorder.operators.creates_graph
        )
        if is_ours or func is private._set_grad_enabled or field == "requires_grad":
            return func(*given[0], **given[1])
        tracking = torch.is_grad_enabled()
        with torch.no_grad():
            if func in (Tensor.detach, torch.detach) or field == "data":
                return self._stopped(func(*given[0], **given[1]))
            used = given if tracking else map_leaves(given, Tensor, lambda x: self._stopped(x.detach()))
            result = func(*used[0], **used[1])
        return next(
            (x for x, twin in zip(leaves(given, Tensor), leaves(used, Tensor)) if twin is result), result
        )

    def _stopped(self, detached: Tensor) -> Tensor:
        for alias in map(self.recorder.operators.alias, plain_parts(detached)):
            if alias.parent is not None:  # a subclass may leave some parts as they are
                alias.step, alias.version = ViewStep(prims.stop_gradient, (), False), -1
        return detached


def _requiring_grad(recorder: Recorder, fake: Tensor) -> Tensor:
    """The same tensor, for a Function that a backward calls: it must make a node, whose backward we want."""
    if is_wrapper(fake) or not (fake.is_floating_point() or fake.is_complex()):
        return fake
    alias = recorder.operators.alias(fake)
    twin = recorder.autograd.tensor(Value(alias.type), requires_grad=True)
    recorder.operators.bind(twin, alias)
    return twin


def rebind(recorder: Recorder, fake: Tensor, value: Value) -> None:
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
    recorder.operators.active.add(value)


@contextmanager
def ahead_of_time(recorder: Recorder, create_graph: bool) -> Iterator[None]:
    """Record code that eager runs later, and only perhaps: it may change nothing that exists now."""
    operators = recorder.operators
    aliases = [alias for _, alias in operators.aliases.values()]
    views = [(alias, alias.value, alias.version) for alias in aliases]
    seals = {alias.storage: alias.storage.sealed for alias in aliases}
    for storage in seals:
        storage.sealed = "the backward of an autograd.Function changes a tensor in place"
    before = operators.follows_autograd, operators.creates_graph
    operators.follows_autograd, operators.creates_graph = False, create_graph
    try:
        with recorder.watcher.sealed(), torch.no_grad(), private._DisableAutocast():
            yield
    finally:
        operators.follows_autograd, operators.creates_graph = before
        for storage, seal in seals.items():
            storage.sealed = seal
        for alias, value, version in views:
            alias.value, alias.version = value, version
