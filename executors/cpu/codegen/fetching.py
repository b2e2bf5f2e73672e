"""Brings operands near before the innermost loop needs them: by prefetches, and as transposed panels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, count, gathers
from tracefuse.executors.fusion.writer import C_TYPES, Texts
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Size, hint
from tracefuse.tracer.trace import Value

from .lanes import step_along
from .strips import STRIP, StripWriter

_LEAST_SIDE = 8  # of an operand that is worth transposing
_LINES = 16  # columns of a panel that are filled at a time
_BEYOND_CACHE, _SHORT_RUN = 1 << 20, 1024  # bytes
_STREAMED = 4 << 20  # bytes of an operand whose rows are prefetched
_LONGEST_PREFETCH = 1 << 18  # elements of a row


def transposed(kernel: Kernel, among: Sequence[Axis]) -> tuple[Axis, list[Node]] | None:
    """One of these axes along which some operands are contiguous, alone or in pairs, and their loads."""
    fast = kernel.inner[-1]
    if hint(fast.extent) < _LEAST_SIDE or kernel.is_scatter:
        return None
    loads = [n for n in kernel.nodes if n.op == "load" and n.dtype != torch.bool and not n.awaits]
    loads = [n for n in loads if step_along(n.index, fast) not in (0, 1)]
    places = {(n.attr, n.index) for n in loads}
    paired = {n for n in loads if not places.isdisjoint((n.attr, n.index + side) for side in (-1, 1))}
    for axis in reversed(among):
        found = [n for n in loads if step_along(n.index, axis) in ((1, 2) if n in paired else (1,))]
        if found and hint(axis.extent) >= _LEAST_SIDE:
            return axis, found[:8]
    return None


class FetchingWriter(StripWriter):
    @contextmanager
    def in_panels(
        self, loads: list[Node], crossing: Axis, size: tuple[int, int], first: str, end: str, last_row: str
    ) -> Iterator[Texts]:
        """Read each operand along its own lines into a panel, whose rows begin at `top` and go from `first`
        to `end`. Then loop over those rows, and yield the places of the operands."""
        axis, (height, width), places = self.kernel.inner[-1], size, {}
        fast, slow = self.names[axis], self.names[crossing]
        down = f"for (i64 {slow} = top; {slow} < bottom; ++{slow})"
        self.line(f"const i64 bottom = tf::minimum<i64>(top + {height}, {last_row});")
        for node in loads:
            panel, type = self.fresh("panel"), C_TYPES[node.dtype]
            # The padding keeps the rows of a panel from competing for one set of the cache.
            self.line(f"alignas(64) {type} {panel}[{height}][{(-(-width // _LINES) | 1) * _LINES}];")
            with self.block(f"for (i64 left = {first}; left < {end}; left += {_LINES})"):
                self.line(f"alignas(64) {type} lines[{_LINES}][{height}];")
                self.line(f"const i64 right = tf::minimum<i64>(left + {_LINES}, {end});")
                with self.block(f"for (i64 {fast} = left; {fast} < right; ++{fast})"):
                    if node.attr.type.nbytes >= _STREAMED and not gathers(node.index):
                        ahead = {axis: axis.expr + _LINES, crossing: 0}
                        self.line(self._prefetch(node.attr, node.index, ahead, height, "top"))
                    self.line(f"#pragma omp simd{self.checks}")
                    with self.block(down):
                        self.line(f"lines[{fast} - left][{slow} - top] = {self.value(node)};")
                self.line(f"tf::transpose(lines, bottom - top, {panel}, left - {first});")
            places[node] = f"{panel}[{slow} - top][{fast} - {first}]"
        with self.block(down):
            yield places

    def _prefetch(
        self, buffer: Value, index: Size, at: dict[Axis, Size], length: int, skip: str = "0"
    ) -> str:
        """A request for `length` elements, which begin `skip` after where `index` is at the point `at`."""
        start = f"{self.index(expr.substitute(index, at))} + {skip}"
        return f"tf::prefetch({self.names[buffer]} + ({start}), {length * buffer.dtype.itemsize});"

    def prefetches(self, ahead: dict[Axis, Size], parts: int = 1) -> list[str]:
        """For a strip, requests for one of `parts` of what large operands hold at the point `ahead`."""
        kernel, axis, lines = self.kernel, self.kernel.inner[-1], {}
        for buffer, index in (access for access in kernel.accesses if access[0].type.nbytes >= _STREAMED):
            step = step_along(index, axis)
            moves = step in (1, 2) and all(step_along(index, a) for a in ahead)
            if moves and not gathers(index) and buffer not in self.uncached:
                skip = ("strip * 2" if step == 2 else "strip") + (f" / {parts}" if parts > 1 else "")
                length = -(-STRIP * hint(step or 0) // parts)
                lines[self.names[buffer]] = self._prefetch(buffer, index, ahead, length, skip)
        return list(lines.values())

    def next_row(self, part: int, parts: int) -> list[str]:
        """Each pass asks for a part of the next row, so that memory stays busy while this one is folded."""
        loops, (axis, *others) = (*self.kernel.outer, *self.kernel.serial), self.kernel.inner
        length = hint(axis.extent)
        if not loops or others or not STRIP <= length <= _LONGEST_PREFETCH:
            return []
        return self.prefetches({axis: part * length // parts, loops[-1]: loops[-1].expr + 1}, parts)

    def prefetch_short_runs(self, loops: list[Axis], axis: Axis) -> None:
        """Prefetch the next short run of each operand whose runs lie too far apart for the hardware."""
        asked = set()
        for node in self.kernel.nodes:
            if node.op != "load" or node.attr.type.nbytes < _BEYOND_CACHE or gathers(node.index):
                continue
            steps = expr.terms(node.index)
            run = hint(axis.extent) * steps.get((axis,), 0)
            size = run * node.attr.dtype.itemsize
            is_scattered = steps.get((axis,)) in (1, 2) and steps.get((loops[-1],), 0) > run
            if is_scattered and size <= _SHORT_RUN and node.attr not in asked:
                asked.add(node.attr)
                # Each run is followed by a neighbour in memory, but many runs later it has left the cache.
                onward = (
                    (a, 1)
                    for at, a in enumerate(loops)
                    if steps.get((a,)) == run and hint(count(loops[at + 1 :])) <= 64
                )
                loop, turns = next(onward, (loops[-1], 2 * _SHORT_RUN // size))
                self.line(self._prefetch(node.attr, node.index, {axis: 0, loop: loop.expr + turns}, run))
