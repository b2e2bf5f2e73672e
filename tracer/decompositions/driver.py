"""Applies the decompositions to a recorded trace."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.expr import same
from tracefuse.tracer.record.dispatch_mode import OperatorRecorder
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import (
    Builder,
    Kind,
    Op,
    TensorType,
    Trace,
    Value,
    builder,
    flatten,
    inline,
    leaves,
    map_leaves,
    substituted,
)

from .constants import made_on
from .table import FUSIBLE_DTYPES, Decomposition, rule_for
from .trial import eager_refuses

_recording: ContextVar[tuple[Any, ...]] = ContextVar("recording", default=())


def decompose(trace: Trace) -> Trace:
    """Give each op that has a decomposition its children, down to primitives."""
    symbols = active_symbols()
    values: dict[Value, Value] = {}
    if symbols.env is not None:
        values = {value: Value(_settled(value.type), value.name) for value in trace.inputs}
    with Builder() as target:
        for op in trace.ops:
            _expand(op, values)
    inputs, outputs = substituted((trace.inputs, trace.outputs), values)
    return trace.after(
        "decompose", without_hidden_values(target.ops, outputs), inputs=inputs, outputs=outputs
    )


def without_hidden_values(ops: list[Op], outputs: Any) -> list[Op]:
    """Open up each op whose children define a value that is used outside of it."""
    used = set(leaves(outputs, Value))
    kept: list[Op] = []
    pending = list(ops)
    while pending:
        op = pending.pop()
        if any(v in used and v not in op.outputs for child in flatten(op.children) for v in child.outputs):
            pending += op.children
        else:
            kept.append(op)
            used.update(op.inputs)
    return kept[::-1]


def _settled(type: TensorType) -> TensorType:
    shape, strides = active_symbols().settled((type.shape, type.strides))
    return replace(type, shape=shape, strides=strides)


def _expand(op: Op, values: dict[Value, Value]) -> None:
    target, symbols = builder(), active_symbols()
    args, kwargs = substituted((op.args, op.kwargs), values)
    recorded = op.result
    if symbols.env is not None:
        args, kwargs = symbols.settled((args, kwargs))
        recorded = map_leaves(recorded, Value, lambda value: Value(_settled(value.type)))
    target.line = op.line
    if op.children:
        with target.nested() as children:
            for child in op.children:
                _expand(child, values)
        target.group(op.symbol, args, kwargs, substituted(op.result, values), children)
        return
    if op.symbol is prims.reshape:
        result = ops.reshape(*args)
    elif op.symbol.infer or op.symbol.decompose:
        result = op.symbol(*map_leaves(args, Trace, decompose))
    else:
        if op.outputs and rule_for(op.symbol):
            args, kwargs = made_on(op.outputs[0].device, (args, kwargs))
        result = _apply_rule(Op(op.symbol, args, kwargs, recorded, op.line))
    values.update(zip(op.outputs, leaves(result, Value), strict=True))


def _apply_rule(op: Op) -> Any:
    target, decomposition = builder(), rule_for(op.symbol)
    with target.nested() as children:
        result = NotImplemented if decomposition is None else _built(op, decomposition)
        if result is not NotImplemented:
            fitted = map(_fit, leaves(result, Value), op.outputs, [op.symbol.kind] * len(op.outputs))
            result = map_leaves(op.result, Value, lambda _: next(fitted))
    if result is NotImplemented:
        return target.append(op)
    return target.group(op.symbol, op.args, op.kwargs, result, children)


def _built(op: Op, decomposition: Decomposition) -> Any:
    out = map_leaves(op.result, Value, lambda value: value.type)
    if not decomposition.any_tensor:
        if not _has_kernels(op) or eager_refuses(op):
            return NotImplemented
        if has_empty(op):
            # Eager checks the indices that it is given, even if it has nothing to do with them.
            indexes = any(x.dtype == torch.int64 and 0 not in x.shape for x in op.inputs[1:])
            if op.symbol.kind is Kind.VIEW or any(0 not in y.shape for y in op.outputs):
                return NotImplemented
            if indexes and torch.Tag.pointwise not in getattr(op.symbol.run, "tags", ()):
                return NotImplemented
            return [ops.full(y.shape, 0, y.dtype, y.device) for y in op.outputs]
    if decomposition.in_torch:
        return _recorded(op, decomposition.rule)
    return decomposition.rule(out, *op.args, **op.kwargs)


def _has_kernels(op: Op) -> bool:
    tensors = (*op.inputs, *op.outputs)
    if any(True for _ in leaves((op.args, op.kwargs), complex | torch.Generator)):
        return False
    return all(x.dtype in FUSIBLE_DTYPES and x.device == tensors[0].device for x in tensors)


def has_empty(op: Op) -> bool:
    """Only the first result counts: some operators return empty placeholders beside it."""
    return any(0 in x.shape for x in (*op.inputs, *op.outputs[:1]))


def _fit(value: Value, recorded: Value, kind: Kind) -> Value:
    value = ops.convert(value, recorded.dtype)
    if value.shape != recorded.shape:
        value = (ops.reshape if same(value.numel, recorded.numel) else ops.expand)(value, recorded.shape)
    if kind is Kind.VIEW and not recorded.type.is_dense:
        return value
    repeats = not recorded.type.is_dense and 0 in recorded.type.strides
    return ops.with_strides(value, (recorded.type.dense() if repeats else recorded.type).strides)


def signature(tree: Any) -> Hashable:
    """What two calls share if they record alike. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(tree, tuple | list):
        return tuple(map(signature, tree))
    if isinstance(tree, dict | slice):
        return signature(
            list(tree.items()) if isinstance(tree, dict) else (slice, tree.start, tree.stop, tree.step)
        )
    return (
        tree.type
        if isinstance(tree, Value)
        else repr(tree)
        if isinstance(tree, bool | float | complex)
        else tree
    )


