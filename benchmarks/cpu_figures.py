"""The measurements behind docs/performance.md. `cpu_report.py` runs each in a process of its own."""

import ctypes
import json
import statistics
import sys
import timeit
import warnings
from functools import partial

import timing
import torch
import workloads
from torch.profiler import ProfilerActivity, profile

import tracefuse

ROUNDS = 9


def keep_freed_memory():
    """Have glibc allocate from a heap that it never shrinks, so that no step faults in pages."""
    trim_threshold, mmap_max, libc = -1, -4, ctypes.CDLL("libc.so.6")
    assert libc.mallopt(trim_threshold, -1) and libc.mallopt(mmap_max, 0)


def medians(steps, rounds=ROUNDS):
    """Seconds of each step. They take turns, so that a slow spell of the machine hits all alike."""
    repeats = max(1, min(200, int(0.05 / max(timing.seconds(step, "cpu") for step in steps.values()))))
    samples = [
        {name: timeit.timeit(step, number=repeats) for name, step in steps.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) / repeats for name in steps}


def peak_bytes(step):
    """The most that torch's allocator holds during a step, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor([0, *changes]).cumsum(0).max().item()


def steps(contestants, *names):
    table = {}
    for name in names:
        cases, table[name] = {}, {}
        for contestant in contestants.split(","):
            try:
                case = timing.Case(name, contestant, "cpu", "cpu")
                assert case.mismatch is None, case.mismatch
            except Exception as error:
                if contestant != "torch.compile":
                    raise
                print(f"{name}: torch.compile does not count: {error!s:.100}", file=sys.stderr)
                continue
            cases[contestant] = case
            table[name][contestant] = {"first": case.first_seconds}
            table[name][contestant]["peak"] = peak_bytes(case.step) if case.work.trains else None
        for contestant, seconds in medians({key: case.step for key, case in cases.items()}).items():
            table[name][contestant]["step"] = seconds
    return table


def warm_start(name, _sample, contestants):
    """The first step of a process that finds the disk caches filled, and the programs that it starts."""
    started, row = [], {}
    sys.addaudithook(lambda event, args: started.append(args) if event == "subprocess.Popen" else None)
    for contestant in contestants.split(",")[1:]:
        started.clear()
        first = timing.Case(name, contestant, "cpu", "cpu").first_seconds
        row[contestant] = {"first": first, "processes": len(started)}
    return row


def bandwidth():
    """Each kernel's bytes per second as a share of a threaded copy's. Each moves 128 MiB or more."""
    x, y = (torch.randn(8192, 4096) for _ in range(2))
    row, halves = torch.randn(4096), [torch.randn(16384, 4096).bfloat16() for _ in range(2)]
    norm_backward = workloads.WORKLOADS["layer_norm_backward_large"]("cpu", "full")
    rope = workloads.rope_backward("cpu", "full", seq=4096)
    programs = {
        "`x * y + row`": (lambda x, y, row: x * y + row, x, y, row),
        "`x + y` in bfloat16": (torch.add, *halves),
        "`cat` of two halves": (lambda x: torch.cat([-x[:, 2048:], x[:, :2048]], 1), x),
        "row sums": (lambda x: x.sum(1), x),
        "column sums": (lambda x: x.sum(0), x),
        "`rms_norm` forward": (workloads.rms_norm, x, y, row),
        "`layer_norm` forward": (workloads.layer_norm, x, y, row),
        "`layer_norm_backward_large`, full size": (norm_backward.fn, *norm_backward.args),
        "`rms_norm` forward in bfloat16": (workloads.rms_norm, *halves, row.bfloat16()),
        "`rope_backward`, 4096 tokens": (rope.fn, *rope.args),
        "`x.t().contiguous()`": (lambda x: x.t().contiguous(), x),
        "`x + y.t()`": (lambda x, y: x + y.t(), x, y.view(4096, 8192)),
    }
    target, table = torch.zeros_like(x), {}
    for name, (fn, *args) in programs.items():
        compiled = tracefuse.jit(fn, on_error="raise")
        for _ in range(12):  # until the heap has stopped growing
            compiled(*args)
        moved = sum(kernel.bytes for kernel in tracefuse.explain(compiled).kernels)
        seconds = medians({"copy": partial(target.copy_, x), "kernel": partial(compiled, *args)}, 21)
        table[name] = {"kernel": moved / seconds["kernel"], "copy": 2 * x.nbytes / seconds["copy"]}
    return table


def calls(contestants):
    x, table = torch.randn(8), {}
    for contestant in contestants.split(","):
        call = partial(timing.compiled(contestant, lambda x: x.sin() + 1), x)
        call()
        table[contestant] = statistics.median(timeit.repeat(call, number=2000, repeat=15)) / 2000
    return table


def _scaled(what, count):
    """A Llama with `count` layers, or a norm over `count` rows."""
    if what == "rows":
        tensors = (
            torch.randn(shape, requires_grad=True) for shape in ((count, 2048), (count, 2048), (2048,))
        )
        return workloads.Workload(workloads.rms_norm, tuple(tensors), trains=True)
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=384, num_hidden_layers=count, num_attention_heads=4
    )
    model = workloads.LanguageModelLoss(transformers.LlamaForCausalLM(config))
    return workloads.Workload(model, (torch.randint(512, (4, 128)),), trains=True)


def growth(what, *counts):
    """The first step at the first of these sizes, and the later steps at each, taken in turns."""
    tracefuse.jit(torch.sin)(torch.ones(1, requires_grad=True)).backward()
    steps, firsts = {}, []
    for count in counts:
        work = _scaled(what, int(count))
        work.stepper(work.fn)()
        steps[count] = work.stepper(tracefuse.jit(work.fn, dynamic=False, on_error="raise"))
        firsts.append(timing.seconds(steps[count], "cpu"))
    return {"first": firsts[0], "steps": list(medians(steps).values())}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    output, heap, what, *arguments = sys.argv[1:]
    if heap == "warm":
        keep_freed_memory()
    with open(output, "w") as file:
        measurements = {f.__name__: f for f in (steps, warm_start, bandwidth, calls, growth)}
        json.dump(measurements[what](*arguments), file)
