"""Builds a workload for one contestant, checks it against eager, and times it."""

import statistics
import time
from functools import cache, partial
from importlib.util import find_spec

import torch
import traffic
import workloads
from torch.utils._pytree import tree_leaves

import tracefuse

CONTESTANTS = ("eager", "torch.compile", "tracefuse", "thunder")
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 2e-4, torch.float64: 1e-9}


def is_installed(contestant):
    return contestant != "thunder" or find_spec("thunder") is not None


def compiled(contestant, fn, executors=None):
    if contestant == "tracefuse":
        return tracefuse.jit(fn, executors=executors, on_error="raise")
    if contestant == "thunder":
        import thunder

        return thunder.jit(fn)
    return torch.compile(fn, dynamic=False) if contestant == "torch.compile" else fn


@cache
def _filler():
    return torch.empty(2**28, dtype=torch.uint8, device="cuda")


def seconds(run, device):
    """One run. On a GPU it lies between two events, after the L2 cache has been overwritten."""
    if device == "cpu":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _filler().zero_()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


@cache
def copy_seconds(nbytes, device):
    """Of a plain copy that reads and writes `nbytes` in all."""
    source = torch.ones(max(1, nbytes // 8), device=device)
    copy = partial(torch.zeros_like(source).copy_, source)
    return statistics.median(seconds(copy, device) for _ in range(15))


def check(got, want, precision):
    for at, (a, b) in enumerate(zip(got, want, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"result {at} has the wrong type"
        errors, sizes = (a.detach().float() - b.float()).abs(), b.float().abs()
        tolerance = TOLERANCE.get(precision or b.dtype, 0.0)
        if errors.norm() <= 1e-7:
            continue
        # The mean notices when many small entries are wrong beside a few large ones.
        for statistic, slack in ((torch.norm, 1), (torch.mean, 2), (torch.max, 4)):
            error, size = float(statistic(errors)), float(statistic(sizes))
            message = f"result {at} is off by {error:.2g} in a {statistic.__name__} of {size:.2g}"
            assert error <= slack * tolerance * size, message


def build(name, device, size):
    torch.manual_seed(0)
    if name not in workloads.MODELS:
        return workloads.WORKLOADS[name](device, size)
    with torch.device(device):  # initialising the weights on the CPU would take longer than the benchmark
        return workloads.WORKLOADS[name](device, size)


@cache
def _start(contestant, device, executors):
    """A compiler's start-up is not charged to the first workload."""
    x = torch.ones(64, device=device, requires_grad=True)
    compiled(contestant, lambda x: x.sin() + 1, executors)(x).sum().backward()


class Case:
    """A compiled workload whose first step gave eager's results. `first_seconds` includes compilation."""

    def __init__(self, name, contestant, device, size, executors=None):
        self.name, self.device, self.size = name, device, size
        _start(contestant, device, executors)
        torch.compiler.reset()
        eager = build(name, device, size)
        want = [x.detach() for x in tree_leaves(eager.stepper(eager.fn)())]
        del eager
        self.work = work = build(name, device, size)
        self.fn = compiled(contestant, work.fn, executors)
        self.step, results = work.stepper(self.fn), []
        start = time.perf_counter()
        seconds(lambda: results.extend(tree_leaves(self.step())), device)
        self.first_seconds = time.perf_counter() - start
        check(results, want, work.precision)
        self.phases = ("step", "forward", "backward") if work.trains else ("step",)

    def time(self, phase):
        if phase != "backward":
            return seconds(self.step if phase == "step" else partial(self.fn, *self.work.args), self.device)
        outputs = [x for x in tree_leaves(self.fn(*self.work.args)) if x.requires_grad]
        cotangents = [torch.ones_like(x) for x in outputs]
        return seconds(partial(torch.autograd.grad, outputs, self.work.leaves(), cotangents), self.device)

    def facts(self, step_seconds):
        """All that is reported beside times. Peak memory is what a step adds to its inputs and weights."""
        facts = {"first_seconds": self.first_seconds}
        if self.name in traffic.BACKWARD_ARRAYS:
            least = traffic.least_bytes(self.name, workloads.WORKLOADS[self.name]("meta", self.size))
            facts["share_of_copy"] = copy_seconds(sum(least.values()), self.device) / step_seconds
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            facts["peak_bytes"] = torch.cuda.max_memory_allocated() - before
        return facts

    def measure(self, rounds):
        times = {p: statistics.median([self.time(p) for _ in range(rounds + 2)][2:]) for p in self.phases}
        return {f"{phase}_seconds": value for phase, value in times.items()} | self.facts(times["step"])
