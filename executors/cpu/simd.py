"""The innermost loop of a C++ kernel, written so that the compiler vectorises it."""

import platform
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from ...tracer import expr
from ...tracer.expr import Size
from ...tracer.trace import Value
from ..fusion.loops import FALSE, TRUE, Axis, Kernel, Node, Rewriter, Store, axes_of, gathers, ordered, span
from ..fusion.writer import C_TYPES, Writer, combined, stored_type
from .lanes import for_vectors, is_small, step_along

STRIP = 64  # elements between two rounds of the work that no vector loop can hold
_UNCACHED = 64 << 20  # bytes of results, which would leave the cache before anything reads them
_LINE = 64  # bytes
_SHUFFLED_STEPS = (-1, 0, 1, 2, 3, 4, 8)
_PASS_NANS_ON = frozenset("const add sub mul div neg abs sqrt rsqrt where maximum minimum exp reduce".split())
_LIBRARY_CALLS = {
    torch.float32: frozenset("lgamma nextafter fmod remainder floor_div".split()),
    torch.float64: frozenset(
        """lgamma nextafter fmod remainder floor_div sin cos tan asin acos atan sinh cosh asinh acosh atanh
        erf erfc exp2 log2 log10 pow atan2 hypot""".split()
    ),
}

Assignment = tuple[Callable[[str], str], Node]  # makes a statement from the text of a value
Texts = dict[Node, str]


class SimdWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.slots = [*self.parameters(), ("i64", "threads")]
        self.kernel = kernel = for_vectors(kernel)
        self.names.update({axis: self.fresh("i") for axis in kernel.axes})
        self.vector = kernel.inner[-1] if kernel.inner else None
        self.checks = " reduction(|:fault)" * any(node.op == "check" for node in kernel.nodes)
        self.uncached = _best_uncached(kernel)
        self._bfloats = {n for n in kernel.nodes if n.op == "narrow" and n.attr == torch.bfloat16}
        self._places: dict[Node | Store, str] = {}  # elements that the open loop reaches in a special way
        self._pairs: dict[Any, Any] = {}  # its loads and stores that share a word, and the first of each two

    # Expressions

    def fault_unless(self, condition: str) -> None:
        self.line(f"fault |= tf::select({condition}, 0, 1);")

    def _expression(self, node: Node, args: list[str]) -> str:
        if node in self._pairs:
            first = self._pairs[node]
            return f"tf::{'first' if node is first else 'second'}_bf16({self.load(first)})"
        if not _is_small_position(node):
            return super()._expression(node, args)
        return (self._places.get(node) or f"i32({self.index(node.index)})") + " >= 0" * (node.op == "holds")

    def rounding(self, verb: str, node: Node, dtype: torch.dtype) -> str:
        if dtype == torch.bfloat16 and all(map(_keeps_nans_short, ordered([node], self._bfloats))):
            return f"tf::{verb}_short_bf16({self.value(node)})"
        return super().rounding(verb, node, dtype)

    def load(self, node: Node) -> str:
        return self._places.get(node) or super().load(node)

    def body(self, stores: Sequence[Store], others: Sequence[Assignment] = ()) -> None:
        for make, node in others:
            self.line(make(self.value(node)))
        # Every load comes before the first store, which may be over one of the inputs.
        values = {store: self.to_memory(store.value, store.buffer.dtype) for store in stores}
        seconds = {first: store for store, first in self._pairs.items() if store is not first}
        for store, value in values.items():
            place = self._places.get(store) or f"{self.names[store.buffer]}[{self.index(store.offset)}]"
            if store.combine:
                value = combined(store.combine, C_TYPES[store.value.dtype], place, value)
            if store in seconds:
                self.line(f"tf::store_pair({place}, {value}, {values[seconds[store]]});")
            elif store not in self._pairs:
                self.line(f"{place} = {value};")

    # Loops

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
        self.hoist(_roots(stores, others), [axis] if axis else [], kept)
        if axis is None:
            self.names.update(kept)
            self.body(stores, others)
            return
        pending = ordered(_roots(stores, others), {*self.names, *kept})
        edges = {node: edge for node in pending if (edge := _edge(node, axis)) is not None}
        cuts = sorted({position for position, _ in edges.values()})
        edges, cuts = (edges, cuts) if len(cuts) <= 8 else ({}, [])
        for low, high in pairwise([None, *cuts, None]):
            settled = {
                n: TRUE if (low is not None and low >= at) == rising else FALSE
                for n, (at, rising) in edges.items()
            }
            rewriter = Rewriter({}, {n: n for n in (*self.names, *kept) if isinstance(n, Node)} | settled)
            part = [rewriter.store(store) for store in stores] if cuts else stores
            rest = [(make, rewriter.node(node)) for make, node in others] if cuts else others
            start = first if low is None else f"tf::maximum<i64>({first}, {low})"
            stop = end if high is None else f"tf::minimum<i64>({end}, {high})"
            if cuts:
                self.hoist(_roots(part, rest), [axis], kept)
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
        """Random numbers and library calls get loops of their own, so that the rest is still vectorised."""
        apart = [
            node
            for node in ordered(_roots(stores, others), {*self.names, *kept})
            if (_random_step(node, axis) is not None or node.op in _LIBRARY_CALLS.get(node.dtype, ()))
            and not any(fold.op == "scan" for fold in node.awaits)
        ]
        runs = _runs(axis, [store for store in stores if store.buffer in self.uncached])
        if not apart and not hints and not runs:
            self._loop(axis, first, end, stores, others, kept)
            return
        with self.block(f"for (i64 strip = {first}; strip < {end}; strip += {STRIP})"):
            self.line(f"const i64 next = tf::minimum<i64>(strip + {STRIP}, {end});")
            for line in hints:
                self.line(line)
            for node in apart:
                if (step := _random_step(node, axis)) is not None:
                    array, (seed, stream, position) = self._array(node), node.args
                    start = f"{self.index(position.index - step * axis.expr)} + strip * ({self.index(step)})"
                    key = f"{self.value(seed)}, {self.value(stream)}"
                    self.line(f"tf::uniforms({array}, next - strip, {key}, {start}, {self.index(step)});")
                    kept[node] = f"{array}[{self.names[axis]} - strip]"
                    continue
                operands = [n for n in node.args if axis in n.axes and n not in kept and n.op != "load"]
                for nodes in filter(None, (operands, [node])):
                    places = {n: f"{self._array(n)}[{self.names[axis]} - strip]" for n in nodes}
                    self._loop(axis, "strip", "next", (), assignments(places), kept)
                    kept |= places
            staged, writes = {}, []
            for run in runs:
                buffer, array = run[0].buffer, self.fresh("results")
                self.line(f"alignas(64) {stored_type(buffer.dtype)} {array}[{STRIP * len(run)}];")
                for position, store in enumerate(run):
                    staged[store] = f"{array}[({self.names[axis]} - strip) * {len(run)} + {position}]"
                start = f"{self.index(run[0].offset - len(run) * axis.expr)} + strip * {len(run)}"
                size = f"(next - strip) * {len(run) * buffer.dtype.itemsize}"
                writes.append(f"tf::write_uncached(&{self.names[buffer]}[{start}], {array}, {size});")
            self._loop(axis, "strip", "next", stores, others, kept, staged)
            for line in writes:
                self.line(line)

    def _array(self, node: Node) -> str:
        name = self.fresh("staged")
        self.line(f"alignas(64) {C_TYPES[node.dtype]} {name}[{STRIP}];")
        return name

    def _loop(
        self,
        axis: Axis,
        first: str,
        end: str,
        stores: Sequence[Store],
        others: Sequence[Assignment],
        kept: Texts,
        staged: dict[Store, str] | None = None,
    ) -> None:
        pending, name = ordered(_roots(stores, others), {*self.names, *kept}), self.names[axis]
        places: dict[Any, Any] = {
            n: self._place(axis, n.attr, n.index, *n.args) for n in pending if n.op == "load"
        }
        places |= {store: self._place(axis, store.buffer, store.offset) for store in stores} | (staged or {})
        whole = [n for n in pending if n.op == "load" and (not n.args or places[n])]
        self._pairs = _paired(axis, {(n.attr, n.args, n.index): n for n in whole})
        self._pairs |= _paired(axis, {(s.buffer, (), s.offset): s for s in stores if not s.combine})
        lane = self.fresh("lane")  # counts in 32 bits, so that positions need not be narrowed lane by lane
        positions = {
            n: f"i32({self.index(n.index - step * axis.expr)}) + {lane} * {step}"
            for n in filter(_is_small_position, pending)
            if isinstance(step := step_along(n.index, axis), int)
        }
        self._places, flags = places | positions, self._flags(pending)
        clauses = self.checks * any(node.op == "check" for node in pending)
        if positions:
            self.line(f"i32 {lane} = {first};")
            clauses += f" linear({lane})"
        self.line(f"#pragma omp simd{clauses}")
        with self.block(f"for (i64 {name} = {first}; {name} < {end}; ++{name})"):
            self.names.update(kept | flags)
            self.body(stores, others)
            if positions:
                self.line(f"++{lane};")
        self._places, self._pairs = {}, {}

    def _place(self, axis: Axis, buffer: Value, index: Size, mask: Node | None = None) -> Any:
        """The text of an element, where the plain one would keep GCC from vectorising; else None."""
        step = step_along(index, axis)
        if mask is None and (not isinstance(step, int) or step in _SHUFFLED_STEPS):
            return None
        along, rest = expr.partition(index, lambda monomial, _: axis in monomial)
        if axis in axes_of(rest) or (
            mask and (mask not in self.names or not expr.is_within(along, span(buffer)))
        ):
            return None
        within = self.index(along)
        if (
            isinstance(step, int) and step not in _SHUFFLED_STEPS
        ):  # only an unknown step is taken lane by lane
            name = self.fresh("step")
            self.line(f"const i64 {name} = tf::opaque<i64>({step});")
            within = f"{self.names[axis]} * {name}"
        start = self.index(rest)
        if mask is not None:  # it is one for the whole loop, so read the buffer's start and do not branch
            name = self.fresh("from")
            self.line(f"const i64 {name} = tf::select<i64>({self.names[mask]}, {start}, 0);")
            start = name
        return f"{self.names[buffer]}[{start} + {within}]"

    def _flags(self, pending: list[Node]) -> Texts:
        """GCC vectorises a choice on a condition from outside the loop only if it is a comparison."""
        flags = {}
        for arg in (arg for node in pending if node.op != "load" for arg in node.args):
            if arg.dtype == torch.bool and arg.op != "const" and arg in self.names and arg not in flags:
                name = self.fresh("flag")
                self.line(f"const i32 {name} = tf::opaque<i32>({self.names[arg]});")
                flags[arg] = f"({name} != 0)"
        return flags


