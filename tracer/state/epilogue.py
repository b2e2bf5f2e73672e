"""Generate the code that replays a run's writes and rebuilds its result."""

import collections
import re
import types
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported

from .bytecode import writes_nonlocal
from .graph import Graph
from .lifetime import Ref, is_held_weakly
from .proxies import Proxy, target_of
from .source import Constants, comment
from .stores import (
    ATTRIBUTES,
    CELL,
    ELEMENTS,
    ITEMS,
    MAXLEN,
    Access,
    Changes,
    Node,
    Store,
    accesses,
    builtin_base,
    make_tuple,
)
from .values import LOCKS, MISSING, Origin, Sort, file_origin, sort_of

_EMPTY_THEN_FILLED = {
    *(object, dict, list, set, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace),
}


def _without(values: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """By identity, as the user's `__hash__` must not run here."""
    known = set(map(id, others))
    return [value for value in values if id(value) not in known]


def _possible_addresses(atom: Any) -> list[int]:
    """Those in a text, or those of which a number is the `id` or the default hash."""
    if type(atom) is str:
        return [int(digits, 16) for digits in re.findall(r"0x([0-9a-fA-F]{6,16})", atom)]
    return [atom, atom << 4] if type(atom) is int else []


class Epilogue:
    """`run(context, values)` takes the prologue's context and the real values of the traced leaves."""

    def __init__(self, source: str, constants: Constants, written: set[str]) -> None:
        self._source = source
        self.written = written  # the paths of the guards that its writes can fail
        self.scope = constants.scope if constants.scope else None  # its constants, if it has any
        self.run: Callable[[Any, Sequence[Any]], Any] = constants.define("epilogue", source)

    def __str__(self) -> str:
        return self._source


class EpilogueWriter:
    """Objects that the run made are created empty and filled afterwards, which keeps sharing and cycles."""

    def __init__(
        self, graph: Graph, is_traced: Callable[[Any], bool], inner: Container[types.CodeType]
    ) -> None:
        self.leaves: list[Any] = []
        self.context: list[Node] = []
        self._graph, self._is_traced, self._inner = graph, is_traced, inner
        self._constant = Constants()
        self._expressions: dict[int, str] = {}
        self._creations: list[str] = []
        self._made: set[int] = set()  # the ids of the objects that those make anew
        self._addresses: set[int] = set()  # that the constants may show
        self._unfilled: collections.deque[Any] = collections.deque()

    def write(self, result: Any, counted: Sequence[Node] = ()) -> Epilogue:
        try:
            returned = self._expression(result)
            written = [store for store in self._graph.stores if store.written]
            writes = [line + comment(store.owner.path) for store in written for line in self._replay(store)]
            if counted:
                count = self._constant(torch.autograd.graph.increment_version, "increment_version")
                writes.append(f"{count}([{', '.join(map(self._existing, counted))}])")
            fills = self._fills()
        except RecursionError:
            raise Unsupported("tuples are nested too deeply to be rebuilt") from None
        if any(map(self._differs_between_calls, self._addresses)):
            raise Unsupported("an object's address, as in its default `repr` or hash, outlives the call")
        body = "".join(f"    {line}\n" for line in (*self._creations, *fills, *writes, f"return {returned}"))
        return Epilogue(f"def epilogue(context, values):\n{body}", self._constant, self._written_paths())

    def _differs_between_calls(self, address: int) -> bool:
        """Whether an object lies there that the next call may have another one for."""
        node = self._graph.nodes.get(address)
        return address in self._made if node is None else not node.pinned

    def _written_paths(self) -> set[str]:
        paths = set()
        for store in self._graph.stores:
            if store.written and store.owner.sort is not Sort.TENSOR:  # a `.grad` has only two states
                paths |= {f"len({store.owner.path})", f"{store.owner.path}.keys()"}
                paths |= {self._graph.path(store, key) for key, _ in store.written}
        return paths

    def _fills(self) -> list[str]:
        attributes: list[str] = []
        containers: list[str] = []
        while self._unfilled:
            value = self._unfilled.popleft()
            for access in accesses(type(value)):
                if access is MAXLEN or (access is ELEMENTS and isinstance(value, tuple)):
                    continue
                changes = list(access.read(value).items())
                lines = self._write(self._expressions[id(value)], value, access, changes, is_new=True)
                (attributes if access.by_name else containers).extend(lines)
        return attributes + containers  # A key's hash may depend on its attributes.

    def _replay(self, store: Store) -> list[str]:
        """Appends and changes to a set are repeated as such, since other threads may make them too."""
        target, owner = self._existing(store.owner), store.owner.value
        if store.access is ELEMENTS:
            base, old = self._constant(builtin_base(type(owner))), store.baseline()
            new = [value for value in (old | dict(store.written)).values() if value is not MISSING]
            if isinstance(owner, set):
                removed = self._listed(_without(old.values(), new))
                added = self._listed(_without(new, old.values()))
                return [f"{base}.difference_update({target}, {removed})", f"{base}.update({target}, {added})"]
            if all(position >= len(old) for position, _ in store.written):
                return [f"{base}.extend({target}, {self._listed(new[len(old) :])})"]
        return self._write(target, owner, store.access, store.written)

    def _listed(self, values: Iterable[Any]) -> str:
        return f"[{', '.join(map(self._expression, values))}]"

    def _write(
        self, target: str, owner: Any, access: Access, changes: Changes, is_new: bool = False
    ) -> list[str]:
        pairs = [(self._expression(key), self._expression(value)) for key, value in changes]
        if not pairs:
            return []
        if is_new and type(owner) is list:
            return [f"{target} += [{', '.join(value for _, value in pairs)}]"]
        if all(value is not MISSING for _, value in changes):
            if type(owner) is dict and access in (ITEMS, ATTRIBUTES):
                return [f"{target}[{key}] = {value}" for key, value in pairs]
            if access is ATTRIBUTES and type(owner).__getattribute__ is object.__getattribute__:
                return [f"{target}.__dict__[{key}] = {value}" for key, value in pairs]
        listed = ", ".join(f"({key}, {value})" for key, value in pairs)
        return [f"{self._constant(access)}.write({target}, [{listed}])"]

    def _expression(self, value: Any) -> str:
        if sort_of(value) is Sort.ATOM:
            self._addresses.update(_possible_addresses(value))
            return self._constant(value)
        if id(value) not in self._expressions:
            self._expressions[id(value)] = self._first_expression(value)
        return self._expressions[id(value)]

    def _first_expression(self, value: Any) -> str:
        if self._is_traced(value):
            self.leaves.append(value)
            return f"values[{len(self.leaves) - 1}]"
        if issubclass(type(value), Proxy):
            return self._constant(target_of(value))
        if id(value) in self._graph.nodes:
            return self._existing(self._graph.nodes[id(value)])
        if self._is_constant(value, set()):
            return self._constant(value)
        creation = self._creation(value)
        self._made.add(id(value))
        variable = f"new{len(self._creations)}"
        self._creations.append(f"{variable} = {creation}")
        return variable

    def _existing(self, node: Node) -> str:
        if is_held_weakly(node):
            variable = f"old{len(self._creations)}"
            self._creations.append(f"{variable} = {self._constant(Ref(node.value), node.path)}()")
            return variable
        if node.pinned:
            return self._constant(node.value, node.path)
        if node not in self.context:
            self.context.append(node)
        return f"context[{self.context.index(node)}]"

    def _is_constant(self, value: Any, seen: set[int]) -> bool:
        """Whether every call may be given this very object."""
        if id(value) in seen:
            return True
        seen.add(id(value))
        if id(value) in self._graph.nodes:
            return self._graph.nodes[id(value)].pinned
        if isinstance(value, types.FunctionType):
            if value.__code__ not in self._inner:  # the listener does not hear of those that we make
                return not (value.__closure__ and file_origin(value.__code__.co_filename) is Origin.OURS)
            held = [item for cell in value.__closure__ or () for item in CELL.read(cell).values()]
            held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            return not writes_nonlocal(value.__code__) and all(self._is_constant(item, seen) for item in held)
        if isinstance(value, type):
            members = [m for m in vars(value).values() if isinstance(m, types.FunctionType | torch.Tensor)]
            return all(self._is_constant(member, seen) for member in members)
        if type(value) in (tuple, frozenset):
            return all(self._is_constant(item, seen) for item in value)
        self._addresses.update(_possible_addresses(value))
        if isinstance(value, types.BuiltinFunctionType):
            return value.__module__ is not None
        is_plain = sort_of(value) in (Sort.ATOM, Sort.LEAF) or isinstance(value, types.ModuleType)
        return is_plain and not isinstance(value, (torch.Generator, *LOCKS))

    def _creation(self, value: Any) -> str:
        cls, base = type(value), builtin_base(type(value))
        if cls is slice:
            return f"slice({', '.join(map(self._expression, (value.start, value.stop, value.step)))})"
        if cls is types.MethodType:
            function, owner = self._expression(value.__func__), self._expression(value.__self__)
            return f"{self._constant(cls)}({function}, {owner})"
        if isinstance(value, tuple):
            self._unfilled.append(value)
            items = f"({''.join(self._expression(item) + ', ' for item in ELEMENTS.read(value).values())})"
            return (
                items
                if cls is tuple
                else f"{self._constant(make_tuple, 'make')}({self._constant(cls)}, {items})"
            )
        if cls is collections.deque:
            self._unfilled.append(value)
            return f"{self._constant(cls)}(maxlen={value.maxlen})"
        if base not in _EMPTY_THEN_FILLED or sort_of(value) is Sort.FOREIGN:
            raise Unsupported(f"a {cls.__name__} that outlives the call cannot be rebuilt on later calls")
        self._unfilled.append(value)
        if cls in (list, dict):
            return "[]" if cls is list else "{}"
        return f"{self._constant(base)}.__new__({self._expression(cls)})"
