"""Applies the decompositions to a recorded trace."""

from collections import Counter
from collections.abc import Callable, Iterable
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
from tracefuse.tracer.rewrite import inline_escaping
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
    signature,
    substituted,
)
from tracefuse.tracer.traits import has_complex, has_empty, has_gradient

from .constants import made_on
from .table import FUSIBLE_DTYPES, MOVES, Decomposition, complex_rule_for, has_encoded, rule_for
from .trial import eager_refuses

_recording: ContextVar[tuple[Any, ...]] = ContextVar("recording", default=())


def decompose(trace: Trace) -> Trace:
    """Give each op that has a decomposition its children, down to primitives."""
    symbols = active_symbols()
    values: dict[Value, Value] = {}
    if symbols.env is not None:
        values = {value: Value(_settled(value.type), value.name) for value in trace.inputs}
    results = set(leaves(trace.outputs, Value))
    uses = Counter([*trace.inputs, *results, *(x for op in trace.ops for x in op.inputs)])
    with Builder() as target:
        for op in trace.ops:
            _expand(op, values)
            sources = {values.get(x, x): x for x in op.inputs}
            for y in (y for y in op.outputs if values.get(y) in sources):  # the op has come to nothing
                other_uses = uses[sources[values[y]]] - 1
                uses[y] += other_uses
                if other_uses and y in results and has_gradient(y):  # a hook on it must not see those
                    values[y] = prims.keep_gradient(values[y], values[y])
    inputs, outputs = substituted((trace.inputs, trace.outputs), values)
    return trace.after("decompose", inline_escaping(target.ops, outputs), inputs=inputs, outputs=outputs)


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
    target.follow(op)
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
        result = _apply_rule(replace(op, args=args, kwargs=kwargs, result=recorded))
    values.update(zip(op.outputs, leaves(result, Value), strict=True))


def _apply_rule(op: Op) -> Any:
    target, decomposition = builder(), complex_rule_for(op) or rule_for(op.symbol)
    with target.nested() as children:
        result = NotImplemented if decomposition is None else _built(op, decomposition)
        if result is not NotImplemented:
            fitted = map(_fit, leaves(result, Value), op.outputs, [op.symbol.kind] * len(op.outputs))
            result = map_leaves(op.result, Value, lambda _: next(fitted))
    if result is NotImplemented:
        return target.append(op)
    if op.symbol.random:  # a draw is always an op of its own, so that only its mask is saved
        target.ops += children
        return result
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
    if any(True for _ in leaves((op.args, op.kwargs), torch.Generator)):
        return False
    if not complex_rule_for(op):
        is_complex = has_complex(op) or any(True for _ in leaves((op.args, op.kwargs), complex))
        if is_complex and not all(y.dtype.is_complex for y in op.outputs):  # torch warns, or raises
            return False
        if has_encoded(op) and getattr(op.symbol.run, "overloadpacket", None) not in MOVES:
            return False
    return all(x.dtype in FUSIBLE_DTYPES and x.device == tensors[0].device for x in tensors)


def _fit(value: Value, recorded: Value, kind: Kind) -> Value:
    value = ops.convert(value, recorded.dtype)
    if value.shape != recorded.shape:
        value = (ops.reshape if same(value.numel, recorded.numel) else ops.expand)(value, recorded.shape)
    if kind is Kind.VIEW and not recorded.type.is_dense:
        return value
    repeats = not recorded.type.is_dense and 0 in recorded.type.strides
    return ops.with_strides(value, (recorded.type.dense() if repeats else recorded.type).strides)


def record_call(function: Callable[..., Any], arguments: Any, requires_grad: Iterable[bool] = ()) -> Trace:
    """Record `function(recorder, *arguments)`, with a fresh fake tensor for each value among them."""
    symbols, flags = active_symbols(), iter(requires_grad)
    recorder, inputs = OperatorRecorder(symbols), []
    recorder.follows_autograd = False

    def fake_of(value: Value) -> Tensor:
        fake = symbols.fake_of(value.type).requires_grad_(next(flags, False))
        inputs.append(recorder.add_input(fake, Value(value.type)))
        return fake

    with torch.inference_mode(False), _DisableAutocast():
        arguments = symbols.for_torch(map_leaves(arguments, Value, fake_of))
        with recorder.listening():
            outputs = map_leaves(function(recorder, *arguments), Tensor, recorder.read)
    return Trace("call", tuple(inputs), tuple(recorder.builder.ops), tuple(outputs))


def _recorded(op: Op, function: Callable[..., Any]) -> Any:
    """What `function` does with the arguments of `op`, if all of it can be fused."""
    operator, symbols = op.symbol.run, active_symbols()
    if operator in _recording.get():
        return NotImplemented

    def call(recorder: OperatorRecorder, args: Any, kwargs: Any) -> list[Tensor]:
        return list(leaves(function(*args, **kwargs), Tensor))

    key = operator, signature((op.args, op.kwargs))
    if key not in symbols.recorded:
        token = _recording.set((*_recording.get(), operator))
        try:
            trace = decompose(record_call(call, (op.args, op.kwargs)))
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
