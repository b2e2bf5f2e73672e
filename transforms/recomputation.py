"""Keeps less for backward, and computes the rest again there."""

import bisect
import heapq
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping

from tracefuse.tracer.analysis import producers
from tracefuse.tracer.errors import TracefuseWarning
from tracefuse.tracer.expr import Expr, Size, hint
from tracefuse.tracer.rewrite import needed_ops
from tracefuse.tracer.trace import Kind, Op, Trace, Value
from tracefuse.tracer.traits import contraction_length, has_effect

from .autodiff.min_cut import banned_from_recomputation, in_order_of_need
from .interface import Transform

_PRODUCTS_PER_ELEMENT = 16  # multiplications that take as long as one element of elementwise work
_NEGLIGIBLE = 8  # bytes, such as a loss


class recompute(Transform):
    """Keep at most `budget` for backward: an int of bytes, or a float share of what would be kept otherwise.

    Inputs and parameters do not count, as they exist anyway.

    The values that take the least work for each byte are dropped first, and those that stay are spread over
    the layers, so backward holds one stretch of the forward at a time. A budget near 0 makes that stretch the
    whole forward, and the peak rises again.

    A budget in bytes needs one graph, and holds at every size: a call that would pass it compiles again.
    Random numbers are kept and never drawn twice, with a warning if that passes the budget. The graph breaks
    at a `backward()` inside the function, and `grad` is left to `torch.func`.
    """

    def __init__(self, budget: int | float = 0.5) -> None:
        if type(budget) not in (int, float) or not 0 <= budget <= (1 if type(budget) is float else math.inf):
            raise ValueError(f"budget must be an int of bytes, or a float from 0 to 1, not {budget!r}")
        self.budget = budget
        self.fullgraph = type(budget) is int and budget > 0  # pieces could each keep that much

    def split(self, forward: Trace, backward: Trace) -> tuple[Trace, Trace]:
        producer = producers(forward.ops)
        available, in_forward = {*forward.inputs, *producer}, set(forward.ops)
        saved = [value for value in backward.inputs if value in available]
        own = [op for op in backward.ops if op not in in_forward]

        def size(values: Iterable[Value]) -> Size:
            counted = (x for x in values if x in producer and x.type.nbytes > _NEGLIGIBLE)
            return sum(x.numel * x.dtype.itemsize for x in counted)

        usual = size(saved)
        limit = int(self.budget * hint(usual) if type(self.budget) is float else self.budget)
        # A comparison of sizes that vary is guarded, so a call that would pass the budget compiles again.
        is_guarded = isinstance(usual, Expr) and type(self.budget) is int
        if hint(usual) <= limit and (not is_guarded or usual <= limit):
            return forward, backward
        # A residual stream is the best place to start again from, whether or not backward reads it.
        anchors = banned_from_recomputation(list(forward.ops), lambda op: op.symbol.kind is not Kind.OPAQUE)
        candidates = {producer[value] for value in (*saved, *anchors) if value in producer}
        candidates.update(filter(has_effect, forward.ops))
        order = list(_evictions([op for op in forward.ops if op.outputs], candidates, producer))

        def plan(evicted: int) -> tuple[list[Op], list[Value]]:
            kept = {value for op in candidates.difference(order[:evicted]) for value in op.outputs}
            return in_order_of_need(own, backward.outputs, producer, available, kept.union(forward.inputs))

        target = limit / 2 if is_guarded else limit  # room to grow
        ops, kept = plan(
            bisect.bisect(range(len(order)), False, key=lambda n: hint(size(plan(n)[1])) <= target)
        )
        if hint(size(kept)) > limit or (is_guarded and size(kept) > limit):
            message = f"recompute keeps {hint(size(kept))} bytes, past its budget of {limit}"
            warnings.warn(f"tracefuse: {message}: random draws and collectives run once", TracefuseWarning, 2)
        outputs = (*forward.outputs[: len(forward.outputs) - len(saved)], *kept)
        return (
            forward.after("recompute", needed_ops(forward.ops, outputs), outputs=outputs),
            backward.after("recompute", ops, inputs=(*kept, *backward.inputs[len(saved) :])),
        )


def _work(op: Op) -> float:
    if op.symbol.kind is Kind.VIEW:
        return 0
    return hint(op.outputs[0].numel) * (1 + hint(contraction_length(op)) / _PRODUCTS_PER_ELEMENT)


def _evictions(ops: list[Op], candidates: set[Op], producer: Mapping[Value, Op]) -> Iterator[Op]:
    """The candidates in the order in which to stop saving them: the least work for each byte first.

    The work includes the evicted neighbours, which are computed again together. So what stays is spread
    evenly, and backward holds one short stretch of the forward at a time.
    """
    above: dict[Op, set[Op]] = {}  # the nearest candidates that an op follows from
    work: dict[Op, float] = {}  # to get from those to it
    below: dict[Op, set[Op]] = {op: set() for op in candidates}
    for op in ops:
        makers = [producer[value] for value in op.inputs if value in producer]
        above[op] = set().union(*({maker} if maker in candidates else above[maker] for maker in makers))
        work[op] = _work(op) + max((work[maker] for maker in makers if maker not in candidates), default=0)
        for earlier in above[op] if op in candidates else ():
            below[earlier].add(op)
    evicted: set[Op] = set()

    def price(op: Op) -> float:
        joined = {op}
        for neighbours in (above, below):
            pending = [op]
            while pending:
                found = (neighbours[pending.pop()] & evicted) - joined
                joined |= found
                pending += found
        return math.fsum(map(work.__getitem__, joined)) / max(1, sum(x.type.nbytes for x in op.outputs))

    heap = [(price(op), at) for at, op in enumerate(ops) if op in candidates and not has_effect(op)]
    heapq.heapify(heap)
    while heap:
        stated, at = heapq.heappop(heap)
        if (now := price(ops[at])) > 1.1 * stated:
            heapq.heappush(heap, (now, at))
        else:
            evicted.add(ops[at])
            yield ops[at]
