"""The "cuda-tuned" executor: times a few launch shapes for each large kernel, and keeps the best on disk."""

import json
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors.build import cache, timing
from tracefuse.executors.fusion.loops import Kernel

from .codegen.render import CudaKernel, Packed, render
from .executor import CudaExecutor

CANDIDATES: tuple[dict[str, Any], ...] = (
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
        variants: dict[str, tuple[CudaKernel, dict[str, Any]]] = {}
        for change in CANDIDATES:
            variant = render(kernel, replace(choices, **change))
            variants.setdefault(variant.name, (variant, change))
        try:
            rendered = [variant for variant, _ in variants.values()]
            times = [self.seconds(*pair, device) for pair in zip(rendered, timing.launches(self, rendered))]
        except torch.OutOfMemoryError:
            return usual
        times[0] *= _WORTH_CHANGING
        best, change = list(variants.values())[times.index(min(times))]
        cache.store(entry, json.dumps(change).encode())
        return best

    def card(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def seconds(self, variant: CudaKernel, run: timing.Run, device: torch.device) -> float:
        return timing.seconds(run, device)
