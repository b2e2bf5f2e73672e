"""Stand-ins that find out how little of a value a run depends on.

An `Unread` takes the place of a value that differs between calls. If the run does not use it, only
its type is guarded. Any use raises `Retry`, and the function is recorded again with the value itself.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported

_SEQUENCE, _MAPPING = 1 << 5, 1 << 6  # the flags of a class that `match` tests
_BUILTINS = (str, bytes, int, list, tuple, dict, set, frozenset)
_NOT_USES = {"__class__", "__new__", "__init__", "__del__", "__getattribute__", "__init_subclass__"}
_NOT_USES |= {"__subclasshook__", "__class_getitem__"}


@dataclass
class History:
    """What earlier calls have shown about the state of a function, by path."""

    values: set[str] = field(default_factory=set)  # these have changed, or something in them has
    resized: set[str] = field(default_factory=set)  # containers whose length, or unused tensors, have changed
    objects: set[str] = field(default_factory=set)  # these have given way to others of their class
    tables: set[str] = field(default_factory=set)  # sequences of numbers, indexed by an int that varies
    used: set[str] = field(default_factory=set)  # a stand-in was tried for these, and would not do

    def note_value(self, path: str, itself: bool = True) -> None:
        """The value at `path` has changed, and so have all that hold it."""
        self.values.update(path[: end.start()] for end in re.finditer(r"[.\[#]", path))
        if itself:
            self.values.add(path)

    def note_used(self, path: str) -> None:
        self.used.add(_any_position(path))

    def is_used(self, path: str) -> bool:
        return _any_position(path) in self.used


def _any_position(path: str) -> str:
    """A run that reads one element of a list is likely to read the others."""
    return re.sub(r"\[\d+\]", "[]", path)


class Retry(Unsupported):
    """The recording is to be made again, with other stand-ins. `History` has been told why."""


class Unhashable(TypeError):
    """Tells a library that a size is a symbol, as torch's own symbols do."""


class StandIn:
    """Passes for an instance of `real_class` in `isinstance`."""

    __slots__ = ()
    real_class: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self).real_class


class Unread(StandIn):
    """Has the special methods that the real class has, and each of them calls `on_use`.

    It is no subclass of the real class, so native code that would read it without a call raises `TypeError`.
    """

    __slots__ = ("on_use",)

    def __getattribute__(self, name: str) -> Any:
        cls = type(self).real_class
        if name == "__class__":
            return cls
        is_ordinary = cls in _BUILTINS or cls.__getattribute__ is object.__getattribute__
        if not is_ordinary or cls.__dictoffset__ or hasattr(cls, "__getattr__") or hasattr(cls, name):
            _use(self)
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")


def _use(self: Unread, /, *args: Any, **kwargs: Any) -> Any:
    object.__getattribute__(self, "on_use")()


@functools.lru_cache(maxsize=256)
def _unread_class(cls: Any) -> Any:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    special = {name: member for name, member in members.items() if name.startswith("__")}
    methods = {name: _use for name in special.keys() - _NOT_USES if callable(special[name])}
    hashing = {"__hash__": None} if cls.__hash__ is None else {}
    bases = [base for flag, base in ((_SEQUENCE, Sequence), (_MAPPING, Mapping)) if cls.__flags__ & flag]
    made: Any = type(cls.__name__, (Unread, *bases), {**methods, **hashing, "real_class": cls})
    made.__abstractmethods__ = frozenset()
    return made


def unread(value: Any, on_use: Callable[[], None]) -> Unread:
    cls: Any = type(value)
    stand_in = object.__new__(_unread_class(cls))
    object.__setattr__(stand_in, "on_use", on_use)
    return stand_in


class Table(StandIn):
    """A list or tuple of guarded numbers. An index that varies picks its element anew on each call."""

    look_up: Callable[[Any], Any]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is torch.SymInt:
            return self.look_up(index)
        return super().__getitem__(index)  # type: ignore[misc]


_TABLES = {cls: type(cls.__name__, (Table, cls), {"real_class": cls}) for cls in (list, tuple)}


def table(numbers: Any, look_up: Callable[[Any], Any]) -> Table:
    stand_in = _TABLES[type(numbers)](numbers)
    stand_in.look_up = look_up
    return stand_in
