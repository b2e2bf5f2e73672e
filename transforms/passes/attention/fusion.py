"""Replaces attention that was written out in products and a softmax by one op."""

from collections.abc import Callable, Sequence
from typing import Any

from tracefuse.tracer import composites, prims
from tracefuse.tracer.analysis import descendants, selected, use_counts
from tracefuse.tracer.rewrite import needed_ops, rewrite
from tracefuse.tracer.trace import Op, Trace, Value, builder, flatten, leaves
from tracefuse.transforms.autodiff.vjp import is_differentiated_whole

from .factors import arranged
from .matching import Matcher
from .operators import ATTENTIONS, attend
from .scores import ScoreBuilder


def _is_whole(op: Op) -> bool:
    return is_differentiated_whole(op) or op.symbol in ATTENTIONS


def fuse_attention(trace: Trace, requires_grad: Sequence[bool], is_claimed: Callable[[Op], bool]) -> Trace:
    """`is_claimed` says whether an executor has a kernel for an `attention`."""
    parts = list(flatten(trace.ops, keep=_is_whole))
    if not any(op.symbol is composites.softmax for op in parts):
        return trace
    asked = [x for op in parts if op.symbol is prims.pull_back for x in op.args[1]]
    visible = {*leaves(trace.outputs, Value), *asked}
    matcher = Matcher(needed_ops(parts, trace.outputs), visible)
    matches = {match.chain[-1].outputs: match for match in matcher.matches()}
    active = descendants(parts, [*selected(trace.inputs, requires_grad), *asked], keep=lambda op: True)

    def rule(op: Op) -> Any:
        match = None if op.children else matches.get(op.outputs)
        if match is None or not active.isdisjoint(match.factors):
            return None
        score, operands = ScoreBuilder(match, matcher.producer, active, visible).build()
        result = attend(*match.arguments(), operands, score)
        if not is_claimed(builder().ops[-1]):
            return None
        return arranged(result, match.results, match.labels[op.result])

    # What was dead before may still have to raise, so only what dies here is dropped.
    used = use_counts(trace.ops, trace.outputs)
    unread = [y for op in trace.ops if not any(map(used.get, op.outputs)) for y in op.outputs]
    extended = trace.after(trace.stage, trace.ops, outputs=(*trace.outputs, *unread))
    fused = rewrite(extended, "fuse attention", rule, descend=True, prune=True) if matches else extended
    count = len(trace.outputs)
    return trace if fused is extended else fused.after(fused.stage, fused.ops, outputs=fused.outputs[:count])
