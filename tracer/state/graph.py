"""Find the state that a run could reach, just before it could reach it.

Containers are followed whole. An attribute is followed once some executed code has named it, and a
function's closure once its code runs. So every object is snapshotted before the run can write to it.
"""

import enum
import logging
import re
import types
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.subclasses import Structure, is_jagged, is_wrapper
from tracefuse.tracer.torch_private import DisableTorchFunction, _disable_current_modes

from . import library_data, proxies
from .caches import SYS_MODULES, Caches
from .effects import needs_tripwire
from .limits import MOST_DEPTH, MOST_ELEMENTS, MOST_TUPLE_DEPTH, TooLarge
from .stand_ins import StandIns
from .stores import (
    ATTRIBUTES,
    CELL,
    CLOSURE,
    ELEMENTS,
    ITEMS,
    MODULE_TABLES,
    TARGET,
    Access,
    Fields,
    Node,
    Store,
    accesses,
    leading_to_tensors,
    make_tuple,
    namespace,
)
from .torch_state import require_traceable
from .values import (
    MISSING,
    NUMBERS,
    LruCache,
    Origin,
    Sort,
    describe,
    file_origin,
    is_library,
    is_local_function,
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
_MODELS = (torch.nn.Module, torch.optim.Optimizer)
_METHOD_HOLDERS = (type, property, staticmethod, classmethod)


class Graph:
    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self.nodes: dict[int, Node] = {}  # by the id of the object, and of its stand-in
        self.paths: dict[str, Node] = {}
        self.stores: list[Store] = []
        self.names = set(_IMPLICIT_NAMES)
        self.caches = Caches()
        self.functions: dict[types.CodeType, list[Node]] = defaultdict(list)
        self._cache_stores: list[Store] = []
        self._open_tuples = 0
        self._elements = 0  # of the containers
        self._ran: set[types.CodeType] = set()
        self._globals: dict[int, Store] = {}
        self._waiting: dict[str, list[Store]] = defaultdict(list)  # attributes that nothing has named yet
        self._user_names: set[str] = set()  # the attributes that the user's own code has named
        self._waiting_for_user: dict[str, list[Store]] = defaultdict(list)
        self._reached_as: dict[str, list[Node]] = defaultdict(list)
        self._module_tables: dict[Node, str] = {}
        self._parts_of_models: set[Node] = set()
        self._todo: deque[Node] = deque()
        self._argument_data: set[int] = set()
        self._methods: set[Node] = set()
        self._placing = self._reads_defaults = False
        self._texts: set[str] = set()  # the guarded strings that have not been taken for names
        self.has_namespaces = False  # whether the run can reach a `SimpleNamespace`
        self.reflects = False  # whether the run looks up attributes by names that cannot be seen

    def add_arguments(self, arguments: dict[str, Any]) -> Store:
        """Watch the arguments, given by path. The store's baseline is what the run should be given."""
        self.stand_ins.given, self._argument_data = leading_to_tensors(arguments.values())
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

    def path(self, store: Store, key: Any) -> str:
        base = store.owner.path
        if store.owner in self._module_tables and isinstance(key, str):
            base = self._module_tables[store.owner]
            return f"{base}[{key}]" if key.isdigit() else f"{base}.{key}"
        if store.access is CLOSURE:
            return f"{key} (cell)"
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

    def _node(
        self, value: Any, path: str, holder: Node | None = None, library: bool = False, is_fixed: bool = False
    ) -> Node:
        if id(value) in self.nodes:
            if self.nodes[id(value)].sort is Sort.UNREAD:  # the run may get at the value itself this way
                self.stand_ins.reject(self.nodes[id(value)])
            return self.nodes[id(value)]
        if value is SYS_MODULES or needs_tripwire(value):
            return self._proxied(value, path)
        sort = sort_of(value)
        if sort is Sort.FOREIGN:
            raise Unsupported(f"{path} is a {type(value).__name__}, whose state cannot be guarded")
        node = self.nodes[id(value)] = self._register(Node(value, path, sort, library=library))
        if holder is not None:
            node.depth = holder.depth + 1
            node.replaced = not is_fixed and self._is_replaced(value, path, holder)
            if issubclass(type(value), _MODELS) or (
                holder in self._parts_of_models and sort is not Sort.ENTITY
            ):
                self._parts_of_models.add(node)
        if node.depth > MOST_DEPTH:
            raise TooLarge(f"{path[:40]}... is nested beyond", MOST_DEPTH, "levels")
        node.pinned = sort in (Sort.LEAF, Sort.ENTITY) and not node.replaced
        if holder is not None and not is_fixed and self.stand_ins.put_table(node, path):
            self._add_store(node, ELEMENTS, swap=False)
        elif sort is Sort.TUPLE:
            self._expand_tuple(node)
        else:
            self._todo.append(node)
        if sort is Sort.TENSOR and is_wrapper(value):
            self._expand_wrapper(node)
        if sort is Sort.TENSOR and id(value) in self._argument_data:
            require_traceable(value, node.path)
            node.stand_in = self.stand_ins.fake(value, node.path)
        if node.stand_in is not MISSING:
            self.nodes[id(node.stand_in)] = node
        return node

    def _is_replaced(self, value: Any, path: str, holder: Node) -> bool:
        """Whether calls bring other objects in its place, so that it is to be guarded by its structure."""
        cls = type(value)
        if path in self.stand_ins.history.objects:
            is_replaced = True
        elif issubclass(cls, _MODELS):  # a new closure or container tends to hold the same model
            is_replaced = holder.replaced and holder in self._parts_of_models
        else:
            is_replaced = holder.replaced
        is_module = issubclass(cls, _MODELS) and not getattr(cls, "_tracefuse_opaque", False)
        has_structure = is_module or cls is types.CellType or is_local_function(value)
        return is_replaced and (has_structure or sort_of(value) in (Sort.DATA, Sort.TUPLE))

    def _proxied(self, value: Any, path: str) -> Node:
        if id(value) not in self.nodes:
            proxy = proxies.ModuleTable(value) if value is SYS_MODULES else proxies.Tripwire(value)
            node = self._register(Node(value, path, Sort.LEAF, stand_in=proxy, pinned=True))
            self.nodes[id(value)] = self.nodes[id(proxy)] = node
        return self.nodes[id(value)]

    def _expand_tuple(self, node: Node) -> None:
        """At once, since a tuple that holds a stand-in needs a stand-in itself."""
        if self._open_tuples == MOST_TUPLE_DEPTH:
            raise TooLarge(f"{node.path[:40]}... is nested beyond", MOST_TUPLE_DEPTH, "levels of tuples")
        self._open_tuples += 1
        self._expand(node)
        self._open_tuples -= 1
        if node.stores[0].swapped:
            node.stand_in = make_tuple(type(node.value), node.stores[0].baseline().values())
            if ATTRIBUTES in accesses(type(node.value)):
                object.__setattr__(node.stand_in, "__dict__", namespace(node.value))

    def _expand_wrapper(self, node: Node) -> None:
        """At once, since its stand-in is made of those of its parts."""
        with DisableTorchFunction(), _disable_current_modes():
            node.structure = Structure.of(node.value)
            parts = Fields(*node.structure.parts)
            if id(node.value) in self._argument_data:
                self._argument_data.update(map(id, parts.read(node.value).values()))
            self._add_store(node, parts, swap=False)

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
        if node.replaced:  # now, as a call binds the defaults before we hear of it
            self._add_store(node, ATTRIBUTES)
            self._add_store(node, Fields("__code__", "__defaults__", "__kwdefaults__"))
        elif file_origin(code.co_filename) is Origin.USER and node not in self._methods:
            self._add_store(node, ATTRIBUTES)
            if self._reads_defaults:
                self._ran.add(code)
        if code in self._ran:
            self._enter_function(node)

    def _enter_function(self, node: Node) -> None:
        function = node.value
        if node.replaced:
            self._add_store(node, CLOSURE)
            return
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        if file_origin(function.__code__.co_filename) is Origin.USER:
            if not node.stores:  # classes have many methods, whose attributes are watched only if they run
                self._add_store(node, ATTRIBUTES)
            self._add_store(node, Fields("__code__", *defaults), swap=False)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._node(cell, f"{name} (cell)").pinned = True  # a replaced function may have it too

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
        self._elements += len(store.before) if access in (ITEMS, ELEMENTS) else 0
        if self._elements > MOST_ELEMENTS:
            raise TooLarge(f"with {node.path[:60]}, its containers exceed", MOST_ELEMENTS, "elements")
        for key in store.before:
            if swap:
                self._offer(store, key)
            else:
                self._follow(store, key, swap=False)
        return store

    def _offer(self, store: Store, key: Any) -> None:
        """Follow an entry now if the run can get at it, or else when it is named."""
        if is_jagged(store.owner.value) and key.startswith("_"):  # torch's own, which follow from the parts
            return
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
        swap = swap and not is_set and store.owner.structure is None  # a wrapper keeps its real parts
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
        if store.access is ATTRIBUTES and key in MODULE_TABLES:
            self._module_tables[child] = store.owner.path
        if swap and child.stand_in is not MISSING:
            store.swapped[key] = child.stand_in
            if self._placing:
                self._place(store, key)
        if isinstance(store.owner.value, _METHOD_HOLDERS):
            self._methods.add(child)

    def _child(self, store: Store, key: Any, is_global: bool, swap: bool) -> Node | None:
        """The node for an entry, or None if comparing the value is guard enough."""
        value, owner = store.before[key], store.owner
        is_atom, known = sort_of(value) is Sort.ATOM, self.nodes.get(id(value))
        if is_atom and not (swap and self.stand_ins.may_take_atoms):
            return None
        path = key if is_global and not is_atom else self.path(store, key)
        # A call has bound its defaults before we hear of it.
        is_fixed = not swap or ("defaults__" in owner.path and not owner.replaced)
        if is_atom and is_fixed:
            return None
        if type(value) in NUMBERS and path in self.stand_ins.symbolic:
            node = self._register(Node(value, path, Sort.ATOM))
            node.stand_in = self.stand_ins.fake(value, node.path)
            return node
        is_native = isinstance(store.access, Fields) and not store.access.by_name and store.access is not CELL
        if not (is_fixed or is_native or store.library) and self.stand_ins.may_be_unread(value, path):
            return known or self._unread(value, path)
        if is_atom:
            return None
        if store.library:
            return self._library_child(store, key, path, is_global)
        child = known or self._node(value, path, owner, is_fixed=is_fixed)
        if is_fixed and child.needs_placing() and child.sort is not Sort.LEAF:
            raise self._cannot_place(store, key)
        return child

    def _unread(self, value: Any, path: str) -> Node:
        node = self._register(Node(value, path, Sort.UNREAD))
        self.stand_ins.put_unread(node, path)
        self.nodes[id(value)] = self.nodes[id(node.stand_in)] = node
        if is_python_class(type(value)):
            self._node(type(value), type(value).__name__)
        return node

    def _library_child(self, store: Store, key: Any, path: str, is_global: bool) -> Node | None:
        if library_data.needs_proxy(store, key):
            if not store.owner.library and key in self._user_names and store.owner.path != "builtins":
                return self._proxied(store.before[key], path)
            self._waiting_for_user[key].append(store)
            return None
        is_followed, as_data = library_data.is_followed(store, key, is_global)
        return self._node(store.before[key], path, library=as_data) if is_followed else None

    def _place(self, store: Store, key: Any) -> None:
        if store.is_immutable:
            return
        if store.access.by_name and store.current().get(key) is not store.before.get(key):
            return  # The run has already written here.
        try:
            store.access.write(store.owner.value, [(key, store.swapped[key])])
        except AttributeError:
            del store.swapped[key]
            # The run would compare a target with the stand-in.
            if store.watched[key].needs_placing() or store.access is TARGET:
                raise self._cannot_place(store, key) from None

    def _cannot_place(self, store: Store, key: Any) -> Unsupported:
        return Unsupported(f"{self.path(store, key)} is read-only, and needs a stand-in")

    def _pin_key(self, key: Any, path: str) -> None:
        if sort_of(key) is Sort.ATOM:
            return
        node = self._node(key, path)
        if node.stand_in is not MISSING and node.sort is not Sort.LEAF:
            raise Unsupported(f"the argument {node.path} is also {path}")
        node.pinned = True
