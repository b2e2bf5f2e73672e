"""A stand-in for two GPUs: `python -m tests.support.hostgpu SCRIPT [ARG ...]`, or `... -m MODULE [ARG ...]`.

It gives the CPU build of torch the devices `cuda:0` and `cuda:1`, in host memory. Torch's CUDA branches,
autocast and autograd's device threads run for real, and tracefuse's kernels run in the simulator.
It is a checker, never a source of timings.

It needs Linux and g++, and keeps the library that it compiles in ~/.cache/tracefuse-hostgpu. Subprocesses
inherit the devices. Torch's kernels are their CPU kernels, which here refuse mixed devices, and lose bits
under TF32. Attention's kernels are models (`attention`). Work on streams is done at once, and waits are
counted. A replay of a CUDA graph runs the function again, and a wait during capture is an error.

It cannot show:
- speed, memory use, or races between streams or with the host;
- CuPy, the driver, exported scripts, `torch.cuda.CUDAGraph`, device-side asserts or NCCL;
- the rounding, result layouts and random numbers of cuBLAS, cuDNN and torch's CUDA kernels;
- sparse tensors and cuDNN's recurrent layers;
- a contract that the models of attention miss, or that another release of torch changes;
- threads that share a tensor: while a kernel runs, its arguments say that they are on the CPU.

A test gets the `cuda` mark from the `cuda` executor or fixture, or from the `probes` fixture, which has the
count of waits and the log of library calls, and is skipped on a GPU. The mark `real_gpu(what)` skips a test
here.
"""

import os

LIBRARY_VARIABLE = "HOSTGPU_LIBRARY"


def is_active():
    """Whether this process's `cuda` devices are the stand-in's."""
    return LIBRARY_VARIABLE in os.environ
