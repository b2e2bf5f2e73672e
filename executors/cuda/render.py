"""Kernels as CUDA C++. A thread moves 16 bytes at a time along the innermost axis wherever it can."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from ...tracer import expr
from ...tracer.expr import Size, ceil_divide, exact_quotient, hint
from ...tracer.trace import Value
from ..fusion.loops import Axis, Kernel, Node, Rewriter, Store, axes_of, count, linear, ordered
from ..fusion.machine import Machine
from ..fusion.writer import (
    C_TYPES,
    NAME,
    Rendered,
    Writer,
    bytes_moved,
    combined,
    from_memory,
    identity,
    stored_type,
)

MACHINE = Machine(
    tasks=528, task_elements=8192, columns_per_task=256, accumulators=16384, longest_column=2048
)
_BLOCK = 256
_RESIDENT_BYTES = 192  # of a row, that one thread may hold in registers between passes
_COMBINERS = {"sum": "tf::Sum", "prod": "tf::Prod", "amax": "tf::Max", "amin": "tf::Min"}

Assignment = tuple[Callable[[str], str], Node]


@dataclass(frozen=True)
class CudaKernel(Rendered):
    blocks: Size
    threads: int
    aligned: tuple[Value, ...]  # the buffers that must start on a 16-byte boundary


def render(kernel: Kernel) -> CudaKernel:
    writer = _CudaWriter(*_with_lanes(kernel))
    if kernel.rows:
        blocks, threads = writer.rows()
    elif kernel.columns:
        blocks, threads = writer.columns()
    else:
        blocks, threads = writer.pointwise()
    parameters = ", ".join(
        f"{type}{' __restrict__' * type.endswith('*')} {name}" for type, name in writer.parameters()
    )
    name, body = writer.finish(
        f'extern "C" __global__ void __launch_bounds__({threads}) {NAME}({parameters})'
    )
    moved = bytes_moved(writer.kernel, writer.reloads)
    return CudaKernel(writer.kernel, name, body, moved, blocks, threads, tuple(writer.aligned))


def _with_lanes(kernel: Kernel) -> tuple[Kernel, Axis]:
    """Split off the end of the innermost axis as the lanes of one thread's vector."""
    if not kernel.inner:
        return kernel, Axis(1)
    last, limit = kernel.inner[-1], kernel.limit
    accesses = [
        *((n.attr, n.index) for n in kernel.nodes if n.op == "load"),
        *((s.buffer, s.offset) for s in kernel.stores),
    ]
    sizes = [buffer.dtype.itemsize for buffer, index in accesses if expr.terms(index).get((last,)) == 1]
    lanes = 1 if kernel.is_scatter else min(8, 16 // min(sizes, default=4))
    ends = [last.extent, *([limit[1]] if limit and limit[0] is last else [])]
    while any(exact_quotient(end, lanes) is None for end in ends):
        lanes //= 2
    vector, lane = Axis(last.extent // lanes), Axis(lanes)
    stores = tuple(map(Rewriter({last: linear([vector, lane])}).store, kernel.stores))
    limit = (vector, limit[1] // lanes) if limit and limit[0] is last else limit
    return Kernel(kernel.outer, kernel.serial, (*kernel.inner[:-1], vector, lane), stores, limit), lane


def _power_of_two(at_least: int, most: int) -> int:
    return min(most, 1 << max(0, at_least - 1).bit_length())


def _fits_32_bits(kernel: Kernel) -> bool:
    def reach(index: Size) -> float:
        return sum(abs(c) * math.prod(map(atom_reach, monomial)) for monomial, c in expr.terms(index).items())

    def atom_reach(atom: expr.Atom) -> float:
        if isinstance(atom, expr.Quotient):
            inner = reach(atom.dividend)
            return (
                inner / hint(atom.divisor) + 1
                if inner < 2**30 and isinstance(atom.divisor, int)
                else math.inf
            )
        return atom.extent if isinstance(atom, expr.Index) and isinstance(atom.extent, int) else math.inf

    return all(reach(index) < 2**31 - 2**16 for index in (*kernel.indices, count(kernel.axes)))


def _register(node: Node) -> str:
    """The type in which a reduction runs: shuffles move nothing narrower than 32 bits."""
    return C_TYPES[node.dtype if node.dtype.itemsize >= 4 else torch.int32]


class _CudaWriter(Writer):
    def __init__(self, kernel: Kernel, lane: Axis) -> None:
        super().__init__(kernel)
        self.lane, self.lanes = lane, hint(lane.extent)
        self.index_type = "i32" if _fits_32_bits(kernel) else "i64"
        self.names.update(
            {axis: "lane" if axis is lane else self.fresh("i") for axis in (*kernel.axes, lane)}
        )
        self.across = [
            axis for axis in kernel.inner if axis is not lane
        ]  # the inner axes that threads share out
        self.roots = [root for store in kernel.stores for root in store.roots]
        self.aligned: dict[Value, None] = {}
        self.reloads: dict[Node, int] = {}
        self.line(f"const {self.index_type} block = blockIdx.x, thread = threadIdx.x;")

    def fault_unless(self, condition: str) -> None:
        self.line(f"if (!{condition}) tf::fault();")

    def _unflatten(self, position: str, axes: Sequence[Axis]) -> None:
        for at, axis in enumerate(axes):
            step = count(axes[at + 1 :])
            text = position if step == 1 else f"{position} / ({self.index(step)})"
            text = f"{text} % ({self.index(axis.extent)})" if at else text
            self.line(f"const {self.index_type} {self.names[axis]} = {text};")

    @contextmanager
    def _within_limit(self, axes: Sequence[Axis]) -> Iterator[None]:
        limit = self.kernel.limit
        with ExitStack() as stack:
            if limit and limit[0] in axes:
                stack.enter_context(self.block(f"if ({self.names[limit[0]]} < {self.index(limit[1])})"))
            yield

    @contextmanager
    def _strided(
        self, name: str, axes: Sequence[Axis], first: str, step: int, unroll: int = 1
    ) -> Iterator[None]:
        """A loop over every `step`-th point of `axes`."""
        if unroll > 1:
            self.line(f"#pragma unroll {unroll}")
        with self.block(
            f"for ({self.index_type} {name} = {first}; {name} < {self.index(count(axes))}; {name} += {step})"
        ):
            self._unflatten(name, axes)
            with self._within_limit(axes):
                yield

    # One thread's vector

    def _vector_start(self, index: Size) -> Size | None:
        """Where the lanes begin, if they are neighbours in memory and aligned."""
        start = index - self.lane.expr
        return (
            start
            if self.lane not in axes_of(start) and exact_quotient(start, self.lanes) is not None
            else None
        )

    def _is_vector_load(self, node: Node) -> bool:
        whole = node.op == "load" and not (node.args and self.lane in node.args[0].axes)
        return whole and self._vector_start(node.index) is not None

    def _pack(self, buffer: Value) -> str:
        return f"tf::Pack<{stored_type(buffer.dtype)}, {self.lanes}>"

    def _address(self, buffer: Value, index: Size) -> str:
        if self.lanes > 1:
            self.aligned[buffer] = None
        return f"{self.names[buffer]} + ({self.index(index - self.lane.expr)})"

    def _vector(
        self,
        stores: Sequence[Store],
        others: Sequence[Assignment] = (),
        known: dict[Node, str] | None = None,
        resident: dict[Node, tuple[str, bool]] | None = None,
        guard: str = "",
    ) -> None:
        """Load whole vectors, compute lane by lane, store whole vectors.

        `known` has the text of nodes that are at hand for each lane. `resident` has the registers
        that keep a loaded vector between passes, and whether they are filled yet.
        """
        roots = [*(root for store in stores for root in store.roots), *(node for _, node in others)]
        known = dict(known or {})
        self.hoist(roots, [self.lane], known)
        for node in filter(self._is_vector_load, ordered(roots, {*self.names, *known})):
            pack, filled = (resident or {}).get(node) or (self.fresh("v"), False)
            if not filled:
                loaded = f"tf::load<{self.lanes}>({self._address(node.attr, node.index)})"
                loaded = (
                    f"{self.names[node.args[0]]} ? {loaded} : {self._pack(node.attr)}{{}}"
                    if node.args
                    else loaded
                )
                self.line(f"{'' if node in (resident or ()) else 'const auto '}{pack} = {loaded};")
                self.reloads[node] = self.reloads.get(node, 0) + (node.axes >= {*self.kernel.outer})
            known[node] = f"{C_TYPES[node.dtype]}({from_memory(f'{pack}.v[lane]', node.attr.dtype)})"
        whole = [s for s in stores if not s.combine and self._vector_start(s.offset) is not None]
        packs = {store: self.fresh("w") for store in whole}
        for store, pack in packs.items():
            self.line(f"{self._pack(store.buffer)} {pack};")
        self.line("#pragma unroll")
        with self.block(f"for (int lane = 0; lane < {self.lanes}; ++lane)"):
            self.names.update(known)
            for make, node in others:
                self.line(make(self.value(node)))
            for store in stores:
                if store in packs:
                    self.line(f"{packs[store]}.v[lane] = {self.to_memory(store.value, store.buffer.dtype)};")
                else:
                    self._scalar_store(store, guard)
        for store, pack in packs.items():
            self.line(f"{guard}tf::store<{self.lanes}>({self._address(store.buffer, store.offset)}, {pack});")

    def _scalar_store(self, store: Store, guard: str) -> None:
        value, offset = self.to_memory(store.value, store.buffer.dtype), self.index(store.offset)
        if store.combine:
            self.line(
                f"{guard}tf::atomic<{_COMBINERS[store.combine]}>({self.names[store.buffer]} + ({offset}), {value});"
            )
        else:
            self.line(f"{guard}{self.names[store.buffer]}[{offset}] = {value};")

    def _accumulators(self, shape: Sequence[int], entry: str) -> dict[Node, str]:
        entries = {}
        for node in self.kernel.columns:
            name, start = self.fresh("column"), identity(node.attr.combine, node.dtype)
            self.line(f"{_register(node)} {name}[{math.prod(shape)}];")
            self.line("#pragma unroll")
            self.line(f"for (int k = 0; k < {math.prod(shape)}; ++k) {name}[k] = {start};")
            entries[node] = f"{name}[{entry}]"
        return entries

    # Schedules. Each returns its grid and block size.

    def pointwise(self) -> tuple[Size, int]:
        """One vector for each thread. A scatter combines with atomics."""
        axes = [axis for axis in self.kernel.axes if axis is not self.lane]
        self.line(f"const {self.index_type} point = block * {_BLOCK} + thread;")
        self.line(f"if (point >= {self.index(count(axes))}) return;")
        self._unflatten("point", axes)
        self._vector(self.kernel.stores)
        return ceil_divide(count(axes), _BLOCK), _BLOCK

    def columns(self) -> tuple[Size, int]:
        """Threads side by side take neighbouring columns; several layers of them share out the rows."""
        kernel = self.kernel
        axes, is_scan = [*kernel.outer, *self.across], kernel.family == "scan"
        width = _power_of_two(hint(count(axes)), 32)
        layers = 1 if is_scan else _power_of_two(hint(count(kernel.serial)) // 8, _BLOCK // width)
        width = _BLOCK // layers
        total = self.index(count(axes))
        self.line(
            f"const {self.index_type} wanted = block * {width} + thread % {width}, layer = thread / {width};"
        )
        self.line(f"const bool active = wanted < {total};")
        self.line(f"const {self.index_type} point = active ? wanted : 0;")
        self._unflatten("point", axes)
        entries = self._accumulators([self.lanes], "lane")
        totals = {node: f"{C_TYPES[node.dtype]}({entry})" for node, entry in entries.items()}
        self.hoist(self.roots, [*kernel.serial, self.lane])
        with self.block("if (active)"), self._strided("row", kernel.serial, "layer", layers, unroll=4):
            self._vector(
                kernel.stores_over(serial=True, inner=True), _updates(entries), totals if is_scan else None
            )
        if layers > 1:
            self._combine_layers(entries, width, layers)
        if stores := kernel.stores_over(serial=False, inner=True):
            with self.block("if (active && layer == 0)"):
                self._vector(stores, known=totals)
        return ceil_divide(count(axes), width), _BLOCK

    def _combine_layers(self, entries: dict[Node, str], width: int, layers: int) -> None:
        """Through shared memory, one lane at a time, always in the same order."""
        for node, entry in entries.items():
            shared, type = self.fresh("shared"), _register(node)
            self.line(f"__shared__ {type} {shared}[{_BLOCK}];")
            self.line("#pragma unroll")
            with self.block(f"for (int lane = 0; lane < {self.lanes}; ++lane)"):
                self.line(f"{shared}[thread] = {entry};")
                self.line("__syncthreads();")
                with self.block(f"if (layer == 0) for (int other = 1; other < {layers}; ++other)"):
                    self.line(
                        f"{entry} = {combined(node.attr.combine, type, entry, f'{shared}[other * {width} + thread]')};"
                    )
                self.line("__syncthreads();")

    def rows(self) -> tuple[Size, int]:
        """A group of threads takes a row, holding it in registers between passes if it fits. Short rows share a block."""
        kernel, passes = self.kernel, self.kernel.passes()
        vectors = count(self.across)
        uses = [
            ordered([*(n.args[0] for n in folds), *(s.value for s in stores)], kernel.rows)
            for folds, stores in passes
        ]
        again = [n for n in kernel.nodes if self._is_vector_load(n) and sum(n in used for used in uses) > 1]
        held = self.lanes * (
            sum(n.attr.dtype.itemsize for n in again) + sum(n.dtype.itemsize for n in kernel.columns)
        )
        each = max(1, min(4, _RESIDENT_BYTES // max(held, 1)))  # vectors for each thread
        group = max(
            _power_of_two(-(-hint(vectors) // each), 1024 if held else 512), 32 if kernel.columns else 1
        )
        steps = ceil_divide(vectors, group)
        unrolled = isinstance(steps, int) and (
            bool(kernel.columns) or (steps <= 8 and steps * held <= _RESIDENT_BYTES)
        )
        per_block = 1 if kernel.columns else max(1, 128 // group)
        rows = count(kernel.outer)

        self.line(
            f"const {self.index_type} wanted = block * {per_block} + thread / {group}, member = thread % {group};"
        )
        self.line(f"const bool active = wanted < {self.index(rows)};")
        self.line(f"const {self.index_type} point = active ? wanted : 0;")
        self._unflatten("point", kernel.outer)
        entries = self._accumulators([hint(steps), self.lanes], f"step * {self.lanes} + lane")
        with self._strided("row", kernel.serial, "0", 1) if kernel.serial else self.block():
            resident = {node: (self.fresh("row") + "[step]", False) for node in (again if unrolled else ())}
            for node, (pack, _) in resident.items():
                self.line(f"{self._pack(node.attr)} {pack.replace('step', str(steps))};")
            for (folds, stores), used in zip(passes, uses):
                self.hoist(self.roots, kernel.inner)
                totals = {node: self.fresh("total") for node in folds if node not in entries}
                for node, total in totals.items():
                    self.line(f"{_register(node)} {total} = {identity(node.attr.combine, node.dtype)};")
                with self._along_row(group, hint(steps) if unrolled else None):
                    updates = _updates({node: entries.get(node) or totals[node] for node in folds})
                    self._vector(stores, updates, resident=resident, guard="if (active) ")
                resident |= {node: (pack, True) for node, (pack, _) in resident.items() if node in used}
                for node, total in totals.items():
                    self._reduce_row(node, total, group, per_block)
            if stores := kernel.stores_over(serial=True, inner=False):
                with self.block("if (active && member == 0)"):
                    for store in stores:
                        self._scalar_store(store, "")
        if stores := kernel.stores_over(serial=False, inner=True):
            with self._along_row(group, hint(steps)):
                self._vector(
                    stores, known={node: f"{C_TYPES[node.dtype]}({entry})" for node, entry in entries.items()}
                )
        return ceil_divide(rows, per_block), group * per_block

    @contextmanager
    def _along_row(self, group: int, steps: int | None) -> Iterator[None]:
        if steps is None:
            with self._strided("place", self.across, "member", group, unroll=4):
                yield
            return
        self.line("#pragma unroll")
        with self.block(f"for (int step = 0; step < {steps}; ++step)"):
            self.line(f"const {self.index_type} place = step * {group} + member;")
            with self.block(f"if (place < {self.index(count(self.across))})"):
                self._unflatten("place", self.across)
                with self._within_limit(self.across):
                    yield

    def _reduce_row(self, node: Node, total: str, group: int, per_block: int) -> None:
        type, shared = _register(node), f"({_register(node)}*)0"
        if group > 32:
            shared = self.fresh("shared")
            self.line(f"__shared__ {type} {shared}[{group * per_block // 32}];")
        self.names[node] = self.fresh("t")
        reduced = f"tf::reduce_row<{group}, {_COMBINERS[node.attr.combine]}>({total}, {shared})"
        self.line(f"const {C_TYPES[node.dtype]} {self.names[node]} = {reduced};")


def _updates(totals: dict[Node, str]) -> list[Assignment]:
    return [
        (f"{total} = {combined(node.attr.combine, _register(node), total, '{}')};".format, node.args[0])
        for node, total in totals.items()
    ]
