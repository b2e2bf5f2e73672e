"""Common subexpression elimination, together with the algebraic rewrite rules."""

from collections.abc import Hashable
from typing import Any

from tracefuse.tracer import prims
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.rewrite import dce, rewrite
from tracefuse.tracer.trace import (
    Kind,
    Op,
    Trace,
    Value,
    builder,
    leaves,
    signature,
)
from tracefuse.tracer.traits import has_effect

from .rewrites import REWRITES

# Torch takes the views of a longer chain, which copies nothing; lowering them would recurse without bound.
_LONGEST_VIEW_CHAIN = 24


def simplify(trace: Trace) -> Trace:
    """DCE, CSE and the rewrite rules. It drops the gradient markers, so it comes after the VJP."""
    seen: dict[Hashable, Op] = {}
    views: dict[Value, int] = {}  # how many lead up to each

    def simpler(op: Op) -> Any:
        for rule in REWRITES.get(op.symbol, ()):
            result = rule(*op.args)
            if result is not None and all(map(_can_stand_for, leaves(result, Value), op.outputs)):
                return result
        if not has_effect(op) and not op.symbol.name.startswith("torch.ops."):
            earlier = seen.setdefault((op.symbol, signature((op.args, op.kwargs), by_type=False)), op)
            if earlier is not op:
                return earlier.outputs
        if op.symbol.kind is Kind.VIEW and op.symbol is not prims.conform and isinstance(op.result, Value):
            view = op.result
            views[view] = views.get(op.inputs[0], 0) + 1
            if views[view] > _LONGEST_VIEW_CHAIN:
                return prims.conform(builder().append(op), view.shape, view.type.strides, view.dtype)
        return None

    trace = rewrite(dce(trace), "simplify", simpler, repeat=True, prune=True)
    return trace.after("simplify", trace.ops)


def _can_stand_for(new: Value, old: Value) -> bool:
    """Whether `new` may replace `old`: the strides must agree, or be dense so that a copy gives them."""
    return old.type.is_dense or same_layout(old.shape, new.type.strides, old.type.strides)
