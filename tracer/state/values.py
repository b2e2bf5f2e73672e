"""What sort of thing a Python value is, and whose it is."""

import collections
import contextvars
import enum
import functools
import math
import operator
import os
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from tracefuse.tracer.errors import is_stdlib_file, is_user_file
from tracefuse.tracer.subclasses import Structure

from .unread import StandIn

MISSING: Any = enum.Enum("Absent", "MISSING").MISSING  # type: ignore[attr-defined]
FLOATS = (float, np.float64)
NUMBERS = (int, *FLOATS)  # the types of those that may vary between calls
LruCache: Any = type(functools.cache(len))
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # flags of a class
LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Origin(enum.Enum):
    """Who wrote a piece of code, which decides how closely it is watched."""

    USER = enum.auto()  # third-party packages included
    LAYERS = enum.auto()  # torch.nn and torch.optim, whose globals hold hooks
    LIBRARY = enum.auto()  # the rest of torch, and numpy
    STDLIB = enum.auto()
    TRACING = enum.auto()  # fake tensors and symbolic numbers, which eager never runs
    OURS = enum.auto()


@functools.cache
def file_origin(file: str) -> Origin:
    torch_folder = torch.__path__[0] + os.sep
    if file.startswith(torch_folder):
        part = file.removeprefix(torch_folder).split(os.sep)[0]
        if part in ("fx", "_subclasses") and not file.endswith("graph_module.py"):
            return Origin.TRACING
        return Origin.LAYERS if part in ("nn", "optim") else Origin.LIBRARY
    if file.startswith(np.__path__[0] + os.sep):
        return Origin.LIBRARY
    if is_user_file(file):
        return Origin.USER
    return Origin.STDLIB if is_stdlib_file(file) else Origin.OURS


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def is_library(module_name: object) -> bool:
    """Whether the module so named belongs to torch, numpy, tracefuse or the standard library."""
    package = package_of(module_name)
    if package in sys.stdlib_module_names:
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or not file.endswith(".py") or not is_user_file(file)
    return package in ("torch", "numpy", "tracefuse", "pybind11_builtins")


class Sort(enum.Enum):
    ATOM = enum.auto()  # immutable, compared by value
    LEAF = enum.auto()  # has no state that a run depends on; compared by identity
    TENSOR = enum.auto()
    TUPLE = enum.auto()  # or a slice
    DATA = enum.auto()  # a container or plain object: another with equal contents will do
    ENTITY = enum.auto()  # has state and an identity: a function, class, nn.Module or optimizer
    FOREIGN = enum.auto()  # has state that cannot be seen
    UNREAD = (
        enum.auto()
    )  # of a node: the run had a stand-in for it and never used that, so its type is enough


_ATOMS = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
}
_LEAVES = (
    *(enum.Enum, frozenset, types.CodeType, types.GenericAlias, types.UnionType, types.MethodWrapperType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, *LOCKS),
    *(type(os.environ), type(collections.namedtuple("Point", "x").x), torch.Generator),  # type: ignore[attr-defined]
    *(np.dtype, np.ufunc, type(np.sum)),
)
_LEAF_MODULES = {
    *("typing", "typing_extensions", "re", "pathlib", "datetime", "fractions", "inspect"),
    *("dataclasses", "logging", "torch._ops", "packaging.version", "__future__", "annotationlib"),
    "torch.distributed.device_mesh",
}
_ENTITIES = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CellType, LruCache),
    *(property, staticmethod, classmethod, contextvars.ContextVar, weakref.ref, types.MappingProxyType),
    *(threading.local, torch.nn.Module, torch.optim.Optimizer),
)
_SEE_THROUGH = {
    *(object, dict, list, set, tuple, collections.OrderedDict, collections.defaultdict),
    *(collections.deque, types.SimpleNamespace, types.MethodType, functools.partial),
}
# Standard modules whose Python classes and functions handle the user's objects rather than the outside world.
PLAIN_MODULES = {
    *("abc", "argparse", "collections", "_collections_abc", "contextlib", "copy", "copyreg", "dataclasses"),
    *("functools", "types", "typing", "weakref", "_weakrefset"),
}


