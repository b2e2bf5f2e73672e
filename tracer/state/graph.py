"""Find the state that a run could reach, just before it could reach it.

Containers are followed whole. An attribute is followed once some executed code has named it, and a
function's closure once its code runs. So every object is snapshotted before the run can write to it.
"""

import enum
import logging
import re
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported

from . import proxies
from .caches import SYS_MODULES, Caches
from .effects import needs_tripwire
from .stores import (
    ATTRIBUTES,
    CELL,
    ELEMENTS,
    ITEMS,
    TARGET,
    Access,
    Fields,
    Node,
    Store,
    accesses,
    held_by,
    leading_to_tensors,
    make_tuple,
    namespace,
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
    package_of,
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


class Graph:
    def __init__(self, stand_in: Callable[[Any, str], Any], symbolic: Container[str]) -> None:
        self.nodes: dict[int, Node] = {}  # by the id of the object, and of its stand-in
        self.paths: dict[str, Node] = {}
        self.stores: list[Store] = []
        self.names = set(_IMPLICIT_NAMES)
        self.caches = Caches()
        self.functions: dict[types.CodeType, list[Node]] = defaultdict(list)
        self._stand_in, self._symbolic = stand_in, symbolic
        self._ran: set[types.CodeType] = set()
        self._globals: dict[int, Store] = {}
        self._waiting: dict[str, list[Store]] = defaultdict(list)  # attributes that nothing has named yet
        self._user_names: set[str] = set()  # the attributes that the user's own code has named
        self._waiting_for_user: dict[str, list[Store]] = defaultdict(list)
        self._reached_as: dict[str, list[Node]] = defaultdict(list)
        self._module_tables: dict[Node, str] = {}
        self._todo: deque[Node] = deque()
        self._argument_data: set[int] = set()
        self._methods: set[Node] = set()
        self._placing = self._reads_defaults = False
        self._texts: set[str] = set()  # the guarded strings that have not been taken for names
        self.has_namespaces = False  # whether the run can reach a `SimpleNamespace`
        self.reflects = False  # whether the run looks up attributes by names that cannot be seen

    def add_arguments(self, arguments: dict[str, Any]) -> Store:
        """Watch the arguments, given by path. The store's baseline is what the run should be given."""
        self._argument_data = leading_to_tensors(arguments.values())
        root = self._add_store(Node(dict(arguments), "", Sort.DATA), ITEMS)
        self._drain()
        return root

    def add(self, value: Any, path: str) -> None:
        """Watch an object that is the same on every call."""
        if sort_of(value) is not Sort.ATOM:
            self._node(value, path).pinned = True
            self._drain()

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

    def name(self, names: Iterable[str], by_user: bool = False) -> None:
        """The run may now use attributes with these names."""
        for name in names:
            if by_user and name not in self._user_names:
                self._user_names.add(name)
                for store in self._waiting_for_user.pop(name, ()):
                    self._follow(store, name)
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

    def run(self, code: types.CodeType) -> None:
        """`code` is about to run, so the closures and defaults of its functions matter."""
        if code not in self._ran:
            self._ran.add(code)
            for node in list(self.functions.get(code, ())):
                self._enter_function(node)
            self._drain()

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

    def open(self, values: Iterable[Any], names: Iterable[str]) -> None:
        """The run may use any attribute of `values`, or of an object that was reached by one of `names`."""
        nodes = [self.nodes[id(value)] for value in values if id(value) in self.nodes]
        for node in nodes + [node for name in names for node in self._reached_as.get(name, ())]:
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

    def guard_caches(self) -> None:
        """After the run: guard the entries that it has used, and pin the objects in them."""
        for store in self.caches.used():
            if self.paths.get(store.owner.path) is not store.owner:
                self._register(store.owner)
            store.owner.stores.append(store)
            self.stores.append(store)
            for key, result in store.before.items():
                for value in (result, *(key if type(key) is tuple else [key])):
                    if id(value) in self.nodes:
                        self.nodes[id(value)].pinned = True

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

    def _node(self, value: Any, path: str, library: bool = False) -> Node:
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        if value is SYS_MODULES or needs_tripwire(value):
            return self._proxied(value, path)
        sort = sort_of(value)
        if sort is Sort.FOREIGN:
            raise Unsupported(f"{path} is a {type(value).__name__}, whose state cannot be guarded")
        node = self._register(
            Node(value, path, sort, pinned=sort in (Sort.LEAF, Sort.ENTITY), library=library)
        )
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

    def _proxied(self, value: Any, path: str) -> Node:
        if id(value) not in self.nodes:
            proxy = proxies.ModuleTable(value) if value is SYS_MODULES else proxies.Tripwire(value)
            node = self._register(Node(value, path, Sort.LEAF, stand_in=proxy, pinned=True))
            self.nodes[id(value)] = self.nodes[id(proxy)] = node
        return self.nodes[id(value)]

    def _expand_tuple(self, node: Node) -> None:
        """At once, since a tuple that holds a stand-in needs a stand-in itself."""
        try:
            self._expand(node)
        except RecursionError:
            raise Unsupported("tuples are nested too deeply to be guarded") from None
        if node.stores[0].swapped:
            node.stand_in = make_tuple(type(node.value), node.stores[0].baseline().values())
            if ATTRIBUTES in accesses(type(node.value)):
                object.__setattr__(node.stand_in, "__dict__", namespace(node.value))

    def _expand(self, node: Node) -> None:
        value, cls = node.value, type(node.value)
        if node.sort is Sort.LEAF:
            self._expand_leaf(node)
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
            for result in self.caches.watch(node):
                if sort_of(result) is not Sort.ATOM:
                    self._node(result, f"{node.path}()")
        elif getattr(cls, "_tracefuse_opaque", False):
            self._add_store(node, Fields("__wrapped__"))
            if getattr(cls, "_tracefuse_user_attributes", False):
                self._add_store(node, ATTRIBUTES)
        else:
            self.has_namespaces |= issubclass(cls, types.SimpleNamespace)
            for access in accesses(cls):
                self._add_store(node, access, library=node.library)
            if node.sort is not Sort.TENSOR and is_python_class(cls):
                self._node(cls, cls.__name__)

    def _expand_leaf(self, node: Node) -> None:
        """A few leaves do hold something that can change."""
        value, cls = node.value, type(node.value)
        is_logger = isinstance(value, logging.Logger | logging.LoggerAdapter)
        if is_logger or (isinstance(value, enum.Enum) and not is_library(cls.__module__)):
            self._add_store(node, ATTRIBUTES, library=is_logger)
            self._node(cls, cls.__name__)
        elif cls is types.MethodWrapperType:
            self._add_store(node, Fields("__self__"), swap=False)
        elif isinstance(value, frozenset):
            for member in value:
                self._pin_key(member, node.path)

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
            if self._reads_defaults:
                self._ran.add(code)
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
        is_set = isinstance(store.owner.value, set)
        if (store.access is ITEMS or is_set) and not store.library:
            self._pin_key(value if is_set else key, f"{store.owner.path}.keys()[{len(store.watched) - 1}]")
        swap = swap and not is_set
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
        if id(value) in self.nodes and not store.library:
            return self.nodes[id(value)]
        path = key if is_global else self.path(store, key)
        return self._library_child(store, key, path, is_global) if store.library else self._node(value, path)

    def _library_child(self, store: Store, key: Any, path: str, is_global: bool) -> Node | None:
        """In a library follow code, whatever is the user's, and one level of the library's own data."""
        value, sort = store.before[key], sort_of(store.before[key])
        is_namespace = not store.owner.library
        is_public = is_namespace and not store.whole and not key.startswith("_")
        is_random = is_public and callable(value) and store.owner.path.startswith("numpy.random")
        if value is SYS_MODULES or is_random or needs_tripwire(value):
            if is_namespace and key in self._user_names and store.owner.path != "builtins":
                return self._proxied(value, path)
            self._waiting_for_user[key].append(store)
            return None
        if sort is Sort.FOREIGN or (is_namespace and store.whole):
            return None
        if isinstance(value, type):
            return self._node(value, path) if is_namespace else None
        is_hook = callable(value) and not is_namespace
        is_users = sort is Sort.TENSOR or not is_library(type(value).__module__)
        if isinstance(value, _CODE) or is_hook or is_users:
            return self._node(value, path)
        # The caches and counters of private modules, and the recorder's own patches
        is_internal = "._" in store.owner.path and key != "PRINT_OPTS"
        is_internal |= package_of(type(value).__module__) == "tracefuse"
        if sort is Sort.DATA and (is_global or is_public) and not (is_internal or callable(value)):
            return self._node(value, path, library=True)
        return None

    def _place(self, store: Store, key: Any) -> None:
        if store.owner.sort is Sort.TUPLE and not store.access.by_name:
            return
        if store.access.by_name and store.current().get(key) is not store.before[key]:
            return  # The run has already written here.
        try:
            store.access.write(store.owner.value, [(key, store.swapped[key])])
        except AttributeError:  # A real tensor may stay: it is swapped when it reaches a torch call.
            is_tensor = isinstance(store.swapped.pop(key), torch.Tensor | tuple)
            if not is_tensor or store.access is TARGET:  # which the run would compare with the stand-in
                raise Unsupported(f"{self.path(store, key)} is read-only, and needs a stand-in") from None

    def _pin_key(self, key: Any, path: str) -> None:
        if sort_of(key) is Sort.ATOM:
            return
        node = self._node(key, path)
        if node.stand_in is not MISSING and node.sort is not Sort.LEAF:
            raise Unsupported(f"the argument {node.path} is also {path}")
        node.pinned = True


def _varies(node: Node) -> bool:
    """Whether this is a tensor, a symbolic number, or a tuple that holds one."""
    if node.sort is Sort.TUPLE:
        stores = [store for store in node.stores if store.access is ELEMENTS]
        return any(_varies(child) for store in stores for _, child in store.children())
    return node.sort in (Sort.TENSOR, Sort.ATOM)
