"""The "cuda-tuned" executor: times a few launch shapes for each large kernel, and keeps the best on disk."""

import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tracefuse.executors.build import cache
from tracefuse.executors.fusion.loops import Kernel, span
from tracefuse.tracer.expr import hint
from tracefuse.tracer.printing import define
from tracefuse.tracer.trace import Float

from .codegen.render import CudaKernel, Packed, render
from .executor import CudaExecutor

CANDIDATES: tuple[dict[str, int], ...] = (
    {},
    {"threads": 128},
    {"threads": 512},
    {"vectors": 1},
    {"vectors": 2},
    {"vectors": 8, "register_bytes": 192},
    {"tile": 32},
    {"shared_bytes": 0},
)
_WORTH_CHANGING = 0.98  # a smaller gain over the default is taken for noise


class TunedCudaExecutor(CudaExecutor):
    name = "cuda-tuned"
    least_bytes = 2**22  # a smaller kernel takes as long as its launch, whatever its shape

    def render(self, kernel: Kernel) -> CudaKernel:
        usual, device = super().render(kernel), kernel.writes[0].device
        if usual.bytes < self.least_bytes or kernel.is_scatter or isinstance(kernel, Packed):
            return usual
        choices = self.choices_on(device)
        entry = cache.key("tuning", self.card(device), json.dumps(CANDIDATES), usual.body) + ".json"
        if (known := cache.lookup(entry)) is not None:
            return render(kernel, replace(choices, **json.loads(known.read_bytes())))
        variants: dict[str, tuple[CudaKernel, dict[str, int]]] = {}
        for change in CANDIDATES:
            variant = render(kernel, replace(choices, **change))
            variants.setdefault(variant.name, (variant, change))
        try:
            times = self._times([variant for variant, _ in variants.values()], device)
        except torch.OutOfMemoryError:
            return usual
        times[0] *= _WORTH_CHANGING
        best, change = list(variants.values())[times.index(min(times))]
        cache.store(entry, json.dumps(change).encode())
        return best

    def _times(self, variants: list[CudaKernel], device: torch.device) -> list[float]:
        """On buffers of zeros. Those need not be valid indices, which are clamped, so checks are left out."""
        kernel = variants[0].kernel
        tensors = {
            x: torch.zeros(hint(span(x)), dtype=x.dtype, device=device)
            for x in (*kernel.reads, *kernel.writes)
        }
        unchecked = [replace(variant, body=variant.body.replace("tf::fault();", ";")) for variant in variants]
        times = []
        for variant, loaded in zip(unchecked, self.load(unchecked, device)):
            own = variant.kernel
            buffers = {f"buffer{at}": tensors[x] for at, x in enumerate((*own.reads, *own.writes))}
            numbers = {s.name: 1.0 if isinstance(s, Float) else s.hint for s in own.scalars}
            lines = self.launch(variant, list(buffers), list(numbers))
            source = "\n    ".join([f"def trial({', '.join(buffers)}):", *lines]) + "\n"
            trial = define(source, "trial", self.namespace() | numbers | {variant.name: loaded})
            times.append(self.seconds(variant, partial(trial, **buffers), device))
        return times

    def card(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def seconds(self, variant: CudaKernel, run: Callable[[], Any], device: torch.device) -> float:
        return gpu_seconds(run, device)


def gpu_seconds(run: Callable[[], Any], device: torch.device) -> float:
    """The median of a few runs. Clearing a large buffer first empties the cache and hides the launch."""
    with torch.cuda.device(device):
        filler = torch.empty(2**28, dtype=torch.uint8, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(7)]
        run()
        for start, end in events:
            filler.zero_()
            start.record()
            run()
            end.record()
        events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
