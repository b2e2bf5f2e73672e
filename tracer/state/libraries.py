"""The settings that torch's kernels read when they run, such as TF32 and the flags of cuDNN.

A trace holds no changes to them, so each of its operators must run under the settings of the caller.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.torch_private import native_function

from .torch_state import Setting, restore_settings

_GET_PRECISION, _SET_PRECISION = "_get_fp32_precision_getter", "_set_fp32_precision_setter"
# Torch has a `_get_` and a `_set_` function for each, in the releases that know it.
_FLAGS = {
    "cuda": "float32_matmul_precision cudnn_allow_tf32 cudnn_enabled cudnn_benchmark cudnn_deterministic "
    "cudnn_depthwise_kernel cublas_allow_fp16_accumulation cublas_allow_fp16_reduced_precision_reduction "
    "cublas_allow_bf16_reduced_precision_reduction blas_preferred_backend linalg_preferred_backend",
    "cpu": "mkldnn_enabled mkldnn_deterministic onednn_allow_tf32 nnpack_enabled "
    "cpu_allow_fp16_reduced_precision_reduction",
}
_ACCESSORS = {
    *(f"_set_{name}" for names in _FLAGS.values() for name in names.split()),
    *("_set_cublas_allow_tf32", "_set_deterministic_algorithms", _GET_PRECISION, _SET_PRECISION),
    "_set_deterministic_fill_uninitialized_memory",
}


def is_accessor(name: str) -> bool:
    """Whether the native function of this name only reads or changes settings that `Libraries` watches."""
    return name in _ACCESSORS


def _native(name: str) -> Callable[..., Any]:
    function = native_function(name)
    assert function is not None, name
    return function


def _flag(name: str) -> Setting:
    getter, setter = _native(f"_get_{name}"), _native(f"_set_{name}")

    def get() -> Any:
        try:
            return getter()
        except RuntimeError:  # the older TF32 flags have no value once `fp32_precision` contradicts them
            return None

    def put(value: Any) -> None:
        if value is not None:
            setter(*value if isinstance(value, tuple) else [value])

    return Setting(name, get, put)


def _flags(device: str) -> list[Setting]:
    return [_flag(name) for name in _FLAGS[device].split() if native_function(f"_get_{name}")]


def _precision(backend: str, operation: str) -> Setting:
    get, put = (partial(_native(name), backend, operation) for name in (_GET_PRECISION, _SET_PRECISION))
    return Setting(f"fp32_precision of {backend}.{operation}", get, put)


_DETERMINISM = [
    Setting(
        "deterministic algorithms", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    ),
    _flag("deterministic_fill_uninitialized_memory"),
]
_OPERATIONS = ("matmul", "conv", "rnn")
_INHERITED = [_precision(backend, "all") for backend in ("generic", "cuda", "mkldnn")]
# Each list is in the order in which to restore it: setting an earlier entry may change later ones.
_BY_DEVICE = {
    "cuda": [*_flags("cuda"), *(_precision("cuda", name) for name in _OPERATIONS), *_DETERMINISM],
    "cpu": [*_flags("cpu"), *(_precision("mkldnn", name) for name in _OPERATIONS), *_DETERMINISM],
}
_ALL = [*_INHERITED, *_BY_DEVICE["cuda"], *_BY_DEVICE["cpu"]]
_attention_order = _native("_get_sdp_priority_order")
# These decide, beside the flags that are always guarded, which operators attention is recorded as.
ATTENTION = [
    Setting("order of attention kernels", lambda: tuple(_attention_order())),
    Setting("reductions in math attention", _native("_get_math_sdp_allow_fp16_bf16_reduction")),
]


def cuda_settings() -> tuple[Any, ...]:
    return tuple([setting.get() for setting in _BY_DEVICE["cuda"]])


def _side_streams() -> list[torch.Stream]:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [stream for stream in map(torch.accelerator.current_stream, devices) if stream.stream_id]


class Libraries:
    """The settings and streams as a recording found them."""

    def __init__(self) -> None:
        self._found = {setting: setting.get() for setting in _ALL}
        self._streams = _side_streams()
        self.accesses = 0
        self.pins_attention = False  # whether the program chooses among the attention kernels

    def note_call(self, name: str) -> None:
        """The program calls the native function of this name."""
        self.accesses += name in _ACCESSORS
        self.pins_attention |= name.startswith("_set_sdp_")

    def guards(self) -> list[Setting]:
        """Setting a flag to the value that it has changes nothing, but only for as long as it has it."""
        found = self._found.items()
        hold = Setting("the libraries' settings hold", lambda: all(s.get() == value for s, value in found))
        return [hold] if self.accesses else []

    def require_unchanged(self, device_types: Container[str] = tuple(_BY_DEVICE)) -> None:
        """A kernel is about to be recorded for these devices."""
        for device_type, settings in _BY_DEVICE.items():
            for setting in settings if device_type in device_types else ():
                if setting.get() != self._found[setting]:
                    raise Unsupported(f"an operator runs while the function has changed {setting.name}")

    def require_same_streams(self) -> None:
        if _side_streams() != self._streams:
            raise Unsupported("an operator runs on a stream that the function has chosen")

    def restore(self) -> list[str]:
        """Put the settings back, and name those that had changed."""
        return restore_settings(self._found)
