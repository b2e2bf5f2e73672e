"""How fast this machine multiplies: the yardstick for the share of peak that `explain` shows."""

import ctypes
from functools import partial

import torch

from tracefuse.executors.build import timing
from tracefuse.executors.cpu import build

# Each thread runs a register tile again and again on operands in its first-level cache.
_SOURCE = """extern "C" i64 tf_peak(i64 threads) {
  constexpr i64 DEPTH = 256, REPEATS = 2048;
  #pragma omp parallel for num_threads(threads)
  for (i64 thread = 0; thread < threads; ++thread) {
    alignas(64) f32 panel[DEPTH * tf::TILE_WIDTH] = {}, sums[tf::TILE_ROWS * tf::TILE_WIDTH];
    const auto multiply = tf::opaque(&tf::multiply_strip);
    for (i64 n = 0; n < REPEATS; ++n)
      multiply({panel, DEPTH}, 1, tf::TILE_ROWS, DEPTH, panel, tf::TILE_WIDTH, sums, tf::TILE_WIDTH, false,
               {}, {}, nullptr, 0);
  }
  return threads * REPEATS * DEPTH * tf::TILE_ROWS * tf::TILE_WIDTH;
}
"""


def multiplications_per_second() -> float:
    """In float32, on as many threads as torch has."""
    (library,) = build.load([_SOURCE])
    run = partial(
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(("tf_peak", library)), torch.get_num_threads()
    )
    return run() / timing.seconds(run, torch.device("cpu"))
