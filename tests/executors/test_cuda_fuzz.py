"""Random programs in the simulator, under choices so small that their sizes reach every CUDA schedule.

`python tests/executors/test_cuda_fuzz.py FIRST_SEED COUNT` runs more of them.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzzer.sweep import BATCH, sweep

from tracefuse.executors import BUILT_IN
from tracefuse.executors.cuda.choices import Choices
from tracefuse.executors.cuda.executor import SimulatedCudaExecutor

SMALL = Choices(64, 64, 2, 32, 4096, busy_threads=1, tile=16, least_tiled=2, least_peeled=2, least_online=2)
VARIANTS = (SMALL, replace(SMALL, register_bytes=0), replace(SMALL, register_bytes=0, shared_bytes=0))


def fuzz(seeds, report=lambda text: None):
    """The reports of the programs that failed, and how many kernels had each family and feature."""
    failures, reached, render = {}, Counter(), SimulatedCudaExecutor.render

    def counting(self, kernel):
        rendered = render(self, kernel)
        reached.update([rendered.kernel.family, *rendered.features])
        return rendered

    for batch in dict.fromkeys(seed // BATCH for seed in seeds):
        choices = VARIANTS[batch % len(VARIANTS)]
        with mock.patch.multiple(SimulatedCudaExecutor, choices=choices, render=counting):
            own = [seed for seed in seeds if seed // BATCH == batch]
            failures |= sweep(own, "cuda-sim", shrinks=25, report=report).failures
    return failures, reached


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_programs_match_eager_under_every_schedule():
    if reason := BUILT_IN["cuda-sim"].missing():
        pytest.skip(reason)
    failures, reached = fuzz(range(60))
    assert not failures, "\n\n".join(failures.values())
    assert {"peeled", "tiled", "registers", "shared", "online", "short", "layered", "packed"} <= set(reached)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed, counts = fuzz(range(first, first + count), lambda text: print(text, flush=True))
    print(f"{len(failed)} of {count} programs failed; kernels: {dict(sorted(counts.items()))}")
    sys.exit(bool(failed))
