"""Column reductions and scans."""

from dataclasses import replace

from tracefuse.executors.fusion.loops import Kernel, count
from tracefuse.executors.fusion.writer import assignments, identity, totals_in
from tracefuse.tracer.expr import hint

from .choices import WARP, Choices, power_of_two
from .lanes import run_beside, vectorise
from .vectors import COMBINERS, VectorWriter


def columns(kernel: Kernel, choices: Choices) -> VectorWriter:
    if kernel.family == "scan" and not kernel.inner:
        return _RowScan(vectorise(replace(kernel, serial=(), inner=kernel.serial)), choices)
    return _Columns(vectorise(kernel), choices)


class _Columns(VectorWriter):
    """Threads side by side take neighbouring columns; several layers of them share out the rows."""

    streams = True

    def _block(self, points: int) -> tuple[int, int]:
        """The threads in a layer, and the layers."""
        kernel, choices = self.kernel, self.choices
        if kernel.family == "scan":
            return WARP if self._is_thin(points) else self.threads, 1
        most = hint(count(kernel.serial)) // choices.vectors
        if run := run_beside(kernel, kernel.serial):
            return run, max(WARP // run, power_of_two(most, self.threads // run))
        # Few columns make narrow blocks, and more of them. Four vectors still fill two sectors.
        width = power_of_two(points, WARP)
        while width > 4 and points // width * self.threads < choices.busy_threads:
            width //= 2
        layers = power_of_two(most, self.threads // width)
        return self.threads // layers, layers

    def _is_thin(self, points: int) -> bool:
        """A scan of few lines, which needs many small blocks, each with many loads in flight."""
        return self.kernel.family == "scan" and points < self.choices.busy_threads // 4

    def write(self) -> None:
        kernel, axes = self.kernel, [*self.kernel.outer, *self.across]
        width, layers = self._block(points := hint(count(axes)))
        self.threads = width * layers
        self.widen(kernel.columns, count(kernel.serial) // layers)
        self.let(layer=f"thread / {width}")
        self.take(f"block * {width} + thread % {width}", axes, width)
        arrays = self.accumulators(self.lanes)
        entries = {node: f"{array}[lane]" for node, array in arrays.items()}
        totals = totals_in(entries)
        self.hoist(self.kernel.roots, [*kernel.serial, self.lane])
        stores = kernel.stores_over(serial=True, inner=True)
        usual = max(1, self.choices.vectors // (2 if stores else 1))
        unroll = 4 * self.choices.vectors if self._is_thin(points) else usual
        with self.where(self.active), self.strided("row", kernel.serial, "layer", layers, unroll):
            self.vector(stores, self.updates(entries), totals if kernel.family == "scan" else None)
        if layers > 1:
            self.reduce_layers(arrays, width)
        if stores := kernel.stores_over(serial=False, inner=True):
            with self.where(self.active, "layer == 0"):
                self.vector(stores, known=totals)


class _RowScan(VectorWriter):
    """A group of threads moves along a row, scanning one vector each and carrying the total on."""

    def write(self) -> None:
        self.features.append("cooperative")
        (node,), vectors = self.kernel.columns, count(self.across)
        group = power_of_two(hint(vectors), self.threads)
        self.let(member=f"thread % {group}")
        rows = self.threads // group
        self.take(f"block * {rows} + thread / {group}", self.kernel.outer, rows)
        type, start = self.register(node), identity(node.attr.combine, node.dtype)
        shared = self.shared(type, self.total_dtype(node).itemsize, self.threads // WARP)
        self.line(f"{type} carry = {start};")
        self.hoist(self.kernel.roots, self.kernel.inner)
        with self.loop("start", "0", self.index(vectors), group, unroll=1):
            self.let(place="start + member")
            self.unflatten("place", self.across)
            inside, array = f"place < {self.index(vectors)}", self.accumulators(self.lanes)[node]
            with self.where(inside):
                self.vector((), assignments({node.args[0]: f"{array}[lane]"}))
            self.line(f"tf::scan_row<{group}, {COMBINERS[node.attr.combine]}>({array}, carry, {shared});")
            with self.where(self.active, inside):
                self.vector(self.kernel.stores, known=totals_in({node: f"{array}[lane]"}))
