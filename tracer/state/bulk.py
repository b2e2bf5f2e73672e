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
from .lifetime import Ref, Submodules, resolved
from .source import Constants
from .stores import ATTRIBUTES, CELL, ELEMENTS, ITEMS, Access, Contents, Fields, accesses, namespace
from .values import MISSING, NUMBERS, Sort, describe, is_python_class, same, sort_of

_IMMUTABLE = (
    *(property, staticmethod, classmethod),
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
)
_FEW = 8
_own_dict = operator.attrgetter("__dict__")  # quicker than `vars`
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
    owner: Any  # the object, a `Ref` to it, or `Submodules`
    access: Access
    values: Contents  # each a value, a `Ref` to it, or `FETCHED`
    paths: dict[Any, str]
    names: Set[str] | None  # of these no other may appear; None if no other key at all may

    def differences(self) -> Iterator[Miss]:
        owner = resolved(self.owner)
        now = namespace(owner) if self.access is ATTRIBUTES else self.access.read(owner)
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


class WeakInstances:
    """Guards the classes, attributes and submodules of instances. It holds none of these between calls.

    No two dicts have the same version, so a version also tells that the dict is the same one.
    """

    def __init__(self, expected: list[Expected], instances: list[Ref]) -> None:
        attributes = [entry for entry in expected if type(entry.owner) is Ref]
        attributes.sort(key=lambda entry: not has_plain_lookup(entry.owner()))
        tables = [entry for entry in expected if type(entry.owner) is Submodules]
        positions = {id(entry.owner): position for position, entry in enumerate(attributes)}
        self.refs = [entry.owner for entry in attributes] + [
            ref for ref in instances if id(ref) not in positions
        ]
        self._types = [type(ref()) for ref in self.refs]
        self._plain = sum(has_plain_lookup(entry.owner()) for entry in attributes)
        self._with_attributes = len(attributes)
        self._with_tables = [positions[id(entry.owner.module)] for entry in tables]
        self._expected = [*attributes, *tables]
        self._versions: list[Any] = [None] * len(self._expected)

    def hold(self) -> bool:
        objects = [*map(operator.call, self.refs)]
        if [*map(type, objects)] != self._types:
            return False
        dicts = [
            *map(_own_dict, objects[: self._plain]),
            *map(namespace, objects[self._plain : self._with_attributes]),
        ]
        dicts += [dicts[position]["_modules"] for position in self._with_tables]
        versions = [*map(version, dicts)]
        if versions != self._versions:
            if not _changed_hold(self._expected, versions, self._versions):
                return False
            self._versions = versions
        return True


def has_plain_lookup(instance: Any) -> bool:
    return type(instance).__getattribute__ is object.__getattribute__


def _changed_hold(expected: list[Expected], versions: list[Any], known: list[Any]) -> bool:
    return all(map(Expected.holds, compress(expected, map(operator.ne, versions, known))))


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
            if type(entry.owner) not in (Ref, Submodules):
                self._add(entry)
        self.versions: list[Any] = [None] * len(self.dicts)
        self._lengths = list(map(len, self._sequences))
        self._values: list[Any] | None = None
        self._instances = [(path, held, type(resolved(held))) for path, held in instances.items()]
        self.weak = WeakInstances(expected, [held for held in instances.values() if type(held) is Ref])
        self._strong = [held for held in instances.values() if type(held) is not Ref]
        self._types = [*map(type, self._strong)]
        self._with_dicts = [held for held in self._strong if ATTRIBUTES in accesses(type(held))]
        self._namespaces = [*map(vars, self._with_dicts)]
        self._referents: list[Any] = []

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

    def conditions(self, constant: Constants) -> Iterator[tuple[str, str]]:
        """Expressions that hold while nothing has changed, and their subjects. A few tests need no loop."""
        state = constant(self, "state")
        if self.empties:
            subject = f"{len(self.empties)} empty containers, such as hook tables"
            yield f"not any({constant(self.empties, 'empties')})", subject
        if self.dicts:
            tests = (f"{constant(version, 'version')}({constant(d)})" for d in self.dicts)
            quick = f"[{', '.join(tests)}] == {state}.versions or " if len(self.dicts) <= _FEW else ""
            yield f"{quick}{state}.dicts_hold()", f"{len(self.dicts)} dicts: globals, attributes and entries"
        if self.weak.refs:
            yield f"{state}.weak.hold()", f"the classes and attributes of {len(self.weak.refs)} objects"
        if self._strong:
            yield f"{state}.instances_hold()", f"the classes of {len(self._strong)} objects"
        if self._sequences:
            yield f"{state}.others_hold()", f"{len(self._others)} sequences, cells, slots and functions"
        elif self._others:
            yield (
                f"{self._quick_fields(constant)}{state}.fields_hold()",
                f"{len(self._others)} cells, slots and functions",
            )

    def _quick_fields(self, constant: Constants) -> str:
        fields = [(entry.owner, *field) for entry in self._others for field in entry.values.items()]
        is_complete = len(fields) == len(self._fields) and all(
            e.access is CELL or type(e.owner) is types.FunctionType for e in self._others
        )
        if not is_complete or len(fields) > _FEW:
            return ""
        return (
            " and ".join(f"{constant(owner)}.{name} is {constant.name(old)}" for owner, name, old in fields)
            + " or "
        )

    def dicts_hold(self) -> bool:
        versions = [*map(version, self.dicts)]
        if versions != self.versions:
            if not _changed_hold(self._of_dicts, versions, self.versions):
                return False
            self.versions = versions
        return True

    def instances_hold(self) -> bool:
        # What an instance refers to includes its class and its dict, and one call lists that for all.
        referents = gc.get_referents(*self._strong)
        if len(referents) == len(self._referents) and all(map(operator.is_, referents, self._referents)):
            return True
        same_dicts = all(map(operator.is_, map(vars, self._with_dicts), self._namespaces))
        if not same_dicts or [*map(type, self._strong)] != self._types:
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
        for path, held, cls in self._instances:
            instance = resolved(held)
            if type(instance) is not cls:
                yield Miss(f"type({path})", "other", cls, type(instance))
