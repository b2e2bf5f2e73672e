"""Cuts the innermost loop into strips, between which comes the work that no vector loop can hold."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import TypeVar

import torch

from tracefuse.executors.fusion import loops
from tracefuse.executors.fusion.loops import Axis, Kernel, Node, Rewriter, Store, axes_of, gathers, ordered
from tracefuse.executors.fusion.writer import C_TYPES, Assignment, Texts, assignments, roots_of, stored_type
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Size, hint
from tracefuse.tracer.trace import Value

from .lanes import WORTH_UNROLLING, step_along
from .simd import SimdWriter

_Access = TypeVar("_Access", Node, Store)
STRIP = 64  # elements, as in prelude.h
_UNCACHED = 64 << 20  # bytes of results, which would leave the cache before anything reads them
_LINE = 64  # bytes
_SHORTEST_RUN = 16  # of float16s that are converted together
_LIBRARY_CALLS = {
    torch.float32: ("lgamma", "nextafter"),
    torch.float64: ("lgamma", "nextafter", "erfc", "pow"),
}
_QUICK = ("sin", "cos", "tan", "fmod", "remainder", "floor_div")  # those of quick.h
_WITH_SLOW_PATH = {
    torch.float32: _QUICK,
    torch.float64: (*_QUICK, "sinh", "cosh", "asinh", "acosh", "atan2", "hypot"),
}


class StripWriter(SimdWriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.uncached = _best_uncached(self.kernel)

    def simd(
        self,
        first: str,
        end: str,
        stores: Sequence[Store],
        others: Sequence[Assignment] = (),
        kept: Texts | None = None,
        hints: Sequence[str] = (),
    ) -> None:
        """Make `stores` and `others` from `first` to `end`. The `kept` nodes are at hand as these texts.

        The loop is cut where a pad or cat changes source, so that the pieces have no masks. The lines
        in `hints` are run once for each strip, which begins at the position `strip`.
        """
        axis, kept = self.vector, kept or {}
        self.hoist(roots_of(stores, others), [axis] if axis else [], kept)
        if axis is None:
            self.names.update(kept)
            self.body(stores, others)
            return
        pending = ordered(roots_of(stores, others), {*self.names, *kept})
        edges = {node: edge for node in pending if (edge := _edge(node, axis)) is not None}
        cuts = sorted(dict.fromkeys(position for position, _ in edges.values()), key=hint)
        if len(cuts) > 8 or not all(expr.is_nonnegative(high - low) for low, high in pairwise(cuts)):
            edges, cuts = {}, []
        for passed, (low, high) in enumerate(pairwise([None, *map(self.index, cuts), None])):
            holding = {n: (at in cuts[:passed]) == rising for n, (at, rising) in edges.items()}
            settled = {n: loops.TRUE if holds else loops.FALSE for n, holds in holding.items()}
            rewriter = Rewriter({}, {n: n for n in (*self.names, *kept) if isinstance(n, Node)} | settled)
            part = [rewriter.store(store) for store in stores] if cuts else stores
            rest = [(make, rewriter.node(node)) for make, node in others] if cuts else others
            start = first if low is None else f"tf::maximum<i64>({first}, {low})"
            stop = end if high is None else f"tf::minimum<i64>({end}, {high})"
            if cuts:
                self.hoist(roots_of(part, rest), [axis], kept)
            self._in_strips(axis, start, stop, part, rest, dict(kept), hints)

    def _in_strips(
        self,
        axis: Axis,
        first: str,
        end: str,
        stores: Sequence[Store],
        others: Sequence[Assignment],
        kept: Texts,
        hints: Sequence[str],
    ) -> None:
        pending = ordered(roots_of(stores, others), {*self.names, *kept})
        read = {*(operand for node in pending for operand in node.operands), *(node for _, node in others)}
        is_long = hint(axis.extent) >= STRIP and hint(loops.count(self.kernel.axes)) >= WORTH_UNROLLING
        apart = [n for n in pending if _is_apart(n) or (is_long and n in read and _rounds_to_float16(n))]
        reads = _float16_runs(axis, {(n.attr, n.index): n for n in pending if n.op == "load" and not n.args})
        runs = _float16_runs(axis, {(s.buffer, s.offset): s for s in stores if not s.combine})
        runs += _whole_lines(axis, [store for store in stores if store.buffer in self.uncached])
        if not (apart or hints or reads or runs):
            self.loop(axis, first, end, stores, others, kept)
            return
        with self.block(f"for (i64 strip = {first}; strip < {end}; strip += {STRIP})"):
            self.line(f"const i64 next = tf::minimum<i64>(strip + {STRIP}, {end});")
            for line in hints:
                self.line(line)
            for loads in reads:
                kept |= self._widened(axis, loads)
            for node in apart:
                kept |= self._before(axis, node, kept)
            staged: dict[Store, str] = {}
            writes = [self._after(axis, run, staged) for run in runs]
            self.loop(axis, "strip", "next", stores, others, kept, staged)
            for line in writes:
                self.line(line)

    def _widened(self, axis: Axis, loads: list[Node]) -> Texts:
        """Read a strip of interleaved float16 loads into an array. Returns their places."""
        array, start = self._array("f32", len(loads)), self._address(loads[0].attr, loads[0].index, axis)
        self.line(f"tf::read_f16({array}, {start}, (next - strip) * {len(loads)});")
        return self._interleaved(axis, array, loads)

    def _interleaved(self, axis: Axis, array: str, run: list[_Access]) -> dict[_Access, str]:
        return {
            item: f"{array}[({self.names[axis]} - strip) * {len(run)} + {k}]" for k, item in enumerate(run)
        }

    def _before(self, axis: Axis, node: Node, kept: Texts) -> Texts:
        """Compute a strip of `node` into an array. Returns the places of what is then at hand."""
        at = f"[{self.names[axis]} - strip]"
        if node.op == "to_half":
            array = self._array("f32")
            self.loop(axis, "strip", "next", (), assignments({node.args[0]: array + at}), kept)
            self.line(f"tf::round_f16({array}, {array}, next - strip);")
            return {node: array + at}
        operands = [n for n in node.args if axis in n.axes and n not in kept and n.op != "load"]
        found = {n: self._array(C_TYPES[n.dtype]) + at for n in operands}
        if found:
            self.loop(axis, "strip", "next", (), assignments(found), kept)
        array = self._array(C_TYPES[node.dtype])
        with ExitStack() as stack:
            if node.op in _WITH_SLOW_PATH[node.dtype]:
                quick = loops.make(f"quick_{node.op}", node.dtype, node.args)
                self.loop(axis, "strip", "next", (), assignments({quick: array + at}), kept | found)
                stack.enter_context(self.block(f"if (tf::has_nan({array}, next - strip))"))
            self.loop(axis, "strip", "next", (), assignments({node: array + at}), kept | found)
        return found | {node: array + at}

    def _after(self, axis: Axis, run: list[Store], staged: dict[Store, str]) -> str:
        """Give interleaved stores places in an array. Returns the line that moves a strip of it to memory."""
        buffer, count = run[0].buffer, len(run)
        is_float16 = buffer.dtype == torch.float16
        array = self._array("f32" if is_float16 else stored_type(buffer.dtype), count)
        staged |= self._interleaved(axis, array, run)
        to = self._address(buffer, run[0].offset, axis)
        return f"tf::write_{'f16' if is_float16 else 'uncached'}({to}, {array}, (next - strip) * {count});"

    def _address(self, buffer: Value, index: Size, axis: Axis) -> str:
        """Of a strip's first element."""
        step = step_along(index, axis) or 0
        return f"&{self.names[buffer]}[{self.index(index - step * axis.expr)} + strip * {step}]"

    def _array(self, type: str, strips: int = 1) -> str:
        name = self.fresh("staged")
        self.line(f"alignas(64) {type} {name}[{STRIP * strips}];")
        return name


