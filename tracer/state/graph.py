"""Find the state that a run could reach, just before it could reach it.

Containers are followed whole. An attribute is followed once some executed code has named it, and a
function's closure once its code runs. So every object is snapshotted before the run can write to it.
"""

import functools
import logging
import re
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported

from .effects import effect_of
from .stores import (
    ATTRIBUTES,
    CELL,
    ELEMENTS,
    ITEMS,
    Access,
    Fields,
    Node,
    Store,
    accesses,
    builtin_base,
    held_by,
    reachable,
)
from .torch_state import require_plain_tensor
from .values import (
    MISSING,
    NUMBERS,
    LruCache,
    Origin,
    Sort,
    describe,
    file_origin,
    is_library,
    is_python_class,
    sort_of,
)

# Python looks these up without the code naming them.
_IMPLICIT_NAMES = {
    *(name for cls in (int, float, list, dict, set, property) for name in dir(cls) if name.startswith("__")),
    *("__call__", "__getattr__", "__enter__", "__exit__", "__next__", "__missing__", "__set_name__"),
    *("__matmul__", "__rmatmul__", "__imatmul__", "__itruediv__", "__instancecheck__"),
} - {"__doc__", "__class__", "__name__"}
_LONGEST_PATH = 256  # of attributes, as text
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_METHOD_HOLDERS = (type, property, staticmethod, classmethod)
_CODE = (type, types.ModuleType, types.FunctionType, staticmethod, classmethod, LruCache)


def make_tuple(cls: Any, items: Iterable[Any]) -> Any:
    """A tuple, namedtuple, `torch.Size` or one of `torch.return_types`."""
    return builtin_base(cls).__new__(cls, tuple(items))


def _leading_to_tensors(roots: Iterable[Any]) -> set[int]:
    """The ids of the tensors reachable from `roots` through data, and of the data on the way to them."""
    holders: dict[int, list[int]] = defaultdict(list)
    tensors = []
    for value in reachable(roots):
        if sort_of(value) is Sort.TENSOR:
            tensors.append(id(value))
        for child in held_by(value):
            holders[id(child)].append(id(value))
    leading = set(tensors)
    while tensors:
        new = set(holders[tensors.pop()]) - leading
        leading |= new
        tensors.extend(new)
    return leading


