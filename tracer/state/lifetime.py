"""A recording does not keep alive the objects that it guards by identity.

It refers to them weakly. Once one has died the recording can never apply again, so it lets go of the rest.
What cannot be referred to weakly, such as a list of tensors, is guarded by its structure instead.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from .stores import ATTRIBUTES, CELL, MODULE_TABLES, Node, Store, accesses, namespace, reachable, with_holders
from .values import Sort, is_local_function, is_python_class

_LARGE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


class Ref(weakref.ref):
    """A weak reference of a guard's own, as opposed to one that the program holds."""


class Submodules(NamedTuple):
    """The table of a module's children, which may lead back to it. It is fetched from the module."""

    module: Ref


def resolved(value: Any) -> Any:
    if type(value) is Submodules:
        return namespace(value.module()).get("_modules")
    return value() if type(value) is Ref else value


def is_held_weakly(node: Node) -> bool:
    return node.pinned and (node.holds_tensors if is_local_function(node.value) else _is_plain_instance(node))


def _is_plain_instance(node: Node) -> bool:
    """Whether the node is an instance that is all attributes, as a module or an optimizer is."""
    cls = type(node.value)
    if node.sort not in (Sort.DATA, Sort.ENTITY) or issubclass(cls, type | threading.local):
        return False
    is_plain = accesses(cls) == (ATTRIBUTES,) or getattr(cls, "_tracefuse_opaque", False)
    return is_plain and is_python_class(cls) and cls.__weakrefoffset__ != 0


def settle(nodes: Collection[Node]) -> None:
    """Pin what pinned objects hold, except where calls may put something new or the program may drop it."""
    _mark_holders_of_tensors(nodes)
    todo = [node for node in nodes if node.pinned]
    while todo:
        for store in todo.pop().stores:
            written = {key for key, _ in store.written}
            for key, child in store.children():
                if not (child.pinned or key in written or _varies(child) or _may_give_way(store, key, child)):
                    child.pinned = True
                    todo.append(child)


def _may_give_way(store: Store, key: Any, child: Node) -> bool:
    if store.is_immutable or store.library or isinstance(store.owner.value, set):
        return False
    if child.replaced:
        return not store.owner.replaced
    is_table = store.access is ATTRIBUTES and key in MODULE_TABLES
    return child.holds_tensors and not (is_table or _is_plain_instance(child))


def _mark_holders_of_tensors(nodes: Collection[Node]) -> None:
    holders, direct = defaultdict(list), []
    for node in nodes:
        if node.sort in (Sort.DATA, Sort.TUPLE) and not node.library:
            values = [value for store in node.stores for value in store.before.values()]
            direct += [node] if any(issubclass(type(value), _LARGE) for value in values) else []
            for child in (child for store in node.stores for _, child in store.children()):
                holders[child].append(node)
        elif is_local_function(node.value) and node.depth and _closes_over_tensors(node.value):
            direct.append(node)
    for node in with_holders(direct, holders):
        node.holds_tensors = True


def _closes_over_tensors(function: Any) -> bool:
    seen: set[int] = set()
    todo = [function]
    while todo:
        function = todo.pop()
        held = [value for cell in function.__closure__ or () for value in CELL.read(cell).values()]
        for value in reachable([*held, function.__defaults__, function.__kwdefaults__], stop=seen):
            if issubclass(type(value), _LARGE):
                return True
            seen.add(id(value))
            todo += [value] if is_local_function(value) else []
    return False


def _varies(node: Node) -> bool:
    """Whether this is a tensor, a symbolic number, an unread value, or a tuple that holds one."""
    if node.sort is Sort.TUPLE:
        stores = [store for store in node.stores if store.is_immutable]
        return any(_varies(child) for store in stores for _, child in store.children())
    return node.sort in (Sort.TENSOR, Sort.ATOM, Sort.UNREAD)


class Lease:
    """Empties an epilogue's scope when dropped. The guard holds it, and so does each call in progress."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def __del__(self) -> None:
        self._scope.clear()
