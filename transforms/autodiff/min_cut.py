"""Splits a joint trace into forward and backward. A minimum cut chooses what to save and to recompute."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx
import torch

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import dependents, producers, viewed
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import span
from tracefuse.tracer.ops import FLOAT8
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.record.saved import Saver
from tracefuse.tracer.rewrite import needed_ops
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Kind, Op, Trace, Value, flatten, leaves
from tracefuse.tracer.traits import has_effect

_RECOMPUTABLE = (Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVEMENT)
_TENSOR_OVERHEAD = 1024  # bytes that one more saved tensor is counted as, so that ties go to fewer
# An input that eager would not save is saved all the same only from this size, where a copy would hurt.
_WORTH_BORROWING = 2**20


@dataclass(frozen=True)
class Signature:
    """What autograd would know about a trace's inputs and outputs in eager."""

    requires_grad: Sequence[bool]
    differentiable: Sequence[bool]
    saved_by_eager: Sequence[bool]  # for each input, then each output
    leaves: Sequence[int] = ()  # positions of inputs
    mutated: Sequence[int] = ()
    parameters: Sequence[int] = ()
    savers: Sequence[Saver] = ()
    views: Sequence[int] = ()  # outputs in whose place the caller gets a view of another, or of an input

    @staticmethod
    def of(capture: Capture) -> "Signature":
        inputs = list(enumerate(capture.inputs[: len(capture.requires_grad)]))
        saved = {position for saver in capture.savers for position in saver.tensors}
        return Signature(
            capture.requires_grad,
            capture.differentiable,
            [position in saved for position in range(len(inputs) + len(capture.differentiable))],
            [position for position, item in inputs if item.is_leaf and capture.requires_grad[position]],
            capture.mutated,
            [position for position, item in inputs if isinstance(item.fake, torch.nn.Parameter)],
            capture.savers,
            [position for position in capture.intermediates if position >= len(capture.mutated)],
        )


def split(
    joint: Trace, inputs: int, outputs: int, is_fused: Callable[[Op], bool], weights: Mapping[Value, float]
) -> tuple[Trace, Trace]:
    """Forward, `inputs -> (*outputs, *saved)`, and backward, `(*saved, *cotangents) -> gradients`.

    `inputs` and `outputs` count the forward's share of the joint trace's. Saving a value costs its
    bytes once if it is in memory anyway, and twice if it must be written first; `weights` overrides
    that factor for the values whose owner the caller knows.
    """
    results, gradients = joint.outputs[:outputs], joint.outputs[outputs:]
    later = dependents(joint.ops, joint.inputs[inputs:])
    forward = needed_ops([op for op in joint.ops if later.isdisjoint(op.inputs)], results)
    producer, in_forward = producers(forward), set(forward)
    backward = needed_ops([op for op in joint.ops if op not in in_forward], gradients)
    available = {*joint.inputs[:inputs], *producer}
    wanted = [
        v for v in (*(v for op in backward for v in op.inputs), *leaves(gradients, Value)) if v in available
    ]

    # What torch's kernels read must be in memory, so recomputing it would save nothing.
    everywhere = producers(joint.ops)
    fixed = {viewed(v, everywhere) for v in _read_by_torch(backward, is_fused)}
    stored = {viewed(v, producer) for v in (*_read_by_torch(forward, is_fused), *leaves(results, Value))}
    dropped, checkpoints = _checkpointed(forward, results)
    dropped |= _dequantized(forward, joint.inputs[:inputs])
    fixed |= banned_from_recomputation(forward, is_fused) | checkpoints
    stored |= fixed

    def recipe(value: Value) -> Op | None:
        op = producer.get(value)
        cheap = op is not None and _is_inlined(op, is_fused) and value not in fixed
        return op if cheap or value in dropped else None

    def cost(value: Value) -> int | None:
        op = producer.get(value)
        if value in dropped or (op is not None and op.symbol.kind is Kind.VIEW):
            return None
        in_memory = op is None or value in stored or not is_fused(op)
        return int(value.type.nbytes * weights.get(value, 1 if in_memory else 2)) + _TENSOR_OVERHEAD

    cut = _minimum_cut(wanted, recipe, cost)
    ordered, saved = in_order_of_need(backward, gradients, producer, available, cut)
    return (
        joint.after("split", forward, inputs=joint.inputs[:inputs], outputs=(*results, *saved)),
        joint.after(
            "split",
            ordered,
            name=f"{joint.name}_backward",
            inputs=(*saved, *joint.inputs[inputs:]),
            outputs=gradients,
        ),
    )


