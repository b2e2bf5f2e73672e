"""Compiles CUDA source to cubins with NVRTC, which needs neither a GPU nor a driver."""

import ctypes
import json
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path

from tracefuse.executors.build import cache as disk
from tracefuse.tracer.errors import CompileError

_HERE = Path(__file__).parent
PRELUDE = (_HERE.parent / "fusion" / "scalar.h").read_text() + (_HERE / "prelude.h").read_text()

# Eager keeps denormals and rounds a product before it adds to it.
_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--ptxas-options=-v")


@dataclass(frozen=True, slots=True)
class Cubin:
    """A compiled kernel, and what it needs for each thread (`shared_bytes`: for each block, static only)."""

    path: Path
    ptx: str = field(repr=False)
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


def available() -> bool:
    return _library() is not None


def compile(source: str, arch: str) -> Cubin:
    """Compile a whole translation unit for `arch`, such as "sm_90", or find it in the disk cache."""
    nvrtc = _library()
    if nvrtc is None:
        raise CompileError('NVRTC was not found: pip install "nvidia-cuda-nvrtc>=13,<14"')
    options: tuple[str, ...] = (f"--gpu-architecture={arch}", *_OPTIONS)
    version = _version(nvrtc)
    if version >= (12, 9):  # NVRTC's own cache would start the driver and only duplicate ours.
        options += ("--no-cache",)
    key = disk.key("nvrtc", str(version), *options, source)
    path, report = disk.lookup(f"{key}.cubin"), disk.lookup(f"{key}.json")
    if path is None or report is None:
        image, ptx, log = _run(nvrtc, source, options)
        path = disk.store(f"{key}.cubin", image)
        report = disk.store(f"{key}.json", json.dumps([ptx, log]).encode())
    ptx, log = json.loads(report.read_bytes())

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Cubin(
        path,
        ptx,
        registers=largest(r"Used (\d+) registers"),
        spill_bytes=largest(r"(\d+) bytes spill stores"),
        stack_bytes=largest(r"(\d+) bytes stack frame"),
        shared_bytes=largest(r"(\d+) bytes smem"),
    )


def compile_all(sources: Sequence[str], arch: str) -> list[Cubin]:
    """Compile in parallel threads; equal sources compile once."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = dict(zip(distinct, pool.map(lambda source: compile(source, arch), distinct)))
    return [cubins[source] for source in sources]


@cache
def _library() -> ctypes.CDLL | None:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        found = [load_nvidia_dynamic_lib("nvrtc").abs_path]
    except (ImportError, RuntimeError):
        found = []
    # pathfinder looks in site-packages only; wheels also arrive through PYTHONPATH and .pth files.
    wheels = (str(file) for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libnvrtc.so.1?"))
    for name in filter(None, chain(found, wheels, ("libnvrtc.so.13", "libnvrtc.so.12"))):
        try:
            # NVRTC opens its built-ins by name, which outside the loader's path works once they are loaded.
            for builtins in Path(name).parent.glob("libnvrtc-builtins.so.*") if os.path.isabs(name) else ():
                ctypes.CDLL(str(builtins))
            nvrtc = ctypes.CDLL(name)
        except OSError:
            continue
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        return nvrtc
    return None


def _version(nvrtc: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _run(nvrtc: ctypes.CDLL, source: str, options: Sequence[str]) -> tuple[bytes, str, str]:
    """The cubin, the PTX and the log."""
    program = ctypes.c_void_p()

    def check(status: int, log: str = "") -> None:
        if status:
            raise CompileError(f"{nvrtc.nvrtcGetErrorString(status).decode()} with {options[0]}\n{log}")

    def output(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return buffer.raw

    def text(what: str) -> str:
        return output(what).rstrip(b"\0").decode(errors="replace")

    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None))
    try:
        encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        log = text("ProgramLog")
        check(status, log)
        return output("CUBIN"), text("PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
