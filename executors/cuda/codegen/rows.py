"""Row reductions. A group of threads takes a row, and holds it on chip between passes if it fits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from tracefuse.executors.fusion.loops import Kernel, Node, Store, count, ordered
from tracefuse.executors.fusion.realize import COSTLY
from tracefuse.executors.fusion.writer import C_TYPES, Assignment, Texts, assignments, identity, totals_in
from tracefuse.tracer.expr import ceil_divide, hint

from .choices import WARP, Choices, power_of_two
from .lanes import run_beside, vectorise
from .online import SUM_EXP, online, peak_of
from .vectors import COMBINERS, VectorWriter, element

_MOST_STEPS = 8  # vectors of one operand that a thread holds in registers


def rows(kernel: Kernel, choices: Choices) -> VectorWriter:
    def planned(kernel: Kernel) -> _Rows:
        # A column's accumulator belongs to one lane, so rows must not shift.
        may_peel = len(kernel.inner) == 1 and not kernel.columns
        writer = _Rows(vectorise(kernel, choices.least_peeled if may_peel else None), choices)
        if not kernel.columns and hint(count(writer.across)) > WARP // 2:
            writer.run = run_beside(vectorise(kernel).kernel if writer.peel else writer.kernel, kernel.outer)
        return writer

    plain, streamed = planned(kernel), online(kernel)
    # A store over its own input must stay in the last pass.
    if streamed is None or any(s.reuses for _, stores in streamed.passes()[:-1] for s in stores):
        return plain
    is_long = hint(count(kernel.inner)) >= choices.least_online
    return planned(streamed) if not plain.plan().held or (is_long and len(streamed.passes()) == 1) else plain


def _roots(folds: list[Node], stores: list[Store]) -> list[Node]:
    return [*(node.args[0] for node in folds), *(root for store in stores for root in store.roots)]


@dataclass(frozen=True)
class _Plan:
    group: int  # the threads that share a row
    steps: int | None  # the vectors that each takes, if that loop is unrolled
    held: Sequence[Node] = ()  # loads that are made once, before the first pass
    in_shared: bool = False


class _Rows(VectorWriter):
    run: int | None = None  # a row's threads in each warp, if rows are interleaved for a transposed operand

    @cached_property
    def is_layered(self) -> bool:
        """Whether rows with column sums are so short that a block takes several at a time."""
        vectors = count(self.across)
        return bool(self.kernel.columns) and isinstance(vectors, int) and vectors <= WARP

    def _is_per_row(self, node: Node) -> bool:
        """Whether each element of each row has its own value. Others, such as a weight, stay in the cache."""
        slow = {*self.kernel.outer, *self.kernel.serial}
        return self.lane in node.axes and (not slow or not slow.isdisjoint(node.axes))

    def _needed_by_pass(self) -> list[list[Node]]:
        needed = (ordered(_roots(*each), self.kernel.rows) for each in self.kernel.passes())
        return [list(filter(self._is_per_row, nodes)) for nodes in needed]

    def _loads_by_pass(self) -> list[list[Node]]:
        return [[node for node in needed if node.op == "load"] for needed in self._needed_by_pass()]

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
        if self.is_layered:
            group = power_of_two(hint(vectors), WARP)
        elif self.run:
            group = self.run * power_of_two(-(-wanted // self.run), choices.row_threads // WARP)
        elif kernel.columns:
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
            fits = vectors * size(again) * self._per_block(group) <= choices.shared_bytes
            if again and fits and not self.run:
                return _Plan(group, steps if kernel.columns else None, again, in_shared=True)
        if kernel.columns:
            return _Plan(group, hint(steps))
        is_busy = tasks * self.threads >= 2 * choices.busy_threads
        return _Plan(min(group, self.threads) if is_busy else group, None)

    def _worth_keeping(self, plan: _Plan) -> list[list[Node]]:
        """For each pass, the results that stay in registers, so that later ones need not compute them."""
        passes, kernel = self.kernel.passes(), self.kernel
        keeps: list[list[Node]] = [[] for _ in passes]
        if not plan.held or plan.in_shared or plan.steps is None:
            return keeps
        done: set[Node] = set()
        live: list[Node] = []
        most = 0
        for at, needed in enumerate(self._needed_by_pass()[:-1]):
            done.update(node for node in needed if node.dtype.is_floating_point and node.op != "load")
            later = [root for each in passes[at + 1 :] for root in _roots(*each)]
            pending = ordered(later, {*kernel.rows, *done, *plan.held})
            used = dict.fromkeys([*later, *(operand for node in pending for operand in node.operands)])
            before, live = live, [n for n in used if n in done or n in plan.held]
            keeps[at] += [node for node in live if node in done and node not in before]
            most = max(most, sum((n.dtype if n in done else n.attr.dtype).itemsize for n in live))
        is_free = most <= sum(node.attr.dtype.itemsize for node in plan.held)
        fits = plan.steps * self.lanes * (most + 4 * len(kernel.columns)) <= self.choices.register_bytes
        is_costly = any(node.op in COSTLY for keep in keeps for node in keep)
        return keeps if is_free or (fits and is_costly) else [[] for _ in passes]

    def _per_block(self, group: int) -> int:
        if self.run:
            return WARP // self.run
        if self.is_layered:
            return max(WARP // group, power_of_two(hint(count(self.kernel.serial)), self.threads // group))
        return 1 if self.kernel.columns else max(1, self.threads // group)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan()
        self.group, self.steps, per_block = plan.group, plan.steps, self._per_block(plan.group)
        self.threads = self.group * per_block
        self.widen(kernel.rows, count(kernel.inner) // self.group)
        self.widen(kernel.columns, count(kernel.serial))
        if plan.held:
            self.features.append("shared" if plan.in_shared else "registers")
        self.streams = plan.steps is None or len(kernel.passes()) == 1
        if per_block > 1:
            self.features.append("short")
        for node in (n for used in self._loads_by_pass() for n in used if n not in plan.held):
            self.passes[node] = self.passes.get(node, 0) + 1

        if run := self.run:
            self.features.append("interleaved")
            self.let(member=f"thread / {WARP} * {run} + thread % {run}", layer=f"thread % {WARP} / {run}")
        else:
            self.let(member=f"thread % {self.group}", layer=f"thread / {self.group}")
        if self.is_layered:
            self.take("block", kernel.outer, 1)
        else:
            self.take(f"block * {per_block} + layer", kernel.outer, per_block)
        if self.peel:
            self.bound_row()
        arrays = self.accumulators((plan.steps or 1) * self.lanes)
        entries = {node: f"{array}[step * {self.lanes} + lane]" for node, array in arrays.items()}
        with self._each_row(per_block):
            self.hoist(self.kernel.roots, kernel.inner)
            packs = self._hold(plan, per_block)
            kept: Texts = {}
            for (folds, stores), keep in zip(kernel.passes(), self._worth_keeping(plan)):
                self.hoist(self.kernel.roots, kernel.inner)
                kept |= self._pass(folds, stores, entries, packs, kept, keep)
            if stores := kernel.stores_over(serial=True, inner=False):
                with self.where(self.active, "member == 0"):
                    self.scalar(stores)
        if self.is_layered:
            self.reduce_layers(arrays, self.group)
        if stores := kernel.stores_over(serial=False, inner=True):
            with self.where("layer == 0" if self.is_layered else "true"), self._along_row():
                self.vector(stores, known=totals_in(entries))

    @contextmanager
    def _each_row(self, layers: int) -> Iterator[None]:
        serial = self.kernel.serial
        if not self.is_layered:
            with self.strided("row", serial, "0", 1, unroll=1) if serial else self.block():
                yield
            return
        # Shuffles need whole warps, so a layer that has no row left goes through the first again.
        with self.loop("start", "0", self.index(count(serial)), layers, unroll=1):
            self.let(turn="start + layer")
            self.line(f"bool active = turn < {self.index(count(serial))};")
            if (limit := self.within_limit(serial)) != "true":
                with self.block():
                    self.unflatten("turn", serial)
                    self.line(f"active = active && {limit};")
            self.let(row="active ? turn : 0")
            self.unflatten("row", serial)
            self.active = "active"
            yield
            self.active = "true"

    @contextmanager
    def _along_row(self) -> Iterator[None]:
        """A loop over the whole vectors that this thread takes."""
        vectors = count(self.across)
        if self.steps is not None:
            with self.unrolled("step", self.steps):
                self.let(place=f"step * {self.group} + member")
                self.unflatten("place", self.across)
                inside = "true" if self.steps * self.group == vectors else f"place < {self.index(vectors)}"
                inside = "place >= first && place < last" if self.peel else inside
                with self.where(inside, self.within_limit(self.across)):
                    yield
        elif self.peel:
            with self.loop("place", "first + member", "last", self.group, self.choices.vectors):
                self.unflatten("place", self.across)
                yield
        else:
            with self.strided("place", self.across, "member", self.group, self.choices.vectors):
                yield

    def _hold(self, plan: _Plan, per_block: int) -> dict[Node, str]:
        """Start a row's loads together. A thread reads back only its own, so no barrier follows."""
        packs, vectors = {}, hint(count(self.across))
        if plan.in_shared:
            self.line("extern __shared__ __align__(16) u8 on_chip[];")
        for node in sorted(plan.held, key=lambda node: -node.attr.dtype.itemsize):
            name, type = self.fresh("row"), self.pack(node.attr)
            if plan.in_shared:
                own = f" + layer * {vectors}" if per_block > 1 else ""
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
                    if picked := self.load_covered(node):
                        self.line(f"{pack} = {picked};")
                        continue
                    with self.unrolled("lane", self.lanes):
                        for operand in node.operands:
                            self.value(operand)
                        self.line(f"{pack}.v[lane] = {self.load(node)};")
        return packs

    def _pass(
        self,
        folds: list[Node],
        stores: list[Store],
        entries: Texts,
        packs: Texts,
        kept: Texts,
        keep: list[Node],
    ) -> Texts:
        """One pass over the row, which has `packs` and `kept` at hand. Returns where it has put `keep`."""
        totals = {node: self.fresh("total") for node in folds if node not in entries}
        peaks = {node: peak_of(node) for node in totals if node.attr.combine == SUM_EXP}
        for node, total in totals.items():
            start = identity("sum" if node in peaks else node.attr.combine, node.dtype)
            self.line(f"{self.register(node)} {total} = {start};")
        places = {}
        for node in keep:
            array = self.fresh("kept")
            self.line(f"{C_TYPES[node.dtype]} {array}[{self.steps} * {self.lanes}];")
            places[node] = f"{array}[step * {self.lanes} + lane]"
        plain = self.updates({n: totals[n] for n in totals if n not in (*peaks, *peaks.values())})
        plain += self.updates({n: entries[n] for n in folds if n in entries}, self.active)

        @contextmanager
        def updating(lanes: int) -> Iterator[list[Assignment]]:
            """An online sum takes a vector's values together, to rescale once for all of them."""
            terms = {node: self.fresh("terms") for node in peaks}
            for node, array in terms.items():
                self.line(f"{self.register(node)} {array}[{lanes}];")
            lane = "lane" if lanes > 1 else 0
            yield plain + assignments({node.args[0]: f"{array}[{lane}]" for node, array in terms.items()})
            for node, array in terms.items():
                self.line(f"tf::add_exponentials({totals[peaks[node]]}, {totals[node]}, {array});")

        with self._along_row(), updating(self.lanes) as others:
            known, needed = dict(kept), ordered(_roots(folds, stores), {*self.kernel.rows, *kept})
            for node in filter(packs.__contains__, needed):
                name = self.fresh("held")
                self.line(f"const auto {name} = {packs[node]};")
                known[node] = element(f"{name}.v[lane]", node)
            self.vector(stores, others + assignments(places), known, self.active)
        if self.peel:
            with self.along_edges("member", self.group), updating(1) as others:
                self.scalar(stores, others, self.active)
        for node in sorted(totals, key=peaks.__contains__):
            total = totals[node]
            if node in peaks:
                self.features.append("online")
                total = f"tf::rescaled({total}, {totals[peaks[node]]}, {self.names[peaks[node]]})"
            self._reduce(node, total, COMBINERS["sum" if node in peaks else node.attr.combine])
        return places

    def _reduce(self, node: Node, total: str, combiner: str) -> None:
        type = self.register(node)
        shared = f"({type}*)0"
        if self.group > WARP or self.run:
            shared = self.shared(type, self.total_dtype(node).itemsize, self.threads // (self.run or WARP))
        self.names[node] = self.fresh("t")
        function = f"reduce_runs<{self.run}, {self.threads}" if self.run else f"reduce_row<{self.group}"
        reduced = f"tf::{function}, {combiner}>({total}, {shared})"
        self.line(f"const {C_TYPES[node.dtype]} {self.names[node]} = {reduced};")
