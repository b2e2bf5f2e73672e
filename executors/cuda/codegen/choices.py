"""The numbers that steer the CUDA schedules. They change only speed and the order of summation."""

from dataclasses import dataclass

from tracefuse.executors.fusion.machine import Machine

WARP = 32

# For the 132 multiprocessors of an H100. They are not read from the device, so splits are alike on all cards.
MACHINE = Machine(
    tasks=528,
    task_elements=8192,
    columns_per_task=256,
    accumulators=16384,
    longest_column=4096,
    waves=4,
    busy_width=2048,
    one_step_elements=2**21,
    short_axis=4,
)


@dataclass(frozen=True)
class Choices:
    threads: int = 256  # in a block
    row_threads: int = 512  # the most that share a row; beyond 512 a thread has only 64 registers
    vectors: int = 4  # loads of each operand that a reducing thread keeps in flight
    register_bytes: int = 128  # of a row, that one thread holds between passes
    shared_bytes: int = (
        110 * 1024
    )  # of a row, that each of two blocks on a multiprocessor holds between passes
    busy_threads: int = 2**16  # with fewer, each thread is given as little work as possible
    tile: int = 64  # the side of a transposed tile
    least_tiled: int = 16  # a shorter axis is not worth a tile
    least_peeled: int = 64  # a shorter misaligned row is not worth vectors
    longest_flattened: int = 63  # pointwise vectors run across odd rows up to this length
    least_online: int = 8192  # from this row length on, one streaming pass beats two on chip
    least_unrolled: int = 4096  # fewer points are not worth unrolling their short axis
    least_shared_rows: int = 256  # rows share a thread only if so many tasks are left
    least_split_bytes: int = 2**22  # a smaller kernel takes as long as its launch, so it is not cut in pieces
    least_seeded: int = 2**16  # a smaller dropout mask is drawn by torch, and stored
    vector_atomics: bool = True  # the card adds 16 bytes in one atomic operation, as from sm_90 on


def power_of_two(at_least: int, most: int) -> int:
    return min(most, 1 << max(0, at_least - 1).bit_length())
