"""Computes `linear` followed by cross entropy a few rows at a time, so that the full logits never exist.

Each chunk's gradients are made while its logits are at hand, and backward only scales them. That
takes no more arithmetic than eager does.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracefuse.tracer import composites, ops, prims
from tracefuse.tracer.analysis import descendants, producers, selected, use_counts
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.rewrite import needed_ops, rewrite
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import (
    Builder,
    Op,
    TensorType,
    Trace,
    Value,
    builder,
    flatten,
)

SMALLEST_LOGITS = 2**25  # bytes; from here on, glibc maps a buffer afresh in every step
_MOST_CHUNKS = 16
_FEWEST_ROWS = 32
_EFFICIENT_ROWS = 256  # with fewer, adding to the weight's gradient costs more than a chunk's products
_BETWEEN = {aten.view.default, aten._unsafe_view.default, aten._to_copy.default}
_MEAN, _SUM = 1, 2


@dataclass
class _Match:
    hidden: Value
    weight: Value  # transposed, as `mm` takes it
    bias: Value | None
    dtype: torch.dtype  # in which the loss is computed
    rows: int  # of a chunk


def chunk_linear_cross_entropy(trace: Trace, requires_grad: Sequence[bool]) -> Trace:
    if not any(op.symbol.run is aten.nll_loss_forward.default for op in _operators(trace.ops)):
        return trace
    operators = needed_ops(_operators(trace.ops), trace.outputs)
    producer, uses = producers(operators), use_counts(operators, trace.outputs)
    active = descendants(operators, selected(trace.inputs, requires_grad), keep=lambda op: True)
    matches = {op.outputs: _match(op, producer, uses, active) for op in operators}
    if not any(matches.values()):
        return trace

    def rule(op: Op) -> tuple[Value, Value] | None:
        match = matches[op.outputs]
        if match is None:
            return None
        wanted = [value in active for value in (match.hidden, match.weight, match.bias)]
        return _chunked(match, wanted, *op.args[1:]), op.outputs[1]  # nothing reads the total weight

    return rewrite(trace.after(trace.stage, operators), "chunk the loss", rule, prune=True)


def _operators(ops: Sequence[Op]) -> Any:
    return flatten(
        ops, keep=lambda op: isinstance(op.symbol.run, OpOverload) or op.symbol.decompose is not None
    )


def _match(loss: Op, producer: Mapping[Value, Op], uses: Counter[Value], active: set[Value]) -> _Match | None:
    if loss.symbol.run is not aten.nll_loss_forward.default or not loss.children or uses[loss.outputs[1]]:
        return None
    scores, _, class_weights, reduction, _ = loss.args
    op = producer.get(scores)
    if class_weights is not None or reduction not in (_MEAN, _SUM) or scores.rank != 2 or op is None:
        return None
    if op.symbol.run is not aten._log_softmax.default or op.args[1] not in (1, -1) or uses[scores] > 1:
        return None
    dtypes = {scores.dtype}
    while uses[op.args[0]] == 1 and op.args[0] in producer:
        op = producer[op.args[0]]
        dtypes.add(op.outputs[0].dtype)
        if op.symbol.run not in _BETWEEN:
            break
    if (
        op.symbol.run not in (aten.mm.default, aten.addmm.default)
        or op.kwargs
        or op.result.shape != scores.shape
    ):
        return None
    *bias, hidden, weight = op.args
    # In float16 the gradients would underflow before a loss scale could reach them.
    exact = dtypes <= {hidden.dtype, ops.compute_dtype(hidden.dtype)} and hidden.dtype != torch.float16
    if not exact or hidden.device != scores.device or (bias and bias[0].shape != scores.shape[1:]):
        return None
    tokens = hint(hidden.shape[0])
    rows = max(tokens // _MOST_CHUNKS, min(hint(hidden.shape[1]) // 2, _EFFICIENT_ROWS), _FEWEST_ROWS)
    smallest = _smallest_logits(hidden.device)
    if op.result.type.nbytes < smallest or tokens < 2 * rows:
        return None
    if hidden.dtype in ops.HALVES and weight in active and tokens <= 2 * hint(hidden.shape[1]):
        return None  # the float32 total of the weight's gradient would be larger than the logits
    rows = max(rows, tokens * smallest // (2 * op.result.type.nbytes))  # no chunk need be smaller
    return _Match(hidden, weight, bias[0] if bias else None, scores.dtype, rows)


def _smallest_logits(device: torch.device) -> int:
    """On a GPU, where small chunks leave it idle: a 64th of its memory, halved as free memory halves.

    The steps are coarse, so that runs agree: all are alike while half of the card is free.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return SMALLEST_LOGITS
    total = torch.cuda.get_device_properties(device).total_memory
    if not torch.are_deterministic_algorithms_enabled():
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
        while total > 2 * free:
            total //= 2
    return SMALLEST_LOGITS * max(1, total >> 31)


def _product(a: Value, b: Value, plus: Value | None = None) -> Value:
    shape = (a.shape[0], b.shape[1])
    result = Value(TensorType(shape, a.dtype, a.device, dense_strides(shape)))
    symbol, args = (aten.mm.default, (a, b)) if plus is None else (aten.addmm.default, (plus, a, b))
    return builder().add(operator(symbol), args, {}, result)


def _chunked(
    match: _Match, wanted: list[bool], labels: Value, class_weights: None, reduction: int, ignored: Any
) -> Value:
    hidden, weight, bias = match.hidden, match.weight, match.bias
    tokens, wide = hidden.shape[0], ops.compute_dtype(hidden.dtype)
    chunks = hint(tokens) // match.rows
    labels = ops.unsqueeze(ops.convert(labels, torch.int64), [1])
    counted = ops.ne(labels, ignored)
    count = (
        ops.sum(ops.convert(counted, wide), [0, 1])
        if reduction == _MEAN
        else ops.full((), 1, wide, hidden.device)
    )
    losses, by_hidden = [], []
    by_weight: Value | None = None
    by_bias: Value | None = None
    for chunk in range(chunks):
        start = tokens // chunks * chunk
        length = tokens // chunks if chunk < chunks - 1 else tokens - start
        rows, label = (ops.narrow(x, 0, start, length) for x in (hidden, labels))
        # A tensor of its own, so that all chunks share one kernel. The last chunk is added up by now.
        label = ops.after(label, by_weight) if by_weight and wanted[1] else ops.after(label)
        counts = ops.ne(label, ignored)
        logits = ops.widen(_product(rows, weight, bias))
        label = ops.where(counts, label, 0)
        # It is read ahead, so that the gradient can be stored over the logits.
        picked = ops.after(composites.pick(logits, 1, label))
        peak, _, weights = composites.exponentials(logits, 1)
        total = ops.sum(weights, [1], keepdim=True)
        losses.append(ops.after(ops.where(counts, prims.log(total) - (picked - peak), 0)))
        share = ops.where(counts, 1.0 / count, 0)
        hit = ops.eq(ops.positions(logits.shape, 1, logits.device), label)
        gradient = ops.convert(weights * (share / total) - ops.where(hit, share, 0), hidden.dtype)
        by_hidden.append(_product(gradient, ops.transpose(weight)))
        if hidden.dtype == wide:
            by_weight = _product(ops.transpose(gradient), rows, by_weight)
        else:
            part = ops.widen(_product(ops.transpose(gradient), rows))
            by_weight = part if by_weight is None else by_weight + part
        column_sums = ops.sum(ops.widen(gradient), [0])
        by_bias = column_sums if by_bias is None else by_bias + column_sums
    assert by_weight is not None
    by_weight = ops.convert(by_weight, weight.dtype)
    loss = ops.convert(ops.sum(prims.cat(tuple(losses), 0), [0, 1]) / count, match.dtype)
    triples = zip(
        (hidden, weight, bias), (prims.cat(tuple(by_hidden), 0), ops.transpose(by_weight), by_bias), wanted
    )
    pairs = [(operand, gradient) for operand, gradient, flag in triples if flag]
    if not pairs:
        return loss
    operands, gradients = zip(*pairs)
    held = ops.after(*map(prims.stop_gradient, (loss, *gradients)))
    return prims.custom_gradient((held,), operands, gradients, _scaling(loss, gradients))[0]


def _scaling(loss: Value, gradients: Sequence[Any]) -> Trace:
    """The backward: `(cotangent, loss, *gradients) -> cotangent * gradients`."""
    inputs = tuple(Value(value.type) for value in (loss, loss, *gradients))
    with Builder() as target:
        scaled = [ops.widen(x) * ops.convert(inputs[0], ops.compute_dtype(x.dtype)) for x in inputs[2:]]
    return Trace("scale", inputs, tuple(target.ops), tuple(scaled))
