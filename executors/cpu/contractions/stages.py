"""Writes a contraction's kernel: its stages, and the call of a main loop that runs them block by block."""

import math
import re
from collections.abc import Iterator, Sequence

from tracefuse.executors.cpu.codegen.lanes import SmallIntegers
from tracefuse.executors.cpu.codegen.strips import StripWriter
from tracefuse.executors.fusion.anchors import AnchoredKernel, flattening
from tracefuse.executors.fusion.loops import Axis, Kernel, Node, Rewriter, Store, count, linear, ordered
from tracefuse.executors.fusion.writer import NAME, Rendered, assignments, bytes_moved
from tracefuse.tracer import expr

_SHORTEST_RUN = 8  # columns


def run_length(roots: Sequence[Node], column: Axis) -> int | None:
    """The length of the runs of columns that share what is read at `column // n`, such as a group's scale."""
    atoms = (atom for node in ordered(roots) for atom in expr.atoms(node.index))
    divisors = [a.divisor for a in atoms if isinstance(a, expr.Quotient) and a.dividend == column.expr]
    length = math.gcd(*(size if isinstance(size, int) else 1 for size in (column.extent, *divisors)))
    return length if divisors and length >= _SHORTEST_RUN else None


class StageWriter(StripWriter):
    """A stage is a `tf::Stage` (tiles.h): loops over a block of rows and columns, the latter in SIMD."""

    def __init__(self, kernel: AnchoredKernel) -> None:
        super().__init__(kernel)
        self.anchored = kernel
        self.uncached = set()  # a block's rows need not fill whole lines

    def vectorized(self, kernel: Kernel) -> Kernel:
        return kernel

    def stage(
        self,
        stem: str,
        batch: Sequence[Axis],
        rows: Sequence[Axis],
        column: Axis,
        *,
        given: Sequence[Node] = (),
        stores: Sequence[Store] = (),
        results: Sequence[Node] = (),
        tables: Sequence[Node] = (),
    ) -> str:
        """Write a stage and return its name. The axes of `batch`, and those of `rows`, count as one.

        The block's planes hold the `given` nodes. The stage makes the `stores`, and leaves the `results` in
        the planes, again from the first on. The block's tables hold the nodes in `tables`, by column.
        """
        group, row = Axis(count(batch)), Axis(count(rows))
        length = run_length(results, column)
        run, lane = (Axis(column.extent // length), Axis(length)) if length else (None, column)
        in_runs = {column: linear([run, lane])} if run else {}
        flat = Rewriter(flattening(batch, group) | flattening(rows, row) | in_runs)
        narrow = SmallIntegers()
        given, results, tables = (
            [narrow.node(flat.node(n)) for n in each] for each in (given, results, tables)
        )
        stores = [narrow.store(flat.store(store)) for store in stores]
        name, start = self.fresh(stem), len(self.lines)
        with self.block(f"auto {name} = [](const u64* slots, const tf::Block& block) -> int"):
            self.names.update({group: "batch", row: "row", lane: "lane" if run else "column"})
            self.vector = lane
            at = f"run * {length} + lane" if run else "column"
            self.line("const i64 batch = block.batch, left = block.left, right = block.right;")
            self.line("int fault = 0;")
            kept = {node: self.fresh("table") for node in tables}
            for number, table in enumerate(kept.values()):
                self.line(f"const f32* const {table} = block.tables + {self.index(number * column.extent)};")
            kept = {node: f"{table}[{at}]" for node, table in kept.items()}
            with self.block("for (i64 row = block.top; row < block.bottom; ++row)"):
                planes = range(max(len(given), len(results)))
                places = [f"{self._plane(number)}[{at} - left]" for number in planes]
                filled = [each for pair in zip(results, places) for each in assignments(dict([pair]))]
                for first, end in self._runs(run, lane.extent) if run else [("left", "right")]:
                    self.simd(first, end, stores, filled, kept | dict(zip(given, places)))
            self.line("return fault;")
            self._unpack(start + 1)
        self.lines[-1] += ";"
        return name

    def _plane(self, number: int) -> str:
        name = self.fresh("plane")
        within = "(row - block.top) * block.stride" + (f" + {number} * block.plane" if number else "")
        self.line(f"f32* const {name} = block.data + {within};")
        return name

    def _runs(self, run: Axis, length: expr.Size) -> Iterator[tuple[str, str]]:
        """Open a loop over the block's runs. Yields the bounds of a whole run, then of one at an edge."""
        with self.block(f"for (i64 run = left / {length}; run * {length} < right; ++run)"):
            self.names[run] = "run"
            self.line(f"const i64 first = left - run * {length}, end = right - run * {length};")
            with self.block(f"if (first <= 0 && end >= {length})"):
                yield "0", str(length)
            with self.block("else"):
                yield "tf::maximum<i64>(first, 0)", f"tf::minimum<i64>(end, {length})"

    def _unpack(self, position: int) -> None:
        """Declare, at this line, the parameters that the lines from there on use."""
        used = set(re.findall(r"\w+", "\n".join(self.lines[position:])))
        rest, self.lines = self.lines[position:], self.lines[:position]
        for slot, (type, name) in enumerate(self.slots):
            if name in used:
                self.line(f"{type} const {name} = tf::bit_cast<{type}>(slots[{slot}]);")
        self.lines += rest

    def epilogue(self, batch_dims: int) -> str:
        """The stage that makes the kernel's stores from its accumulators."""
        kernel = self.anchored
        batch, rows = kernel.outer[:batch_dims], kernel.outer[batch_dims:]
        given = kernel.accumulators
        return self.stage("epilogue", batch, rows, kernel.inner[0], given=given, stores=kernel.stores)

    def rendered(self, lines: Sequence[str]) -> Rendered:
        """End the kernel with `lines`, which call the main loop and return its fault flag."""
        start = len(self.lines)
        for line in lines:
            self.line(line)
        self._unpack(start)
        name, body = self.finish(f'extern "C" int {NAME}(const u64* slots)')
        return Rendered(self.anchored, name, body, bytes_moved(self.anchored))