def assignments(places: Texts) -> list[Assignment]:
    return [(f"{place} = {{}};".format, node) for node, place in places.items()]


def _paired(axis: Axis, accesses: dict[tuple[Value, Any, Size], Any]) -> dict[Any, Any]:
    """Of accesses by buffer, mask and index, those to neighbouring bfloat16s, and the first of each two."""
    pairs: dict[Any, Any] = {}
    for (buffer, mask, index), first in accesses.items():
        second = accesses.get((buffer, mask, index + 1))
        fits = buffer.dtype == torch.bfloat16 and step_along(index, axis) == 2 and not gathers(index)
        if fits and second is not None and first not in pairs and second not in pairs:
            pairs |= {first: first, second: first}
    return pairs


def _runs(axis: Axis, stores: Sequence[Store]) -> list[list[Store]]:
    """Groups of stores that, as `axis` goes on, write consecutive elements from the start of a cache line."""
    at = {(store.buffer, store.offset): store for store in stores}
    runs = []
    for (buffer, offset), first in at.items():
        step = step_along(offset, axis)
        if isinstance(step, int) and 0 < step <= 4 and not (first.combine or first.reuses or gathers(offset)):
            starts = expr.terms(offset - step * axis.expr).values()
            run = [at[buffer, offset + k] for k in range(step) if (buffer, offset + k) in at]
            if len(run) == step and all(start * buffer.dtype.itemsize % _LINE == 0 for start in starts):
                runs.append(run)
    return runs


def _best_uncached(kernel: Kernel) -> set[Value]:
    """The results that are written past the cache."""
    if not kernel.inner or kernel.is_scatter or platform.machine() != "x86_64":
        return set()
    buffers = {run[0].buffer for run in _runs(kernel.inner[-1], kernel.stores_over(serial=True, inner=True))}
    return buffers if sum(buffer.type.nbytes for buffer in buffers) >= _UNCACHED else set()


def _is_small_position(node: Node) -> bool:
    return (node.op == "holds" or (node.op == "size" and node.dtype == torch.int32)) and is_small(node.index)


def _random_step(node: Node, axis: Axis) -> Size | None:
    if node.op != "uniform" or axis in node.args[0].axes or node.args[2].op != "size":
        return None
    return step_along(node.args[2].index, axis)


def _roots(stores: Sequence[Store], others: Sequence[Assignment]) -> list[Node]:
    return [*(root for store in stores for root in store.roots), *(node for _, node in others)]


def _keeps_nans_short(node: Node) -> bool:
    """Whether a NaN from `node` fits bfloat16 if its operands' do. Rounding then need not test for it."""
    if node.op == "load":
        return node.attr.dtype == torch.bfloat16 or not node.dtype.is_floating_point
    return node.op in _PASS_NANS_ON or not node.dtype.is_floating_point


def _edge(node: Node, axis: Axis) -> tuple[int, bool] | None:
    """For a condition on `axis` alone: where it changes, and whether it holds from there on."""
    if node.op == "holds":
        for rising, offset in ((True, axis.expr - node.index), (False, axis.expr + node.index + 1)):
            if isinstance(offset, int):
                return offset, rising
    return None
