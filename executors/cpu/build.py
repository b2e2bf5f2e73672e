"""How the C++ kernels are compiled."""

import ctypes
import platform
from collections.abc import Sequence
from importlib import resources

from tracefuse.executors.build import toolchain

from . import openmp


def _text(package: str, *headers: str) -> str:
    folder = resources.files(f"tracefuse.executors.{package}")
    return "".join(folder.joinpath(header).read_text("utf-8") for header in headers)


COMMON = (
    _text("fusion", "scalar.h", "launch.h")
    + _text("cpu", "openmp.h", "functions.h", "doubles.h", "quick.h", "prelude.h")
    + _text("cpu.contractions", "tiles.h")
)
# Each family of main loops, after a name that all who use it mention.
FAMILIES = (
    ("tf::multiply_", _text("cpu.contractions", "products.h")),
    ("tf::attention", _text("cpu.contractions", "attention_tiles.h", "attention.h")),
    ("tf::convolution", _text("cpu.contractions", "convolutions.h", "winograd.h", "depthwise.h")),
)
PRELUDE: str = COMMON + "".join(text for _, text in FAMILIES)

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
    """For each unit of C++ text, a loaded library that holds its `extern "C"` functions and all they call."""
    openmp.share_runtime()
    return toolchain.load_libraries(units, flags(), prelude=PRELUDE)
