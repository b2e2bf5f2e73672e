"""Kernels link no OpenMP runtime, and use the one that torch has loaded.

A second runtime has threads of its own, which spin on the cores that torch's need. On macOS it aborts.
"""

import ctypes
import functools
import os
import platform
from typing import Any

import torch

from tracefuse.tracer.torch_private import EXTENSION_FILE


def flags(is_clang: bool) -> tuple[str, ...]:
    """Those that compile OpenMP's pragmas, and leave their calls for the loader to bind."""
    if is_clang:
        # Clang's driver would link LLVM's runtime, and Apple's refuses the flag, so it goes past them.
        unbound = ("-Wl,-undefined,dynamic_lookup",) if platform.system() == "Darwin" else ()
        return ("-Xclang", "-fopenmp", *unbound)
    if platform.system() == "Linux":
        # This also leaves out libstdc++, which no kernel uses, and whose symbols take long to read.
        return ("-fopenmp", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
    return ("-fopenmp",)


@functools.cache
def share_runtime() -> None:
    """Make the runtime's symbols visible to the libraries that are loaded from now on."""
    path = _runtime_of_torch() if torch.backends.openmp.is_available() else "libgomp.so.1"
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def _runtime_of_torch() -> str:
    """Its name and folder differ between builds, so the loader is asked where one of its functions lies."""
    function = ctypes.CDLL(EXTENSION_FILE).omp_get_max_threads
    found: Any = (ctypes.c_char_p * 4)()  # a Dl_info, whose first field is the file's name
    ctypes.CDLL(None).dladdr(function, found)
    return os.fsdecode(found[0])
