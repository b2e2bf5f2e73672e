"""A recording does not keep alive the objects that it guards by identity.

It refers to them weakly. Once one has died the recording can never apply again, so it lets go of the rest.
"""

import threading
import weakref
from typing import Any

from .stores import ATTRIBUTES, Node, accesses
from .values import Sort, is_python_class


class Ref(weakref.ref):
    """A weak reference of a guard's own, as opposed to one that the program holds."""


def resolved(value: Any) -> Any:
    return value() if type(value) is Ref else value


def is_held_weakly(node: Node) -> bool:
    """Whether the node is a pinned instance, such as a module or an optimizer, that is all attributes."""
    cls = type(node.value)
    is_instance = node.sort in (Sort.DATA, Sort.ENTITY) and not issubclass(cls, type | threading.local)
    if not (node.pinned and is_instance):
        return False
    is_plain = accesses(cls) == (ATTRIBUTES,) or getattr(cls, "_tracefuse_opaque", False)
    return is_plain and is_python_class(cls) and cls.__weakrefoffset__ != 0


class Lease:
    """Empties an epilogue's scope when dropped. The guard holds it, and so does each call in progress."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def __del__(self) -> None:
        self._scope.clear()
