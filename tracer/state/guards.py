"""Write the lines of a prologue from the graph of what a run could reach."""

import threading
import types
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.tracer.subclasses import Structure, is_jagged
from tracefuse.tracer.torch_private import FakeTensor, GlobalStateGuard, TensorGuards

from .bulk import FETCHED, Bulk, Expected, has_plain_lookup
from .graph import Graph
from .lifetime import Lease, Ref, Submodules, is_held_weakly
from .prologue import Given, Line, Prologue, TensorFacts
from .source import Constants
from .stores import (
    ATTRIBUTES,
    CLOSURE,
    ELEMENTS,
    ITEMS,
    TARGET,
    Fields,
    Node,
    PartialFields,
    Store,
    namespace,
)
from .torch_state import Setting, metadata
from .values import MISSING, Sort, is_python_class, same, same_elements, sort_of

# Inputs that the prologue makes: the path of a tensor, their own paths, and the function that it is given to.
Derived = tuple[str, Sequence[str], Callable[..., Any]]
_MANY = 100  # guarded objects
_FEW = 16  # the atoms of a longer sequence are compared in one loop


class PrologueWriter:
    def __init__(self, graph: Graph, atoms: frozenset[Any] | None) -> None:
        """`atoms` are those that the run may have compared by `is` with an unread one."""
        self._atoms = atoms
        self.constant = Constants()
        self.constant.scope |= {
            "Ref": Ref,
            "same": same,
            "same_elements": same_elements,
            "namespace": namespace,
        }
        self.lines: list[Line] = []
        self.tensors: list[TensorFacts] = []
        self.argument_paths: list[str] = []
        self.replaced_arguments: list[Node] = []  # modules and functions that are guarded by their structure
        self.last_given: dict[str, Ref] = {}  # those of the last call, by their variables
        self._graph = graph
        self._names = frozenset(graph.names)
        self._variables: dict[Node, str] = {}
        self._todo: deque[Node] = deque()
        pinned = [node for node in graph.paths.values() if node.pinned]
        self.refs = {node: Ref(node.value) for node in pinned if is_held_weakly(node)}
        self._tables = {
            table: Submodules(ref) for node, ref in self.refs.items() if (table := _submodules(node))
        }
        # These may lead back to their holders, so they are fetched from them by a template.
        self._parts = {
            table: (held.module, "namespace({}())['_modules']") for table, held in self._tables.items()
        }
        for node, ref in self.refs.items():
            cells = node.value.__closure__ if type(node.value) is types.FunctionType else None
            for position, cell in enumerate(cells or ()):
                if id(cell) in graph.nodes:
                    self._parts[graph.nodes[id(cell)]] = ref, f"{{}}().__closure__[{position}]"
        self._pinned_stores = [store for node in pinned for store in node.stores]
        expected = [self._expected(store) for store in self._pinned_stores if _in_bulk(store)]
        instances = {node.path: self._held(node.value) for node in pinned if _is_instance(node)}
        self.bulk = Bulk(expected, instances)

    def _held(self, value: Any) -> Any:
        """`value`, or the weak reference that the guard keeps in its place."""
        node = self._graph.nodes.get(id(value))
        return value if node is None else self.refs.get(node, value)

    def settings(self, settings: Sequence[Setting]) -> None:
        self.lines.append(
            Line(f"{self.constant(GlobalStateGuard().check, 'torch_state')}()", "torch's settings")
        )
        for setting in settings:
            self._equals(f"{self.constant(setting.get, setting.name)}()", setting.get(), setting.name, False)

    def arguments(self, root: Store, count: int, keywords: Sequence[str]) -> None:
        self._equals("len(args)", count, "the number of positional arguments", False)
        names = "[*kwargs]" if keywords else "kwargs"
        code = f"{names} == {self.constant(list(keywords), 'keywords')}" if keywords else "not kwargs"
        self.lines.append(Line(code, "the keyword arguments", actual="(*kwargs,)", old=tuple(keywords)))
        places = [f"args[{i}]" for i in range(count)] + [f"kwargs[{self.constant(k)}]" for k in keywords]
        self.argument_paths = list(root.before)
        for place, path in zip(places, root.before):
            self._entry(place, root.watched[path], path)
        self.replaced_arguments = [node for node in self._variables if node.sort is Sort.ENTITY]
        self._drain()
        self._given, self._argument_lines = set(self._variables), len(self.lines)

    def state(self) -> None:
        self.lines += [Line(code, subject) for code, subject in self.bulk.conditions(self.constant)]
        for store in self._pinned_stores:
            if not _in_bulk(store):
                if not store.is_immutable:
                    self._store(store)
                continue
            for key, child in store.children():
                if not child.pinned:
                    self._entry(self._fetch_from_pinned(store, key), child, self._graph.path(store, key))
        self._drain()

    def finish(
        self,
        inputs: Sequence[str],
        context: Sequence[Node],
        used: Container[Node],
        dynamic: Container[str],
        epilogue_scope: dict[str, Any] | None,
        derived: Sequence[Derived] = (),
    ) -> Prologue:
        tensors = [node for node in self._graph.paths.values() if node.sort is Sort.TENSOR]
        tensors = [node for node in tensors if node.pinned or node in self._variables]
        inspected = [node for node in tensors if node in used or node.stand_in is not MISSING]
        if inspected:
            self._inspect_tensors(inspected, dynamic)
        others = [node for node in tensors if not (node in used or node.stand_in is not MISSING)]
        self._aliasing(others)
        if others and inspected:
            code = f"{{*map(id, ({self._listed(others)}))}}.isdisjoint(map(id, ({self._listed(inspected)})))"
            self._equals(code, True, "whether the unused tensors are apart from the others")
        for node in self.replaced_arguments:
            code = f"{self.constant(self.last_given, 'last_given')}[{self.constant(self._variables[node])}]"
            self.lines.append(Line(f"Ref({self._variables[node]})", f"the last {node.path}", target=code))
        made: dict[str, str] = {}
        for source, paths, make in derived:
            variable, code = (
                f"m{len(made)}",
                f"{self.constant(make)}({self._variable(self._graph.paths[source])})",
            )
            self.lines.append(Line(code, f"carriers for the gradient of {source}", target=variable))
            made |= {path: f"{variable}[{position}]" for position, path in enumerate(paths)}
        values = ", ".join(made.get(path) or self._variable(self._graph.paths[path]) for path in inputs)
        objects = "".join(f"{self._variable(node)}, " for node in context)
        if self.refs and epilogue_scope is not None:
            objects += f"{self.constant(Lease(epilogue_scope))}, "
        given = [Given(n.path, type(n.value), {s.access: tuple(s.before) for s in n.stores}) for n in context]
        return Prologue(self, f"[{values}], ({objects})", given)

    def _inspect_tensors(self, nodes: list[Node], dynamic: Container[str]) -> None:
        """One call compares the metadata of all tensors, and checks that no two of them are one."""
        for node in nodes:
            facts = metadata(node.value)
            self.tensors.append(TensorFacts(self._variable(node), node.path, facts, node.path in dynamic))
            if node.structure is not None:
                code = f"{self.constant(node.structure, node.path)}.fits({self._variable(node)})"
                actual = f"{self.constant(Structure)}.of({self._variable(node)})"
                self.lines.append(Line(code, f"the context of {node.path}", "", actual, node.structure))
        self.lines.append(
            Line(self._tensors_match(nodes, dynamic), "the metadata and aliasing of the tensors")
        )
        variables = set(map(self._variable, nodes))
        self.lines = [
            replace(line, is_implied=True)
            if line.subject in variables and line.actual.startswith("type(")
            else line
            for line in self.lines
        ]
        given = [node for node in nodes if node in self._given]
        if given and len(self.bulk.expected) > _MANY:  # so that a call with other sizes is soon turned away
            line = Line(self._tensors_match(given[:2], dynamic), "the metadata of the first arguments")
            self.lines.insert(self._argument_lines, line)
        if not self._names.isdisjoint(("is_leaf", "grad_fn")):
            for node in nodes:
                self._equals(f"{self._variable(node)}.is_leaf", node.value.is_leaf, f"{node.path}.is_leaf")

    def _tensors_match(self, nodes: list[Node], dynamic: Container[str]) -> str:
        values = [node.value for node in nodes]
        free = [n.path in dynamic or is_jagged(n.value) for n in nodes]
        sizes = [[None] * x.ndim if is_free else list(x.shape) for x, is_free in zip(values, free)]
        strides = [[None] * x.ndim if is_free else list(x.stride()) for x, is_free in zip(values, free)]
        guards = TensorGuards(*values, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)  # type: ignore[arg-type]
        return f"{self.constant(guards.check, 'tensors_match')}({self._listed(nodes)})"

    def _aliasing(self, tensors: list[Node]) -> None:
        """Objects that were apart, from one another and from the pinned ones, must still be."""
        fetched = [node for node in self._variables if node.sort in (Sort.DATA, Sort.ENTITY, Sort.UNREAD)]
        objects = [node for node in fetched if sort_of(node.value) is not Sort.ATOM]
        atoms = [node for node in fetched if sort_of(node.value) is Sort.ATOM and self._atoms is not None]
        classes = {type(node.value) for node in objects}
        known = [node.value for node in self._graph.paths.values() if node.pinned]
        known += [value for store in self._pinned_stores if store.library for value in store.watched.values()]
        own = {id(node.value) for node in objects}
        pinned = frozenset(id(value) for value in known if type(value) in classes) - own
        repeated = len(classes) < len(objects)
        self._distinct((objects if repeated else []) + atoms + tensors)
        if pinned:
            ids = f"map(id, ({self._listed(objects)}))"
            self.lines.append(
                Line(f"{self.constant(pinned, 'pinned')}.isdisjoint({ids})", "aliasing with state")
            )
        if atoms:
            code = f"{self.constant(self._atoms, 'compared')}.isdisjoint(({self._listed(atoms)}))"
            self.lines.append(Line(code, "a value that the program may compare by `is`"))

    def _listed(self, nodes: Sequence[Node]) -> str:
        return "".join(f"{self._variable(node)}, " for node in nodes)

    def _distinct(self, nodes: list[Node]) -> None:
        if len(nodes) > 1:
            ids = f"len({{*map(id, ({', '.join(map(self._variable, nodes))}))}})"
            self._equals(ids, len(nodes), "the number of distinct tensors and containers", False)

    def _variable(self, node: Node) -> str:
        if node in self._parts and node.pinned:
            holder, template = self._parts[node]
            return template.format(self.constant(holder))
        if node in self.refs:
            return f"{self.constant(self.refs[node], node.path)}()"
        return self.constant(node.value, node.path) if node.pinned else self._variables[node]

    def _named(self, store: Store) -> frozenset[str] | None:
        if store.whole:
            return frozenset(store.before.keys() - store.unguarded) if store.unguarded else None
        names = self._names if store.global_names is None else frozenset(store.global_names)
        return names - store.unguarded if store.unguarded else names

    def _expected(self, store: Store) -> Expected:
        keys = [key for key in store.before if key in store.watched and key not in store.unguarded]
        values = {key: self._held(store.before[key]) for key in keys}
        values.update((key, FETCHED) for key, child in store.children() if not child.pinned)
        values.update((key, self._tables[child]) for key, child in store.children() if child in self._tables)
        paths = {key: self._graph.path(store, key) for key in keys}
        owner = self._tables.get(store.owner) or self._held(store.owner.value)
        if type(store.owner.value) is types.FunctionType:  # the lines test the rest of it
            owner = (
                vars(store.owner.value)
                if store.owner in self.refs and store.access is ATTRIBUTES
                else store.owner.value
            )
        return Expected(store.owner.path, owner, store.access, values, paths, self._named(store))

    def _fetch_from_pinned(self, store: Store, key: Any) -> str:
        owner = store.owner
        if owner in self._tables:
            return f"{self._variable(owner)}[{self.constant(key)}]"
        if owner in self.refs:
            template = "{}.__dict__[{}]" if has_plain_lookup(owner.value) else "namespace({})[{}]"
            return template.format(self._variable(owner), self.constant(key))
        contents = namespace(owner.value) if store.access is ATTRIBUTES else owner.value
        if type(contents) is dict:
            return f"{self.constant(contents, owner.path)}[{self.constant(key)}]"
        return f"dict.get({self.constant(contents, owner.path)}, {self.constant(key)})"

    def _drain(self) -> None:
        while self._todo:
            for store in self._todo.popleft().stores:
                self._store(store)

    def _equals(
        self, code: str, value: Any, path: str, may_be_number: bool = True, phrase: tuple[str, ...] = ()
    ) -> None:
        value = self._held(value)
        constant = self.constant(value, path if type(value) is Ref else "")
        if type(value) is Ref:
            condition = f"{code} is {constant}()"
        elif value is None or type(value) is bool:
            condition = f"{code} is {constant}"
        elif type(value) is int and not may_be_number:
            condition = f"{code} == {constant}"
        elif type(value) in (int, str) or (type(value) is float and abs(value) > 0):
            condition = f"type(it := {code}) is {type(value).__name__} and it == {constant}"
        else:
            condition = f"(it := {code}) is {constant} or same(it, {constant})"
        self.lines.append(Line(condition, path, "", code, value, "", may_be_number, phrase))

    def _entry(self, code: str, child: Any, path: str) -> None:
        """Guard the value that `code` fetches."""
        if type(child) is not Node or child.pinned:
            self._equals(code, child.value if type(child) is Node else child, path, phrase=("{}", path))
        elif child in self._variables:
            subject, phrase = f"whether {path} is {child.path}", ("{} is {}", path, child.path)
            self._equals(f"({code} is {self._variables[child]})", True, subject, phrase=phrase)
        else:
            variable = self._variables[child] = f"v{len(self._variables)}"
            cls = type(child.value)
            self.lines.append(Line(code, path, target=variable))
            condition = f"type({variable}) is {self.constant(cls)}"
            self.lines.append(Line(condition, f"type({path})", "", f"type({variable})", cls, variable))
            if cls is types.FunctionType:
                self._function(variable, child.value, path)
            self._todo.append(child)

    def _function(self, variable: str, function: Any, path: str) -> None:
        """What a function that is guarded by its structure has beside its code, defaults and cells."""
        code = f"{variable}.__globals__ is {self.constant(function.__globals__, 'globals')}"
        self.lines.append(Line(code, f"{path}.__globals__"))
        for name in sorted(self._names.intersection(("__name__", "__qualname__", "__module__", "__doc__"))):
            self._equals(f"{variable}.{name}", getattr(function, name), f"{path}.{name}")
        if "__annotations__" in self._names:
            annotations = tuple(function.__annotations__.items())
            self._equals(f"(*{variable}.__annotations__.items(),)", annotations, f"{path}.__annotations__")

    def _store(self, store: Store) -> None:
        if isinstance(store.owner.value, FakeTensor) and store.access is ATTRIBUTES:
            return
        for key, code in self._layout(store):
            self._entry(code, store.watched[key], self._graph.path(store, key))

    def _elements(self, sequence: str, atoms: tuple[Any, ...], path: str) -> None:
        code = f"same_elements({sequence}, {self.constant(atoms, 'elements')})"
        self.lines.append(Line(code, path, "", f"(*{sequence},)", atoms, phrase=("tuple({})", path)))

    def _layout(self, store: Store) -> Iterator[tuple[Any, str]]:
        """Guard the keys of a store, and give the expression for each watched entry."""
        owner, access, path = self._variable(store.owner), store.access, store.owner.path
        cls, keys = type(store.owner.value), tuple(store.before)
        is_plain = type(access) in (Fields, PartialFields)
        if is_plain and isinstance(access, Fields) and len(keys) == len(access.names):
            yield from ((key, f"{owner}.{key}") for key in keys)
            return
        if access is CLOSURE:  # the code has the names
            yield from ((key, f"{owner}.__closure__[{position}]") for position, key in enumerate(keys))
            return
        if access is ATTRIBUTES and cls.__getattribute__ is object.__getattribute__:
            contents = f"{owner}.__dict__"
        elif cls in (dict, list, tuple) or (
            not keys and access in (ITEMS, ELEMENTS) and not is_python_class(cls)
        ):
            contents = owner
        else:
            contents = f"d{len(self.lines)}"
            self.lines.append(Line(f"{self.constant(access)}.read({owner})", path, target=contents))
        if access in (ELEMENTS, TARGET):
            code, actual, old = f"len({contents}) == {len(keys)}", f"len({contents})", len(keys)
            self.lines.append(Line(code, f"len({path})", "", actual, old, contents, phrase=("len({})", path)))
            if cls in (list, tuple) and len(keys) > _FEW and not any(store.children()):
                self._elements(contents, tuple(store.before.values()), path)
                return
        elif store.whole:
            actual, expected = f"(*{contents},)", self.constant(keys, "keys")
            all_text = all(type(key) is str for key in keys)
            code = f"{actual} == {expected}" if all_text else f"same({actual}, {expected})"
            code = code if keys else f"not {contents}"
            phrase = ("tuple({})", path) if access is ITEMS else ()
            self.lines.append(Line(code, f"{path}.keys()", "", actual, keys, contents, phrase=phrase))
        else:
            names, present = self.constant(self._names, "names"), self._names.intersection(keys)
            actual = f"{names}.intersection({contents})"
            code = f"{actual} == {self.constant(present)}" if present else f"{names}.isdisjoint({contents})"
            old_names = tuple(sorted(present))
            self.lines.append(Line(code, f"the attributes of {path}", "", f"(*sorted({actual}),)", old_names))
        yield from ((key, f"{contents}[{self.constant(key)}]") for key in store.watched)


