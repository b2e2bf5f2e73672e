"""Plans a row reduction: how many threads share a row, and where they hold it between passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tracefuse.executors.fusion.loops import Kernel, Node, count
from tracefuse.tracer.expr import Size, ceil_divide, hint

from .choices import WARP, Choices, power_of_two

_MOST_STEPS = 8  # vectors of one operand that a thread holds in registers
_LEAST_HELD_SHARE = 0.4  # of a row that is too long for the chip; holding less is not worth the fewer blocks


@dataclass(frozen=True)
class Stretch:
    """The vectors of a row from `start` to `stop`, or to its end, and where their held loads are."""

    home: Literal["registers", "shared", "memory"]
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Plan:
    group: int  # the threads that share a row
    steps: int | None  # the vectors that each takes of the first stretch, if that loop is unrolled
    held: Sequence[Node] = ()  # loads that are made once, before the first pass
    stretches: Sequence[Stretch] = (Stretch("memory"),)

    @property
    def is_whole(self) -> bool:
        """Whether no pass has to read from memory again."""
        return self.stretches[-1].home != "memory"


@dataclass(frozen=True)
class Planner:
    kernel: Kernel
    choices: Choices
    lanes: int
    vectors: Size  # in a row
    uses: Sequence[Sequence[Node]]  # the loads of each pass
    run: int | None  # a row's threads in each warp, if rows are interleaved for a transposed operand

    @property
    def is_layered(self) -> bool:
        """Whether rows with column sums are so short that a block takes several at a time."""
        return bool(self.kernel.columns) and isinstance(self.vectors, int) and self.vectors <= WARP

    def rows_in_block(self, group: int) -> int:
        threads = self.choices.threads
        if self.run:
            return WARP // self.run
        if self.is_layered:
            return max(WARP // group, power_of_two(hint(count(self.kernel.serial)), threads // group))
        return 1 if self.kernel.columns else max(1, threads // group)

    def plan(self) -> Plan:
        kernel, choices, vectors = self.kernel, self.choices, self.vectors
        loads = [node for node in dict.fromkeys(n for used in self.uses for n in used) if not node.awaits]
        again = [node for node in loads if sum(node in used for used in self.uses) > 1]
        sums = self.lanes * sum(max(4, node.dtype.itemsize) for node in kernel.columns)
        threads = hint(count(kernel.outer)) * choices.threads
        # A block that holds a row loads nothing while it computes, so it leaves room for another beside it.
        is_crowded = bool(again) and not kernel.columns and 2 * threads > choices.busy_threads
        group = self._group(self._size(loads) + sums, choices.threads if is_crowded else choices.row_threads)
        shared_bytes = choices.shared_bytes * (1 if is_crowded else 2) // self.rows_in_block(group)
        steps = ceil_divide(vectors, group)
        if isinstance(steps, int) and isinstance(vectors, int):
            # Sums have nowhere else to live, so a kernel that has them may use more of its registers.
            room = choices.register_bytes + min(steps * sums, choices.register_bytes * 3 // 4)
            most_steps = _MOST_STEPS if again or sums else choices.vectors
            for held in (loads, again):
                if held and steps <= most_steps and steps * (self._size(held) + sums) <= room:
                    return Plan(group, steps, held, [Stretch("registers")])
            if again and vectors * self._size(again) <= shared_bytes and not self.run:
                return Plan(group, steps if kernel.columns else None, again, [Stretch("shared")])
        if kernel.columns:
            return Plan(group, hint(steps))
        if again and not self.run and (plan := self._in_stretches(group, again, shared_bytes)):
            return plan
        return Plan(min(group, choices.threads) if threads >= 2 * choices.busy_threads else group, None)

    def _size(self, loads: Sequence[Node]) -> int:
        return self.lanes * sum(node.attr.dtype.itemsize for node in loads)

    def _group(self, bytes_per_step: int, most: int) -> int:
        choices, vectors, tasks = self.choices, hint(self.vectors), hint(count(self.kernel.outer))
        each = max(1, min(choices.vectors, choices.register_bytes // max(1, bytes_per_step)))
        while each > 1 and tasks * vectors < each * choices.busy_threads:
            each //= 2
        wanted = max(-(-vectors // each), min(vectors, 16))
        if self.is_layered:
            return power_of_two(vectors, WARP)
        if self.run:
            return self.run * power_of_two(-(-wanted // self.run), choices.row_threads // WARP)
        return min(most, -(-wanted // WARP) * WARP) if self.kernel.columns else power_of_two(wanted, most)

    def _in_stretches(self, group: int, held: Sequence[Node], shared_bytes: int) -> Plan | None:
        """Fill the registers, then shared memory, and read the rest again.

        A row whose length varies gets room for the power of two that its recorded length rounds up to.
        """
        size, vectors = self._size(held), self.vectors
        wanted = vectors if isinstance(vectors, int) else power_of_two(hint(vectors), 2**31)
        steps = min(_MOST_STEPS, self.choices.register_bytes // size, -(-wanted // group))
        in_registers = steps * group
        on_chip = in_registers + max(0, min(wanted - in_registers, shared_bytes // size // group * group))
        if on_chip < _LEAST_HELD_SHARE * hint(vectors):
            return None
        stretches = [Stretch("registers", 0, in_registers)] if steps else []
        if on_chip > in_registers:
            stretches.append(Stretch("shared", in_registers, on_chip))
        if not isinstance(vectors, int) or on_chip < vectors:
            stretches.append(Stretch("memory", on_chip))
        return Plan(group, steps or None, held, stretches)