def is_python_class(cls: type) -> bool:
    if not cls.__flags__ & HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:
        return False
    return not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def is_local_function(value: object) -> bool:
    """Whether this is a lambda or a nested function, of which a program may make any number."""
    return type(value) is types.FunctionType and "<" in value.__code__.co_qualname


def _shows_its_state(cls: type) -> bool:
    package = package_of(cls.__module__)
    if cls in _SEE_THROUGH or package == "typing":
        return True
    hidden = package in sys.stdlib_module_names and package not in PLAIN_MODULES and is_library(package)
    return is_python_class(cls) and not hidden


def _is_dtensor_value(cls: type) -> bool:
    """These are compared by value. Importing them would take long."""
    return cls.__name__ in ("Placement", "DTensorSpec") and package_of(cls.__module__) == "torch"


@functools.lru_cache(maxsize=4096)
def _sort_of_type(cls: type) -> Sort:
    if cls in _ATOMS or issubclass(cls, np.number | np.bool_):
        return Sort.ATOM
    if any(map(_is_dtensor_value, cls.__mro__)):
        return Sort.ATOM
    if issubclass(cls, torch.Tensor):
        return Sort.TENSOR
    if issubclass(cls, StandIn):
        return Sort.LEAF
    if issubclass(cls, tuple | slice):
        return Sort.TUPLE
    if issubclass(cls, _ENTITIES) or getattr(cls, "_tracefuse_opaque", False):
        return Sort.ENTITY
    if cls is object or issubclass(cls, _LEAVES) or hasattr(cls, "__members__"):
        return Sort.LEAF
    if cls.__name__ in ("ProcessGroup", "RedOpType") and cls.__module__.startswith("torch."):
        return Sort.LEAF
    if cls.__name__ == "_reduce_op":  # a deprecated object of torch's, which warns at each look
        return Sort.FOREIGN
    if cls.__module__ in _LEAF_MODULES or package_of(cls.__module__) == "pathlib":
        return Sort.LEAF
    if issubclass(cls, str | int | float):
        return Sort.ENTITY
    return Sort.DATA if all(map(_shows_its_state, cls.__mro__)) else Sort.FOREIGN


def sort_of(value: object) -> Sort:
    return _sort_of_type(type(value))  # type: ignore[arg-type]


class Patched:
    """What tracefuse puts in a class for a while. To a guard it is the member that it stands for."""

    original: Any


def unpatched(member: Any) -> Any:
    """The function that a member of a class stands for, or else the member."""
    is_patched = issubclass(type(member), Patched) and type(member.original) is types.FunctionType
    return member.original if is_patched else member


def same(a: Any, b: Any) -> bool:
    """Whether only `is` could tell `a` from `b`: 1 is not 1.0, 0.0 is not -0.0, NaN is NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return unpatched(a) is unpatched(b)
    if isinstance(a, float | np.floating):
        return bool(a == b or (a != a and b != b)) and math.copysign(1, a) == math.copysign(1, b)
    if isinstance(a, complex | np.complexfloating):
        return same(a.real, b.real) and same(a.imag, b.imag)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return (sort_of(a) is Sort.ATOM or isinstance(a, frozenset | os.PathLike)) and bool(a == b)


def same_elements(new: Any, old: tuple[Any, ...]) -> bool:
    """`same` for each element of two sequences of one length."""
    return all(map(operator.is_, new, old)) or all(map(same, new, old))


def describe(value: object) -> str:
    """A short text for `value` that runs none of the user's code."""
    if value is MISSING:
        return "absent"
    if sort_of(value) is Sort.ATOM:
        return repr(value)[:60]
    if isinstance(value, tuple) and len(value) <= 8 and not any(isinstance(v, tuple) for v in value):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__qualname__
    return repr(value)[:200] if type(value) is Structure else f"a {type(value).__name__}"
