"""Runs of small kernels on the CPU: `tf_launch` calls the kernels themselves."""

import ctypes
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.fusion.executor import overwritten
from tracefuse.executors.fusion.runs import Run
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.errors import KernelFault
from tracefuse.tracer.torch_private import _empty_strided_cpu
from tracefuse.tracer.trace import leaves

from . import linking

_FEWEST_REGIONS = 8  # fewer are easier to read one by one, and save little


def fault(kernel: str) -> KernelFault:
    return KernelFault(f"{kernel} met an index out of range, or an integer division by zero")


class CpuRun(Run):
    small_bytes = 256 << 10

    @classmethod
    def is_worthwhile(cls, regions: Sequence[Sequence[Rendered]]) -> bool:
        return len(regions) >= _FEWEST_REGIONS

    def load(self) -> ctypes.CDLL:
        distinct = {k.name: k for k in self.kernels}
        self.libraries = dict(zip(distinct, linking.load(list(distinct.values()))))
        return self.libraries[self.kernels[0].name]

    def entry(self, kernel: Rendered, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        return getattr(self.libraries[kernel.name], kernel.name), [*arguments, "threads()"]

    def namespace(self) -> dict[str, object]:
        return {"allocate": _empty_strided_cpu, "threads": torch.get_num_threads}

    def recover(
        self, status: int, done: ctypes.c_int64, tensors: Sequence[Tensor], scalars: Sequence[Any]
    ) -> None:
        """The region that reported a fault runs again by itself, and raises or has torch do the work."""
        at = bisect_right(self.ends, done.value)
        op = self.ops[at]
        if overwritten([op]) - {None}:  # its inputs are gone
            raise fault(self.kernels[done.value].name)
        results = op.symbol.run(*self.real(op.args, tensors, scalars))
        for place, result in zip(self.real(op.outputs, tensors, scalars), leaves(results, Tensor)):
            place.copy_(result)
        done.value = self.ends[at]
