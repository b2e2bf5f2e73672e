"""The "cuda-tuned" executor: times launch shapes and products of few rows, and keeps the best on disk.

It tries up to eight shapes for each kernel of 4 MB or more, on scratch buffers, and linear layers on one to
four rows whose weights take 1 MB or more. A choice holds for one model of card.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors.base import Options
from tracefuse.executors.build import cache, timing
from tracefuse.executors.build.samples import example_for_timing
from tracefuse.executors.fusion.loops import Kernel
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Builder, Op, Trace, Value, running

from .codegen.render import CudaKernel, Packed, render
from .executor import CudaExecutor
from .products import as_row_reductions, has_few_rows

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


def _raise(error: Exception, trace: Trace) -> None:
    raise error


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

    def prepare(self, trace: Trace) -> Trace:
        def rule(op: Op) -> Value | None:
            if not has_few_rows(op) or not self.runs_on(op.result.device):
                return None
            *bias, rows, weight = op.args
            is_faster = weight.type.nbytes >= self.least_bytes // 4 and self._beats_torch(rows, weight)
            return as_row_reductions(rows, weight, *bias) if is_faster else None

        return super().prepare(rewrite(trace, "products as row reductions", rule))

    def _beats_torch(self, *operands: Value) -> bool:
        """The product is timed alone, so what it saves by fusion comes on top."""
        inputs, device = tuple(Value(x.type) for x in operands), operands[0].device
        entry = (
            cache.key("product", self.card(device), self.prelude, *(repr(x.type) for x in inputs)) + ".json"
        )
        if (known := cache.lookup(entry)) is not None:
            return bool(json.loads(known.read_bytes()))
        with Builder() as target:
            result = as_row_reductions(*inputs)
        trace = Trace("product", inputs, tuple(target.ops), (result,))
        try:
            with running():
                ours = self.compile(trace, set(filter(self.claims, trace.ops)), Options(_raise))
                tensors = [example_for_timing(x) for x in inputs]
                times = (
                    self.product_seconds(ours.python_callable(), tensors),
                    self.product_seconds(torch.mm, tensors),
                )
        except torch.OutOfMemoryError:
            return False
        is_faster = times[0] < _WORTH_CHANGING * times[1]
        cache.store(entry, json.dumps(is_faster).encode())
        return is_faster

    def product_seconds(self, product: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> float:
        return timing.seconds(lambda: product(*tensors), tensors[0].device)

    def card(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def seconds(self, variant: CudaKernel, run: timing.Run, device: torch.device) -> float:
        return timing.seconds(run, device)
