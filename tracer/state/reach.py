"""Grow the graph as the listener hears what the run is about to name, call or look up."""

import types
from collections.abc import Iterable
from typing import Any

from tracefuse.tracer.errors import Unsupported

from . import proxies
from .caches import SYS_MODULES
from .effects import needs_tripwire
from .graph import Graph
from .stores import Node, Store, held_by
from .values import Origin, Sort, file_origin, sort_of


class Reach(Graph):
    def add_module(self, name: str) -> None:
        """Watch the entry of `sys.modules` under `name`, or that there is none."""
        self.caches.module_names.add(name)
        self.add(SYS_MODULES.get(name), name)

    def add_cached_result(self, result: Any, function: str) -> None:
        if sort_of(result) is not Sort.ATOM:
            self._node(result, f"{function}()")
            self._drain()

    def pin(self, value: Any) -> None:
        """The run depends on the identity of `value`."""
        if id(value) in self.nodes:
            node = self.nodes[id(value)]
            if id(node.value) in self._argument_data:
                raise Unsupported(f"the program depends on the identity of the argument {node.path}")
            node.pinned = True

    def run(self, code: types.CodeType) -> None:
        """`code` is about to run, so the closures and defaults of its functions matter."""
        if code not in self._ran:
            self._ran.add(code)
            for node in list(self.functions.get(code, ())):
                self._enter_function(node)
            self._drain()

    def name_globals(self, globals_: dict[str, Any], names: Iterable[str]) -> None:
        store = self._globals_store(globals_)
        for name in names:
            if store.global_names is not None:
                store.global_names.add(name)
            else:
                self.name([name])
            if name in store.before:
                self._follow(store, name, is_global=True)
        self._drain()

    def name_builtins(self, frame: types.FrameType, names: Iterable[str]) -> None:
        """Guard the builtins among the global `names`, and shadow those that need a proxy."""
        store = self._globals_store(frame.f_globals)
        builtins = [name for name in names if name in frame.f_builtins and name not in frame.f_globals]
        if builtins:
            self.name_globals(frame.f_builtins, builtins)
        for name in builtins:
            value = frame.f_builtins[name]
            proxy = proxies.Tripwire(value) if needs_tripwire(value) else proxies.BUILTINS.get(id(value))
            if proxy is not None:
                frame.f_globals[name] = store.swapped[name] = proxy

    def watch_defaults(self, function: Any) -> None:
        """The run reads the signature of a function that it need not call."""
        if id(function) in self.nodes and isinstance(function, types.FunctionType):
            self.run(function.__code__)

    def watch_all_defaults(self) -> None:
        """The same, for any function of the user's that is not a method."""
        self._reads_defaults = True
        for code, nodes in list(self.functions.items()):
            if file_origin(code.co_filename) is Origin.USER and not self._methods.issuperset(nodes):
                self.run(code)

    def nodes_of(self, values: Iterable[Any], names: Iterable[str]) -> list[Node]:
        """Those of `values`, and of the objects that were reached by one of `names`."""
        nodes = [self.nodes[id(value)] for value in values if id(value) in self.nodes]
        return nodes + [node for name in names for node in self._reached_as.get(name, ())]

    def open(self, values: Iterable[Any], names: Iterable[str]) -> None:
        """The run may use any attribute of `values`, or of an object that was reached by one of `names`."""
        for node in self.nodes_of(values, names):
            is_module = isinstance(node.value, types.ModuleType)
            for store in [self._globals_store(vars(node.value))] if is_module else node.stores:
                self._open_store(store)
        self._drain()

    def open_namespaces(self, values: Iterable[Any], names: Iterable[str]) -> None:
        """As `open`, for each `SimpleNamespace` among these objects or in the containers among them."""
        todo = [*values, *(node.value for name in names for node in self._reached_as.get(name, ()))]
        seen = set()
        while todo:
            value = todo.pop()
            if id(value) not in seen and issubclass(type(value), types.SimpleNamespace | list | tuple | dict):
                seen.add(id(value))
                self.open([value] if isinstance(value, types.SimpleNamespace) else [], ())
                todo += held_by(value)

    def open_globals(self, globals_: dict[str, Any]) -> None:
        self._open_store(self._globals_store(globals_))
        self._drain()

    def guard_caches(self) -> None:
        """After the run: guard the entries that it has used, and pin the objects in them."""
        self._cache_stores = list(self.caches.used())
        for store in self._cache_stores:
            if self.paths.get(store.owner.path) is not store.owner:
                self._register(store.owner)
            store.owner.stores.append(store)
            self.stores.append(store)
            for key, result in store.before.items():
                for value in (result, *(key if type(key) is tuple else [key])):
                    if id(value) in self.nodes:
                        self.nodes[id(value)].pinned = True

    def unguard_caches(self) -> None:
        """The run goes on. These stores hold only some entries, so the others would look like writes."""
        for store in self._cache_stores:
            store.owner.stores.remove(store)
            self.stores.remove(store)

    def _open_store(self, store: Store) -> None:
        if not store.whole and store.owner.sort is not Sort.TENSOR:
            store.whole = True
            for key in store.before:
                self._follow(store, key)
