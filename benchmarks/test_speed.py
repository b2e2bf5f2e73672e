"""Each workload under each contestant: `pytest benchmarks -k cpu-rms_norm --benchmark-json=out.json`."""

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
