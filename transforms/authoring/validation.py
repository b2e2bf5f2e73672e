"""Checks what a user's transform returns: beyond `verify.check`, its types and its decompositions.

It must keep the inputs and the shapes of the outputs, state true types, and hold no op whose children belong
to another op, as they do after `dataclasses.replace(op, symbol=...)`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tracefuse.tracer import prims
from tracefuse.tracer.expr import same
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import Kind, Op, TensorType, Trace, Value, leaves, map_leaves, signature
from tracefuse.tracer.verify import InvalidTrace, broken, check


def _walk(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        yield from _walk([*op.children, *(inner for body in op.bodies for inner in body.ops)])


def _call(op: Op) -> Any:
    """What an op computes from which of its children's inputs, whatever these values are called."""
    order = list(dict.fromkeys(value for child in op.children for value in child.inputs))
    place = lambda value: order.index(value) if value in order else None  # noqa: E731
    return op.symbol, signature(map_leaves((op.args, op.kwargs), Value, place))


def _parts(op: Op) -> Any:
    constants = lambda part: signature(map_leaves((part.args, part.kwargs), Value | Tensor, type))  # noqa: E731
    return op.outputs, tuple((part.symbol, constants(part)) for part in _walk(op.children))


def opened_where_stale(trace: Trace, before: Trace) -> list[Op]:
    """The ops of `trace`, with each whose children alone were changed replaced by those.

    An executor may run an op whole while its gradient comes from its children, so the two must agree.
    """
    old = set(_walk(before.ops))
    by_call = {(op.symbol, op.outputs): op for op in old if op.children}
    by_result: dict[tuple[Value, ...], list[Op]] = {}
    for op in by_call.values():
        by_result.setdefault(op.outputs, []).append(op)

    def opened(op: Op) -> Iterator[Op]:
        if op in old or not getattr(op, "children", ()) or op.outputs not in by_result:
            yield op
            return
        parts = _parts(op)
        twin = next((other for other in by_result[op.outputs] if _parts(other) == parts), None)
        if twin is None and (op.symbol, op.outputs) in by_call:
            yield from (part for child in op.children for part in opened(child))
            return
        if twin is not None and "." in op.symbol.name and _call(op) != _call(twin):
            raise broken(
                op,
                f"has the stale decomposition of {twin.symbol}; build a changed op with `call`",
            )
        yield op

    return [part for op in trace.ops for part in opened(op)]


def check_rewrite(trace: Trace, before: Trace) -> None:
    """Also require the inputs and the shapes of the outputs of `before`, and true types in each new op."""
    if [value.type for value in trace.inputs] != [value.type for value in before.inputs]:
        raise InvalidTrace(
            "the trace's inputs have changed; add parameters in the `module` hook of a Transform"
        )
    if len(trace.outputs) != len(before.outputs):
        raise InvalidTrace(f"the trace has {len(trace.outputs)} outputs in place of {len(before.outputs)}")
    for new, old in zip(trace.outputs, before.outputs):
        if not isinstance(new, Value) or not is_like(new.type, old.type, dtype=False):
            raise InvalidTrace(f"the trace returns {new!r} in place of {old}")
    check(trace)
    known = {(op.symbol, op.outputs): op for op in _walk(before.ops)}
    for op in _walk(trace.ops):
        old = known.get((op.symbol, op.outputs))
        if old is None or (old is not op and _typed(old) != _typed(op)):
            _check_types(op)


def _typed(op: Op) -> Any:
    return signature(map_leaves((op.args, op.kwargs), Tensor, id))


def is_like(a: TensorType, b: TensorType, dtype: bool = True) -> bool:
    """Whether two types agree but for their strides."""
    alike = len(a.shape) == len(b.shape) and all(map(same, a.shape, b.shape)) and a.device == b.device
    return alike and (a.dtype == b.dtype or not dtype)


def _check_types(op: Op) -> None:
    symbol, symbols = op.symbol, active_symbols()
    try:
        if symbol.infer is not None and symbol is not prims.custom_gradient:
            types: Sequence[TensorType] = list(leaves(symbol.infer(*op.args), TensorType))
        elif isinstance(symbol.run, OpOverload) and not op.children:
            fakes = map_leaves((op.args, op.kwargs), Value, lambda value: symbols.fake_of(value.type))
            args, kwargs = symbols.for_torch(fakes)
            with symbols.mode:
                types = [symbols.type_of(fake) for fake in leaves(symbol.run(*args, **kwargs), Tensor)]
        else:
            return
    except Exception as error:
        raise broken(op, f"does not take its arguments ({error})") from error
    for true, stated in zip(types, (value.type for value in op.outputs)):
        is_view = symbol.kind is Kind.VIEW and symbol.infer is not None
        if not is_like(true, stated) or (
            is_view and not same_layout(true.shape, true.strides, stated.strides)
        ):
            raise broken(op, f"gives {type_text(true)}, but its result is said to be {type_text(stated)}")
