"""Which calls are known to be pure. A replay skips the program's Python, so any other is a graph break."""

import os
import random
import re
import types
import warnings
from typing import Any

import torch

from tracefuse.tracer.torch_private import DisableTorchFunctionSubclass

from .stores import builtin_base
from .values import HEAP_TYPE, LOCKS, PLAIN_MODULES, Origin, file_origin, is_python_class, package_of

# Packages whose native functions and classes only compute, except for those in `_IMPURE_NAMES`.
_PURE_PACKAGES = {
    *("builtins", "math", "cmath", "operator", "functools", "itertools", "collections", "abc", "re", "sre"),
    *("contextvars", "weakref", "struct", "json", "heapq", "bisect", "string", "typing", "types", "stat"),
    *("datetime", "unicodedata", "codecs", "hashlib", "binascii", "zlib", "ast", "opcode", "statistics"),
    *("array", "torch", "numpy"),
}
_IMPURE_NAMES = {
    *("print", "input", "open", "breakpoint", "__import__", "now", "utcnow", "today", "fromfile", "tofile"),
    *("dump", "cache_clear", "cache_info", "__subclasses__"),
}
# The pure functions of other packages.
_PURE_FUNCTIONS = {
    "sys": {"intern", "exc_info", "exception", "_getframe", "_getframemodulename"},
    "posix": {"fspath", "_path_normpath", "_path_splitroot_ex"},
    "thread": {"allocate_lock", "RLock", "lock", "_local"},
    "pybind11_builtins": {"__instancecheck__", "__subclasscheck__"},
    "imp": {"acquire_lock", "release_lock"},
    "warnings": {"_filters_mutated", "_filters_mutated_lock_held", "_acquire_lock", "_release_lock"},
}
# `importlib` and `inspect` call these for purposes of their own.
HARMLESS_IN_LIBRARIES = ("__import__", "getrecursionlimit")
# Standard modules whose Python reads attributes of the objects that it is given.
INSPECTING_MODULES = {*PLAIN_MODULES, "enum", "json", "operator", "pprint", "reprlib", "string"}
# Standard modules whose Python keeps no state that a result depends on, or whose state the listener guards.
_KNOWN_MODULES = {
    *INSPECTING_MODULES,
    *("ast", "base64", "bisect", "codecs", "dis", "encodings", "fnmatch", "fractions", "genericpath"),
    *("hashlib", "heapq", "importlib", "inspect", "keyword", "logging", "ntpath", "numbers", "os", "pathlib"),
    *("posixpath", "re", "statistics", "textwrap", "warnings", "_py_warnings", "annotationlib", "stat"),
}
# These take locks and ask which thread they are in only to keep their own books.
_BOOKKEEPERS = {"dataclasses", "functools", "importlib", "logging", "reprlib", "_py_warnings"}

# Python functions of torch and NumPy, by file, that change state before any native call gives them away.
_LIBRARY_EFFECTS = {
    "random.py": "manual_seed(_all)?|seed|[gs]et_rng_state|initial_seed",
    "__init__.py": "compile",
    "eval_frame.py": "compile_wrapper",
    "_fsdp_state.py": "_pre_forward",
    "fully_sharded_data_parallel.py": "forward",
    "distributed_c10d.py": r"(init|destroy)_process_group|(new|split|shrink)_\w*group\w*|monitored_barrier",
    "profiler.py": "start|_prepare_trace",
    "_ufunc_config.py": "[gs]eterr",
    "arrayprint.py": "[gs]et_printoptions",
}
# Torch's modules whose Python makes native calls only to compute, or to enter a mode that the recorder sees.
_COMPUTING_MODULES = re.compile(
    r"torch\.(nn|optim|autograd(?!\.anomaly_mode)|amp|distributed|distributions|func|functional|library"
    r"|overrides|utils\.checkpoint|utils\._\w+|_(?!inductor|export)\w+)(\.|$)"
)
_OPERATOR_MODULES = ("_nn", "_linalg", "_special", "_fft", "_nested", "_sparse")
_TORCH_VALUES = (type, torch.Tensor, torch.Size, torch.dtype, torch.device)
# Native functions of torch that give a constant, a guarded setting or a fact about their arguments.
_KNOWN_NATIVES = re.compile(
    r"_?set_grad_enabled|is_grad_enabled|is_inference_mode_enabled|_?[gs]et_default_dtype|get_num_threads"
    r"|(is|get|set)_autocast_(\w+_)?dtype|(is|set)_autocast_(cpu_)?enabled"
    r"|_is_any_autocast_enabled|_is_autocast_available|_get_default_device"
    r"|_is_tracing|_get_tracing_state|_are_functorch_transforms_active|_len_torch_\w+_stack"
    r"|_has_torch_function\w*|_is_torch_function_\w+|_log_api_usage_once|_get_privateuse1_backend_name"
    r"|_\w+_(getDeviceCount|isInBadFork|isCurrentStreamCapturing|getCompiledVersion|getArchFlags)"
    r"|_get_device_properties|_accelerator_getAccelerator|_get_accelerator|_mps_is_available|_has_\w+"
    r"|is_functorch_wrapped_tensor|_is_alias_of|_get_cpu_capability|_set_sdp_\w+|_get_sdp_priority_order"
    r"|_(cuda|accelerator)_([gs]et|exchange|maybeExchange)Device(Index)?|_cuda_canDeviceAccessPeer"
    r"|_cuda_set_cudnn_benchmark_limit"
    r"|_accelerator_getStream|is_capturing"  # optimizers ask, for a check
)
_GROUP_METHODS = ("rank", "size", "name", "wait")
# Native functions that wait for a device, switch its streams, or depend on what has run on it.
_DEVICE_FUNCTIONS = re.compile(
    r"_(cuda|accelerator)_(synchronize|sleep|setStream|set_sync|empty|reset|memoryStats|getDeviceStats)"
)
_SYNCHRONIZE = torch.cuda.synchronize.__code__
_QUEUES = (torch.Stream, torch.Event, torch.cuda.CUDAGraph)
_GENERATOR_METHODS = re.compile(r"(manual_|initial_)?seed|[gs]et_(state|offset)|clone_state")


