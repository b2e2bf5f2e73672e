"""The places where Python keeps values, all read as a dict and written as a list of changes."""

import collections
import contextvars
import functools
import gc
import operator
import threading
import types
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from .values import MISSING, Sort, is_python_class, same, sort_of, unpatched

Contents = dict[Any, Any]
Changes = list[tuple[Any, Any]]  # (key, new value), where MISSING deletes
_COMMON_ATOMS = frozenset((int, float, str))


class Access:
    """One way in which an object holds values."""

    by_name = False  # whether code must name a key to get at its value

    def read(self, owner: Any) -> Contents:
        raise NotImplementedError

    def write(self, owner: Any, changes: Changes) -> None:
        raise NotImplementedError

    def changes(self, old: Contents, new: Contents) -> Changes:
        deleted = [(key, MISSING) for key in old if key not in new]
        return deleted + [
            (key, value) for key, value in new.items() if not same(old.get(key, MISSING), value)
        ]


def namespace(owner: Any) -> Contents:
    """The very dict that holds the attributes of `owner`. Globals are their own namespace."""
    if type(owner) is dict:
        return owner
    if isinstance(owner, type):
        return gc.get_referents(vars(owner))[0]
    return vars(owner) if isinstance(owner, threading.local) else object.__getattribute__(owner, "__dict__")


class Attributes(Access):
    by_name = True

    def read(self, owner: Any) -> Contents:
        if isinstance(owner, type):
            return {name: unpatched(member) for name, member in namespace(owner).items()}
        return dict(namespace(owner))

    def write(self, owner: Any, changes: Changes) -> None:
        if not isinstance(owner, type):
            ITEMS.write(namespace(owner), changes)
            return
        for key, value in changes:
            if value is MISSING:
                type.__delattr__(owner, key)
            else:
                type.__setattr__(owner, key, value)


def builtin_base(cls: type) -> Any:
    """The nearest base written in C, whose methods bypass the user's overrides."""
    return next(base for base in cls.__mro__ if not is_python_class(base))


class Items(Access):
    def read(self, owner: Any) -> Contents:
        base: Any = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        return dict(base.items(owner))

    def write(self, owner: Any, changes: Changes) -> None:
        base: Any = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        for key, value in changes:
            if value is not MISSING:
                base.__setitem__(owner, key, value)
            elif base.__contains__(owner, key):
                base.__delitem__(owner, key)

    def changes(self, old: Contents, new: Contents) -> Changes:
        kept = [key for key in old if key in new]
        if all(map(same, kept, new)):
            return super().changes(old, new)
        return [(key, MISSING) for key in old] + list(new.items())


class Elements(Access):
    """A tuple, list, deque or set, keyed by position."""

    def read(self, owner: Any) -> Contents:
        return dict(enumerate(builtin_base(type(owner)).__iter__(owner)))

    def write(self, owner: Any, changes: Changes) -> None:
        contents = self.read(owner)
        contents.update(changes)
        base = builtin_base(type(owner))
        base.clear(owner)
        fill = base.update if base is set else base.extend
        fill(owner, [value for value in contents.values() if value is not MISSING])


class Fields(Access):
    """Attributes that a C type keeps outside any dict."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def read(self, owner: Any) -> Contents:
        contents = {}
        for name in self.names:
            try:
                contents[name] = (object.__getattribute__ if self.by_name else getattr)(owner, name)
            except (AttributeError, ValueError):  # an empty slot or cell
                continue
        return contents

    def write(self, owner: Any, changes: Changes) -> None:
        for name, value in changes:
            if value is MISSING:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, value)


class Slots(Fields):
    by_name = True


class PartialFields(Fields):
    def write(self, owner: Any, changes: Changes) -> None:
        functools.partial.__setstate__(owner, (*(self.read(owner) | dict(changes)).values(), vars(owner)))  # type: ignore[attr-defined]


class Closure(Access):
    """The cells of a function, by the names of their variables."""

    def read(self, owner: Any) -> Contents:
        return dict(zip(owner.__code__.co_freevars, owner.__closure__ or ()))


class Target(Access):
    """What a context variable, weak reference or mapping proxy stands for."""

    def read(self, owner: Any) -> Contents:
        if isinstance(owner, types.MappingProxyType):
            return {0: gc.get_referents(owner)[0]}
        try:
            return {0: owner() if isinstance(owner, weakref.ref) else owner.get()}
        except LookupError:
            return {}

    def write(self, owner: Any, changes: Changes) -> None:
        for _, value in changes:
            # Only the token of the first `set` can make a context variable unset again.
            owner.set(None if value is MISSING else value)


ATTRIBUTES, ITEMS, ELEMENTS, TARGET = Attributes(), Items(), Elements(), Target()
CELL, MAXLEN, CLOSURE = Fields("cell_contents"), Fields("maxlen"), Closure()
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_BUILTIN_ACCESS: list[tuple[Any, Access]] = [
    (dict, ITEMS),
    (tuple | list | set | collections.deque, ELEMENTS),
    (contextvars.ContextVar | weakref.ref | types.MappingProxyType, TARGET),
    (types.CellType, CELL),
    (types.MethodType, Fields("__self__", "__func__")),
    (staticmethod | classmethod, Fields("__func__")),
    (property, Fields("fget", "fset", "fdel")),
    (functools.partial, PartialFields("func", "args", "keywords")),
    (slice, Fields("start", "stop", "step")),
    (collections.defaultdict, Fields("default_factory")),
    (collections.deque, MAXLEN),
]


def accesses(cls: Any) -> tuple[Access, ...]:
    """Every way in which an instance of `cls` holds values."""
    return _accesses(cls)


@functools.lru_cache(maxsize=4096)
def _accesses(cls: type) -> tuple[Access, ...]:
    found = [access for base, access in _BUILTIN_ACCESS if issubclass(cls, base)]
    has_dict = cls.__dictoffset__ or issubclass(cls, threading.local)
    if has_dict and cls not in (collections.OrderedDict, staticmethod, classmethod):
        found.append(ATTRIBUTES)
    members = [item for base in cls.__mro__ if is_python_class(base) for item in vars(base).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return (*found, Slots(*slots)) if slots else tuple(found)


def reachable(roots: Iterable[Any], stop: Container[int] = (), skip: tuple[type, ...] = ()) -> Iterator[Any]:
    """Everything but atoms that `roots` hold through tuples and data, leaving out the ids in `stop` and
    the instances of `skip`."""
    seen, todo = set(), list(roots)
    while todo:
        value = todo.pop()
        is_left_out = id(value) in stop or issubclass(type(value), skip)
        if id(value) not in seen and not is_left_out and sort_of(value) is not Sort.ATOM:
            seen.add(id(value))
            yield value
            todo += held_by(value)


def make_tuple(cls: Any, items: Iterable[Any]) -> Any:
    """A tuple, namedtuple, `torch.Size`, one of `torch.return_types`, or a slice."""
    return slice(*items) if cls is slice else builtin_base(cls).__new__(cls, tuple(items))


def leading_to_tensors(roots: Iterable[Any]) -> tuple[set[int], set[int]]:
    """The ids of all that `roots` hold through data, and of those that are tensors or lead to one."""
    holders: dict[int, list[int]] = collections.defaultdict(list)
    held, tensors = set(), []
    for value in reachable(roots):
        held.add(id(value))
        if sort_of(value) is Sort.TENSOR:
            tensors.append(id(value))
        for child in held_by(value):
            holders[id(child)].append(id(value))
    return held, with_holders(tensors, holders)


def with_holders(items: Iterable[Any], holders: Mapping[Any, list[Any]]) -> set[Any]:
    """`items`, and all that hold one of them, however indirectly."""
    found = set(items)
    todo = list(found)
    while todo:
        new = set(holders.get(todo.pop(), ())) - found
        found |= new
        todo.extend(new)
    return found


def held_by(value: Any) -> list[Any]:
    if sort_of(value) not in (Sort.TUPLE, Sort.DATA):
        return []
    children = (access.read(value).values() for access in accesses(type(value)))
    return [child for values in children for child in values if type(child) not in _COMMON_ATOMS]


def identical(a: Contents, b: Contents) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a.values(), b.values())) and all(map(same, a, b))


@dataclass(eq=False, slots=True)
class Node:
    """An object that existed before the run and that the run could reach."""

    value: Any
    path: str
    sort: Sort
    stand_in: Any = MISSING  # what the run sees in its place
    pinned: bool = False  # guarded by identity; otherwise fetched and inspected on every call
    library: bool = False  # data of torch, NumPy or the standard library, which is watched one level deep
    replaced: bool = False  # calls bring other objects in its place
    holds_tensors: bool = False  # or modules or optimizers, if it is data or a closure
    depth: int = 0  # how many holders lie between it and the arguments, a module's globals or a class
    structure: Any = None  # of a tensor subclass that wraps others
    stores: list["Store"] = field(default_factory=list)

    def needs_placing(self) -> bool:
        """Whether the run must not see the value itself. A real tensor is swapped in each torch call."""
        if self.stand_in is MISSING or self.sort is Sort.TENSOR:
            return False
        if self.sort is Sort.TUPLE:
            stores = (store for store in self.stores if store.is_immutable)
            return any(child.needs_placing() for store in stores for _, child in store.children())
        return True


@dataclass(eq=False, slots=True)
class Store:
    """The values that one object held, in one way, before the run."""

    owner: Node
    access: Access
    before: Contents
    watched: Contents = field(default_factory=dict)  # key -> Node, or the value where it needs none
    swapped: Contents = field(default_factory=dict)  # key -> the stand-in that was put there
    written: Changes = field(default_factory=list)
    unguarded: Set[Any] = frozenset()  # keys that a library wrote for its own purposes
    whole: bool = False  # every key is watched, and so is their order
    library: bool = False  # the owner is a module, a class or data of a library
    global_names: set[str] | None = None  # for globals that no code reaches as a module

    @property
    def is_immutable(self) -> bool:
        return self.access is CLOSURE or (self.owner.sort is Sort.TUPLE and not self.access.by_name)

    def current(self) -> Contents:
        return self.access.read(self.owner.value)

    def baseline(self) -> Contents:
        """The contents, stand-ins included, if the run has written nothing."""
        return self.before | self.swapped if self.swapped else self.before

    def children(self) -> Iterable[tuple[Any, Node]]:
        return ((key, child) for key, child in self.watched.items() if type(child) is Node)
