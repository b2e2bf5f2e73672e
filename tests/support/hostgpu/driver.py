"""The driver's functions that a run of kernels calls from native code.

The simulator must be given tensors. So a launch is noted and interrupts the run, which then has them at hand.
"""

import ctypes
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p
from types import SimpleNamespace

from tracefuse.executors.cuda import launch
from tracefuse.executors.cuda.runs import CudaRun
from tracefuse.tracer.trace import Float

_INTERRUPTED = -1
_INVALID_HANDLE = 400


class _Thread(threading.local):
    def __init__(self):
        self.contexts = [None]  # that of device n is n + 1


_thread = _Thread()
_functions = [None]  # by handle: the name, the number of parameters and the context


def install(load):
    """`load(kernels, device)` gives the functions that simulate them."""

    def recover(run, status, done, tensors, scalars):
        assert status == _INTERRUPTED and _thread.contexts == [None], f"driver error {status}"
        name, blocks, threads, stream, words = _thread.noted
        rendered = run.kernels[done.value]
        assert (name, stream) == (rendered.name, launch.stream_of(run.ordinal).ptr)
        kernel = rendered.kernel
        buffers = [*kernel.reads, *kernel.writes]
        layout = "q" * len(buffers) + "".join("d" if isinstance(s, Float) else "q" for s in kernel.scalars)
        if (name, run.device) not in simulated:
            (simulated[name, run.device],) = load([rendered], run.device)
        function = simulated[name, run.device]
        function(blocks, threads, 0, struct.unpack(layout, words), run.real(buffers, tensors, scalars))
        done.value += 1

    simulated = {}
    launch.functions = _load_functions
    launch.driver = lambda: SimpleNamespace(
        cuCtxGetCurrent=_current, cuCtxPushCurrent_v2=_push, cuCtxPopCurrent_v2=_pop, cuLaunchKernel=_launch
    )
    CudaRun.recover = recover


def _load_functions(kernels, device):
    first = len(_functions)
    _functions.extend((name, len(launch._layout(name, body).format), device + 1) for name, body in kernels)
    return device + 1, [SimpleNamespace(ptr=first + at) for at in range(len(kernels))]


@CFUNCTYPE(c_int, POINTER(c_void_p))
def _current(context):
    context[0] = _thread.contexts[-1]
    return 0


@CFUNCTYPE(c_int, c_void_p)
def _push(context):
    _thread.contexts.append(context)
    return 0


@CFUNCTYPE(c_int, POINTER(c_void_p))
def _pop(context):
    context[0] = _thread.contexts.pop()
    return 0


@CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
def _launch(function, blocks, y, z, threads, thread_y, thread_z, shared_bytes, stream, parameters, extra):
    name, count, context = _functions[function]
    if context != _thread.contexts[-1] or (y, z, thread_y, thread_z, shared_bytes) != (1, 1, 1, 1, 0):
        return _INVALID_HANDLE
    words = b"".join(ctypes.string_at(parameters[at], 8) for at in range(count))
    _thread.noted = name, blocks, threads, stream or 0, words
    return _INTERRUPTED
