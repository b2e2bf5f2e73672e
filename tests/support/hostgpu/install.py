"""Turns the stand-in on in this process."""

import ctypes
import os
import sys

from . import LIBRARY_VARIABLE

# Torch looks for its CUDA hooks once, while it is imported, so the library has to be there first.
if "torch" in sys.modules:
    raise RuntimeError("the stand-in must be loaded before torch: use `python -m tests.support.hostgpu`")
native = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])


def install():
    import torch._dynamo  # noqa: F401  # once it sees a GPU, its import asks for more than is modelled here

    from . import attention, executors, kernels, runtime

    native.hostgpu_register_operators()
    runtime.install()
    kernels.register(kernels.KERNELS | attention.KERNELS)
    executors.install()
