"""Runs CUDA kernels on CPU memory and refuses what a GPU would punish. A checker, never a timer."""

import ctypes
import re
import struct
import threading
from collections.abc import Iterable, Sequence
from ctypes import c_char, c_char_p, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from tracefuse.executors.build import toolchain
from tracefuse.executors.cuda.launch import MAX_BLOCKS, MAX_THREADS
from tracefuse.executors.cuda.nvrtc import PRELUDE
from tracefuse.tracer.errors import KernelFault, TracefuseError

Range = tuple[int, int]  # (address, nbytes)

MAX_SHARED_BYTES = 227 * 1024  # for each block of an H100

HEADER = Path(__file__).with_name("simulator.h").read_text()
_RUNTIME_FLAGS = ("-std=c++17", "-O2", "-DTF_SIM_RUNTIME", "-U_FORTIFY_SOURCE")
_KERNEL_FLAGS = (
    "-std=c++17",
    "-O0",
    "-ffp-contract=off",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero",
)
_CLANG_FLAGS = ("-mllvm", "-tsan-instrument-read-before-write")  # or such a read is not reported
_FAULT = 2
_LOCK = threading.Lock()  # the runtime keeps one launch in its globals


class SimulatorError(TracefuseError):
    """A kernel or its launch would be wrong on a GPU."""


@dataclass(frozen=True, slots=True)
class Traffic:
    """One launch's accesses to global memory.

    `sectors` adds up the 32-byte sectors that each request of a warp touches, and `sector_bytes_used` the
    bytes wanted from them. Both are 0 unless the launch was asked to count them.
    """

    bytes_read: int = 0
    bytes_written: int = 0
    distinct_read: int = 0
    distinct_written: int = 0
    sectors: int = 0
    sector_bytes_used: int = 0


class _Export(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("call", c_void_p),
        ("signature", c_char_p),
        ("max_threads", c_uint64),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("function", "call")),
        *((name, c_char_p) for name in ("args", "readable", "writable")),
        *((name, c_uint64) for name in ("readable_count", "writable_count", "blocks", "threads")),
        *((name, c_uint64) for name in ("shared_bytes", "shared_limit", "any_order", "count_sectors")),
        ("traffic", c_uint64 * 6),
        ("error", c_char * 256),
    )


class HostKernel:
    """A kernel built for the host. `signature` has a `struct` letter for each parameter: P, q or d."""

    def __init__(self, name: str, library: ctypes.CDLL, runtime: ctypes.CDLL) -> None:
        self.name, self._runtime = name, runtime
        self._export = _Export.in_dll(library, f"{name}_sim")
        self.signature: str = self._export.signature.decode()
        if "?" in self.signature:
            raise SimulatorError(
                f"{name}: parameter {self.signature.index('?')} is not a pointer, i64 or f64"
            )
        self._types = [float if letter == "d" else int for letter in self.signature]

    def __call__(
        self,
        blocks: int,
        threads: int,
        shared_bytes: int,
        args: tuple[int | float, ...],
        reads: Sequence[Range],
        writes: Sequence[Range],
        any_order: bool = False,
        *,
        count_sectors: bool = False,
    ) -> Traffic:
        """Run the grid. It may read `reads`, and read and write `writes`.

        Unless `any_order`, it runs backwards and forwards, and both must write the same bits.
        """
        packed = self._pack(args)
        if blocks == 0:
            return Traffic()
        for what, value, least, most in (
            ("blocks", blocks, 1, MAX_BLOCKS),
            ("threads", threads, 1, min(MAX_THREADS, self._export.max_threads)),
            ("bytes of shared memory", shared_bytes, 0, MAX_SHARED_BYTES),
        ):
            if not least <= value <= most:
                raise SimulatorError(f"{self.name}: {value} {what} are outside the limits, {least} to {most}")
        readable, writable = _merge([*reads, *writes]), _merge(writes)
        launch = _Launch(
            *(self._export.function, self._export.call, packed, _words(readable), _words(writable)),
            *(len(readable), len(writable), blocks, threads),
            *(shared_bytes, MAX_SHARED_BYTES, any_order, count_sectors),
        )
        with _LOCK:
            status = self._runtime.tf_simulate(ctypes.byref(launch))
        if status:
            error = KernelFault if status == _FAULT else SimulatorError
            raise error(f"{self.name}, {launch.error.decode()}")
        return Traffic(*launch.traffic)

    def _pack(self, args: tuple[int | float, ...]) -> bytes:
        if len(args) != len(self._types):
            raise SimulatorError(f"{self.name} takes {len(self._types)} arguments, not {len(args)}")
        for position, (arg, wanted) in enumerate(zip(args, self._types)):
            if type(arg) is not wanted:
                raise SimulatorError(
                    f"{self.name}: argument {position} must be {wanted.__name__}, not {arg!r}"
                )
        try:
            return struct.pack(self.signature, *args)
        except struct.error as error:
            raise SimulatorError(f"{self.name}: an argument of {args} does not fit its parameter") from error


