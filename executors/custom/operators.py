"""An executor that runs single torch calls by a user's own functions."""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tracefuse.executors.base import Executor, Options
from tracefuse.tracer import expr, prims
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import (
    Builder,
    Float,
    Op,
    Trace,
    Value,
    builder,
    leaves,
    map_leaves,
    substituted,
)
from tracefuse.tracer.traits import has_effect
from tracefuse.transforms.authoring.aliases import (
    Arguments,
    arguments_for,
    calls,
    detached,
    holds,
    is_torch_function,
    plain_name,
)
from tracefuse.transforms.autodiff.torch_formula import at_run_time
from tracefuse.transforms.interface import name_of

from .supervision import region_of, supervised_op


@dataclass(frozen=True)
class _Implementation:
    target: Any
    forward: Callable[..., Any]
    when: Callable[..., Any] | None
    backward: Callable[..., Any] | None


class OperatorExecutor(Executor):
    """Runs the calls of each torch function that is registered with it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._implementations: list[_Implementation] = []

    def register(
        self,
        target: Any,
        forward: Callable[..., Any] | None = None,
        *,
        when: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> Any:
        """Run `forward` for each call of the torch function or operator `target`. Also a decorator.

        `when` takes the same arguments, with fake tensors, and says whether to claim the call.
        `backward(grad, *arguments)` returns a gradient for each argument, and is also given the keyword
        `result` if it has such a parameter. Without it, the gradient is that of `target`.

        `forward` may leave out options: a call that sets one of those is not claimed, nor is one that draws
        random numbers. `backward` also serves a `backward()` or `grad` inside the compiled function. It is
        not used for second derivatives, or where an `autograd.Function` or custom operator brings its own. A
        program with a `vmap` or `jvp` is offered only the calls that are left after those.
        """
        if not is_torch_function(target):
            raise TypeError(
                f"{name_of(target)} is not a torch function or operator, such as torch.nn.functional.gelu; "
                "to claim a group of calls, turn it into one with tracefuse.transforms.replace"
            )
        if forward is None:
            return lambda forward: self.register(target, forward, when=when, backward=backward)
        self._implementations.insert(0, _Implementation(target, forward, when, backward))
        return forward

    def _implementation(self, op: Op) -> _Implementation | None:
        for found in self._implementations:
            if not calls(op, found.target, operators=True) or not op.outputs:
                continue
            # Neither backward nor a recomputation could draw the same numbers again.
            if has_effect(op):
                return None
            arguments = arguments_for(found.forward, op)
            fits = arguments is not None and detached([op], op.inputs, op.outputs) is not None
            if fits and holds(found.when, *arguments):  # type: ignore[misc]
                return found
        return None

    def claims(self, op: Op) -> bool:
        return getattr(op.symbol, "executor", None) is self or self._implementation(op) is not None

    def adopt(self, trace: Trace, claimed: set[Op], active: set[Value], options: Options) -> Trace:
        originals = {(op.symbol, op.outputs): op for op in claimed}

        def rule(op: Op) -> Any:
            original = originals.get((op.symbol, op.outputs))
            found = self._implementation(original) if original else None
            if original is None or found is None:
                return None
            stopped = detached([original], original.inputs, op.outputs) or []
            given = [
                prims.stop_gradient(x) if old in stopped else x for x, old in zip(op.inputs, original.inputs)
            ]
            call, wanted = _apart(op), [x in active and x not in stopped for x in original.inputs]
            results = _added(self._forward(found, call, options), [*zip(call.inputs, given)])
            if found.backward is None or not any(wanted) or active.isdisjoint(op.outputs):
                return results
            sources = tuple(x for x, flag in zip(given, wanted) if flag)
            backward = self._backward(found, call, wanted, options)
            return prims.custom_gradient(results, sources, tuple(given), backward)

        return rewrite(trace, self.name, rule, descend=True)

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        """Run the claimed calls that passes have added since `adopt`, such as those of backward."""
        ops = []
        for op in trace.ops:
            found = self._implementation(op) if op in claimed else None
            if found is not None:
                call = _apart(op)
                own = self._forward(found, call, options).reading(dict(zip(call.inputs, op.inputs)))
                op = replace(own, result=op.outputs)
            ops.append(op)
        return trace.after(self.name, ops)

    def _forward(self, found: _Implementation, call: Op, options: Options) -> Op:
        region = region_of(_name(found.forward, call), [call], call.inputs, call.outputs)
        arguments = _builder_of(arguments_for(found.forward, call), region)

        def forward(*given: Any) -> Any:
            args, kwargs = arguments(*given)
            return found.forward(*args, **kwargs)

        return supervised_op(self, region, forward, _source(found.forward), options)

    def _backward(self, found: _Implementation, call: Op, wanted: list[bool], options: Options) -> Trace:
        """The trace `(*cotangents, *results, *inputs) -> gradients`."""
        function: Any = found.backward
        cotangents = tuple(Value(y.type.dense(), "cotangent") for y in call.outputs)
        with Builder(line=call.line, checkpoint=call.checkpoint) as reference:
            gradients = tuple(leaves(at_run_time(call, wanted, cotangents), Value))
        results = call.outputs if "result" in inspect.signature(function).parameters else ()
        name = f"{_name(found.forward, call)}_backward"
        region = region_of(name, reference.ops, (*cotangents, *results, *call.inputs), gradients)
        args, kwargs = arguments_for(found.forward, call) or ((), {})
        grad = substituted(call.result, dict(zip(call.outputs, cotangents)))
        keywords = kwargs | {"result": call.result} if results else kwargs
        arguments = _builder_of(((grad, *args), keywords), region)
        parameters, sources = (*args, *kwargs.values()), [x for x, flag in zip(call.inputs, wanted) if flag]

        def backward(*given: Any) -> list[Any]:
            args, kwargs = arguments(*given)
            returned = function(*args, **kwargs)
            returned = returned if isinstance(returned, tuple) else (returned,)
            by_value = dict(_paired(parameters, returned))
            if lacking := [x for x in sources if by_value.get(x) is None]:
                position = next(p for p, item in enumerate(parameters) if lacking[0] in leaves(item, Value))
                raise TypeError(f"it returned no gradient for argument {position}, which requires one")
            return [by_value[x] for x in sources]

        op = supervised_op(self, region, backward, _source(function), options)
        return Trace(name, (*cotangents, *call.outputs, *call.inputs), (op,), gradients)


def _apart(op: Op) -> Op:
    """A copy of `op` without children, with a new value for each argument and result."""
    args, kwargs, result = map_leaves((op.args, op.kwargs, op.result), Value, lambda x: Value(x.type))
    return replace(op, args=args, kwargs=kwargs, result=result, children=())


def _added(op: Op, inputs: Sequence[tuple[Value, Value]]) -> tuple[Value, ...]:
    results = tuple(Value(y.type) for y in op.outputs)
    return builder().append(replace(op.reading(dict(inputs)), result=results))


def _builder_of(arguments: Arguments | None, region: Trace) -> Callable[..., Arguments]:
    """From the real inputs and scalars of `region` to the real `arguments`."""
    args, kwargs = arguments or ((), {})
    slots = [*region.inputs, *region.scalars]

    def build(*given: Any) -> Arguments:
        real = dict(zip(slots, given))
        of = lambda x: expr.evaluate(x, real.__getitem__) if isinstance(x, Expr) else real[x]  # noqa: E731
        return map_leaves((args, kwargs), Value | Float | Expr, of)

    return build


def _paired(arguments: Sequence[Any], gradients: Sequence[Any]) -> Iterator[tuple[Value, Any]]:
    for argument, gradient in zip(arguments, gradients):
        if isinstance(argument, Value):
            yield argument, gradient
        elif isinstance(argument, tuple | list) and isinstance(gradient, tuple | list):
            yield from _paired(argument, gradient)


def _name(function: Callable[..., Any], call: Op) -> str:
    name = name_of(function)
    return plain_name(call.symbol.name) if name == "<lambda>" else name


def _source(function: Callable[..., Any]) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return repr(function)
