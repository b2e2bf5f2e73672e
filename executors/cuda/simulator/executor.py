"""The "cuda-sim" executor, which runs the "cuda" executor's kernels on CPU tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracefuse.executors.build import toolchain
from tracefuse.executors.cuda.codegen.render import CudaKernel
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.executors.fusion.executor import Launcher
from tracefuse.tracer.reference import memory_of
from tracefuse.tracer.tensors import READ_ONLY_POINTER

from .simulator import HostKernel, Traffic, load


class SimulatedCudaExecutor(CudaExecutor):
    """`traffic`, while it is a list, gets each launch's kernel and what the simulator counted."""

    name = "cuda-sim"
    has_driver = False
    traffic: list[tuple[CudaKernel, Traffic]] | None = None

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def missing(self) -> str | None:
        return None if toolchain.compiler() else "the simulator needs a C++ compiler: install g++, or set CXX"

    def load(self, kernels: Sequence[CudaKernel], device: torch.device) -> list[Launcher]:
        built = load([(kernel.name, kernel.body) for kernel in kernels])
        return [partial(self._simulate, kernel, function) for kernel, function in zip(kernels, built)]

    def _more_arguments(self, tensors: Sequence[str]) -> str:
        return f", [{', '.join(tensors)}]"

    def _simulate(self, kernel: CudaKernel, function: HostKernel, *given: Any) -> None:
        atomics = any(s.combine and s.value.dtype.is_floating_point for s in kernel.kernel.stores)
        reads, counts = len(kernel.kernel.reads), self.traffic is not None
        counted = simulate(function, *given, reads=reads, any_order=atomics, count_sectors=counts)
        if self.traffic is not None:
            self.traffic.append((kernel, counted))


def simulate(function: HostKernel, *given: Any, reads: int = 0, **options: bool) -> Traffic:
    """Launch a kernel that may touch only the tensors it is given, and only read the first `reads`."""
    blocks, threads, shared_bytes, args, tensors = given
    args = tuple(float(x) if c == "d" else int(x) for x, c in zip(args, function.signature, strict=True))
    ranges = [(getattr(x, READ_ONLY_POINTER)(), memory_of(x).nbytes) for x in tensors]
    return function(blocks, threads, shared_bytes, args, ranges[:reads], ranges[reads:], **options)
