"""Stand-ins for objects whose use a profile function would miss.

Each passes everything on to the real object. The listener hears that one of its methods is called, and acts.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from tracefuse.tracer.torch_private import FakeTensor

from .unread import StandIn

TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, StandIn)
_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Proxy:
    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        if name == "__mro_entries__":
            return lambda bases: (target_of(self),)
        return getattr(target_of(self), name)

    def __getitem__(self, key: Any) -> Any:
        return target_of(self)[key]

    def __eq__(self, other: object) -> bool:
        return bool(target_of(self) == other)

    def __hash__(self) -> int:
        return hash(target_of(self))

    def __repr__(self) -> str:
        return repr(target_of(self))

    def __or__(self, other: Any) -> Any:
        return target_of(self) | other

    def __ror__(self, other: Any) -> Any:
        return other | target_of(self)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, target_of(self))

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, target_of(self))


def target_of(proxy: Proxy) -> Any:
    return object.__getattribute__(proxy, "target")


class Tripwire(Proxy):
    """A lock, or a native callable that is not known to be pure. To use it is a graph break.

    No profile function hears of a `with` statement, or of a call that `map` or `partial` makes.
    """

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return target_of(self)(*args, **kwargs)

    def __enter__(self) -> Any:
        return target_of(self).__enter__()

    def __exit__(self, *error: Any) -> Any:
        return target_of(self).__exit__(*error)


class ModuleTable(Proxy):
    """`sys.modules`. The entries that the program looks up are guarded; any other use is a graph break."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return ModuleTable.get.__get__(self) if name == "get" else getattr(target_of(self), name)

    def get(self, key: str, default: Any = None) -> Any:
        return target_of(self).get(key, default)

    def __getitem__(self, key: str) -> Any:
        return target_of(self)[key]

    def __contains__(self, key: str) -> bool:
        return key in target_of(self)

    def __setitem__(self, key: str, module: Any) -> None:
        target_of(self)[key] = module

    def __delitem__(self, key: str) -> None:
        del target_of(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(target_of(self))

    def __len__(self) -> int:
        return len(target_of(self))


class _Type(Proxy):
    """`type`, which gives for a stand-in the class of what it stands for."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and type(args[2]) is dict:  # a new class belongs to the module that makes it
            args = *args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__"), **args[2]}
        if len(args) != 1 or kwargs:
            return type(*args, **kwargs)
        cls = real_type(args[0])
        return self if cls is type else cls


def real_type(value: Any) -> type:
    cls = type(value)
    if issubclass(cls, Proxy):
        return type(target_of(value))
    if issubclass(cls, StandIn):
        return cls.real_class
    if cls is FakeTensor:
        return torch.nn.Parameter if vars(value).get("_is_param") else torch.Tensor
    if issubclass(cls, TRACED):
        return _PLAIN_TYPES.get(cls) or type(value.recorded)
    return cls


def identity(value: Any, /) -> int:
    """`id`. The listener guards the object that it is given by identity."""
    return id(value)


def hash_of(value: Any, /) -> int:
    """`hash`, which for most objects is their identity."""
    return hash(value)


# By the id of the builtin. These go into the globals of the user's code that names it.
BUILTINS = {id(type): _Type(type), id(id): identity, id(hash): hash_of}
