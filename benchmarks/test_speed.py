"""Each workload under each contestant: `pytest benchmarks -k cpu-rms_norm --benchmark-json=out.json`.

The whole step, the forward and the backward are timed apart, with cotangents drawn beforehand: on a GPU with
CUDA events, after the L2 cache has been overwritten. A contestant whose results fail `accuracy.py` is marked
"differs" and timed all the same. For `generation` on a GPU, torch.compile uses `mode="reduce-overhead"` and
tracefuse "cuda-graphs". Each step's `extra_info` has:
- `first_seconds`: the first step, with compilation. Caches start empty for each run of pytest.
- `mismatch`: how the results differ, if they do.
- `share_of_copy`: the time of a plain copy of the least possible bytes, over the step's time.
- `peak_bytes`: GPU memory that a step adds to its inputs and weights.
"""

import itertools
import statistics

import pytest
import timing
import torch

ROUNDS = 15
CASES = list(itertools.product(("cpu", "cuda"), timing.WORKLOADS, timing.CONTESTANTS))


class Clock:
    """Advances only by measured spans, so that pytest-benchmark reports what CUDA events saw."""

    __name__ = "spans"
    now = 0.0

    def __call__(self):
        return self.now


CLOCK = Clock()


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request):
    device, name, contestant = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU is present")
    if not timing.is_installed(contestant):
        pytest.skip(f"{contestant} is not installed")
    size = request.config.getoption("--size") or ("full" if device == "cuda" else "cpu")
    return timing.Case(name, contestant, device, size)


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("phase", ["step", "forward", "backward"])
def test_speed(benchmark, case, phase):
    if phase not in case.phases:
        pytest.skip("the workload has one phase")
    spans = []

    def advance():
        spans.append(case.time(phase))
        CLOCK.now += spans[-1]

    benchmark.group = f"{case.name} {phase} on {case.device}"
    benchmark.pedantic(advance, rounds=ROUNDS, warmup_rounds=2)
    if phase == "step":
        benchmark.extra_info.update(case.facts(statistics.median(spans[-ROUNDS:])))
        assert case.mismatch is None or case.contestant != "tracefuse", case.mismatch
