"""Dead code elimination, common subexpression elimination, and the driver of the rewrite rules."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from tracefuse.tracer import ops, prims
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.record.collectives import is_collective
from tracefuse.tracer.trace import Builder, Kind, Op, Trace, Value, flatten, leaves, substituted

from .rewrites import REWRITES

# Torch takes the views of a longer chain, which copies nothing; lowering them would recurse without bound.
_LONGEST_VIEW_CHAIN = 24


def has_effect(op: Op) -> bool:
    """Whether `op` draws random numbers, communicates, or runs only to raise."""
    return any(leaf.symbol.random or not leaf.outputs or is_collective(leaf) for leaf in flatten([op]))


def needed_ops(ops: Iterable[Op], outputs: Any, keep_effects: bool = True) -> list[Op]:
    needed = set(leaves(outputs, Value))
    kept = []
    for op in reversed(list(ops)):
        if not needed.isdisjoint(op.outputs) or (keep_effects and has_effect(op)):
            kept.append(op)
            needed.update(op.inputs)
    return kept[::-1]


def dce(trace: Trace, keep_effects: bool = True) -> Trace:
    """Drop the ops that no output depends on."""
    return trace.after("dce", needed_ops(trace.ops, trace.outputs, keep_effects))


def _identity(item: Any) -> Hashable:
    if isinstance(item, tuple | list):
        return tuple(map(_identity, item))
    if isinstance(item, slice):
        return slice, item.start, item.stop, item.step
    return (
        id(item)
        if isinstance(item, Tensor)
        else repr(item)
        if isinstance(item, bool | float | complex)
        else item
    )


def cse(trace: Trace) -> Trace:
    """Compute equal ops once."""
    return _rewrite(trace, "cse", {})


def simplify(trace: Trace) -> Trace:
    """DCE, CSE and the rewrite rules. It drops the gradient markers, so it comes after the VJP."""
    return _rewrite(trace, "simplify", REWRITES)


def _rewrite(trace: Trace, stage: str, rules: dict[Any, list[Any]]) -> Trace:
    values: dict[Value, Value] = {}
    seen: dict[Hashable, Op] = {}
    views: dict[Value, int] = {}  # how many lead up to each

    def visit(op: Op) -> None:
        op = op.reading(values)
        builder.line = op.line
        for rule in rules.get(op.symbol, ()):
            with builder.nested() as added:
                result = _laid_out_alike(rule(*op.args), op.outputs)
            if result is not None:
                for new in added:
                    for output in new.outputs:
                        del builder.producers[output]
                for new in added:
                    visit(new)
                values.update(zip(op.outputs, substituted(result, values)))
                return
        key = op.symbol, _identity((op.args, *op.kwargs.items()))
        earlier = (
            op if has_effect(op) or op.symbol.name.startswith("torch.ops.") else seen.setdefault(key, op)
        )
        if earlier is op:
            builder.append(op)
            if op.symbol.kind is Kind.VIEW and isinstance(op.result, Value):
                depth = views.get(op.inputs[0], 0) + 1 if op.symbol is not prims.conform else 0
                views[op.result] = depth
                if depth > _LONGEST_VIEW_CHAIN:
                    view = op.result
                    values[view] = prims.conform(view, view.shape, view.type.strides, view.dtype)
        else:
            values.update(zip(op.outputs, substituted(earlier.outputs, values)))

    with Builder() as builder:
        for op in needed_ops(trace.ops, trace.outputs):
            visit(op)
    outputs = substituted(trace.outputs, values)
    return trace.after(stage, needed_ops(builder.ops, outputs), outputs=outputs)


def _laid_out_alike(result: Any, originals: tuple[Value, ...]) -> list[Value] | None:
    """Later views count on the strides of the values that are being replaced."""
    if result is None:
        return None
    pairs = list(zip(leaves(result, Value), originals, strict=True))
    if not all(
        old.type.is_dense or same_layout(old.shape, new.type.strides, old.type.strides) for new, old in pairs
    ):
        return None
    return [ops.with_strides(new, old.type.strides) for new, old in pairs]
