"""Loads our cubins through CuPy and launches them on torch's stream. No other file touches CuPy."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch

from tracefuse.executors.cuda import nvrtc
from tracefuse.tracer.errors import TracefuseError

# (blocks, threads, shared_bytes, args). CuPy ignores the kernel's signature, so each argument must be
# exactly an `int` (a pointer or an i64; a bool would be passed as one byte) or a `float` (an f64).
Launch = Callable[[int, int, int, tuple[int | float, ...]], None]

MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024


def missing() -> str | None:
    """None if kernels can be compiled and launched, else what to install."""
    extra = "cuda12" if (torch.version.cuda or "").startswith("12") else "cuda13"
    advice = f'install it with `pip install "tracefuse[{extra}]"`.'
    try:
        import cupy  # noqa: F401
    except ImportError:
        return f"CUDA kernels need CuPy, which could not be imported: {advice}"
    return None if nvrtc.available() else f"CUDA kernels need NVRTC, which was not found: {advice}"


def load(kernels: Sequence[tuple[str, str]], device: int) -> list[Launch]:
    """Compile (name, body) pairs for the GPU numbered `device`, and load them there."""
    major, minor = torch.cuda.get_device_capability(device)
    cubins = nvrtc.compile_all([nvrtc.PRELUDE + body for _, body in kernels], f"sm_{major}{minor}")
    with torch.cuda.device(device):
        return [_launcher(name, cubin, device) for (name, _), cubin in zip(kernels, cubins)]


def _launcher(name: str, cubin: nvrtc.Cubin, device: int) -> Launch:
    import cupy

    runtime = cupy.cuda.runtime
    kernel = cupy.RawModule(path=str(cubin.path)).get_function(name)
    per_block = runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, device)
    max_shared = per_block - cubin.shared_bytes
    shared_without_asking = 48 * 1024 - cubin.shared_bytes
    current_device = runtime.getDevice
    current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)

    def launch(blocks: int, threads: int, shared_bytes: int, args: tuple[int | float, ...]) -> None:
        nonlocal shared_without_asking
        # CuPy would turn an empty grid into one block, and wrap an oversized one.
        if blocks == 0:
            return
        if not (0 < blocks <= MAX_BLOCKS and 0 < threads <= MAX_THREADS and 0 <= shared_bytes <= max_shared):
            raise TracefuseError(
                f"{name}: {blocks} blocks of {threads} threads with {shared_bytes} bytes of dynamic shared "
                f"memory are past the limits of cuda:{device} ({MAX_BLOCKS}, {MAX_THREADS} and {max_shared})"
            )
        if shared_bytes > shared_without_asking:
            # Ask for the ceiling, so that launchers which share this function never lower each other's limit.
            with torch.cuda.device(device):
                kernel.max_dynamic_shared_size_bytes = max_shared
            shared_without_asking = max_shared
        stream = SimpleNamespace(ptr=current_stream(device))
        if current_device() == device:
            kernel((blocks,), (threads,), args, shared_mem=shared_bytes, stream=stream)
        else:
            with torch.cuda.device(device):
                kernel((blocks,), (threads,), args, shared_mem=shared_bytes, stream=stream)

    return launch


def _public_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream
