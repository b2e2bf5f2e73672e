"""Builds a workload for one contestant, judges its results, and times it."""

import statistics
import time
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from importlib.util import find_spec

import torch
import traffic
import workloads
from accuracy import Expected
from generation import generation
from torch.utils._pytree import tree_leaves

import tracefuse

CONTESTANTS = ("eager", "torch.compile", "tracefuse", "thunder")
WORKLOADS = workloads.REPORTED | workloads.LAYERS | {"generation": generation} | workloads.MODELS


def is_installed(contestant):
    return contestant != "thunder" or find_spec("thunder") is not None


def compiled(contestant, fn, executors=None, graphs=False, backend="inductor"):
    """`executors` is for tracefuse and `backend` for torch.compile. `graphs` asks both for CUDA graphs."""
    if contestant == "tracefuse":
        return tracefuse.jit(fn, executors=["cuda-graphs"] if graphs else executors, on_error="raise")
    if contestant == "torch.compile":
        mode = "reduce-overhead" if graphs and backend == "inductor" else None
        return torch.compile(fn, dynamic=False, backend=backend, mode=mode)
    if contestant == "thunder":
        import thunder

        return thunder.jit(fn)
    return fn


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


def build(name, device, size):
    torch.manual_seed(0)
    is_model = name not in workloads.REPORTED | workloads.LAYERS
    # Initialising a model's weights on the CPU would take longer than the benchmark.
    with torch.device(device) if is_model else nullcontext():
        return WORKLOADS[name](device, size)


@lru_cache(maxsize=1)  # the contestants of a workload come one after another
def expected(name, device, size):
    return Expected(partial(build, name, device, size))


@cache
def _start(contestant, device, **options):
    """A compiler's start-up is not charged to the first workload."""
    x = torch.ones(64, device=device, requires_grad=True)
    compiled(contestant, lambda x: x.sin() + 1, **options)(x).sum().backward()


class Case:
    """A compiled workload after its first step, whose `first_seconds` include compilation.

    `mismatch` says how that step's results were wrong, or is None. `options` go to `compiled`.
    """

    def __init__(self, name, contestant, device, size, **options):
        self.name, self.contestant, self.device, self.size = name, contestant, device, size
        _start(contestant, device, **options)
        torch.compiler.reset()
        wanted = expected(name, device, size)
        self.work = work = build(name, device, size)
        work.cotangents = wanted.cotangents
        self.fn = compiled(contestant, work.fn, graphs=work.graphs and device == "cuda", **options)
        self.step, results = work.stepper(self.fn), []
        start = time.perf_counter()
        seconds(lambda: results.append(self.step()), device)
        self.first_seconds = time.perf_counter() - start
        self.mismatch = wanted.mismatch(results)
        self.phases = ("step", "forward", "backward") if work.trains else ("step",)

    def time(self, phase):
        if phase != "backward":
            return seconds(self.step if phase == "step" else partial(self.fn, *self.work.args), self.device)
        outputs = [x for x in tree_leaves(self.fn(*self.work.args)) if x.requires_grad]
        backward = partial(torch.autograd.grad, outputs, self.work.leaves(), self.work.cotangents)
        return seconds(backward, self.device)

    def facts(self, step_seconds):
        """All that is reported beside times. Peak memory is what a step adds to its inputs and weights."""
        facts = {"first_seconds": self.first_seconds, "mismatch": self.mismatch}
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
