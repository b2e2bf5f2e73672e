"""The kernel timer, for profiles and for tuning."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from tracefuse.executors.fusion.executor import FusionExecutor
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.errors import KernelFault
from tracefuse.tracer.expr import hint
from tracefuse.tracer.printing import define
from tracefuse.tracer.trace import Float

from .samples import example_for_timing

Run = Callable[[], object]
_ROUNDS, _ENOUGH = range(3, 25), 0.05  # at least, at most, and the seconds after which to stop in between


def launches(executor: FusionExecutor, variants: Sequence[Rendered]) -> Iterator[Run]:
    """A launch of each variant of one kernel on made-up data. A bad index is clamped and not reported."""
    kernel = variants[0].kernel
    indices = min((hint(node.index) for node in kernel.nodes if node.op == "clamp"), default=2)
    tensors = {x: example_for_timing(x, indices) for x in (*kernel.reads, *kernel.writes)}
    unchecked = [replace(variant, body=variant.body.replace("tf::fault();", ";")) for variant in variants]
    for variant, loaded in zip(unchecked, executor.load(unchecked, kernel.writes[0].device)):
        own = variant.kernel
        buffers = {f"buffer{at}": tensors[x] for at, x in enumerate((*own.reads, *own.writes))}
        numbers = {s.name: 0.5 if isinstance(s, Float) else s.hint for s in own.scalars}
        lines = executor.launch(variant, list(buffers), list(numbers))
        source = "\n        ".join([f"def trial({', '.join(buffers)}):\n    try:", *lines])
        names = executor.namespace() | numbers | {variant.name: loaded, "KernelFault": KernelFault}
        trial = define(f"{source}\n    except KernelFault:\n        pass\n", "trial", names)
        yield partial(trial, *buffers.values())


def seconds(run: Run, device: torch.device) -> float:
    """The best of a few runs on the CPU, where other processes only add time; the median on a GPU."""
    run()
    if device.type == "cuda":
        return _gpu_seconds(run, device)
    times: list[float] = []
    while len(times) < _ROUNDS.start or (len(times) < _ROUNDS.stop and sum(times) < _ENOUGH):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _gpu_seconds(run: Run, device: torch.device) -> float:
    """Clearing a large buffer before each run empties the cache and hides the launch."""
    with torch.cuda.device(device):
        filler = torch.empty(2**28, dtype=torch.uint8, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(7)]
        for start, end in events:
            filler.zero_()
            start.record()
            run()
            end.record()
        events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