def load(kernels: Sequence[tuple[str, str]]) -> list[HostKernel]:
    """Build (name, body) pairs, the same that `launch.load` takes, with the host compiler."""
    bodies, runtime = dict(kernels), _runtime()
    libraries = toolchain.load_libraries(
        [_unit(name, body) for name, body in bodies.items()],
        _KERNEL_FLAGS + (_CLANG_FLAGS if toolchain.is_clang() else ()),
        prelude=HEADER + PRELUDE,
        link_flags=(runtime._name, "-lm"),
    )
    built = {name: HostKernel(name, library, runtime) for name, library in zip(bodies, libraries)}
    return [built[name] for name, _ in kernels]


def _runtime() -> ctypes.CDLL:
    """The simulator's library. It is looked up each time, since its file may have left the cache."""
    return toolchain.load_libraries([HEADER], _RUNTIME_FLAGS)[0]


_DECLARATOR = r"\w+\s*(?:\[[^\]]*\]\s*)*"
_ALIGNMENT = r"(?:alignas|__align__)\s*\(\w+\)\s*"
_SHARED = re.compile(
    rf"((?:extern\s+|static\s+|{_ALIGNMENT})*)__shared__\s([^;\n]*?[\s>*])((?:{_DECLARATOR},\s*)*{_DECLARATOR});"
)


def _unit(name: str, body: str) -> str:
    bounds = re.search(rf"__launch_bounds__\s*\(([^{{;]*)\)\s*(?:void\s+)?{name}\b", body)
    return f"{_SHARED.sub(_bind_shared, body)}\nTF_SIM_EXPORT({name}, {bounds[1] if bounds else ''})\n"


def _bind_shared(declaration: re.Match[str]) -> str:
    """Turn a `__shared__` declaration into references to memory whose bounds the runtime knows.

    This is the only change to a kernel's text: no macro can learn the name and size of what follows it.
    """
    prefix, element, declarators = declaration.groups()
    alignment = "".join(re.findall(_ALIGNMENT, prefix + element))
    element = re.sub(_ALIGNMENT, "", element)
    bindings = []
    for declarator in re.findall(_DECLARATOR, declarators):
        name = declarator.partition("[")[0].strip()
        if "extern" in prefix:
            bindings.append(f"auto* {name} = ({element}*)sim::dynamic_shared();")
        else:
            box = f"{name}_shared"
            memory = f"sim::static_shared(__COUNTER__, sizeof({box}::{name}), alignof({box}))"
            bindings.append(f"struct {box} {{ {alignment}{element}{declarator}; }};")
            bindings.append(f"auto& {name} = (({box}*){memory})->{name};")
    return " ".join(bindings)


def _merge(ranges: Iterable[Range]) -> list[Range]:
    """The same bytes as disjoint ranges, so that a byte seen through two views is counted once."""
    merged: list[Range] = []
    for start, nbytes in sorted(ranges):
        if merged and start <= sum(merged[-1]):
            first, length = merged[-1]
            merged[-1] = first, max(length, start + nbytes - first)
        elif nbytes:
            merged.append((start, nbytes))
    return merged


def _words(ranges: Sequence[Range]) -> bytes:
    return b"".join(struct.pack("QQ", *each) for each in ranges)