def saving_policy(
    trace: Trace, joint: Trace, signature: Signature, may_borrow: bool
) -> tuple[dict[Value, float], dict[Value, bool]]:
    """The weights for the cut, and whether backward may keep each input and output without a copy.

    The caller may write to a tensor that eager would not have saved, and backward must still work. So a
    kernel copies it, or if it is large, it is borrowed: kept as a snapshot that is copied on a write.
    """
    producer = producers(joint.ops)
    weights: dict[Value, float] = {}
    shareable: dict[Value, bool] = {}
    count = len(trace.inputs)
    for value, eager in zip(joint.outputs[: len(trace.outputs)], signature.saved_by_eager[count:]):
        base = viewed(value, producer)
        shareable[base] = eager and shareable.get(base, True)
        weights[base] = 1 if shareable[base] else 2
    # A wider copy of an input costs real memory; a clone says that the caller means to change it.
    widened = {viewed(op.inputs[0], producer) for op in joint.ops if _widens(op)}
    recorded = producers(flatten(trace.ops))
    operators = flatten(trace.ops, keep=lambda op: op.symbol.run is aten.clone.default)
    cloned = {
        viewed(op.inputs[0], recorded)
        for op in operators
        if op.symbol.run is aten.clone.default and not op.kwargs
    }
    for position, (value, eager) in enumerate(zip(joint.inputs[:count], signature.saved_by_eager)):
        large = may_borrow and value.type.nbytes >= _WORTH_BORROWING and value not in cloned
        alive = eager or (large and position in signature.leaves)  # the graph keeps a leaf anyway
        borrowed = (large and value in widened) or not _is_cheap_to_copy(value, may_borrow)
        shareable[value] = position not in signature.mutated and (alive or borrowed)
        # A snapshot of a parameter would keep FSDP from freeing it, so it is borrowed as a last resort.
        is_free = eager or (alive and position not in signature.parameters)
        weights[value] = 0.95 if shareable[value] and is_free else 2.01
    return weights, shareable


def _is_cheap_to_copy(x: Value, may_borrow: bool) -> bool:
    """Whether a copy with the same strides is possible and small: no self-overlap, few gaps."""
    length = hint(span(x.shape, x.type.strides))
    if x.type.is_dense or 0 in x.type.strides or length < hint(x.numel):
        return x.type.is_dense
    return not may_borrow or length * x.dtype.itemsize < _WORTH_BORROWING


def _widens(op: Op) -> bool:
    casts = op.symbol is prims.convert or op.symbol.run is aten._to_copy.default
    return casts and op.result.dtype.itemsize > op.inputs[0].dtype.itemsize


def _is_inlined(op: Op, is_fused: Callable[[Op], bool]) -> bool:
    return op.symbol.kind is Kind.VIEW or (op.symbol.kind in _RECOMPUTABLE and is_fused(op))


def _checkpointed(forward: list[Op], results: Any) -> tuple[set[Value], set[Value]]:
    """The values inside `torch.utils.checkpoint` calls, which are never saved, and those that leave one."""
    producer = producers(forward)
    call = {value: op.checkpoint for value, op in producer.items()}
    used = [(v, op.checkpoint) for op in forward for v in op.inputs]
    used += [(v, None) for v in leaves(results, Value)]
    leaving = {viewed(v, producer) for v, user in used if call.get(v) not in (None, user)}
    inside = {v for v, op in producer.items() if call[v] is not None and not has_effect(op)}
    return inside - leaving, leaving


def _dequantized(forward: list[Op], inputs: Iterable[Value]) -> set[Value]:
    """The values made cheaply from int8 or float8 inputs. Saving them would undo the quantisation."""
    cheap = set(inputs)
    found = {value for value in cheap if value.dtype in (torch.int8, *FLOAT8)}
    for op in forward if found else ():
        if cheap.issuperset(op.inputs) and all(x.symbol.kind in _RECOMPUTABLE for x in flatten([op])):
            cheap.update(op.outputs)
            found.update(() if found.isdisjoint(op.inputs) else op.outputs)
    return found.difference(inputs)


