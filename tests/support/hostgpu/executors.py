"""Has tracefuse's CUDA executors launch in the simulator, and models the capture of a CUDA graph."""

import threading
from functools import partial

from tracefuse.executors import BUILT_IN
from tracefuse.executors.cuda import launch
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.executors.cuda.graphs import GraphedCudaExecutor

from . import driver, probes

_SHARED_BYTES = 227 * 1024  # for each block of an H100
_thread = threading.local()


def install():
    simulated = BUILT_IN["cuda-sim"]
    launch.missing = simulated.missing
    launch.shared_limit = lambda device: _SHARED_BYTES
    CudaExecutor._more_arguments = type(simulated)._more_arguments  # each launch is also given its tensors
    CudaExecutor.load = _load
    GraphedCudaExecutor.record = _record
    driver.install(partial(_load, None))


def _load(executor, kernels, device):
    loaded = BUILT_IN["cuda-sim"].load(kernels, device)
    return [_only_on(device, kernel.name, function) for kernel, function in zip(kernels, loaded)]


def _only_on(device, name, function):
    def checked(*arguments):
        devices = [tensor.device for tensor in arguments[-1]]
        if set(devices) != {device}:
            raise RuntimeError(f"illegal address: {name} runs on {device}, and is given tensors on {devices}")
        if not getattr(_thread, "is_recording", False):
            function(*arguments)

    return checked


def _record(executor, run, device):
    """Recording launches no kernel. A replay runs the function again, and copies into the first results."""

    def replay():
        with probes.capturing():
            for old, new in zip(results, run()):
                old.copy_(new)

    _thread.is_recording = True
    try:
        with probes.capturing():
            results = run()
    finally:
        _thread.is_recording = False
    return replay, results
