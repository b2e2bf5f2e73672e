"""What a test can ask the stand-in: who waited, and what each library call was given."""

import contextlib
import ctypes
import json
import threading
from typing import NamedTuple

import torch

from .install import native

_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_LIBRARY_WORDS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "attention")
_logs = []
# The strides of the cotangent and output with which cuDNN's backward was planned. They are not in its key.
cudnn_plans = {}
_thread = threading.local()


class Call(NamedTuple):
    name: str
    strides: list  # of each tensor argument, without the dims of size 1
    settings: dict
    waits_before: int  # `host_waits()` at the time
    is_captured: bool  # it is part of a CUDA graph


def host_waits():
    """How often the host has waited for a device, a stream, an event or a tensor's `item()`."""
    return native.hostgpu_host_waits()


def stream_waits():
    """How often a stream has been told to wait for an event or another stream."""
    return native.hostgpu_stream_waits()


def is_capturing():
    return getattr(_thread, "capturing", False)


@contextlib.contextmanager
def capturing():
    """As during the capture of a CUDA graph, in which the host must not wait."""
    before, _thread.capturing = host_waits(), True
    try:
        yield
    finally:
        _thread.capturing = False
    if host_waits() != before:
        raise RuntimeError("the host waited for the device while a CUDA graph was captured")


@contextlib.contextmanager
def library_calls():
    """Collect a `Call` for each product, convolution and attention that runs on a `cuda` device."""
    _logs.append([])
    native.hostgpu_observe(_observer)
    try:
        yield _logs[-1]
    finally:
        _logs.pop()
        if not _logs:
            native.hostgpu_observe(None)


def forget_plans():
    """As if no cuDNN attention had run in this process."""
    cudnn_plans.clear()


def used_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def log_call(name, strides):
    if not set(name.split("_")).isdisjoint(_LIBRARY_WORDS):
        for log in _logs:
            log.append(Call(name, strides, _settings(), host_waits(), is_capturing()))


@_OBSERVER
def _observer(name, strides):
    log_call(name.decode().removeprefix("aten::"), json.loads(strides))


def _settings():
    backends = torch.backends
    return {
        "matmul precision": backends.cuda.matmul.fp32_precision,
        "bf16 reductions": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        "fp16 accumulation": backends.cuda.matmul.allow_fp16_accumulation,
        "convolution precision": backends.cudnn.conv.fp32_precision,
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "deterministic": torch.get_deterministic_debug_mode(),
        "stream": torch.cuda.current_stream().stream_id,
    }
