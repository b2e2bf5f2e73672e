"""Pointwise kernels and scatters, and tiles for operands that lie across the output."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, count
from tracefuse.executors.fusion.writer import stored_type
from tracefuse.tracer.expr import ceil_divide, exact_quotient, hint

from .choices import Choices
from .lanes import loads_along, vectorise
from .vectors import VectorWriter, element

_TILE_BYTES = 40 * 1024  # of all tiles together; static shared memory ends at 48 KB


def pointwise(kernel: Kernel, choices: Choices) -> VectorWriter:
    if kernel.is_scatter:
        # Lanes that each make an atomic of their own would spread a warp's request over more sectors.
        (store,) = kernel.stores
        writer: VectorWriter = _Flat(vectorise(kernel), choices)
        adds = store.combine == "sum" and store.buffer.dtype == torch.float32 and choices.vector_atomics
        if adds and writer.lanes > 1 and writer.is_vector(writer.kernel.stores[0].offset):
            writer.features.append("vectorised")
            return writer
        return _Flat(vectorise(kernel, single=True), choices)
    if kernel.inner and hint(kernel.inner[-1].extent) >= choices.least_tiled:
        vectorised = vectorise(kernel)
        for axis in kernel.axes[:-1]:
            loads = loads_along(vectorised.kernel, axis)
            if loads and hint(axis.extent) >= choices.least_tiled:
                tiled = _Tiled(vectorised, choices)
                tiled.down, tiled.crossing = axis, loads
                return tiled
    vectorised = vectorise(kernel, choices.least_peeled)
    unrolled = _Unrolled(vectorised, choices)
    return unrolled if kernel.inner and unrolled.steps() > 1 else _Flat(vectorised, choices)


class _Flat(VectorWriter):
    """One vector for each thread. A scatter combines with atomics."""

    def write(self) -> None:
        axes, stores = [axis for axis in self.kernel.axes if axis is not self.lane], self.kernel.stores
        self.blocks = ceil_divide(count(axes), self.threads)
        self.let(point=f"block * {self.threads} + thread")
        self.line(f"if (point >= {self.index(count(axes))}) return;")
        self.unflatten("point", axes)
        if not self.peel:
            self.vector(stores)
            return
        place = self.names[axes[-1]]
        self.bound_row()
        with self.where(f"{place} >= first", f"{place} < last"):
            self.vector(stores)
            self.line("return;")
        with self.loop("lane", "0", str(self.lanes), 1, unroll=1):
            self.let(edge=f"{place} * {self.lanes} + lane")
            with self.where("edge >= head", "edge < tail"):
                self.scalar(stores)


class _Unrolled(VectorWriter):
    """A thread that would load little takes several vectors of one row, and does the row's own work once."""

    def _loads(self) -> list[Node]:
        whole = {axis for axis in self.kernel.axes if axis.extent != 1}
        return [n for n in self.kernel.nodes if self.is_vector_load(n) and not n.operands and n.axes >= whole]

    def steps(self) -> int:
        loaded = self.lanes * sum(node.attr.dtype.itemsize for node in self._loads())
        in_row, in_all = hint(self.across[-1].extent), hint(count(self.kernel.axes)) // self.lanes
        gathers_rows = any(node.op == "load" and node.operands for node in self.kernel.nodes)
        most = 16 * self.choices.vectors // loaded if loaded else self.choices.vectors if gathers_rows else 1
        spare = in_all // (8 * self.choices.busy_threads)
        steps = min(most, self.choices.vectors, in_row // self.threads, spare)
        return 1 << max(1, steps).bit_length() - 1

    def write(self) -> None:
        self.features.append("unrolled")
        *slow, vector, _ = self.kernel.axes
        tiles = Axis(ceil_divide(vector.extent, self.threads * self.steps()))
        self.names[tiles], self.blocks = "tile", count([*slow, tiles])
        self.unflatten("block", [*slow, tiles])
        if self.peel:
            self.bound_row()
        packs = {node: self.fresh("ahead") for node in self._loads()}
        for node, pack in packs.items():
            self.line(f"{self.pack(node.attr)} {pack}[{self.steps()}];")
        with self._along_tile():
            for node, pack in packs.items():
                self.line(f"{pack}[step] = {self.load_vector(node)};")
        self.hoist(self.kernel.roots, [vector, self.lane])
        with self._along_tile():
            known = {node: element(f"{pack}[step].v[lane]", node) for node, pack in packs.items()}
            self.vector(self.kernel.stores, known=known)
        if self.peel:
            with self.where("tile == 0"), self.along_edges("thread", self.threads):
                self.scalar(self.kernel.stores)

    @contextmanager
    def _along_tile(self) -> Iterator[None]:
        vector, steps = self.across[-1], self.steps()
        with self.unrolled("step", steps):
            self.let(place=f"(tile * {steps} + step) * {self.threads} + thread")
            self.unflatten("place", [vector])
            is_even = exact_quotient(vector.extent, self.threads * steps) is not None
            inside = "true" if is_even else f"place < {self.index(vector.extent)}"
            with self.where("place >= first && place < last" if self.peel else inside):
                yield


class _Tiled(VectorWriter):
    """A block reads a square of the `crossing` loads along `down`, and uses it along the innermost axis."""

    down: Axis
    crossing: list[Node]

    def write(self) -> None:
        self.features.append("tiled")
        vector, side = self.across[-1], self.choices.tile
        if side * (side + 4) * sum(node.attr.dtype.itemsize for node in self.crossing) > _TILE_BYTES:
            side //= 2
        width = side // self.lanes
        rows, columns = Axis(ceil_divide(self.down.extent, side)), Axis(ceil_divide(vector.extent, width))
        self.names.update({rows: "tile_row", columns: "tile_column"})
        others = [axis for axis in self.kernel.axes if axis not in (self.down, vector, self.lane)]
        self.blocks = count([*others, rows, columns])
        self.unflatten("block", [*others, rows, columns])
        known = {}
        for node in self.crossing:
            itemsize = node.attr.dtype.itemsize
            pitch = side + max(1, 4 // itemsize)  # an odd number of banks
            if self.static_bytes + side * pitch * itemsize <= _TILE_BYTES:
                tile = self.shared(stored_type(node.attr.dtype), itemsize, side * pitch)
                self._stage(node, tile, side, pitch)
                at = f"(slot % {width} * {self.lanes} + lane) * {pitch} + slot / {width}"
                known[node] = element(f"{tile}[{at}]", node)
        self.line("__syncthreads();")
        with self.unrolled("step", -(-side * width // self.threads)):
            self.let(slot=f"step * {self.threads} + thread")
            self.let(**{self.names[self.down]: f"tile_row * {side} + slot / {width}"})
            self.let(**{self.names[vector]: f"tile_column * {width} + slot % {width}"})
            with self.where(*self._inside(side, side * width)):
                self.vector(self.kernel.stores, known=known)

    def _inside(self, side: int, slots: int) -> list[str]:
        steps = (self.down, side), (self.across[-1], side // self.lanes)
        ragged = [axis for axis, step in steps if exact_quotient(axis.extent, step) is None]
        conditions = [f"{self.names[axis]} < {self.index(axis.extent)}" for axis in ragged]
        return [*conditions, f"slot < {slots}"] if slots % self.threads else conditions

    def _stage(self, node: Node, tile: str, side: int, pitch: int) -> None:
        run = min(8, 16 // node.attr.dtype.itemsize)
        while any(exact_quotient(n, run) is None for n in (self.down.extent, node.index - self.down.expr)):
            run //= 2
        if run > 1:
            self.aligned[node.attr] = None
        runs = side // run
        with self.unrolled("step", -(-side * runs // self.threads)):
            self.let(slot=f"step * {self.threads} + thread", x=f"slot / {runs}", y=f"slot % {runs} * {run}")
            self.let(**{self.names[self.down]: f"tile_row * {side} + y"}, lane=f"x % {self.lanes}")
            self.let(**{self.names[self.across[-1]]: f"(tile_column * {side} + x) / {self.lanes}"})
            with self.where(*self._inside(side, side * runs)):
                address = f"{self.names[node.attr]} + ({self.index(node.index)})"
                self.line(f"const auto run = tf::load<{run}>({address});")
                with self.unrolled("k", run):
                    self.line(f"{tile}[x * {pitch} + y + k] = run.v[k];")
