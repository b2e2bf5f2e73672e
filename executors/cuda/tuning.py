"""The "cuda-tuned" executor: times launch shapes and products of few rows, and keeps the best on disk.

It tries up to eight shapes for each kernel of 4 MB or more, on scratch buffers, and linear layers on one to
four rows whose weights take 1 MB or more. A choice holds for one model of card.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tracefuse.executors.base import Options
from tracefuse.executors.build import cache, timing
from tracefuse.executors.build.samples import example_for_timing
from tracefuse.executors.fusion.loops import Kernel
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.rewrite import dce, rewrite
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Builder, Op, TensorType, Trace, Value, builder, leaves, running

from .codegen.render import CudaKernel, Packed, render
from .executor import CudaExecutor
from .products import as_row_reductions, has_few_rows, norm_before, only_for_products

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
        products = {op for op in trace.ops if has_few_rows(op) and self.runs_on(op.result.device)}
        products = {op for op in products if op.args[-1].type.nbytes >= self.least_bytes // 4}
        exclusive, results = only_for_products(trace, products), {op.result for op in products}

        def rule(op: Op) -> Value | None:
            if results.isdisjoint(op.outputs):
                return None
            *bias, rows, weight = op.args
            norm = norm_before(rows, exclusive)
            form = self._fastest_form(rows, weight, norm)
            return (
                None
                if form == "torch"
                else as_row_reductions(rows, weight, norm if form == "fused" else (), *bias)
            )

        return super().prepare(rewrite(trace, "products as row reductions", rule, prune=True))

    def _fastest_form(self, rows: Value, weight: Value, norm: Sequence[Op]) -> str:
        """Time the norm and the product: by "torch", as a reduction "alone", or "fused" with the norm."""
        made, device = {op.result for op in norm}, rows.device
        inputs = tuple(
            dict.fromkeys(
                x for x in (*leaves([op.args for op in norm], Value), rows, weight) if x not in made
            )
        )
        facts = (*(repr(x.type) for x in inputs), *(op.symbol.name for op in norm))
        entry = cache.key("product form", self.card(device), self.prelude, *facts) + ".json"
        if (known := cache.lookup(entry)) is not None:
            return str(json.loads(known.read_bytes()))
        forms: dict[str, Callable[[], Value]] = {
            "torch": lambda: builder().add(operator(aten.mm.default), (rows, weight), {}, Value(result_type)),
            "alone": lambda: as_row_reductions(rows, weight, ()),
        }
        if norm:
            forms["fused"] = lambda: as_row_reductions(rows, weight, norm)
        shape = rows.shape[0], weight.shape[1]
        result_type, times = TensorType(shape, rows.dtype, device, dense_strides(shape)), {}
        try:
            for form, build in forms.items():
                with Builder() as target:
                    result = build()
                trace = dce(Trace("product", inputs, (*norm, *target.ops), (result,)))
                with running():
                    compiled = self.compile(trace, set(filter(self.claims, trace.ops)), Options(_raise))
                    run = partial(compiled.python_callable(), *map(example_for_timing, inputs))
                    times[form] = self.product_seconds(form, run, device)
        except torch.OutOfMemoryError:
            return "torch"
        times["torch"] *= _WORTH_CHANGING
        best = min(times, key=times.__getitem__)
        cache.store(entry, json.dumps(best).encode())
        return best

    def product_seconds(self, form: str, run: timing.Run, device: torch.device) -> float:
        return timing.seconds(run, device)

    def card(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def seconds(self, variant: CudaKernel, run: timing.Run, device: torch.device) -> float:
        return timing.seconds(run, device)
