"""Schedules a call's effects: the writes to its inputs, and the views that the caller gets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.rewrite import needed_ops
from tracefuse.tracer.trace import substituted


def split_effects(capture: Capture) -> tuple[dict[int, Callable[..., Any]], Callable[..., Any] | None]:
    """The effects that come between the nodes of a call, and all others, if there are any.

    An early one makes the tensor that later nodes take in place of an output, and is found under that
    output's slot. Both kinds are functions of `(*inputs, *outputs, *scalars)`.
    """
    effects, count, early = capture.effects, len(capture.trace.inputs), {}
    for position, made in capture.intermediates.items():
        received = effects.inputs[count + position]
        if position < len(capture.mutated):
            ops = [op for op in effects.ops if received in op.inputs]
            rest = replace(effects, ops=tuple(op for op in effects.ops if op not in ops))
        else:
            ops, given = needed_ops(effects.ops, [made], keep_effects=False), {made: received}
            others = tuple(op.reading(given) for op in effects.ops if made not in op.outputs)
            rest = replace(effects, ops=others, outputs=substituted(effects.outputs, given))
        early[count + position] = replace(effects, ops=tuple(ops), outputs=(made,)).python_callable()
        effects = rest
    is_idle = not effects.ops and effects.outputs == effects.inputs[count:]
    return early, None if is_idle else effects.python_callable()