def _read_by_torch(ops: list[Op], is_fused: Callable[[Op], bool]) -> Iterable[Value]:
    return (v for op in ops if op.symbol.kind is not Kind.VIEW and not is_fused(op) for v in op.inputs)


def banned_from_recomputation(forward: list[Op], is_fused: Callable[[Op], bool]) -> set[Value]:
    """Values made from several tensors and used again after a library call, like a residual stream.

    The forward stores them anyway. Recomputing one would reach back through every earlier layer.
    """
    depth: dict[Value, int] = {}  # library calls on the longest path to the value
    sources: dict[Value, frozenset[Value]] = {}
    producer, found = producers(forward), set()
    for op in forward:
        level = max((depth.get(v, 0) for v in op.inputs), default=0)
        inlined = _is_inlined(op, is_fused)
        read: set[Value] = set()
        for value in (viewed(v, producer) for v in op.inputs):
            behind = sources.get(value, frozenset([value]))
            costly = sum(v.type.nbytes for v in behind) > 1.5 * value.type.nbytes or len(behind) > 16
            if costly and (depth.get(value, 0) < level or len(behind) > 16):
                found.add(value)
            read |= {value} if value in found else behind
        for output in op.outputs:
            depth[output] = level + (not inlined and not is_fused(op))
            if inlined:
                sources[output] = frozenset(read)
    return found


def _minimum_cut(
    wanted: list[Value], recipe: Callable[[Value], Op | None], cost: Callable[[Value], int | None]
) -> set[Value]:
    """The cheapest set of values from which all `wanted` ones can be recomputed."""
    flow: Any = networkx.DiGraph()
    pending = list(wanted)
    number: dict[Value, int] = {}
    while pending:
        value = pending.pop()
        if value not in number:
            number[value] = 2 * len(number)  # the edge from this node to the next stands for saving it
            pending += op.inputs if (op := recipe(value)) else ()
    values = {node: value for value, node in number.items()}
    for value, node in number.items():
        capacity = cost(value)
        flow.add_edge(node, node + 1, **({} if capacity is None else {"capacity": capacity}))
        if op := recipe(value):
            flow.add_edges_from((number[v] + 1, node) for v in op.inputs)
    sinks, cut = {number[value] + 1 for value in wanted}, set()
    for nodes in networkx.weakly_connected_components(flow):
        starts = [node for node in sorted(nodes) if node in values and recipe(values[node]) is None]
        if len(starts) == 1 and starts[0] + 1 in sinks:
            cut.add(values[starts[0]])
        elif starts:
            part = networkx.DiGraph()
            part.add_edges_from(flow.edges(sorted(nodes), data=True))
            part.add_edges_from(
                [*((-1, node) for node in starts), *((node, -2) for node in sorted(nodes & sinks))]
            )
            _, (near, far) = networkx.minimum_cut(part, -1, -2, flow_func=networkx.flow.boykov_kolmogorov)
            cut.update(values[node] for node in near if node in values and node + 1 in far)
    return cut


def in_order_of_need(
    backward: list[Op], gradients: Any, producer: Mapping[Value, Op], available: set[Value], cut: set[Value]
) -> tuple[list[Op], list[Value]]:
    """The backward ops, each recomputed one just before its first use, and the saved values they read."""
    ordered: list[Op] = []
    saved: list[Value] = []
    done: set[Value] = set()

    def provide(values: Iterable[Value]) -> None:
        stack = [value for value in values if value in available]
        while stack:
            value = stack[-1]
            missing = (
                [] if value in done or value in cut else [v for v in producer[value].inputs if v not in done]
            )
            if missing:
                stack += missing
            elif stack.pop() not in done:
                if value in cut:
                    saved.append(value)
                else:
                    ordered.append(producer[value])
                done.update([value] if value in cut else producer[value].outputs)

    for op in backward:
        provide(op.inputs)
        ordered.append(op)
    provide(leaves(gradients, Value))
    return ordered, saved
