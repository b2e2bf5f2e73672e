"""Loads our cubins through CuPy and launches them on torch's stream. No other file touches CuPy."""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.reference import memory_of
from tracefuse.tracer.torch_private import native_function

from . import nvrtc

# (blocks, threads, shared_bytes, args), with a number for each of the kernel's parameters.
Launch = Callable[[int, int, int, tuple[int | float, ...]], None]

MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024


def missing() -> str | None:
    """None if kernels can be compiled and launched, else what to install."""
    is_12 = (torch.version.cuda or "").startswith("12")
    packages = "cupy-cuda12x nvidia-cuda-nvrtc-cu12" if is_12 else 'cupy-cuda13x "nvidia-cuda-nvrtc>=13,<14"'
    advice = f"install it with `pip install {packages}`."
    try:
        import cupy  # noqa: F401
    except ImportError:
        return f"CUDA kernels need CuPy, which could not be imported: {advice}"
    return None if nvrtc.available() else f"CUDA kernels need NVRTC, which was not found: {advice}"


def load(kernels: Sequence[tuple[str, str]], device: int) -> list[Launch]:
    """Compile (name, body) pairs for the GPU numbered `device`, and load them there."""
    cubins = _compiled(kernels, device)
    with torch.cuda.device(device):
        return [
            _launcher(name, _layout(name, body), cubin, device)
            for (name, body), cubin in zip(kernels, cubins)
        ]


def functions(kernels: Sequence[tuple[str, str]], device: int) -> tuple[int, list[Any]]:
    """`load` for native code: the driver's context, and objects that keep a `CUfunction` alive as `ptr`."""
    import cupy

    cubins = _compiled(kernels, device)
    with torch.cuda.device(device):
        loaded = [_loaded(name, cubin).kernel for (name, _), cubin in zip(kernels, cubins)]
        if not cupy.cuda.driver.ctxGetCurrent():  # the modules were loaded by another thread
            cupy.cuda.runtime.free(0)  # gives this one the device's context
        return cupy.cuda.driver.ctxGetCurrent(), loaded


def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver_error(status: int) -> Exception:
    import cupy

    return cupy.cuda.driver.CUDADriverError(status)


def _compiled(kernels: Sequence[tuple[str, str]], device: int) -> list[nvrtc.Cubin]:
    major, minor = torch.cuda.get_device_capability(device)
    return nvrtc.compile_all([nvrtc.PRELUDE + body for _, body in kernels], f"sm_{major}{minor}")


def _loaded(name: str, cubin: nvrtc.Cubin) -> Any:
    import cupy

    return cupy.RawModule(path=str(cubin.path)).get_function(name)


def copied(tensor: Tensor) -> Tensor:
    """A copy with the same strides, even overlapping ones, that starts where an allocation does."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    memory_of(copy).copy_(memory_of(tensor))
    return copy


def aligned(tensor: Tensor) -> Tensor:
    return copied(tensor) if tensor.data_ptr() % 16 else tensor


def ordinal(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def stream_of(device: int) -> SimpleNamespace:
    """Torch's current stream, as CuPy takes it."""
    return SimpleNamespace(ptr=_public_stream(device))


def stream_getter() -> Callable[[int], int]:
    """The quickest function from a device's number to the handle of torch's current stream there."""
    return native_function("_cuda_getCurrentRawStream") or _public_stream


def shared_limit(device: int) -> int:
    """The most shared memory that a block can have."""
    from cupy.cuda import runtime

    return runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, device)


def _layout(name: str, body: str) -> struct.Struct:
    """Every parameter is a pointer, an i64 or an f64. The driver would take any bytes for them."""
    found = re.search(rf"\b{name}\(([^)]*)\)", body)
    assert found is not None
    return struct.Struct(
        "".join("d" if text.split()[0] == "f64" and "*" not in text else "q" for text in found[1].split(","))
    )


def _launcher(name: str, layout: struct.Struct, cubin: nvrtc.Cubin, device: int) -> Launch:
    import cupy

    kernel = _loaded(name, cubin)
    function, enqueue, pack_into = kernel.kernel.ptr, cupy.cuda.driver.launchKernel, layout.pack_into
    max_shared = shared_limit(device) - cubin.shared_bytes
    shared_without_asking = 48 * 1024 - cubin.shared_bytes
    current_device = cupy.cuda.runtime.getDevice
    current_stream = stream_getter()
    own = threading.local()  # the driver reads the argument slots while other threads run

    def launch(blocks: int, threads: int, shared_bytes: int, args: tuple[int | float, ...]) -> None:
        slots = getattr(own, "slots", None)
        usual = (
            0 < blocks <= MAX_BLOCKS
            and 0 < threads <= MAX_THREADS
            and 0 <= shared_bytes <= shared_without_asking
        )
        if slots is not None and usual and current_device() == device:
            pack_into(slots[0], 0, *args)
            enqueue(function, blocks, 1, 1, threads, 1, 1, shared_bytes, current_stream(device), slots[1], 0)
        elif blocks != 0:  # CuPy would turn an empty grid into one block, and wrap an oversized one.
            launch_with_care(blocks, threads, shared_bytes, args)

    def launch_with_care(blocks: int, threads: int, shared_bytes: int, args: tuple[int | float, ...]) -> None:
        """Through `RawKernel`, which also gives the calling thread a context."""
        nonlocal shared_without_asking
        if not (0 < blocks <= MAX_BLOCKS and 0 < threads <= MAX_THREADS and 0 <= shared_bytes <= max_shared):
            raise TracefuseError(
                f"{name}: {blocks} blocks of {threads} threads with {shared_bytes} bytes of dynamic shared "
                f"memory are past the limits of cuda:{device} ({MAX_BLOCKS}, {MAX_THREADS} and {max_shared})"
            )
        with torch.cuda.device(device):
            if shared_bytes > shared_without_asking:
                # The ceiling, so that launchers which share this function never lower each other's limit.
                kernel.max_dynamic_shared_size_bytes = max_shared
                shared_without_asking = max_shared
            stream = SimpleNamespace(ptr=current_stream(device))
            kernel(
                (blocks,),
                (threads,),
                layout.unpack(layout.pack(*args)),
                shared_mem=shared_bytes,
                stream=stream,
            )
        if not hasattr(own, "slots"):
            values = (ctypes.c_int64 * len(args))()
            addresses = (ctypes.c_void_p * len(args))(
                *(ctypes.addressof(values) + 8 * i for i in range(len(args)))
            )
            own.slots = values, ctypes.addressof(addresses), addresses

    return launch


def _public_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream
