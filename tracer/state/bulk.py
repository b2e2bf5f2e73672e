"""Guard the contents of many pinned objects with a few loops that run in C."""

import collections
import gc
import operator
import re
import threading
import types
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

from tracefuse.tracer.torch_private import dict_version

from .caches import ENTRIES, table_of
from .lifetime import Ref, resolved
from .stores import ATTRIBUTES, ELEMENTS, ITEMS, Access, Contents, Fields, accesses, namespace
from .values import MISSING, NUMBERS, Sort, describe, is_python_class, same, sort_of

_IMMUTABLE = (
    *(property, staticmethod, classmethod),
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
)
FETCHED: Any = object()  # an entry that the prologue fetches and guards by itself


@dataclass(frozen=True)
class Miss:
    """One reason why a recording does not fit a call. `kind` is "shape", "number" or "other"."""

    path: str
    kind: str
    old: Any
    new: Any

    @classmethod
    def of(cls, path: str, old: Any, new: Any) -> "Miss":
        is_number = type(old) is type(new) and type(old) in NUMBERS
        return cls(path, "number" if is_number else "other", old, new)

    @property
    def subject(self) -> str:
        """The path of the value that differs."""
        return re.sub(r"^(?:len|type)\((.*)\)$|^the attributes of (.*)", r"\1\2", self.path)

    @property
    def is_replacement(self) -> bool:
        """Whether an object has died, or has given way to another of its class."""
        is_object = self.old is None or sort_of(self.old) is not Sort.ATOM
        return self.kind == "other" and is_object and type(self.old) is type(self.new)

    def __str__(self) -> str:
        subject = f"the shape of {self.path}" if self.kind == "shape" else self.path
        old, new = describe(self.old), describe(self.new)
        return f"{subject} is another object" if old == new else f"{subject} changed from {old} to {new}"


def _versions_work() -> bool:
    """Whether this Python gives a dict a new version on every write, even by specialised bytecode."""
    probe = type("Probe", (), {})()
    try:
        contents, versions = vars(probe), set()
        for probe.count in range(100):
            versions.add(dict_version(contents))
    except RuntimeError:
        return False
    return len(versions) == 100


version: Any = dict_version if _versions_work() else lambda contents: object()


@dataclass(slots=True)
class Expected:
    """What one store must hold."""

    path: str
    owner: Any
    access: Access
    values: Contents  # each a value, a `Ref` to it, or `FETCHED`
    paths: dict[Any, str]
    names: Set[str] | None  # of these no other may appear; None if no other key at all may

    def differences(self) -> Iterator[Miss]:
        now = namespace(self.owner) if self.access is ATTRIBUTES else self.access.read(self.owner)
        if self.names is not None:
            for key in (now.keys() & self.names) - self.values.keys():
                yield Miss(f"{self.path}.{key}", "other", MISSING, now[key])
        elif len(now) != len(self.values):
            yield Miss(f"len({self.path})", "other", len(self.values), len(now))
            return
        elif not all(map(same, now, self.values)):
            yield Miss(f"{self.path}.keys()", "other", tuple(self.values), tuple(now))
            return
        for key, held in self.values.items():
            old, new = resolved(held), now.get(key, MISSING)
            if new is not old and (new is MISSING if old is FETCHED else not same(old, new)):
                yield Miss.of(self.paths[key], old, new)

    def holds(self) -> bool:
        return next(self.differences(), None) is None


