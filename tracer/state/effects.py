"""Calls whose effect or result cannot be replayed."""

import os
import re
import types
from typing import Any

import torch

from .stores import builtin_base
from .values import Origin, file_origin, package_of

# C functions from anywhere else are refused.
_PURE_PACKAGES = {
    *("builtins", "math", "cmath", "operator", "functools", "itertools", "collections", "abc", "sys", "re"),
    *("sre", "contextvars", "thread", "weakref", "struct", "json", "heapq", "bisect", "string", "typing"),
    *("types", "decimal", "datetime", "unicodedata", "codecs", "hashlib", "ast", "opcode", "imp", "gc"),
    *("statistics", "torch", "numpy"),
}
_IMPURE_NAMES = {
    *("print", "input", "open", "breakpoint", "now", "utcnow", "today", "start_new_thread"),
    *("start_joinable_thread", "fromfile", "tofile", "set_flush_denormal"),
}
_PURE_NAMES = {"fspath", "_path_normpath", "getpid", "_filters_mutated", "_filters_mutated_lock_held"}
_GENERATOR_STATE = {
    "manual_seed",
    "seed",
    "get_state",
    "set_state",
    "initial_seed",
    "set_offset",
    "get_offset",
}
_TORCH_EFFECTS = {
    "random.py": {"manual_seed", "manual_seed_all", "seed", "get_rng_state", "set_rng_state", "initial_seed"},
    "serialization.py": {"save", "load"},
    "__init__.py": {"compile"},
    "eval_frame.py": {"compile_wrapper"},
    "_fsdp_state.py": {"_pre_forward"},
    "fully_sharded_data_parallel.py": {"forward"},
}
# Native functions that wait for a device, switch its streams, or depend on what has run on it.
_DEVICE_FUNCTIONS = re.compile(
    r"_(cuda|accelerator)_(synchronize|sleep|setStream|set_sync|empty|reset|memoryStats|getDeviceStats)"
)
_SYNCHRONIZE = torch.cuda.synchronize.__code__
_QUEUES = (torch.Stream, torch.Event, torch.cuda.CUDAGraph)


def package_of_builtin(function: Any) -> str:
    module, owner = function.__module__, function.__self__
    if module is None:
        module = builtin_base(owner if isinstance(owner, type) else type(owner)).__module__
    return package_of(module).lstrip("_")


def effect_of(function: Any) -> str | None:
    """The name of a C function, if a replay that skipped calling it could go wrong."""
    if not isinstance(function, types.BuiltinFunctionType):
        return None
    name, package = function.__name__, package_of_builtin(function)
    impure = name in _IMPURE_NAMES or (package == "torch" and name in _GENERATOR_STATE)
    if name in _PURE_NAMES or (package in _PURE_PACKAGES and not impure):
        return None
    return f"{name}()" if package == "builtins" else f"{package}.{name}()"


def orders_device_work(function: Any) -> bool:
    """Whether a C function waits for a device, or uses a stream, an event or a CUDA graph."""
    if issubclass(type(function.__self__), _QUEUES):
        return not function.__name__.startswith("__")
    return _DEVICE_FUNCTIONS.match(function.__name__) is not None


def is_torch_effect(code: types.CodeType) -> bool:
    """Whether this Python function of torch's uses a file, the state of a generator or Dynamo, or waits."""
    if code is _SYNCHRONIZE:
        return True
    return code.co_name in _TORCH_EFFECTS.get(os.path.basename(code.co_filename), ())


def asked_by_user(frame: types.FrameType | None) -> bool:
    """Whether the user's code is behind this frame, rather than torch or tracefuse keeping their books."""
    while frame is not None and file_origin(frame.f_code.co_filename) is Origin.STDLIB:
        frame = frame.f_back
    return frame is not None and file_origin(frame.f_code.co_filename) is Origin.USER


def is_checkpointing(frame: types.FrameType | None) -> bool:
    """`checkpoint` saves and restores the generator around the user's code, which changes nothing."""
    while frame is not None and file_origin(frame.f_code.co_filename) is not Origin.USER:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
