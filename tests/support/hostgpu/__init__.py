"""A stand-in for two GPUs: `python -m tests.support.hostgpu SCRIPT [ARG ...]`, or `... -m MODULE [ARG ...]`.

It gives the CPU build of torch the devices `cuda:0` and `cuda:1`, in host memory. Torch's CUDA branches,
autocast and autograd's device threads run for real, and tracefuse's kernels run in the simulator.
It is a checker, never a source of timings. docs/cuda.md lists what it cannot show.
"""

import os

LIBRARY_VARIABLE = "HOSTGPU_LIBRARY"


def is_active():
    """Whether this process's `cuda` devices are the stand-in's."""
    return LIBRARY_VARIABLE in os.environ