def package_of_builtin(function: Any) -> str:
    if function.__module__ is not None:
        return package_of(function.__module__).lstrip("_")
    owner = function.__self__
    return _package_of_class(builtin_base(owner if isinstance(owner, type) else type(owner)))


def _package_of_class(cls: type) -> str:
    if cls.__module__ == "builtins" and cls.__flags__ & HEAP_TYPE:  # an extension's that names no module
        return cls.__name__
    return package_of(cls.__module__).lstrip("_")


def _is_pure(package: str, name: str) -> bool:
    if package in _PURE_PACKAGES:
        return name not in _IMPURE_NAMES
    return name in _PURE_FUNCTIONS.get(package, ())


def effect_of(function: Any) -> str | None:
    """The name of a native function that is not known to be pure. For torch's, see `is_known_to_torch`."""
    if not isinstance(function, types.BuiltinFunctionType):
        return None
    name, package = function.__name__, package_of_builtin(function)
    if _is_pure(package, name) and not (package == "torch" and _GENERATOR_METHODS.fullmatch(name)):
        return None
    return f"{name}()" if package == "builtins" else f"{package}.{name}()"


def needs_tripwire(value: Any) -> bool:
    """Whether this is a lock, a function of `random`, or a native callable that is not known to be pure."""
    cls = type(value)
    if cls in LOCKS or (cls is types.MethodType and type(value.__self__) is random.Random):
        return True
    if issubclass(cls, types.BuiltinFunctionType):
        # `warn` counts frames, and pybind11 gives the getters of torch's classes no module.
        is_exempt = package_of_builtin(value) in ("torch", "pybind11_builtins") or value is warnings.warn
        return not is_exempt and effect_of(value) is not None
    if issubclass(cls, type) and not is_python_class(value) and not issubclass(value, BaseException):
        return not _is_pure(_package_of_class(value), value.__name__)
    return False


def is_known_module(module: object) -> bool:
    """Whether a standard module's Python may run in a recording."""
    return package_of(module) in _KNOWN_MODULES or not isinstance(module, str) or "namedtuple_" in module


def keeps_own_books(frame: types.FrameType) -> bool:
    return package_of(module_of(frame)) in _BOOKKEEPERS or only_computes(frame)


def reads_callers(frame: types.FrameType) -> bool:
    """Whether code that asks for a frame wants more than the name and line that a warning needs."""
    module = module_of(frame)
    return module == "inspect" or ("f_locals" in frame.f_code.co_names and module != "typing_extensions")


def is_library_effect(code: types.CodeType) -> bool:
    pattern = _LIBRARY_EFFECTS.get(os.path.basename(code.co_filename))
    return code is _SYNCHRONIZE or (pattern is not None and re.fullmatch(pattern, code.co_name) is not None)


def counts_devices(code: types.CodeType) -> bool:
    """Whether torch asks the driver through ctypes what the machine has, as Lightning makes it do."""
    return code.co_name.startswith("_raw_device_")


def orders_device_work(function: Any) -> bool:
    """Whether a C function waits for a device, or uses a stream, an event or a CUDA graph."""
    if issubclass(type(function.__self__), _QUEUES):
        return not function.__name__.startswith(("__", "is_capturing"))  # optimizers ask, for a check
    return _DEVICE_FUNCTIONS.match(function.__name__) is not None


def is_operator(function: Any) -> bool:
    """Whether a native function of torch works on tensors, so that the recorder's modes see it."""
    if function.__module__ is None:
        return isinstance(function.__self__, (*_TORCH_VALUES, torch.autograd.function.FunctionCtx))
    is_method = function.__qualname__.startswith("_VariableFunctions")
    return is_method or function.__module__.rpartition(".")[2] in _OPERATOR_MODULES


def is_known_to_torch(function: Any) -> bool:
    if (function.__module__ or "").endswith("_distributed_c10d"):
        return function.__name__ in _GROUP_METHODS
    if type(function.__self__) is DisableTorchFunctionSubclass:  # how a subclass passes a call on
        return True
    return is_operator(function) or _KNOWN_NATIVES.fullmatch(function.__name__) is not None


def only_computes(frame: types.FrameType) -> bool:
    return _COMPUTING_MODULES.match(module_of(frame)) is not None


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: types.FrameType | None) -> bool:
    return frame is not None and file_origin(frame.f_code.co_filename) is Origin.USER


def caller_origin(frame: types.FrameType | None) -> Origin:
    """Whose code is behind this frame, if the standard library only works for it."""
    while frame is not None and file_origin(frame.f_code.co_filename) is Origin.STDLIB:
        frame = frame.f_back
    return Origin.OURS if frame is None else file_origin(frame.f_code.co_filename)


def asked_by_user(frame: types.FrameType | None) -> bool:
    """Whether the user's code is behind this frame, rather than torch or tracefuse keeping their books."""
    return caller_origin(frame) is Origin.USER


def asked_by_program(frame: types.FrameType | None) -> bool:
    """Whether eager would run this frame too."""
    return caller_origin(frame) not in (Origin.OURS, Origin.TRACING)


def is_checkpointing(frame: types.FrameType | None) -> bool:
    """`checkpoint` saves and restores the generator around the user's code, which changes nothing."""
    while frame is not None and file_origin(frame.f_code.co_filename) is not Origin.USER:
        if module_of(frame) == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
