"""A recording does not keep alive the objects that it guards by identity.

It refers to them weakly. Once one has died the recording can never apply again, so it lets go of the rest.
What cannot be referred to weakly, such as a list of tensors, is guarded by its structure instead.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from .stores import ATTRIBUTES, MODULE_TABLES, Node, Store, accesses, with_holders
from .values import Sort, is_local_function, is_python_class

_LARGE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


class Ref(weakref.ref):
    """A weak reference of a guard's own, as opposed to one that the program holds."""


def resolved(value: Any) -> Any:
    return value() if type(value) is Ref else value


def is_held_weakly(node: Node) -> bool:
    return node.pinned and _may_be_held_weakly(node)


def _may_be_held_weakly(node: Node) -> bool:
    """Whether the node is a closure, or an instance that is all attributes, as a module or optimizer is."""
    cls = type(node.value)
    if is_local_function(node.value):
        return node.depth > 0
    if node.sort not in (Sort.DATA, Sort.ENTITY) or issubclass(cls, type | threading.local):
        return False
    is_plain = accesses(cls) == (ATTRIBUTES,) or getattr(cls, "_tracefuse_opaque", False)
    return is_plain and is_python_class(cls) and cls.__weakrefoffset__ != 0


def settle(nodes: Collection[Node]) -> None:
    """Pin what pinned objects hold, except where calls may put something new or the program may drop it."""
    large = _holding_tensors(nodes)
    todo = [node for node in nodes if node.pinned]
    while todo:
        for store in todo.pop().stores:
            written = {key for key, _ in store.written}
            for key, child in store.children():
                is_droppable = (
                    child in large
                    and not _may_be_held_weakly(child)
                    and not (store.access is ATTRIBUTES and key in MODULE_TABLES)
                )
                is_fetched = (is_droppable or (child.replaced and not store.owner.replaced)) and _may_change(
                    store
                )
                if not (child.pinned or key in written or is_fetched or _varies(child)):
                    child.pinned = True
                    todo.append(child)


def _may_change(store: Store) -> bool:
    return not (store.is_immutable or store.library or isinstance(store.owner.value, set))


def _holding_tensors(nodes: Collection[Node]) -> set[Node]:
    """The data that holds a tensor, a module or an optimizer, however indirectly."""
    data = [node for node in nodes if node.sort in (Sort.DATA, Sort.TUPLE) and not node.library]
    holders, direct = defaultdict(list), []
    for node in data:
        for store in node.stores:
            if any(issubclass(type(value), _LARGE) for value in store.before.values()):
                direct.append(node)
            for _, child in store.children():
                holders[child].append(node)
    return with_holders(direct, holders)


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
