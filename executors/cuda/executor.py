"""The "cuda" executor, and "cuda-sim", which runs the same kernels on CPU tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...tracer import prims
from ...tracer.expr import hint
from ...tracer.trace import Op
from .. import toolchain
from ..fusion.loops import Kernel
from ..fusion.region import FusionExecutor
from . import launch, nvrtc, render, simulator
from .render import CudaKernel

_LONGEST_THREAD_SCAN = 64  # one thread scans a whole row; torch is faster on longer ones


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def _realigned(tensor: Tensor) -> Tensor:
    """A copy with the same strides that starts where an allocation does."""
    return tensor.as_strided((_span(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class CudaExecutor(FusionExecutor):
    name = "cuda"
    machine = render.MACHINE
    prelude = nvrtc.PRELUDE

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def missing(self) -> str | None:
        return launch.missing()

    def claims(self, op: Op) -> bool:
        if op.symbol is prims.scan:
            x, dim, _ = op.args
            if hint(x.shape[dim]) > max(_LONGEST_THREAD_SCAN, hint(x.type.strides[dim])):
                return False
        if (
            op.symbol is prims.put
            and _is_order_sensitive(op)
            and torch.are_deterministic_algorithms_enabled()
        ):
            return False
        return super().claims(op)

    def render(self, kernel: Kernel) -> CudaKernel:
        return render.render(kernel)

    def load(self, kernels: Sequence[CudaKernel], device: torch.device) -> list[Any]:
        return launch.load([(kernel.name, kernel.body) for kernel in kernels], device.index)

    def launch(self, kernel: CudaKernel, tensors: Sequence[str], scalars: Sequence[str]) -> list[str]:
        inputs = [name for name, buffer in zip(tensors, kernel.kernel.reads) if buffer in kernel.aligned]
        lines = [f"if {name}.data_ptr() % 16: {name} = realigned({name})" for name in inputs]
        arguments = "".join(
            f"{text}, " for text in (*(f"{tensor}.data_ptr()" for tensor in tensors), *scalars)
        )
        return [
            *lines,
            f"{kernel.name}({kernel.blocks}, {kernel.threads}, 0, ({arguments}){self._more(tensors)})",
        ]

    def _more(self, tensors: Sequence[str]) -> str:
        return ""

    def namespace(self) -> dict[str, Any]:
        return super().namespace() | {"realigned": _realigned}


def _is_order_sensitive(op: Op) -> bool:
    return op.result.dtype.is_floating_point and op.args[-1] in ("sum", "prod")


class SimulatedCudaExecutor(CudaExecutor):
    """`traffic`, while it is a list, gets each launch's kernel and what the simulator counted."""

    name = "cuda-sim"
    traffic: list[tuple[CudaKernel, simulator.Traffic]] | None = None

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def missing(self) -> str | None:
        return None if toolchain.compiler() else "the simulator needs a C++ compiler: install g++, or set CXX"

    def load(self, kernels: Sequence[CudaKernel], device: torch.device) -> list[Any]:
        built = simulator.load([(kernel.name, kernel.body) for kernel in kernels])
        return [partial(self._simulate, kernel, function) for kernel, function in zip(kernels, built)]

    def _more(self, tensors: Sequence[str]) -> str:
        return f", [{', '.join(tensors)}]"

    def _simulate(self, kernel: CudaKernel, function: simulator.Kernel, *given: Any) -> None:
        *geometry, tensors = given
        ranges = [(x.data_ptr(), _span(x) * x.element_size() if x.numel() else 0) for x in tensors]
        reads = len(kernel.kernel.reads)
        any_order = any(
            store.combine and store.value.dtype.is_floating_point for store in kernel.kernel.stores
        )
        counted = function(
            *geometry, ranges[:reads], ranges[reads:], any_order, count_sectors=self.traffic is not None
        )  # type: ignore[call-arg]
        if self.traffic is not None:
            self.traffic.append((kernel, counted))
