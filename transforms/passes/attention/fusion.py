"""Replaces attention that was written out in products and a softmax by one op."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tracefuse.tracer import composites, prims
from tracefuse.tracer.analysis import descendants, producers, selected, use_counts
from tracefuse.tracer.rewrite import needed_ops, rewrite
from tracefuse.tracer.trace import Op, Trace, Value, builder, flatten, leaves
from tracefuse.tracer.traits import is_matmul
from tracefuse.transforms.autodiff.vjp import is_differentiated_whole

from .factors import arranged
from .library import as_library_call
from .matching import Matcher
from .operators import ATTENTIONS, attend
from .scores import ScoreBuilder
from .softmaxes import Softmaxes


def fuse_attention(trace: Trace, requires_grad: Sequence[bool], is_claimed: Callable[[Op], bool]) -> Trace:
    """`is_claimed` says whether an executor has a kernel for an `attention`."""
    parts = _parts(trace)
    if not any(op.symbol in (composites.softmax, prims.exp) for op in parts) or not any(
        map(is_matmul, parts)
    ):
        return trace
    asked = [x for op in parts if op.symbol is prims.pull_back for x in op.args[1]]
    visible = {*leaves(trace.outputs, Value), *asked}
    softmaxes = Softmaxes(producers(parts), visible)
    matcher = Matcher(needed_ops(map(softmaxes.simplified, parts), trace.outputs), visible)
    matches = {match.end.outputs: match for match in matcher.matches()}
    if not matches:
        return trace
    active = descendants(parts, [*selected(trace.inputs, requires_grad), *asked], keep=lambda op: True)

    def rule(op: Op) -> Any:
        match = None if op.children else matches.get(op.outputs)
        if match is None or not active.isdisjoint(match.factors):
            return None
        score, operands = ScoreBuilder(match, matcher.producer, active, visible).build()
        if not score.passes_gradients:
            return None
        tensors = (*match.arguments(), *operands)
        if op.result.device.type == "cuda":
            # Torch's kernels have no second derivative, which the products have.
            result = None if op.result in active else as_library_call(tensors, score)
        else:
            result = attend(tensors, score, match.order)
            result = result if is_claimed(builder().ops[-1]) else None
        return result and arranged(result, match.results, match.labels[op.result])

    # What was dead before may still have to raise, so only what dies here is dropped.
    used = use_counts(trace.ops, trace.outputs)
    unread = [y for op in trace.ops if not any(map(used.get, op.outputs)) for y in op.outputs]
    extended = replace(trace, outputs=(*trace.outputs, *unread))
    fused = rewrite(extended, "fuse attention", rule, descend=True, prune=True)
    return trace if fused is extended else replace(fused, outputs=fused.outputs[: len(trace.outputs)])


def _parts(trace: Trace) -> list[Op]:
    return list(flatten(trace.ops, keep=lambda op: is_differentiated_whole(op) or op.symbol in ATTENTIONS))
