"""The facts about a machine that schedules depend on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Splits follow from these numbers and the sizes alone, so a result does not depend on the thread count."""

    tasks: int  # independent pieces of work that keep the machine busy
    task_elements: int  # the least that is worth a task
    columns_per_task: int
    accumulators: int  # column sums that one task can hold while it also reduces rows
    longest_column: int  # added up one by one; a longer one is summed in chunks, for accuracy

    def row_chunk(self, rows: int, length: int) -> int | None:
        """The length of the pieces to cut few, long rows into; None to leave them whole."""
        if rows * 4 > self.tasks or length < 4 * self.task_elements:
            return None
        return max(self.task_elements, length * rows // self.tasks)

    def column_chunk(self, tasks: int, width: int, length: int) -> int | None:
        """The same for columns, of which there are `tasks` groups of `width`."""
        chunk = min(self.longest_column, max(length * tasks // self.tasks, self.task_elements // width, 16))
        return chunk if length >= 2 * chunk else None
