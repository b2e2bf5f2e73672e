"""Row reductions. A group of threads takes a row, and holds it on chip between passes if it fits."""

from collections.abc import Iterator
from contextlib import contextmanager

from tracefuse.executors.fusion.loops import Kernel, Node, Store, axes_of, count, ordered, span
from tracefuse.executors.fusion.realize import COSTLY
from tracefuse.executors.fusion.writer import C_TYPES, Assignment, Texts, assignments, identity, totals_in
from tracefuse.tracer.expr import exact_quotient, hint

from .choices import WARP, Choices
from .holding import Plan, Planner, Stretch
from .lanes import run_beside, vectorise
from .online import SUM_EXP, online, peak_of
from .vectors import COMBINERS, VectorWriter, element


def rows(kernel: Kernel, choices: Choices) -> VectorWriter:
    def planned(kernel: Kernel) -> _Rows:
        # A column's accumulator belongs to one lane, so rows must not shift.
        writer = _Rows(vectorise(kernel, None if kernel.columns else choices.least_peeled), choices)
        if len(kernel.inner) > 1 and not kernel.columns:
            writer = _Rows(vectorise(kernel, choices.least_peeled // 2), choices)
            if writer.peel and not writer.mask_edges():
                writer = _Rows(vectorise(kernel), choices)
        if not kernel.columns and hint(count(writer.across)) > WARP // 2:
            writer.run = run_beside(vectorise(kernel).kernel if writer.peel else writer.kernel, kernel.outer)
        return writer

    plain, streamed = planned(kernel), online(kernel)
    # A store over its own input must stay in the last pass.
    if streamed is None or any(s.reuses for _, stores in streamed.passes()[:-1] for s in stores):
        return plain
    is_long = hint(count(kernel.inner)) >= choices.least_online
    is_whole = plain.planner().plan().is_whole
    return planned(streamed) if not is_whole or (is_long and len(streamed.passes()) == 1) else plain


def _roots(folds: list[Node], stores: list[Store]) -> list[Node]:
    return [*(node.args[0] for node in folds), *(root for store in stores for root in store.roots)]


class _Rows(VectorWriter):
    run: int | None = None  # a row's threads in each warp, if rows are interleaved for a transposed operand

    def mask_edges(self) -> bool:
        """For a row of many short runs: load the vectors at their edges whole, and mask the lanes outside.

        Returns whether that is possible: what a masked lane reads must lie inside its buffer.
        """
        assert self.peel is not None
        kernel, loads = (
            self.kernel,
            [n for n in self.kernel.nodes if n.op == "load" and self._varies_in_run(n)],
        )
        self.masked = (
            axes_of(self.peel.shift).isdisjoint(kernel.inner)
            and all(self.is_vector_load(node) and not node.operands for node in loads)
            and all(exact_quotient(span(node.attr), self.lanes) is not None for node in loads)
            and all(self.is_vector(store.offset) for store in kernel.stores_over(serial=True, inner=True))
            and not any(
                node.op in ("check", "past_end") and self._varies_in_run(node) for node in kernel.nodes
            )
            and not any(node.attr.combine == SUM_EXP for node in kernel.rows)
        )
        return self.masked

    def _varies_in_run(self, node: Node) -> bool:
        return self.lane in node.axes

    def _is_per_row(self, node: Node) -> bool:
        """Whether each element of each row has its own value. Others, such as a weight, stay in the cache."""
        slow = {*self.kernel.outer, *self.kernel.serial}
        return self.lane in node.axes and (not slow or not slow.isdisjoint(node.axes))

    def _needed_by_pass(self) -> list[list[Node]]:
        needed = (ordered(_roots(*each), self.kernel.rows) for each in self.kernel.passes())
        return [list(filter(self._is_per_row, nodes)) for nodes in needed]

    def _loads_by_pass(self) -> list[list[Node]]:
        return [[node for node in needed if node.op == "load"] for needed in self._needed_by_pass()]

    def planner(self) -> Planner:
        return Planner(
            self.kernel, self.choices, self.lanes, count(self.across), self._loads_by_pass(), self.run
        )

    def _worth_keeping(self, plan: Plan) -> list[list[Node]]:
        """For each pass, the results that stay in registers, so that later ones need not compute them."""
        passes, kernel = self.kernel.passes(), self.kernel
        keeps: list[list[Node]] = [[] for _ in passes]
        if plan.stretches[0].home != "registers" or plan.steps is None:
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

    def write(self) -> None:
        kernel, planner = self.kernel, self.planner()
        self.plan = plan = planner.plan()
        self.group, self.is_layered = plan.group, planner.is_layered
        per_block = planner.rows_in_block(plan.group)
        self.threads = self.group * per_block
        self.widen(kernel.rows, count(kernel.inner) // self.group)
        self.widen(kernel.columns, count(kernel.serial))
        self.features += [stretch.home for stretch in plan.stretches if stretch.home != "memory"]
        if plan.held and not plan.is_whole:
            self.features.append("overflow")
        self.streams = plan.steps is None or len(kernel.passes()) == 1 or len(plan.stretches) > 1
        self.streams |= any(node.op == "keeps" for node in kernel.nodes)
        if self.masked:
            self.features.append("masked")
        if per_block > 1:
            self.features.append("short")
        vectors = hint(count(self.across))
        rest = 0 if plan.is_whole else max(0, vectors - plan.stretches[-1].start) / vectors
        for node in (node for used in planner.uses for node in used):
            self.passes[node] = (
                self.passes[node] + (rest if node in plan.held else 1) if node in self.passes else 1
            )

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
            packs = {stretch: self._hold(stretch, per_block) for stretch in plan.stretches}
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
            with self.where("layer == 0" if self.is_layered else "true"), self._along(plan.stretches[0]):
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
    def _along(self, stretch: Stretch, unroll: int | None = None) -> Iterator[None]:
        """A loop over the whole vectors of `stretch` that this thread takes."""
        steps, unroll = self.plan.steps, unroll or self.choices.vectors
        first = f"{stretch.start} + member" if stretch.start else "member"
        if steps is not None and stretch == self.plan.stretches[0]:
            with self.unrolled("step", steps):
                self.let(place=f"step * {self.group} + member")
                self.unflatten("place", self.across)
                with self.where(self._inside_row(steps, self.group), self.within_limit(self.across)):
                    yield
        elif self.peel and not self.masked:
            end = "last" if stretch.stop is None else f"tf::minimum<{self.index_type}>(last, {stretch.stop})"
            with self.loop("place", first if stretch.start else "first + member", end, self.group, unroll):
                self.unflatten("place", self.across)
                yield
        else:
            with self.strided("place", self.across, first, self.group, unroll, stretch.stop):
                yield

    def _inside_row(self, steps: int, group: int) -> str:
        """The condition that `place` is a whole vector of the row. Only the outer steps have to test it."""
        vectors = count(self.across)
        if not self.peel or self.masked:
            return "true" if steps * group == vectors else f"place < {self.index(vectors)}"
        length, *limits = self.peel.ends
        sure = length // self.lanes // group if isinstance(length, int) and not limits else 0
        return f"(step > 0 || place >= first) && (step < {sure} || place < last)"

    def _hold(self, stretch: Stretch, per_block: int) -> Texts:
        """Start a stretch's loads together. A thread reads back only its own, so no barrier follows."""
        if stretch.home == "memory":
            return {}
        packs, vectors = {}, (stretch.stop or hint(count(self.across))) - stretch.start
        if stretch.home == "shared":
            self.line("extern __shared__ __align__(16) u8 on_chip[];")
        for node in sorted(self.plan.held, key=lambda node: -node.attr.dtype.itemsize):
            name, type = self.fresh("row"), self.pack(node.attr)
            if stretch.home == "shared":
                own = f" + layer * {vectors}" if per_block > 1 else ""
                self.line(f"auto* {name} = ({type}*)(on_chip + {self.dynamic_bytes}){own};")
                self.dynamic_bytes += per_block * vectors * self.lanes * node.attr.dtype.itemsize
                packs[node] = f"{name}[place - {stretch.start}]" if stretch.start else f"{name}[place]"
            else:
                self.line(f"{type} {name}[{self.plan.steps}];")
                packs[node] = f"{name}[step]"
        if packs:
            with self._along(stretch, max(self.choices.vectors, 2 * self.choices.vectors // len(packs))):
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
        packs: dict[Stretch, Texts],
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
            self.line(f"{C_TYPES[node.dtype]} {array}[{self.plan.steps} * {self.lanes}];")
            places[node] = f"{array}[step * {self.lanes} + lane]"
        inside = f"tf::in_lanes(lane, {self.own_lanes()})" if self.masked else "true"
        plain = self.updates({n: totals[n] for n in totals if n not in (*peaks, *peaks.values())}, inside)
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

        for stretch, held in packs.items():
            known, keeping = (dict(kept), places) if stretch.home == "registers" else ({}, {})
            # Turns in flight take registers, which a held row needs for itself and for a second block.
            unroll = max(1, self.choices.vectors // 2) if self.plan.held else None
            with self._along(stretch, unroll), updating(self.lanes) as others:
                for node in filter(
                    held.__contains__, ordered(_roots(folds, stores), {*self.kernel.rows, *known})
                ):
                    name = self.fresh("held")
                    self.line(f"const auto {name} = {held[node]};")
                    known[node] = element(f"{name}.v[lane]", node)
                self.vector(stores, others + assignments(keeping), known, self.active)
        if self.peel and not self.masked:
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
