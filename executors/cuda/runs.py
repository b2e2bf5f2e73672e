"""Runs of small kernels on a GPU: `tf_launch` hands each to the driver, through enqueue.h."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.build import toolchain
from tracefuse.executors.fusion.runs import Run
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.errors import CompileError
from tracefuse.tracer.tensors import READ_ONLY_POINTER

from . import launch
from .codegen.render import CudaKernel

_FEWEST_KERNELS = 4
_SOURCE = "".join(
    resources.files(f"tracefuse.executors.{package}").joinpath(header).read_text("utf-8")
    for package, header in (("cuda", "enqueue.h"), ("fusion", "launch.h"))
)
_DRIVER_FUNCTIONS = "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel"


@cache
def _native() -> tuple[ctypes.CDLL, ctypes.Array[ctypes.c_void_p]] | None:
    """The host code and its `Driver`. None without a host compiler, which CUDA kernels do not need."""
    try:
        driver = launch.driver()
        (library,) = toolchain.load_libraries([_SOURCE], ["-std=c++17", "-O1"])
    except (CompileError, OSError):
        return None
    functions = [ctypes.cast(getattr(driver, name), ctypes.c_void_p) for name in _DRIVER_FUNCTIONS]
    return library, (ctypes.c_void_p * len(functions))(*functions)


def _allocate(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class CudaRun(Run):
    small_bytes = 1 << 20

    @classmethod
    def takes(cls, kernel: CudaKernel) -> bool:
        return not kernel.shared_bytes  # which only long rows have, and the driver must be asked for

    @classmethod
    def is_worthwhile(cls, regions: Sequence[Sequence[Rendered]]) -> bool:
        return sum(map(len, regions)) >= _FEWEST_KERNELS and _native() is not None

    def load(self) -> ctypes.CDLL:
        native = _native()
        assert native is not None
        self.library, self.driver = native
        self.ordinal = launch.ordinal(self.device)
        bodies = {kernel.name: kernel.body for kernel in self.kernels}
        self.context, functions = launch.functions(list(bodies.items()), self.ordinal)
        self.functions = dict(zip(bodies, functions))
        return self.library

    def entry(self, kernel: CudaKernel, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        target = ctypes.addressof(self.driver), self.context, self.functions[kernel.name].ptr, "stream()"
        blocks = kernel.blocks if isinstance(kernel.blocks, int) else str(kernel.blocks)
        return self.library.tf_enqueue, [*target, blocks, kernel.threads, len(arguments), *arguments]

    def opening(self, tensors: Sequence[str]) -> list[str]:
        """As for a single launch, misaligned inputs are copied if they are read in vectors or written."""
        strict = self.written | {self.plan.places[x][0] for kernel in self.kernels for x in kernel.aligned}
        names = [tensors[at] for at in sorted(strict) if at < len(self.inputs)]
        addresses = " | ".join(f"{name}.{READ_ONLY_POINTER}()" for name in names)
        return [f"if ({addresses}) % 16:", *(f"    {x} = aligned({x})" for x in names)] if names else []

    def namespace(self) -> dict[str, object]:
        return {
            "allocate": partial(_allocate, self.device),
            "aligned": launch.aligned,
            "stream": partial(launch.stream_getter(), self.ordinal),
        }

    def recover(
        self, status: int, done: ctypes.c_int64, tensors: Sequence[Tensor], scalars: Sequence[Any]
    ) -> None:
        raise launch.driver_error(status)