def _in_bulk(store: Store) -> bool:
    """Whether `Bulk` guards this store of a pinned object. Otherwise it gets lines of its own."""
    if store.owner.sort in (Sort.TENSOR, Sort.TUPLE) or store.access in (TARGET, CLOSURE):
        return False
    if store.access in (ATTRIBUTES, ITEMS):
        return True
    if is_held_weakly(store.owner) or any(is_held_weakly(child) for _, child in store.children()):
        return False
    is_empty_cell = isinstance(store.owner.value, types.CellType) and not store.before
    is_builtin = store.access is not ELEMENTS or not is_python_class(type(store.owner.value))
    return is_builtin and not is_empty_cell and all(child.pinned for _, child in store.children())


def _submodules(node: Node) -> Node | None:
    """The table of a pinned module's children, if it is an ordinary one that the run may use."""
    stores = [store for store in node.stores if store.access is ATTRIBUTES]
    table = stores[0].watched.get("_modules") if stores and isinstance(node.value, torch.nn.Module) else None
    return (
        table if type(table) is Node and table.pinned and type(table.value) is dict and table.value else None
    )


def _is_instance(node: Node) -> bool:
    """Whether the object's `__class__` and `__dict__` could be replaced."""
    has_state = (
        bool(node.stores) and node.sort in (Sort.DATA, Sort.ENTITY) and not isinstance(node.value, type)
    )
    return has_state and (is_python_class(type(node.value)) or isinstance(node.value, threading.local))