def _is_apart(node: Node) -> bool:
    """Whether `node` gets a loop of its own, so that the rest is still vectorised."""
    is_call = node.op in (*_LIBRARY_CALLS.get(node.dtype, ()), *_WITH_SLOW_PATH.get(node.dtype, ()))
    return is_call and not any(fold.op == "scan" for fold in node.awaits)


def _rounds_to_float16(node: Node) -> bool:
    """A strip of these takes two instructions for each vector, and a loop of ours twelve."""
    is_rounding = node.op == "to_half" and node.attr == torch.float16
    return is_rounding and not any(fold.op == "scan" for fold in node.awaits)


def _runs(axis: Axis, accesses: Mapping[tuple[Value, Size], _Access]) -> list[list[_Access]]:
    """Groups of accesses, given by buffer and index, that reach consecutive elements as `axis` goes on."""
    runs = []
    for buffer, index in accesses:
        step = step_along(index, axis)
        if isinstance(step, int) and 0 < step <= 4 and not gathers(index):
            keys = [(buffer, index + k) for k in range(step)]
            if all(key in accesses for key in keys):
                runs.append([accesses[key] for key in keys])
    return runs


def _float16_runs(axis: Axis, accesses: Mapping[tuple[Value, Size], _Access]) -> list[list[_Access]]:
    """The processor converts these in one instruction, which GCC does not use in a vector loop."""
    halves = {key: access for key, access in accesses.items() if key[0].dtype == torch.float16}
    return [run for run in _runs(axis, halves) if hint(axis.extent) * len(run) >= _SHORTEST_RUN]


def _whole_lines(axis: Axis, stores: Sequence[Store]) -> list[list[Store]]:
    """The runs of stores that begin at the start of a cache line."""

    def fills_lines(first: Store, step: int) -> bool:
        starts = expr.terms(first.offset - step * axis.expr).values()
        is_aligned = all(start * first.buffer.dtype.itemsize % _LINE == 0 for start in starts)
        return is_aligned and not (first.combine or first.reuses)

    at = {(store.buffer, store.offset): store for store in stores if store.buffer.dtype != torch.float16}
    return [run for run in _runs(axis, at) if fills_lines(run[0], len(run))]


def _best_uncached(kernel: Kernel) -> set[Value]:
    """The results that are written past the cache."""
    if not kernel.inner or kernel.is_scatter or platform.machine() != "x86_64":
        return set()
    runs = _whole_lines(kernel.inner[-1], kernel.stores_over(serial=True, inner=True))
    buffers = {run[0].buffer for run in runs}
    return buffers if sum(buffer.type.nbytes for buffer in buffers) >= _UNCACHED else set()


def _edge(node: Node, axis: Axis) -> tuple[Size, bool] | None:
    """For a condition on `axis` alone: where it changes, and whether it holds from there on."""
    if node.op == "holds":
        for rising, offset in ((True, axis.expr - node.index), (False, axis.expr + node.index + 1)):
            if not axes_of(offset) and not gathers(offset):
                return offset, rising
    return None
