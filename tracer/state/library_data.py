"""What is followed inside torch, NumPy and the standard library: code, the user's objects, and flags."""

import types
from typing import Any

from .caches import SYS_MODULES
from .effects import needs_tripwire
from .stores import Store
from .values import LruCache, Sort, is_library, package_of, sort_of

_CODE = (type, types.ModuleType, types.FunctionType, staticmethod, classmethod, LruCache)


def _is_public(store: Store, key: Any) -> bool:
    return not store.owner.library and not store.whole and not key.startswith("_")


def needs_proxy(store: Store, key: Any) -> bool:
    """Whether the user's code must get at this entry only through a proxy."""
    value = store.before[key]
    is_random = _is_public(store, key) and callable(value) and store.owner.path.startswith("numpy.random")
    return value is SYS_MODULES or is_random or needs_tripwire(value)


def is_followed(store: Store, key: Any, is_global: bool) -> tuple[bool, bool]:
    """Whether to follow this entry, and whether as the library's own data, watched one level deep."""
    value, sort = store.before[key], sort_of(store.before[key])
    is_namespace = not store.owner.library
    if sort is Sort.FOREIGN or (is_namespace and store.whole):
        return False, False
    if isinstance(value, type):
        return is_namespace, False
    is_hook = callable(value) and not is_namespace
    is_users = sort is Sort.TENSOR or not is_library(type(value).__module__)
    if isinstance(value, _CODE) or is_hook or is_users:
        return True, False
    # The caches and counters of private modules, and the recorder's own patches
    is_internal = "._" in store.owner.path and key != "PRINT_OPTS"
    is_internal |= package_of(type(value).__module__) == "tracefuse"
    is_exposed = is_global or _is_public(store, key)
    return sort is Sort.DATA and is_exposed and not (is_internal or callable(value)), True