class Bulk:
    """Quick tests notice any change. Only then are values compared, and a test renewed if they hold."""

    def __init__(self, expected: list[Expected], instances: dict[str, Any]) -> None:
        self.expected = expected
        self.empties: list[Any] = []
        self.dicts: list[Contents] = []
        self._of_dicts: list[Expected] = []
        self._others: list[Expected] = []
        self._sequences: list[Any] = []
        self._owners: list[Any] = []
        self._fields: list[str] = []
        for entry in expected:
            self._add(entry)
        self.versions: list[Any] = [None] * len(self.dicts)
        self._lengths = list(map(len, self._sequences))
        self._values: list[Any] | None = None
        self._instances = instances
        self._strong = [held for held in instances.values() if type(held) is not Ref]
        self._weak = [held for held in instances.values() if type(held) is Ref]
        self.types = [type(resolved(held)) for held in instances.values()]
        self._with_dicts = [
            held for held in instances.values() if ATTRIBUTES in accesses(type(resolved(held)))
        ]
        self._referents: list[Any] = []
        self._namespaces = [vars(resolved(held)) for held in self._with_dicts]

    def _add(self, entry: Expected) -> None:
        if entry.access in (ITEMS, ELEMENTS) and not entry.values and not is_python_class(type(entry.owner)):
            self.empties.append(entry.owner)
        elif entry.access is ATTRIBUTES and type(entry.owner) is types.FunctionType and not vars(entry.owner):
            self.empties.append(vars(entry.owner))
        elif isinstance(entry.owner, _IMMUTABLE) and isinstance(entry.access, Fields):
            return
        elif entry.access is ENTRIES:
            self.dicts.append(table_of(entry.owner))
            self._of_dicts.append(entry)
        elif entry.access in (ATTRIBUTES, ITEMS):
            self.dicts.append(namespace(entry.owner) if entry.access is ATTRIBUTES else entry.owner)
            self._of_dicts.append(entry)
            if entry.access is ITEMS and isinstance(entry.owner, collections.OrderedDict):
                self._others.append(entry)  # `move_to_end` leaves the version alone
                self._sequences.append(collections.OrderedDict.keys(entry.owner))
        elif isinstance(entry.access, Fields):
            names = [name for name in entry.access.names if entry.names is None or name in entry.names]
            self._others.append(entry)
            self._owners += [entry.owner] * len(names)
            self._fields += names
        else:
            self._others.append(entry)
            self._sequences.append(entry.owner)

    def conditions(self) -> Iterator[tuple[str, str]]:
        """Expressions over `state`, this object, that hold while nothing has changed, and their subjects."""
        if self.empties:
            yield "not any(state.empties)", f"{len(self.empties)} empty containers, such as hook tables"
        if self.dicts:
            yield "state.dicts_hold()", f"{len(self.dicts)} dicts: globals, attributes and entries"
        if self.types:
            yield "state.instances_hold()", f"the classes of {len(self.types)} objects"
        if self._sequences:
            yield "state.others_hold()", f"{len(self._others)} sequences, cells, slots and functions"
        elif self._others:
            yield "state.fields_hold()", f"{len(self._others)} cells, slots and functions"

    def dicts_hold(self) -> bool:
        versions = [*map(version, self.dicts)]
        if versions != self.versions:
            changed = compress(self._of_dicts, map(operator.ne, versions, self.versions))
            if not all(map(Expected.holds, changed)):
                return False
            self.versions = versions
        return True

    def instances_hold(self) -> bool:
        # What an instance refers to includes its class and its dict, and one call lists that for all.
        referents = gc.get_referents(*self._strong, *map(operator.call, self._weak))
        if len(referents) == len(self._referents) and all(map(operator.is_, referents, self._referents)):
            return True
        same_dicts = all(map(operator.is_, map(vars, map(resolved, self._with_dicts)), self._namespaces))
        if not same_dicts or [*map(type, map(resolved, self._instances.values()))] != self.types:
            return False
        if not any(isinstance(instance, threading.local) for instance in self._strong):  # a dict per thread
            self._referents = referents
        return True

    def fields_hold(self) -> bool:
        return self._values_hold(map(getattr, self._owners, self._fields, repeat(MISSING)))

    def others_hold(self) -> bool:
        fields = map(getattr, self._owners, self._fields, repeat(MISSING))
        same_lengths = [*map(len, self._sequences)] == self._lengths
        return same_lengths and self._values_hold(chain(fields, *self._sequences))

    def _values_hold(self, current: Iterator[Any]) -> bool:
        values = [*current]
        if self._values is None or not all(map(operator.is_, values, self._values)):
            if not all(map(Expected.holds, self._others)):
                return False
            self._values = values
        return True

    def misses(self) -> Iterator[Miss]:
        for entry in self.expected:
            yield from entry.differences()
        for (path, held), cls in zip(self._instances.items(), self.types):
            instance = resolved(held)
            if type(instance) is not cls:
                yield Miss(f"type({path})", "other", cls, type(instance))
