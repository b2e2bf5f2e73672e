"""Row reductions. A group of threads takes a row, and holds it on chip between passes if it fits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...tracer.expr import ceil_divide, hint
from ..fusion.loops import Kernel, Node, Store, count, ordered
from ..fusion.writer import C_TYPES, identity
from .choices import WARP, Choices, power_of_two
from .lanes import vectorise
from .online import SUM_EXP, online, peak_of
from .vectors import COMBINERS, VectorWriter, element, register, updates

_MOST_STEPS = 8  # vectors of one operand that a thread holds in registers


def rows(kernel: Kernel, choices: Choices) -> VectorWriter:
    def planned(kernel: Kernel) -> _Rows:
        # A column's accumulator belongs to one lane, so rows must not shift.
        may_peel = len(kernel.inner) == 1 and not kernel.columns
        return _Rows(vectorise(kernel, choices.least_peeled if may_peel else None), choices)

    plain, streamed = planned(kernel), online(kernel)
    # A store over its own input must stay in the last pass.
    if streamed is None or any(s.reuses for _, stores in streamed.passes()[:-1] for s in stores):
        return plain
    is_long = hint(count(kernel.inner)) >= choices.least_online
    return planned(streamed) if not plain.plan().held or (is_long and len(streamed.passes()) == 1) else plain


@dataclass(frozen=True)
class _Plan:
    group: int  # the threads that share a row
    steps: int | None  # the vectors that each takes, if that loop is unrolled
    held: Sequence[Node] = ()  # loads that are made once, before the first pass
    in_shared: bool = False


class _Rows(VectorWriter):
    def _needed(self, folds: list[Node], stores: list[Store]) -> list[Node]:
        return ordered([*(n.args[0] for n in folds), *(r for s in stores for r in s.roots)], self.kernel.rows)

    def _loads_by_pass(self) -> list[list[Node]]:
        """The loads that bring new memory for each row. Others, such as a weight, stay in the cache."""
        kernel = self.kernel
        slow = {*kernel.outer, *kernel.serial}
        return [
            [
                node
                for node in self._needed(folds, stores)
                if node.op == "load" and self.lane in node.axes and (node.axes & slow or not slow)
            ]
            for folds, stores in kernel.passes()
        ]

    def plan(self) -> _Plan:
        kernel, choices, uses = self.kernel, self.choices, self._loads_by_pass()
        loads = [node for node in dict.fromkeys(n for used in uses for n in used) if not node.awaits]
        again = [node for node in loads if sum(node in used for used in uses) > 1]
        sums = self.lanes * sum(max(4, node.dtype.itemsize) for node in kernel.columns)

        def size(held: list[Node]) -> int:
            return self.lanes * sum(node.attr.dtype.itemsize for node in held)

        vectors = count(self.across)
        each = max(1, min(choices.vectors, choices.register_bytes // max(1, size(loads) + sums)))
        tasks = hint(count(kernel.outer))
        while each > 1 and tasks * hint(vectors) < each * choices.busy_threads:
            each //= 2
        wanted = max(-(-hint(vectors) // each), min(hint(vectors), 16))
        if kernel.columns:
            group = min(choices.row_threads, -(-wanted // WARP) * WARP)
        else:
            group = power_of_two(wanted, choices.row_threads)
        steps = ceil_divide(vectors, group)
        if isinstance(steps, int) and isinstance(vectors, int):
            # Sums have nowhere else to live, so a kernel that has them may use more of its registers.
            room = choices.register_bytes + min(steps * sums, choices.register_bytes * 3 // 4)
            most_steps = _MOST_STEPS if again or sums else choices.vectors
            for held in (loads, again):
                if held and steps <= most_steps and steps * (size(held) + sums) <= room:
                    return _Plan(group, steps, held)
            if again and vectors * size(again) * self._per_block(group) <= choices.shared_bytes:
                return _Plan(group, steps if kernel.columns else None, again, in_shared=True)
        if kernel.columns:
            return _Plan(group, hint(steps))
        return _Plan(
            min(group, self.threads) if tasks * self.threads >= 2 * choices.busy_threads else group, None
        )

    def _per_block(self, group: int) -> int:
        return 1 if self.kernel.columns else max(1, self.threads // group)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan()
        self.group, self.steps, per_block = plan.group, plan.steps, self._per_block(plan.group)
        self.threads = self.group * per_block
        if plan.held:
            self.features.append("shared" if plan.in_shared else "registers")
        self.streams = plan.steps is None or len(kernel.passes()) == 1
        if per_block > 1:
            self.features.append("short")
        for node in (n for used in self._loads_by_pass() for n in used if n not in plan.held):
            self.passes[node] = self.passes.get(node, 0) + 1

        self.let(member=f"thread % {self.group}")
        self.take(f"block * {per_block} + thread / {self.group}", kernel.outer, per_block)
        if self.peel:
            self.bound_row()
        arrays = self.accumulators((plan.steps or 1) * self.lanes)
        entries = {node: f"{array}[step * {self.lanes} + lane]" for node, array in arrays.items()}
        with self.strided("row", kernel.serial, "0", 1, unroll=1) if kernel.serial else self.block():
            self.hoist(self.roots, kernel.inner)
            packs = self._hold(plan, per_block)
            for folds, stores in kernel.passes():
                self.hoist(self.roots, kernel.inner)
                self._pass(folds, stores, entries, packs)
            if stores := kernel.stores_over(serial=True, inner=False):
                with self.where(self.active, "member == 0"):
                    self.scalar(stores)
        if stores := kernel.stores_over(serial=False, inner=True):
            with self._along_row():
                self.vector(stores, known={n: f"{C_TYPES[n.dtype]}({entry})" for n, entry in entries.items()})

    @contextmanager
    def _along_row(self) -> Iterator[None]:
        """A loop over the whole vectors that this thread takes."""
        vectors = count(self.across)
        if self.steps is not None:
            with self.unrolled("step", self.steps):
                self.let(place=f"step * {self.group} + member")
                self.unflatten("place", self.across)
                inside = "true" if self.steps * self.group == vectors else f"place < {self.index(vectors)}"
                with self.where(
                    "place >= first && place < last" if self.peel else inside, self.within_limit(self.across)
                ):
                    yield
        elif self.peel:
            with self.loop("place", "first + member", "last", self.group, self.choices.vectors):
                self.unflatten("place", self.across)
                yield
        else:
            with self.strided("place", self.across, "member", self.group, self.choices.vectors):
                yield

    @contextmanager
    def _along_edges(self) -> Iterator[None]:
        """A loop over the elements of a peeled row that no whole vector has."""
        lanes = self.lanes
        with self.loop("edge", "member", str(2 * lanes), self.group, unroll=1):
            self.let(place=f"edge < {lanes} ? 0 : last > 0 ? last : 1", lane=f"edge % {lanes}")
            self.let(position=f"place * {lanes} + lane")
            self.unflatten("place", self.across)
            with self.where("position >= head", "position < tail", "(place < first || place >= last)"):
                yield

    def _hold(self, plan: _Plan, per_block: int) -> dict[Node, str]:
        """Start a row's loads together. A thread reads back only its own, so no barrier follows."""
        packs, vectors = {}, hint(count(self.across))
        if plan.in_shared:
            self.line("extern __shared__ __align__(16) u8 on_chip[];")
        for node in sorted(plan.held, key=lambda node: -node.attr.dtype.itemsize):
            name, type = self.fresh("row"), self.pack(node.attr)
            if plan.in_shared:
                own = f" + thread / {self.group} * {vectors}" if per_block > 1 else ""
                self.line(f"auto* {name} = ({type}*)(on_chip + {self.dynamic_bytes}){own};")
                self.dynamic_bytes += per_block * vectors * self.lanes * node.attr.dtype.itemsize
            else:
                self.line(f"{type} {name}[{plan.steps}];")
            packs[node] = f"{name}[{'place' if plan.in_shared else 'step'}]"
        if packs:
            with self._along_row():
                for node, pack in packs.items():
                    if self.is_vector_load(node):
                        self.line(f"{pack} = {self.load_vector(node)};")
                        continue
                    with self.unrolled("lane", self.lanes):
                        for operand in node.operands:
                            self.value(operand)
                        self.line(f"{pack}.v[lane] = {self.load(node)};")
        return packs

    def _pass(
        self, folds: list[Node], stores: list[Store], entries: dict[Node, str], packs: dict[Node, str]
    ) -> None:
        if not folds and not stores:
            return
        needed = self._needed(folds, stores)
        totals = {node: self.fresh("total") for node in folds if node not in entries}
        peaks = {node: peak_of(node) for node in totals if node.attr.combine == SUM_EXP}
        for node, total in totals.items():
            start = identity("sum" if node in peaks else node.attr.combine, node.dtype)
            self.line(f"{register(node)} {total} = {start};")
        plain = updates({n: entries.get(n) or totals[n] for n in folds if n not in (*peaks, *peaks.values())})

        def fold(whole: bool) -> None:
            lanes = self.lanes if whole else 1
            terms = {node: self.fresh("terms") for node in peaks}
            for node, array in terms.items():
                self.line(f"{register(node)} {array}[{lanes}];")
            at = "lane" if lanes > 1 else "0"
            others = [*plain, *((f"{array}[{at}] = {{}};".format, n.args[0]) for n, array in terms.items())]
            if whole:
                known = {node: self.fresh("held") for node in packs if node in needed}
                for node, name in known.items():
                    self.line(f"const auto {name} = {packs[node]};")
                known = {node: element(f"{name}.v[lane]", node) for node, name in known.items()}
                self.vector(stores, others, known, self.active)
            else:
                self.scalar(stores, others, self.active)
            for node, array in terms.items():
                self.line(f"tf::add_exponentials({totals[peaks[node]]}, {totals[node]}, {array});")

        with self._along_row():
            fold(whole=True)
        if self.peel:
            with self._along_edges():
                fold(whole=False)
        for node in sorted(totals, key=peaks.__contains__):
            total, combine = totals[node], node.attr.combine
            if node in peaks:
                self.features.append("online")
                total = f"tf::rescaled({total}, {totals[peaks[node]]}, {self.names[peaks[node]]})"
            self._reduce(node, total, COMBINERS["sum" if node in peaks else combine])

    def _reduce(self, node: Node, total: str, combiner: str) -> None:
        type = register(node)
        shared = f"({type}*)0"
        if self.group > WARP:
            shared = self.shared(type, max(4, node.dtype.itemsize), self.threads // WARP)
        self.names[node] = self.fresh("t")
        reduced = f"tf::reduce_row<{self.group}, {combiner}>({total}, {shared})"
        self.line(f"const {C_TYPES[node.dtype]} {self.names[node]} = {reduced};")
