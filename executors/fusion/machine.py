"""The facts about a machine that schedules depend on."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Thresholds for splitting work. No split, and so no result, depends on the number of threads."""

    tasks: int  # independent pieces of work that keep the machine busy
    task_elements: int  # the least that is worth a task
    columns_per_task: int
    accumulators: int  # column sums that one task can hold while it also reduces rows
    longest_column: int  # added up one by one; a longer one is summed in chunks, for accuracy
    waves: int = 1  # long columns are cut into this many times `tasks`, so that the last to finish are short
    busy_width: int = 1  # tasks that reduce rows and columns count for less where rows are shorter than this
    one_step_elements: int = 0  # up to this size, a second kernel for column sums costs more than it saves
    ordered_sum_elements: float = math.inf  # tasks of this size add up column sums in order, in one kernel
    stores_in_order: bool = False  # along a serial axis, so that the last store to a place stays
    short_axis: int = 0  # an axis up to this length is unrolled, so each of its entries is computed once

    def row_chunk(self, rows: int, length: int) -> int | None:
        """The length of the pieces to cut few, long rows into; None to leave them whole."""
        if rows * 4 > self.tasks or length < 4 * self.task_elements:
            return None
        return max(self.task_elements, length * rows // self.tasks)

    def column_chunk(self, tasks: int, width: int, length: int, with_rows: bool = False) -> int | None:
        """The same for columns, of which there are `tasks` groups of `width`."""
        if with_rows:
            share = -(-length * tasks // (self.tasks * min(8, max(1, self.busy_width // width))))
        elif tasks * width * length <= self.one_step_elements and length <= self.longest_column:
            return None
        else:
            share = length * tasks // self.tasks
            share = max(share // self.waves, min(share, 64))
        chunk = min(self.longest_column, max(share, self.task_elements // width, 16))
        return chunk if length >= 2 * chunk else None