def record_call(function: Callable[..., Any], types: list[TensorType], requires_grad: list[bool]) -> Trace:
    """Record `function(recorder, *fakes)` on fresh fake tensors of these types."""
    symbols = active_symbols()
    recorder = OperatorRecorder(symbols)
    recorder.follows_autograd = False
    with torch.inference_mode(False), _DisableAutocast():
        fakes = [symbols.fake_of(type).requires_grad_(flag) for type, flag in zip(types, requires_grad)]
        inputs = tuple(recorder.add_input(fake, Value(type)) for fake, type in zip(fakes, types))
        with recorder.listening():
            outputs = map_leaves(function(recorder, *fakes), Tensor, recorder.read)
    return Trace("call", inputs, tuple(recorder.builder.ops), tuple(outputs))


def _recorded(op: Op, function: Callable[..., Any]) -> Any:
    """What `function` does with the arguments of `op`, if all of it can be fused."""
    operator, symbols = op.symbol.run, active_symbols()
    if operator in _recording.get():
        return NotImplemented

    def call(recorder: OperatorRecorder, *fakes: Tensor) -> list[Tensor]:
        given = iter(fakes)
        args, kwargs = symbols.for_torch(map_leaves((op.args, op.kwargs), Value, lambda _: next(given)))
        return list(leaves(function(*args, **kwargs), Tensor))

    key = operator, signature((op.args, op.kwargs))
    if key not in symbols.recorded:
        token = _recording.set((*_recording.get(), operator))
        try:
            trace = decompose(record_call(call, [x.type for x in op.inputs], [False] * len(op.inputs)))
        except (Exception, Unsupported):  # torch's decompositions refuse much that its kernels take
            return NotImplemented
        finally:
            _recording.reset(token)
        symbols.recorded[key] = trace
    trace = symbols.recorded[key]
    fusible = all(
        leaf.symbol.infer and leaf.symbol is not indexing.masked_assign for leaf in flatten(trace.ops)
    )
    fits = [x.shape for x in trace.outputs] == [y.shape for y in op.outputs]
    return inline(trace, op.inputs) if fusible and fits else NotImplemented
