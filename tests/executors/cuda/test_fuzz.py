"""Random programs in the simulator, under choices so small that their sizes reach every CUDA schedule.

`python tests/executors/cuda/test_fuzz.py FIRST_SEED COUNT` runs more of them.
"""

import random
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.fuzzer.sweep import BATCH, sweep
from tests.support.harness import Executor
from tracefuse.executors import BUILT_IN
from tracefuse.executors.cuda.codegen.choices import Choices
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor

SMALL = Choices(32, 64, 2, 32, 4096, busy_threads=1, tile=16, least_tiled=2, least_peeled=2, least_online=2)
SMALL = replace(SMALL, least_unrolled=2, longest_flattened=31, least_split_bytes=0, least_seeded=0)
SMALL = replace(SMALL, least_shared_rows=1)
VARIANTS = (SMALL, replace(SMALL, register_bytes=0), replace(SMALL, register_bytes=0, shared_bytes=0))


# What the fuzzer draws too rarely or too small. `x` and `y` have three dims, and `w` the last of them.
LAYERS = (
    lambda x, y, w: (x * w + y).softmax(-1),
    lambda x, y, w: (x.logsumexp(-1), x.sin().mul_(w.detach())),
    lambda x, y, w: F.cross_entropy(x.flatten(0, 1), y.flatten(0, 1).argmax(-1)),
    lambda x, y, w: F.layer_norm(x + y, w.shape, w, w),
    lambda x, y, w: x.flatten(1).log_softmax(-1) - y.flatten(1).softmax(0),
    lambda x, y, w: (x.transpose(0, 2).contiguous(), (x * y).cumsum(-1)),
    lambda x, y, w: (x * y.mean(-1, keepdim=True)).tanh(),
    lambda x, y, w: F.batch_norm(x.repeat(1, 4, 1), None, None, training=True) * y[:1, :1, :1],
    lambda x, y, w: F.batch_norm(x, None, None, training=True).relu() * y,
    lambda x, y, w: torch.cat([x, y[:, :1], x * w, y], 1).sin(),
    lambda x, y, w: torch.cat([x[..., 1:], y, x], -1) * 2,
    lambda x, y, w: torch.linalg.cross(torch.stack([x, y, x * w], -1), torch.stack([y, y * w, x], -1)),
    lambda x, y, w: F.normalize(torch.stack([x, y], -1).contiguous(), dim=-1).movedim(-1, 1).contiguous(),
    lambda x, y, w: (x.log_softmax(-1) * y.softmax(-1)).sum((0, 2)),
    lambda x, y, w: x.flatten(0, 1).index_select(0, y[..., 0].argmax(-1)) * w,
    lambda x, y, w: x + y[..., :1],
)
# Rows that share an operand, and a reduction.
PRODUCTS = (
    lambda x, y, w: (x[0, :3, None] * y.flatten(0, 1)).sum(-1).relu(),
    lambda x, y, w: (x[0, :2, None].expand(-1, 8, -1).softmax(-1) * (y[0, 0] + w).repeat(8, 1).tril(9)).amax(
        -1
    ),
)


@contextmanager
def counting(seed, reached):
    """Render with the small choices for this seed, and count the kernels of each family and feature."""
    render = SimulatedCudaExecutor.render

    def counted(self, kernel):
        rendered = render(self, kernel)
        reached.update([rendered.kernel.family, *rendered.features])
        return rendered

    with mock.patch.multiple(SimulatedCudaExecutor, choices=VARIANTS[seed % len(VARIANTS)], render=counted):
        yield


def fuzz(seeds, reached, report=lambda text: None):
    failures = {}
    for batch in dict.fromkeys(seed // BATCH for seed in seeds):
        with counting(batch, reached):
            own = [seed for seed in seeds if seed // BATCH == batch]
            failures |= sweep(own, "cuda-sim", shrinks=25, report=report).failures
    return failures


def check_layer(seed, reached, layers=LAYERS):
    source = random.Random(seed)
    torch.manual_seed(seed)
    length = source.choice([source.randint(2, 20), source.randint(21, 700), 8 * source.randint(16, 90)])
    shape, dtype = (
        (source.randint(1, 9), source.randint(2, 9), length),
        source.choice([torch.float32] * 3 + [torch.float64]),
    )
    x, y = (
        torch.randn(*shape[:2], length + pad, dtype=dtype)[..., pad:]
        for pad in source.choices([0, 0, 0, 1, 4], k=2)
    )
    args = [tensor.requires_grad_() for tensor in (x, y, torch.randn(length, dtype=dtype))]
    with counting(seed, reached):
        Executor("cuda-sim").check(layers[seed % len(layers)], *args, fused=False, dynamic=seed % 5 == 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_programs_match_eager_under_every_schedule():
    if reason := BUILT_IN["cuda-sim"].missing():
        pytest.skip(reason)
    reached = Counter()
    failures = fuzz(range(30), reached)
    assert not failures, "\n\n".join(failures.values())
    for seed in (*range(3 * len(LAYERS)), 232):  # the last is a batch norm over odd, short runs
        check_layer(seed, reached)
    for seed in range(6):
        check_layer(seed, reached, PRODUCTS)
    assert set(reached) >= {
        *("pointwise", "row", "column", "row_column", "scan", "packed"),
        *("peeled", "unrolled", "tiled", "registers", "shared", "online", "short", "layered", "cooperative"),
        *("overflow", "masked", "points", "flattened", "vectorised", "sharing"),
    }


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    counts = Counter()
    failed = fuzz(range(first, first + count), counts, lambda text: print(text, flush=True))
    for number in range(first, first + count, 3):
        try:
            check_layer(number, counts, LAYERS + PRODUCTS)
        except Exception as error:
            failed[number] = error
            print(f"# layer seed {number}: {error!r}"[:600], flush=True)
    print(f"{len(failed)} failed; kernels: {dict(sorted(counts.items()))}")
    sys.exit(bool(failed))
