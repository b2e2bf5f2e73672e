"""Times kernels and torch's operators one by one, on made-up data, so the user's is never touched.

A time on the CPU is the best of a few runs. The times add up to less than a step, because they leave out the
Python between the calls, allocations and page faults. Calls that are not safe on made-up data are not timed:
custom operators, collectives, draws from the user's generator, and operators that trust their integer inputs.
Nor is "cuda-sim". The functions of users' executors do run on it.
"""

import re
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.build import timing
from tracefuse.executors.build.samples import example_for_timing
from tracefuse.executors.cpu.contractions.peak import multiplications_per_second
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor
from tracefuse.executors.fusion.loops import Kernel
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.expr import Expr, hint
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import Float, Op, Value, leaves, map_leaves

_OURS = ("aten.", "prims.", "indexing.", "composites.")  # other operators may have effects
# Zero is a valid index for these. To others, an integer may be a pivot or a length that they do not check.
_TAKES_ZEROS = re.compile(r"prims\.|index|gather|scatter|embedding|pool|attention|sort|topk|nll_loss")


class Stopwatch:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._known: dict[Hashable, float] = {}

    def kernel(self, region: Op, kernel: Any) -> tuple[float | None, float | None, float | None]:
        """The seconds of one launch, and its speed as a share of a copy's and of the peak."""
        executor, device = region.symbol.executor, region.outputs[0].device  # type: ignore[attr-defined]
        if isinstance(executor, SimulatedCudaExecutor):
            self.notes.append("Simulated kernels are not timed: that would say nothing about a GPU.")
            return None, None, None
        seconds: float | None
        if isinstance(kernel, Rendered):
            key = kernel.name, kernel.bytes
            seconds = self._time(key, device, lambda: next(timing.launches(executor, [kernel])))
        else:  # a user's function, which is all of its region
            seconds = self._call(region)
        copy = seconds and self._time(kernel.bytes, device, partial(_copier, kernel.bytes, device))
        self.notes.append('"Of copy" is the speed of a kernel beside that of a plain copy of as many bytes.')
        return seconds, copy / seconds if copy and seconds else None, self._of_peak(kernel, seconds)

    def _of_peak(self, kernel: Any, seconds: float | None) -> float | None:
        is_contraction = isinstance(kernel, Rendered) and isinstance(kernel.kernel, Kernel)
        if not (is_contraction and seconds and kernel.kernel.multiplications):
            return None
        self.notes.append(
            '"Of peak" is beside the fastest float32 loop. Multiplications that a kernel avoids count too.'
        )
        return hint(kernel.kernel.multiplications) / seconds / self._peak

    @cached_property
    def _peak(self) -> float:
        return multiplications_per_second()

    def operator(self, op: Op) -> float | None:
        integers = any(x.dtype in (torch.int32, torch.int64) for x in op.inputs)
        is_safe = op.symbol.name.startswith(_OURS) and (not integers or _TAKES_ZEROS.search(op.symbol.name))
        return self._call(op) if is_safe and op.outputs else None

    def _call(self, op: Op) -> float | None:
        """None if the op refuses the made-up data, or would draw from a generator of the user's."""
        given = op.args, op.kwargs

        def prepare() -> Callable[[], Any]:
            args, kwargs = map_leaves(given, (Value, Expr, Float), _made_up)
            return partial(op.symbol.run, *args, **kwargs)

        key = op.symbol.name, repr(map_leaves(given, Value, lambda value: value.type))
        try:
            if not any(leaves(given, torch.Generator)):
                return self._time(key, op.outputs[0].device, prepare)
        except Exception as error:
            self.notes.append(f"{op.symbol.name} is not timed: made-up data gave a {type(error).__name__}.")
        return None

    def _time(self, key: Hashable, device: torch.device, prepare: Callable[[], Any]) -> float:
        if (key, device) not in self._known:
            rng = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
            with rng, torch.no_grad(), _DisableAutocast():
                self._known[key, device] = timing.seconds(prepare(), device)
            self.notes.append(
                "Each call was timed by itself on made-up data; a whole step takes longer than their sum."
            )
        return self._known[key, device]


def _made_up(item: Value | Expr | Float) -> Tensor | float:
    if isinstance(item, Value):
        return example_for_timing(item)
    return 0.5 if isinstance(item, Float) else hint(item)


def _copier(moved: int, device: torch.device) -> Callable[[], Tensor]:
    source = torch.ones(max(1, moved // 8), dtype=torch.float32, device=device)
    return partial(torch.zeros_like(source).copy_, source)
