"""The driver of passes that replace ops one by one, and the clean-ups that such passes share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from . import prims
from .layout import same_layout
from .trace import Body, Builder, Op, Trace, Value, flatten, leaves, substituted
from .traits import has_effect


def rewrite(
    trace: Trace,
    stage: str,
    rule: Callable[[Op], Any],
    *,
    descend: bool = False,
    repeat: bool = False,
    prune: bool = False,
) -> Trace:
    """Offer each op to `rule`, which returns None to leave it, or adds ops and returns its new results.

    The added ops may include the op itself, and may read any earlier value of `trace`. They get the op's
    source line, and the results get the strides that later ops count on. If nothing changes, `trace` itself
    is returned.

    With `descend`, the children of an op that is left are offered too, and take its place if one changes.
    With `repeat`, the added ops are offered too. With `prune`, ops that are no longer needed are dropped.
    """
    values: dict[Value, Value] = {}

    def visit(op: Op) -> bool:
        op = op.reading(values)
        target.follow(op)
        with target.nested() as added:
            result = rule(op)
            if result is None:
                added.clear()
                changed = descend and sum(map(visit, op.children)) > 0
            else:
                results = [_laid_out(*pair) for pair in zip(leaves(result, Value), op.outputs, strict=True)]
        if result is None:
            for kept in added if changed else [op]:
                target.append(kept)
            return changed
        for new in added:
            if repeat and new is not op:
                for value in new.outputs:
                    del target.producers[value]
                visit(new)
            else:
                target.ops.append(new.reading(values))
        values.update((old, values.get(new, new)) for old, new in zip(op.outputs, results) if new is not old)
        return True

    with Builder() as target:
        if not sum(map(visit, trace.ops)):
            return trace
    outputs = substituted(trace.outputs, values)
    kept = inline_escaping(target.ops, outputs) if descend else target.ops
    return trace.after(stage, needed_ops(kept, outputs) if prune else kept, outputs=outputs)


def in_bodies(trace: Trace, stage: str, change: Callable[[Body], Trace]) -> Trace:
    """Apply a pass to the bodies of the ops of `trace`. If none changes, `trace` itself is returned."""

    def changed(op: Op) -> Op:
        args = tuple(change(arg) if type(arg) is Body else arg for arg in op.args)
        return op if all(new is old for new, old in zip(args, op.args)) else replace(op, args=args)

    ops = tuple(changed(op) if op.bodies else op for op in trace.ops)
    return trace if ops == trace.ops else trace.after(stage, ops)


def everywhere(change: Callable[[Trace], Trace], trace: Trace) -> Trace:
    """Apply a pass to each body in `trace`, the innermost first, and then to `trace`."""
    return change(in_bodies(trace, trace.stage, lambda body: everywhere(change, body)))


def _laid_out(new: Value, old: Value) -> Value:
    if same_layout(old.shape, new.type.strides, old.type.strides):
        return new
    if old.type.is_dense:
        return prims.copy(new, old.type.strides)
    return prims.conform(new, old.shape, old.type.strides, old.dtype)


def inline_escaping(ops: Iterable[Op], outputs: Any) -> list[Op]:
    """Replace by its children each op whose children define a value that is used outside of it."""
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
