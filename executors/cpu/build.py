"""How the C++ kernels are compiled."""

import ctypes
import platform
from collections.abc import Sequence
from importlib import resources

from tracefuse.executors.build import toolchain

from . import openmp

PRELUDE: str = "".join(
    resources.files(f"tracefuse.executors.{package}").joinpath(header).read_text("utf-8")
    for package, header in (
        ("fusion", "scalar.h"),
        ("cpu", "openmp.h"),
        ("cpu", "functions.h"),
        ("cpu", "doubles.h"),
        ("cpu", "quick.h"),
        ("cpu", "prelude.h"),
        ("cpu", "launch.h"),
        ("cpu.contractions", "tiles.h"),
        ("cpu.contractions", "products.h"),
        ("cpu.contractions", "attention_tiles.h"),
        ("cpu.contractions", "attention.h"),
        ("cpu.contractions", "convolutions.h"),
        ("cpu.contractions", "winograd.h"),
        ("cpu.contractions", "depthwise.h"),
    )
)

# Never -ffast-math: merely loading a library linked with it makes the whole process flush denormals.
FLAGS: tuple[str, ...] = (
    "-std=c++17",
    *([] if platform.machine() == "arm64" else ["-march=native"]),  # arm64 is Apple's name
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
    "-fwrapv",
    "-ffp-contract=off",  # A recomputed value must have the same bits in every kernel.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-pipe",
)

_GCC_FLAGS = (
    # The kernels are already fused and flat, so the rest of -O2 mostly adds compile time.
    "-O1",
    "-ftree-loop-vectorize",
    "-fexpensive-optimizations",
    "-fgcse",
    # These passes turn selects into branches around loads and arithmetic.
    "-fno-tree-sink",
    "-fno-thread-jumps",
    "--param=vect-epilogues-nomask=0",  # One vector loop, and no second one of half the width.
)


def flags() -> tuple[str, ...]:
    """`FLAGS`, and those for optimisation and OpenMP that suit the compiler in use."""
    is_clang = toolchain.is_clang()
    return (*FLAGS, *(("-O2",) if is_clang else _GCC_FLAGS), *openmp.flags(is_clang))


def load(units: Sequence[str]) -> list[ctypes.CDLL]:
    """For each unit of C++ text, a loaded library that holds its `extern "C"` functions."""
    openmp.share_runtime()
    return toolchain.load_libraries(units, flags(), prelude=PRELUDE)
