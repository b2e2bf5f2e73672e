"""What all CUDA schedules share: loops over a block's threads, and the code for one thread's vector."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, Store, axes_of, count, gathers, ordered, span
from tracefuse.executors.fusion.writer import (
    C_TYPES,
    Assignment,
    Writer,
    from_memory,
    identity,
    roots_of,
    stored_type,
)
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Size, exact_quotient, hint
from tracefuse.tracer.trace import Value

from .choices import WARP, Choices
from .lanes import Vectorised, covering, interleaved

COMBINERS = {"sum": "tf::Sum", "prod": "tf::Prod", "amax": "tf::Max", "amin": "tf::Min"}

_LONGEST_FLOAT32_SUM = 4096  # terms that one thread adds one by one


def element(text: str, load: Node) -> str:
    """The value of `load`, from the text of its stored form."""
    return f"{C_TYPES[load.dtype]}({from_memory(text, load.attr.dtype)})"


def _fits_32_bits(kernel: Kernel) -> bool:
    def reach(index: Size) -> float:
        return sum(abs(c) * math.prod(map(atom_reach, monomial)) for monomial, c in expr.terms(index).items())

    def atom_reach(atom: expr.Atom) -> float:
        if isinstance(atom, expr.Quotient):
            inner = reach(atom.dividend)
            return inner / atom.divisor + 1 if inner < 2**31 and isinstance(atom.divisor, int) else math.inf
        return atom.extent if isinstance(atom, expr.Index) and isinstance(atom.extent, int) else math.inf

    return all(reach(index) < 2**31 - 2**16 for index in (*kernel.indices, count(kernel.axes)))


class VectorWriter(Writer):
    """A schedule's `write` emits the body, in terms of `block` and `thread`, and sets the launch shape."""

    blocks: Size
    streams = False  # registers matter more than resident blocks: it keeps many loads in flight
    masked = False  # a peeled run's edges are taken as whole vectors, with the lanes outside it masked

    def __init__(self, vectorised: Vectorised, choices: Choices) -> None:
        kernel = vectorised.kernel
        super().__init__(kernel)
        self.choices, self.threads = choices, choices.threads
        self.lane, self.lanes, self.peel = vectorised.lane, hint(vectorised.lane.extent), vectorised.peel
        self.index_type = "i32" if _fits_32_bits(kernel) else "i64"
        self.names.update({axis: self.fresh("i") for axis in kernel.axes if axis is not self.lane})
        self.names[self.lane] = "lane"
        self.across = [axis for axis in kernel.inner if axis is not self.lane]  # shared out among threads
        self.features: list[str] = ["peeled"] if self.peel else []
        self.aligned: dict[Value, None] = {}  # the buffers that must start on a 16-byte boundary
        self.passes: dict[Node, float] = {}  # how often a load goes over its memory
        self.active = "true"  # the condition that this thread has work of its own
        self.widened: set[Node] = set()  # float32 sums that run in float64
        self.static_bytes = self.dynamic_bytes = 0  # of shared memory

    def write(self) -> None:
        raise NotImplementedError

    def fault_unless(self, condition: str) -> None:
        self.line(f"if ({'' if self.active == 'true' else 'active && '}!{condition}) tf::fault();")

    def _expression(self, node: Node, args: list[str]) -> str:
        if node.op == "past_end":
            return f"{args[0]} ? {self.names[node.args[1].attr]}[{self.index(node.index)}] : 0"
        return super()._expression(node, args)

    def let(self, **values: object) -> None:
        self.line(f"const {self.index_type} {', '.join(f'{n} = {v}' for n, v in values.items())};")

    def shared(self, type: str, itemsize: int, length: int) -> str:
        name = self.fresh("shared")
        self.line(f"__shared__ {type} {name}[{length}];")
        self.static_bytes += itemsize * length
        return name

    # Running totals

    def widen(self, folds: Sequence[Node], terms: Size) -> None:
        """Run float32 sums in float64 where a thread adds many `terms`, or a number that varies."""
        if not isinstance(terms, int) or terms > _LONGEST_FLOAT32_SUM:
            self.widened.update(n for n in folds if n.dtype == torch.float32 and n.attr.combine == "sum")

    def total_dtype(self, node: Node) -> torch.dtype:
        """The dtype of a running total. It has at least 32 bits, which is the least that a shuffle moves."""
        if node in self.widened:
            return torch.float64
        return node.dtype if node.dtype.itemsize >= 4 else torch.int32

    def register(self, node: Node) -> str:
        return C_TYPES[self.total_dtype(node)]

    def updates(self, totals: Mapping[Node, str], guard: str = "true") -> list[Assignment]:
        text = "" if guard == "true" else f"if ({guard}) "
        updates: list[Assignment] = []
        for node, total in totals.items():
            update = f"{total} = {COMBINERS[node.attr.combine]}()({total}, {self.register(node)}({{}}));"
            updates.append(((text + update).format, node.args[0]))
        return updates

    # Loops

    def unflatten(self, position: str, axes: Sequence[Axis]) -> None:
        for at, axis in enumerate(axes):
            step = count(axes[at + 1 :])
            text = position if step == 1 else f"{position} / ({self.index(step)})"
            self.let(**{self.names[axis]: f"{text} % ({self.index(axis.extent)})" if at else text})

    def take(self, wanted: str, axes: Sequence[Axis], per_block: int) -> None:
        """Give the thread point `wanted` of `axes`. Spare threads repeat the first, as barriers need them."""
        self.blocks = expr.ceil_divide(count(axes), per_block)
        if exact_quotient(count(axes), per_block) is not None:
            self.let(point=wanted)
        else:
            self.active = "active"
            self.line(f"const bool active = {wanted} < {self.index(count(axes))};")
            self.let(point=f"active ? {wanted} : 0")
        self.unflatten("point", axes)

    @contextmanager
    def where(self, *conditions: str) -> Iterator[None]:
        text = " && ".join(condition for condition in conditions if condition != "true")
        with ExitStack() as stack:
            if text:
                stack.enter_context(self.block(f"if ({text})"))
            yield

    @contextmanager
    def unrolled(self, name: str, steps: int) -> Iterator[None]:
        self.line("#pragma unroll")
        with self.block(f"for (int {name} = 0; {name} < {steps}; ++{name})"):
            yield

    def within_limit(self, axes: Sequence[Axis]) -> str:
        limit = self.kernel.limit
        return f"{self.names[limit[0]]} < {self.index(limit[1])}" if limit and limit[0] in axes else "true"

    @contextmanager
    def loop(self, name: str, first: str, end: str, step: int, unroll: int) -> Iterator[None]:
        self.line(f"#pragma unroll {unroll}")
        with self.block(f"for ({self.index_type} {name} = {first}; {name} < {end}; {name} += {step})"):
            yield

    @contextmanager
    def strided(
        self, name: str, axes: Sequence[Axis], first: str, step: int, unroll: int, stop: int | None = None
    ) -> Iterator[None]:
        """A loop over every `step`-th point of `axes`, or of the first `stop` of them."""
        end, limit = self.index(count(axes)), self.kernel.limit
        if stop is not None:
            end = f"tf::minimum<{self.index_type}>({end}, {stop})"
        # A branch in the loop would keep the loads of its unrolled turns from being in flight together.
        leads = limit and axes and limit[0] is axes[0]
        if limit and leads:
            end = f"tf::minimum<{self.index_type}>({end}, {self.index(limit[1] * count(axes[1:]))})"
        with self.loop(name, first, end, step, unroll):
            self.unflatten(name, axes)
            with self.where("true" if leads else self.within_limit(axes)):
                yield

    def bound_row(self) -> None:
        """A peeled row has the lanes from `head` to `tail`, and whole vectors from `first` to `last`."""
        assert self.peel is not None
        length, *limits = map(self.index, self.peel.ends)
        length = f"tf::minimum<{self.index_type}>({length}, {limits[0]})" if limits else length
        self.let(head=self.index(self.peel.shift), tail=f"head + {length}")
        self.let(first="head > 0", last=f"tail / {self.lanes}")

    def own_lanes(self) -> str:
        """The first lane of a masked vector that belongs to its run, and the first that no longer does."""
        before = f"{self.names[self.across[-1]]} * {self.lanes}"
        return f"head - {before}, tail - {before}"

    @contextmanager
    def along_edges(self, member: str, group: int) -> Iterator[None]:
        """A loop over the elements of a peeled row that no whole vector has."""
        lanes = self.lanes
        with self.loop("edge", member, str(2 * lanes), group, unroll=1):
            self.let(place=f"edge < {lanes} ? 0 : last > 0 ? last : 1", lane=f"edge % {lanes}")
            self.let(position=f"place * {lanes} + lane")
            self.unflatten("place", self.across[-1:])
            with self.where("position >= head", "position < tail", "(place < first || place >= last)"):
                yield

    # One thread's vector

    def is_vector(self, index: Size) -> bool:
        """Whether the lanes are neighbours in memory, and aligned."""
        start = index - self.lane.expr
        return self.lane not in axes_of(start) and exact_quotient(start, self.lanes) is not None

    def is_vector_load(self, node: Node) -> bool:
        whole = node.op == "load" and not (node.args and self.lane in node.args[0].axes)
        return whole and self.is_vector(node.index)

    def pack(self, buffer: Value) -> str:
        return f"tf::Pack<{stored_type(buffer.dtype)}, {self.lanes}>"

    def _address(self, buffer: Value, index: Size) -> str:
        if self.lanes > 1:
            self.aligned[buffer] = None
        return f"{self.names[buffer]} + ({self.index(index - self.lane.expr)})"

    def load_vector(self, node: Node) -> str:
        loaded = f"tf::load<{self.lanes}>({self._address(node.attr, node.index)})"
        if self.masked:  # a run that begins early in its first vector may not reach its last
            is_reached = f"{self.names[self.across[-1]]} * {self.lanes} < tail"
            return f"{is_reached} ? {loaded} : {self.pack(node.attr)}{{}}"
        return f"{self.value(node.args[0])} ? {loaded} : {self.pack(node.attr)}{{}}" if node.args else loaded

    def load_covered(self, node: Node) -> str | None:
        """An array of each lane's element, picked from whole vectors, if a few of those hold them all."""
        cover = covering(node, self.lane) if node.op == "load" and not self.is_vector_load(node) else None
        if cover is None or not all(operand in self.names for operand in gathers(node.index)):
            return None
        (start, width, distances), buffer = cover, node.attr
        self.aligned[buffer], elements = None, []
        for distance in distances:
            first = start + distance // width * width
            if (key := (buffer, first, width)) not in self.names:
                at, self.names[key] = self.index(first), self.fresh("v")
                loaded = f"tf::load<{width}>({self.names[buffer]} + ({at}))"
                if node.args:  # any element will do for a masked lane, but none outside of the buffer
                    nothing = f"tf::Pack<{stored_type(buffer.dtype)}, {width}>{{}}"
                    loaded = f"u64({at}) < u64({self.index(span(buffer))}) ? {loaded} : {nothing}"
                self.line(f"const auto {self.names[key]} = {loaded};")
            elements.append(f"{self.names[key]}.v[{distance % width}]")
        picked = self.fresh("v")
        self.line(f"const {self.pack(buffer)} {picked} = {{{{{', '.join(elements)}}}}};")
        return picked

    def vector(
        self,
        stores: Sequence[Store],
        others: Sequence[Assignment] = (),
        known: Mapping[Node, str] | None = None,
        guard: str = "true",
    ) -> None:
        """Load whole vectors, compute lane by lane, and store whole vectors if `guard` holds.

        `known` has the text of nodes that are at hand for each lane.
        """
        roots, known = roots_of(stores, others), dict(known or {})
        self.hoist(roots, [self.lane], known)
        for node in ordered(roots, {*self.names, *known}):
            if picked := self.load_covered(node):
                known[node] = element(f"{picked}.v[lane]", node)
            # An address or mask that comes from `known` is at hand only inside the loop over the lanes.
            elif self.is_vector_load(node) and all(operand in self.names for operand in node.operands):
                pack = self.fresh("v")
                self.line(f"const auto {pack} = {self.load_vector(node)};")
                known[node] = element(f"{pack}.v[lane]", node)
        places, writes = self._packs_for(stores)
        with self.unrolled("lane", self.lanes):
            self.names.update(known)
            self.scalar([store for store in stores if store not in places], others, guard)
            for store, place in places.items():
                self.line(f"{place} = {self.to_memory(store.value, store.buffer.dtype)};")
        with self.where(guard if writes else "true"):
            for write in writes:
                self.line(write)

    def _packs_for(self, stores: Sequence[Store]) -> tuple[Mapping[Store, str], list[str]]:
        """Where a lane leaves its value for each store in vectors, and the lines that make those stores."""
        places, writes = {}, []
        for store in stores:
            is_addition = store.combine == "sum" and store.buffer.dtype == torch.float32 and self.lanes > 1
            if self.is_vector(store.offset) and (not store.combine or is_addition):
                pack, address = self.fresh("w"), self._address(store.buffer, store.offset)
                self.line(f"{self.pack(store.buffer)} {pack};")
                places[store] = f"{pack}.v[lane]"
                function, lanes = (
                    "add_to" if store.combine else "store",
                    f", {self.own_lanes()}" if self.masked else "",
                )
                writes.append(f"tf::{function}<{self.lanes}>({address}, {pack}{lanes});")
        for members, start in interleaved(stores, self.lane):
            buffer, length, packs = members[0].buffer, len(members) * self.lanes, self.fresh("w")
            width = math.gcd(length, 16 // buffer.dtype.itemsize, *expr.terms(start).values())
            self.aligned[buffer] = None
            self.line(f"tf::Pack<{stored_type(buffer.dtype)}, {width}> {packs}[{length // width}];")
            for turn, store in enumerate(members):
                at = f"(lane * {len(members)} + {turn})"
                places[store] = f"{packs}[{at} / {width}].v[{at} % {width}]"
            for number in range(length // width):
                address = f"{self.names[buffer]} + ({self.index(start + number * width)})"
                writes.append(f"tf::store<{width}>({address}, {packs}[{number}]);")
        return places, writes

    def scalar(self, stores: Sequence[Store], others: Sequence[Assignment] = (), guard: str = "true") -> None:
        for make, node in others:
            self.line(make(self.value(node)))
        prefix = "" if guard == "true" else f"if ({guard}) "
        for store in stores:
            value, offset = self.to_memory(store.value, store.buffer.dtype), self.index(store.offset)
            buffer = self.names[store.buffer]
            if store.combine:
                self.line(f"{prefix}tf::atomic<{COMBINERS[store.combine]}>({buffer} + ({offset}), {value});")
            else:
                self.line(f"{prefix}{buffer}[{offset}] = {value};")

    def reduce_layers(self, arrays: Mapping[Node, str], width: int) -> None:
        """Leave the totals of the block's layers, each of `width` threads, in the first one's `arrays`."""
        self.features.append("layered")
        itemsize = max(self.total_dtype(node).itemsize for node in arrays)
        shared = self.shared(f"u{8 * itemsize}", itemsize, self.threads // max(1, WARP // width) * self.lanes)
        for node, array in arrays.items():
            combiner = COMBINERS[node.attr.combine]
            self.line(f"tf::reduce_layers<{width}, {self.threads}, {combiner}>({array}, {shared});")

    def accumulators(self, length: int) -> dict[Node, str]:
        """An array for each column reduction or scan."""
        arrays = {node: self.fresh("column") for node in self.kernel.columns}
        for node, name in arrays.items():
            self.line(f"{self.register(node)} {name}[{length}];")
            self.line(f"tf::fill({name}, {identity(node.attr.combine, node.dtype)});")
        return arrays
