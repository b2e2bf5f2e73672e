"""Helpers for writing a transform: replace ops one by one, and look at values while the trace runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tracefuse.tracer import prims
from tracefuse.tracer.errors import deliberate, located
from tracefuse.tracer.printing import identifier, type_text
from tracefuse.tracer.rewrite import everywhere, rewrite
from tracefuse.tracer.trace import Builder, Kind, Op, Symbol, Trace, Value, builder, leaves
from tracefuse.transforms.interface import name_of

from .aliases import detached
from .validation import is_like


def edit(rule: Callable[[Op], Any]) -> Callable[[Trace], Trace]:
    """The transform that asks `rule(op)` for a new result of each op, which it builds with `call`.

    If the rule returns None the op stays, and the rule is asked about its children. It is also asked about
    the ops in the bodies of branches and loops.
    """

    @functools.wraps(rule)
    def transform(trace: Trace) -> Trace:
        return everywhere(lambda t: rewrite(t, "edit", lambda op: _offer(op, rule), descend=True), trace)

    transform.exact = False  # type: ignore[attr-defined]
    return transform


def _offer(op: Op, rule: Callable[[Op], Any]) -> Any:
    stopped = detached([op], op.inputs, op.outputs)
    result = None if stopped is None else rule(op.reading({x: prims.stop_gradient(x) for x in stopped}))
    return None if result is None else fitted(result, op)


def fitted(result: Any, op: Op) -> Sequence[Value]:
    """The values in a user's `result`, which must have the shapes and dtypes of the outputs of `op`."""
    new = list(leaves(result, Value))
    if len(new) != len(op.outputs) or not all(is_like(a.type, b.type) for a, b in zip(new, op.outputs)):
        given, wanted = (", ".join(type_text(x.type.dense()) for x in xs) for xs in (new, op.outputs))
        message = f"{op.symbol} gives {wanted}, but what replaces it gives {given or type(result).__name__}"
        raise TypeError(located(message, op.line))
    return new


def watch(callback: Callable[..., Any], *args: Any) -> None:
    """Add an op that calls `callback(*args)` with real tensors, each time that the trace runs."""

    def run(*given: Any) -> None:
        try:
            callback(*given)
        except Exception as error:
            deliberate(error)
            raise

    run.namespace = "user"  # type: ignore[attr-defined]  # it may keep its arguments
    builder().add(Symbol(identifier(name_of(callback)), Kind.OPAQUE, run), args, {}, None)


def watch_gradient(callback: Callable[..., Any], x: Value) -> Value:
    """`x` again. Backward calls `callback` with the gradient from the ops that read this result."""
    gradient, result = Value(x.type.dense(), "gradient"), Value(x.type)
    with Builder() as body:
        watch(callback, gradient)
    backward = Trace("watch", (gradient, result), tuple(body.ops), (gradient,))
    return prims.custom_gradient((x,), (x,), (), backward)[0]