class Graph:
    def __init__(self, stand_in: Callable[[Any, str], Any], symbolic: Container[str]) -> None:
        self.nodes: dict[int, Node] = {}  # by the id of the object, and of its stand-in
        self.paths: dict[str, Node] = {}
        self.stores: list[Store] = []
        self.names = set(_IMPLICIT_NAMES)
        self.cached: dict[types.CodeType, Any] = {}  # code behind `lru_cache` -> its wrapper
        self.functions: dict[types.CodeType, list[Node]] = defaultdict(list)
        self._stand_in, self._symbolic = stand_in, symbolic
        self._ran: set[types.CodeType] = set()
        self._globals: dict[int, Store] = {}
        self._waiting: dict[str, list[Store]] = defaultdict(list)  # attributes that nothing has named yet
        self._reached_as: dict[str, list[Node]] = defaultdict(list)
        self._module_tables: dict[Node, str] = {}
        self._todo: deque[Node] = deque()
        self._argument_data: set[int] = set()
        self._methods: set[Node] = set()
        self._placing = False
        self._texts: set[str] = set()  # the guarded strings that have not been taken for names
        self.reflects = False  # whether the run looks up attributes by names that cannot be seen
        self.has_symbolic_numbers = bool(symbolic)

    def add_arguments(self, arguments: dict[str, Any]) -> Store:
        """Watch the arguments, given by path. The store's baseline is what the run should be given."""
        self._argument_data = _leading_to_tensors(arguments.values())
        root = self._add_store(Node(dict(arguments), "", Sort.DATA), ITEMS)
        self._drain()
        return root

    def add(self, value: Any, path: str) -> None:
        """Watch an object that is the same on every call."""
        if sort_of(value) is not Sort.ATOM:
            self._node(value, path).pinned = True
            self._drain()

    def place_stand_ins(self) -> None:
        """Put the stand-ins into the objects that hold their leaves, from now on."""
        self._placing = True
        for store in self.stores:
            for key in list(store.swapped):
                self._place(store, key)

    def add_field(self, node: Node, access: Access) -> Store:
        store = self._add_store(node, access, swap=False)
        self._drain()
        return store

    def name(self, names: Iterable[str]) -> None:
        """The run may now use attributes with these names."""
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for store in self._waiting.pop(name, ()):
                    self._follow(store, name)
        self._drain()

    def name_texts(self, texts: Iterable[str], fragments: Iterable[str] = ()) -> None:
        """From now on any guarded string may be a name. So may `texts`, and what is made of `fragments`."""
        texts, self._texts, self.reflects = [*texts, *sorted(self._texts)], set(), True
        ends = tuple(filter(None, fragments))
        made = [
            key for key in self._waiting if type(key) is str and (key.startswith(ends) or key.endswith(ends))
        ]
        self.name([*made, *(word for text in texts for word in re.findall(r"\w+", text[:_LONGEST_PATH]))])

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

    def run(self, code: types.CodeType) -> None:
        """`code` is about to run, so the closures and defaults of its functions matter."""
        if code not in self._ran:
            self._ran.add(code)
            for node in list(self.functions.get(code, ())):
                self._enter_function(node)
            self._drain()

    def open(self, values: Iterable[Any], names: Iterable[str]) -> None:
        """The run may use any attribute of `values`, or of an object that was reached by one of `names`."""
        nodes = [self.nodes[id(value)] for value in values if id(value) in self.nodes]
        for node in nodes + [node for name in names for node in self._reached_as.get(name, ())]:
            is_module = isinstance(node.value, types.ModuleType)
            for store in [self._globals_store(vars(node.value))] if is_module else node.stores:
                self._open_store(store)
        self._drain()

    def open_globals(self, globals_: dict[str, Any]) -> None:
        self._open_store(self._globals_store(globals_))
        self._drain()

    def adopt(self, store: Store, keys: Iterable[Any], current: dict[Any, Any]) -> None:
        """Take the current values of `keys` as having been there before the run."""
        for key in keys:
            store.watched.pop(key, None)
            store.swapped.pop(key, None)
            store.before.pop(key, None)
            if key in current:
                store.before[key] = current[key]
                self._offer(store, key)
        if store.whole:
            store.before = {key: store.before[key] for key in current if key in store.before}
        self._drain()

    def settle(self) -> None:
        """Pin what pinned objects hold, except where calls are expected to put something new."""
        todo = [node for node in self.paths.values() if node.pinned]
        while todo:
            for store in todo.pop().stores:
                written = {key for key, _ in store.written}
                for key, child in store.children():
                    if not (child.pinned or key in written or _varies(child)):
                        child.pinned = True
                        todo.append(child)

    def path(self, store: Store, key: Any) -> str:
        base = store.owner.path
        if store.owner in self._module_tables and isinstance(key, str):
            base = self._module_tables[store.owner]
            return f"{base}[{key}]" if key.isdigit() else f"{base}.{key}"
        if not base or store.access is CELL:
            return base.removesuffix(" (cell)") or key
        if store.access is ATTRIBUTES or isinstance(store.access, Fields):
            return f"{base}.{key}"
        if sort_of(key) is Sort.ATOM:
            return f"{base}[{key!r}]"
        return f"{base}[{self.nodes[id(key)].path if id(key) in self.nodes else describe(key)}]"

    def _drain(self) -> None:
        while self._todo:
            self._expand(self._todo.popleft())

    def _register(self, node: Node) -> Node:
        path, copies = node.path, 1
        while node.path in self.paths:
            copies += 1
            node.path = f"{path}#{copies}"
        self.paths[node.path] = node
        return node

    def _node(self, value: Any, path: str) -> Node:
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        sort = sort_of(value)
        if sort is Sort.FOREIGN:
            raise Unsupported(f"{path} is a {type(value).__name__}, whose state cannot be guarded")
        node = self._register(Node(value, path, sort, pinned=sort in (Sort.LEAF, Sort.ENTITY)))
        self.nodes[id(value)] = node
        if sort is Sort.TUPLE:
            self._expand_tuple(node)
        else:
            self._todo.append(node)
        if sort is Sort.TENSOR and id(value) in self._argument_data:
            require_plain_tensor(value, node.path)
            node.stand_in = self._stand_in(value, node.path)
        if node.stand_in is not MISSING:
            self.nodes[id(node.stand_in)] = node
        return node

    def _expand_tuple(self, node: Node) -> None:
        """At once, since a tuple that holds a stand-in needs a stand-in itself."""
        try:
            self._expand(node)
        except RecursionError:
            raise Unsupported("tuples are nested too deeply to be guarded") from None
        if node.stores[0].swapped:
            node.stand_in = make_tuple(type(node.value), node.stores[0].baseline().values())

    def _expand(self, node: Node) -> None:
        value, cls = node.value, type(node.value)
        if node.sort is Sort.LEAF:
            if isinstance(value, logging.Logger):  # for methods that log only once
                self._node(cls, cls.__name__)
        elif isinstance(value, type):
            self._expand_class(node)
        elif isinstance(value, types.ModuleType):
            self._expand_module(node)
        elif isinstance(value, types.FunctionType):
            self._expand_function(node)
        elif isinstance(value, types.BuiltinFunctionType):
            if value.__module__ is None and not isinstance(value.__self__, types.ModuleType):
                self._add_store(node, Fields("__self__"), swap=False)
        elif isinstance(value, LruCache):
            if isinstance(value.__wrapped__, types.FunctionType):
                self.cached[value.__wrapped__.__code__] = value
        elif getattr(cls, "_tracefuse_opaque", False):
            self._add_store(node, Fields("__wrapped__"))
        else:
            if isinstance(value, functools.partial) and (effect := effect_of(value.func)):
                raise Unsupported(f"{node.path} calls {effect}")
            for access in accesses(cls):
                self._add_store(node, access)
            if node.sort is not Sort.TENSOR and is_python_class(cls):
                self._node(cls, cls.__name__)

    def _expand_class(self, node: Node) -> None:
        cls = node.value
        if is_python_class(cls):
            self._add_store(node, ATTRIBUTES, library=is_library(cls.__module__))
            for related in (*cls.__bases__, type(cls)):
                self._node(related, related.__name__)

    def _expand_module(self, node: Node) -> None:
        store = self._globals_store(vars(node.value))
        if store.global_names is not None:
            names, store.global_names = store.global_names, None
            for key in store.before:
                self._offer(store, key)
            self.name(sorted(names))

    def _expand_function(self, node: Node) -> None:
        code = node.value.__code__
        self.functions[code].append(node)
        if file_origin(code.co_filename) is Origin.USER and node not in self._methods:
            self._add_store(node, ATTRIBUTES)
        if code in self._ran:
            self._enter_function(node)

    def _enter_function(self, node: Node) -> None:
        function = node.value
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        if file_origin(function.__code__.co_filename) is Origin.USER:
            if (
                not node.stores
            ):  # Classes have many methods, so their attributes are watched only if they run.
                self._add_store(node, ATTRIBUTES)
            self._add_store(node, Fields("__code__", *defaults), swap=False)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._node(cell, f"{name} (cell)")

    def _globals_store(self, globals_: dict[str, Any]) -> Store:
        if id(globals_) not in self._globals:
            module = globals_.get("__name__")
            node = self._register(Node(globals_, f"vars({module})", Sort.ENTITY, pinned=True))
            node.path = str(module)
            store = Store(node, ATTRIBUTES, dict(globals_), library=is_library(module), global_names=set())
            node.stores.append(store)
            self.stores.append(store)
            self._globals[id(globals_)] = store
        return self._globals[id(globals_)]

    def _add_store(self, node: Node, access: Access, library: bool = False, swap: bool = True) -> Store:
        store = Store(node, access, access.read(node.value), whole=not access.by_name, library=library)
        node.stores.append(store)
        self.stores.append(store)
        for key in store.before:
            if swap:
                self._offer(store, key)
            else:
                self._follow(store, key, swap=False)
        return store

    def _open_store(self, store: Store) -> None:
        if not store.whole and store.owner.sort is not Sort.TENSOR:
            store.whole = True
            for key in store.before:
                self._follow(store, key)

    def _offer(self, store: Store, key: Any) -> None:
        """Follow an entry now if the run can get at it, or else when it is named."""
        named = key in (self.names if store.global_names is None else store.global_names)
        is_argument = store.owner.sort is Sort.DATA and id(store.before[key]) in self._argument_data
        if store.whole or named or is_argument:
            self._follow(store, key)
        elif store.global_names is None:
            self._waiting[key].append(store)

    def _follow(self, store: Store, key: Any, is_global: bool = False, swap: bool = True) -> None:
        if type(store.watched.get(key)) is Node or key not in store.before:
            return
        value = store.watched[key] = store.before[key]
        if store.access is ITEMS:
            self._pin_key(key, store)
        elif isinstance(store.owner.value, set):
            self._pin_key(value, store)
            swap = False
        if key == "__match_args__" and type(value) is tuple:
            self.name(name for name in value if type(name) is str)
        if type(value) is str and not store.library and not (type(key) is str and key.startswith("__")):
            self._texts.add(value)
            if self.reflects:
                self.name_texts(())
        child = self._child(store, key, is_global, swap)
        if store.owner.sort is Sort.TENSOR and store.owner.stand_in is not MISSING and swap:
            is_plain = child is None or child.stand_in is MISSING
            vars(store.owner.stand_in).setdefault(key, value if is_plain else child.stand_in)  # type: ignore[union-attr]
        if child is None:
            return
        store.watched[key] = child
        if isinstance(key, str):
            self._reached_as[key].append(child)
        if store.access is ATTRIBUTES and key in _MODULE_TABLES:
            self._module_tables[child] = store.owner.path
        if swap and child.stand_in is not MISSING:
            store.swapped[key] = child.stand_in
            if self._placing:
                self._place(store, key)
        if isinstance(store.owner.value, _METHOD_HOLDERS):
            self._methods.add(child)

    def _child(self, store: Store, key: Any, is_global: bool, swap: bool) -> Node | None:
        """The node for an entry, or None if comparing the value is guard enough."""
        value = store.before[key]
        if sort_of(value) is Sort.ATOM:
            if type(value) not in NUMBERS or not swap or self.path(store, key) not in self._symbolic:
                return None
            if "defaults__" in store.owner.path:  # a call has bound its defaults before we hear of it
                return None
            node = self._register(Node(value, self.path(store, key), Sort.ATOM))
            node.stand_in = self._stand_in(value, node.path)
            return node
        if store.library:
            if store.owner.path.startswith("numpy.random") and callable(value) and not key.startswith("_"):
                raise Unsupported("numpy's random numbers cannot be replayed")
            is_hook_table = is_global and isinstance(value, dict) and "hooks" in key
            if not is_hook_table and (store.whole or not isinstance(value, _CODE)):
                return None
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        return self._node(value, key if is_global else self.path(store, key))

    def _place(self, store: Store, key: Any) -> None:
        if store.owner.sort is Sort.TUPLE:
            return
        if store.access.by_name and store.current().get(key) is not store.before[key]:
            return  # The run has already written here.
        try:
            store.access.write(store.owner.value, [(key, store.swapped[key])])
        except AttributeError:  # A real tensor may stay: it is swapped when it reaches a torch call.
            if not isinstance(store.swapped.pop(key), torch.Tensor | tuple):
                raise Unsupported(f"{self.path(store, key)} is read-only and cannot be symbolic") from None

    def _pin_key(self, key: Any, store: Store) -> None:
        if sort_of(key) is Sort.ATOM:
            return
        node = self._node(key, f"{store.owner.path}.keys()[{len(store.watched) - 1}]")
        if node.stand_in is not MISSING:
            raise Unsupported(f"the argument {node.path} is also a key of {store.owner.path}")
        node.pinned = True


def _varies(node: Node) -> bool:
    """Whether this is a tensor, a symbolic number, or a tuple that holds one."""
    if node.sort is Sort.TUPLE:
        stores = [store for store in node.stores if store.access is ELEMENTS]
        return any(_varies(child) for store in stores for _, child in store.children())
    return node.sort in (Sort.TENSOR, Sort.ATOM)
