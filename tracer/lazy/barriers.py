"""Calls that no torch function mode sees, and that queued torch calls must not be moved past."""

import enum
import functools
import inspect
import os
import types
from dataclasses import dataclass
from typing import Any

import torch

from tracefuse.tracer.state.bytecode import called_names, catching, takes_exact_types
from tracefuse.tracer.state.effects import HARMLESS_IN_LIBRARIES, effect_of, package_of_builtin
from tracefuse.tracer.state.values import Origin, file_origin
from tracefuse.tracer.torch_private import DISABLING_CODE, SHALLOW_DISABLING_CODE

_UNSEEN_PREFIXES = (
    "as_subclass",
    "set_",
    "_set_",
    "_cuda_set",
    "_cuda_sync",
    "_accelerator_s",
    "_swap_",
    "_make_",
    "_to_dlpack",
    "_enter_",
    "_exit_",
)
# With these, code or what it calls can reach a tensor's memory and not be heard.
_UNHEARD = {"to_dlpack", "_to_dlpack", "DisableTorchFunction"}
_OPERATOR_MODULES = ("_nn", "_linalg", "_special", "_fft", "_C", "torch")
_VALUES = (type, torch.Tensor, torch.Size, torch.dtype, torch.device)
_SHARDING = tuple(os.path.join("torch", "distributed", folder, "") for folder in ("fsdp", "_composable"))
_CONTROL_FLOW = (
    "cond",
    "while_loop",
    "scan",
    "map",
    "switch",
    "associative_scan",
)  # they start `torch.compile` themselves
_HARMLESS_CONTEXTS = ("no_grad.", "enable_grad.", "set_grad_enabled.", "record_function.")


class Role(enum.Enum):
    BARRIER = enum.auto()  # the queue runs first
    REAL = enum.auto()  # and again whenever a call returns to it, so that it meets no pending tensor
    REAL_IF_TRACKED = enum.auto()  # but it may make pending tensors that require no gradient
    SEALED = enum.auto()  # and nothing is queued until it returns
    SEALED_IN_INFERENCE = enum.auto()
    DISABLING = enum.auto()  # a wrapper that `torch.compiler.disable` has made


_TORCH_ROLES = {
    "Function.apply": Role.SEALED,  # native code takes its results
    "DistributedDataParallel._pre_forward": Role.SEALED,
    "DistributedDataParallel._post_forward": Role.SEALED,
    "Parameter.__new__": Role.BARRIER,  # it tests the exact type of its argument
    "TransformerEncoder.forward": Role.SEALED_IN_INFERENCE,  # under a mode, it would not zero the padding
}


@dataclass(frozen=True)
class Code:
    role: Role | None = None
    catching: tuple[range, ...] = ()  # the offsets in the body of a `try` that has an `except`
    is_method: bool = False  # of the user's, and called by its name
    enters: bool = False  # a context manager that may swallow an error of its block


@functools.lru_cache(maxsize=1 << 14)
def code_facts(code: types.CodeType) -> Code | None:
    origin, name = file_origin(code.co_filename), code.co_qualname
    enters = code.co_name == "__enter__" and not name.startswith("nullcontext.")
    if origin is Origin.USER:
        is_method = code.co_varnames[:1] == ("self",) and not code.co_name.startswith("__")
        is_method &= not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        facts = Code(_role_of(code), catching(code), is_method, enters)
        return None if facts == Code() else facts
    if origin in (Origin.STDLIB, Origin.OURS):
        return Code(enters=True) if enters and origin is Origin.STDLIB else None
    if name in _CONTROL_FLOW and code.co_filename.endswith(os.path.join("_higher_order_ops", f"{name}.py")):
        return Code(Role.SEALED)
    if code in (DISABLING_CODE, SHALLOW_DISABLING_CODE):
        return Code(Role.DISABLING)
    if name in _TORCH_ROLES:
        return Code(_TORCH_ROLES[name])
    if code.co_name.endswith(("pre_forward", "post_forward")) and any(
        s in code.co_filename for s in _SHARDING
    ):
        return Code(Role.SEALED)  # it switches streams and resizes storages
    if f"{os.sep}_dynamo{os.sep}eval_frame" in code.co_filename:
        return Code(Role.SEALED) if code.co_name == "compile_wrapper" else None
    is_context = code.co_name in ("__enter__", "__exit__") and not name.startswith(_HARMLESS_CONTEXTS)
    return Code(Role.BARRIER) if is_context else None


def _tensor_classes(cls: type = torch.Tensor) -> set[str]:
    return {cls.__name__}.union(*map(_tensor_classes, cls.__subclasses__()))


def _role_of(code: types.CodeType) -> Role | None:
    """A tensor's constructor takes its argument without a word to any mode.

    A pending tensor notices that, but too late for autograd, and too late to become a subclass.
    """
    if not _UNHEARD.isdisjoint(code.co_names):
        return Role.SEALED
    if takes_exact_types(code) or _handles_out_of_memory(code):
        return Role.REAL
    subclasses = _tensor_classes() - {"Tensor", "Parameter"}
    if not subclasses.isdisjoint(code.co_qualname.split(".")[-2:-1]):  # a method of one
        subclasses |= {"cls", "__class__"}
    names = *code.co_names, *code.co_freevars, *code.co_varnames
    named = {name for name in names if name in subclasses or name.endswith("Tensor")}
    called = named and named & called_names(code)
    if not called:
        return None
    return Role.REAL_IF_TRACKED if subclasses.isdisjoint(called) else Role.REAL


def _handles_out_of_memory(code: types.CodeType) -> bool:
    texts = (constant for constant in code.co_consts if type(constant) is str)
    is_named = "OutOfMemoryError" in code.co_names or any("out of memory" in text for text in texts)
    return is_named and bool(catching(code))


def has_distributed_hooks(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` or its kin communicate around this module's `forward`."""
    homes = (getattr(hook, "__module__", None) or "" for hook in module._forward_pre_hooks.values())
    return any(home.startswith("torch.distributed") for home in homes)


_verdicts: dict[tuple[Any, str], bool] = {}


def is_barrier(function: Any) -> bool:
    """Whether a C function has an effect, changes torch's settings, or could read a tensor unseen."""
    key = function.__module__, function.__qualname__
    if key not in _verdicts:
        _verdicts[key] = _is_barrier(function)
    return _verdicts[key]


def _is_barrier(function: Any) -> bool:
    name, package = function.__name__, package_of_builtin(function)
    if name == "apply":  # of an autograd.Function, where that is native
        return True
    if package == "thread":  # another thread may be about to be handed a tensor
        return name not in ("get_ident", "allocate_lock")
    if package != "torch":
        return effect_of(function) is not None and name not in HARMLESS_IN_LIBRARIES
    if name == "_set_grad_enabled":
        return False
    if function.__module__ is None and not isinstance(function.__self__, _VALUES):
        return True  # a method of a storage, a stream or a node of autograd
    is_operator = (function.__module__ or "torch").rpartition(".")[2] in _OPERATOR_MODULES
    return not is_operator or name.startswith(_UNSEEN_PREFIXES) or effect_of(function) is not None
