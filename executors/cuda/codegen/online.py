"""Online softmax: a row's maximum and its sum of exponentials, in one pass."""

from dataclasses import replace

from tracefuse.executors.fusion.loops import Kernel, Node, Rewriter, make

# The fold of exp(x - max(x)), with 0 in place of an infinite maximum. It needs no pass to end before it.
SUM_EXP = "sum_exp"


def peak_of(total: Node) -> Node:
    return make("reduce", total.dtype, total.args, attr=replace(total.attr, combine="amax"))


def online(kernel: Kernel) -> Kernel | None:
    """Write sum(exp(x - c)) as sum_exp(x) * exp(max(x) - c), wherever c waits for max(x)."""
    for node in kernel.rows:
        term = node.args[0]
        if node.attr.combine != "sum" or term.op not in ("exp", "approx_exp") or term.args[0].op != "sub":
            continue
        x, shift = term.args[0].args
        total = make("reduce", node.dtype, (x,), attr=replace(node.attr, combine=SUM_EXP))
        if peak_of(total) in shift.awaits and shift.axes.isdisjoint(kernel.inner):
            scale = make("exp", node.dtype, (make("sub", node.dtype, (peak_of(total), shift)),))
            rewriter = Rewriter({}, {node: make("mul", node.dtype, (total, scale))})
            rewritten = replace(kernel, stores=rewriter.stores(kernel))
            return online(rewritten) or rewritten
    return None
