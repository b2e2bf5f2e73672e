"""Finds the values that are the same in every row of a kernel, and worth computing once into a table."""

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, count, ordered
from tracefuse.executors.fusion.realize import COSTLY
from tracefuse.executors.fusion.writer import is_small
from tracefuse.tracer.expr import hint

_SLOW = COSTLY | {"div", "sqrt", "rsqrt"}
_FEWEST_ROWS = 4
_MOST_FLOATS = 16384  # in all of a kernel's tables, which lie on the stack


def worth_a_table(kernel: Kernel, axis: Axis) -> list[Node]:
    """The last nodes that vary with `axis` alone, where something slow leads up to them."""
    rows = hint(count(other for other in kernel.axes if other is not axis))
    if not isinstance(axis.extent, int) or rows < _FEWEST_ROWS or kernel.limit:
        return []
    used = [*kernel.roots, *(x for node in kernel.nodes if node.axes != {axis} for x in node.operands)]
    found = [node for node in dict.fromkeys(used) if node.axes == {axis} and _is_slow(node, axis)]
    return found[: _MOST_FLOATS // axis.extent]


def _is_slow(node: Node, axis: Axis) -> bool:
    behind = ordered([node])
    if node.op == "clamp":  # an index with its check, as in resizing an image
        return is_small(node.index) and not any(n.is_fold or n.op == "accumulator" for n in behind)
    if node.dtype != torch.float32 or any(n.is_fold or n.op in ("check", "accumulator") for n in behind):
        return False
    return any(n.op in _SLOW and axis in n.axes for n in behind)
