"""How the C++ kernels are compiled."""

import ctypes
import platform
from collections.abc import Sequence
from importlib import resources

from tracefuse.executors.build import toolchain

PRELUDE: str = "".join(
    resources.files(f"tracefuse.executors.{package}").joinpath(header).read_text("utf-8")
    for package, header in (("fusion", "scalar.h"), ("cpu", "functions.h"), ("cpu", "prelude.h"))
)

# Never -ffast-math: merely loading a library linked with it makes the whole process flush denormals.
FLAGS: tuple[str, ...] = (
    "-std=c++17",
    "-march=native",
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
    "-fopenmp",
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
    # Reading the symbols of libstdc++, which no kernel uses, is a large part of the time to link.
    *(["-nodefaultlibs", "-lgomp", "-lm", "-lc", "-lgcc"] if platform.system() == "Linux" else []),
)


def flags() -> tuple[str, ...]:
    """`FLAGS`, and the optimisation flags that suit the compiler in use."""
    return (*FLAGS, "-O2") if toolchain.is_clang() else (*FLAGS, *_GCC_FLAGS)


def load(units: Sequence[str]) -> list[ctypes.CDLL]:
    """For each unit of C++ text, a loaded library that holds its `extern "C"` functions."""
    return toolchain.load_libraries(units, flags(), prelude=PRELUDE)
