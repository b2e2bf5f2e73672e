"""`functools.lru_cache` and `sys.modules`. A hit runs no Python, so the entries themselves are guarded."""

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from tracefuse.tracer.errors import Unsupported

from .stores import ATTRIBUTES, Access, Contents, Node, Store
from .values import Origin, Sort, file_origin

SYS_MODULES = sys.modules  # during a recording, that name may be a proxy's


def table_of(cache: Any) -> Contents:
    """The dict inside a cached function, which changes whenever an entry does."""
    own = vars(cache)
    return next(held for held in reversed(gc.get_referents(cache)) if type(held) is dict and held is not own)


class Entries(Access):
    """The results by key. If the cache is bounded, the one that was used last comes last."""

    def read(self, owner: Any) -> Contents:
        if owner.cache_info().maxsize is None:
            return dict(table_of(owner))
        # The collector is shown the cache's class, and then the key, result and class of each link.
        links = gc.get_referents(owner)[1 : 1 + 3 * len(table_of(owner))]
        return dict(zip(links[::3], links[1::3]))


ENTRIES = Entries()


class _CacheUse:
    """What a run does with one cached function."""

    def __init__(self, cache: Any) -> None:
        self.cache, self._before = cache, cache.cache_info()
        self._misses = self._before.misses

    def has_missed(self) -> bool:
        """Since this was last asked. A cache counts a miss before it calls its function."""
        known, self._misses = self._misses, self.cache.cache_info().misses
        return known != self._misses

    def _calls(self) -> int:
        now = self.cache.cache_info()
        return now.hits + now.misses - self._before.hits - self._before.misses

    def require_room(self) -> None:
        """If a run evicts an entry that it has used, eager fills that entry again on every call."""
        now = self.cache.cache_info()
        if now.currsize == now.maxsize and self._calls() > now.maxsize:
            raise Unsupported(f"the cache of {self.cache.__name__} is too small for one call's results")

    def entries(self) -> Contents:
        """Entries that include all those that the run has used."""
        if not self._calls():
            return {}
        entries = list(ENTRIES.read(self.cache).items())
        return dict(entries if self._before.maxsize is None else entries[-self._calls() :])


class Caches:
    """Those that a run can reach."""

    def __init__(self) -> None:
        self.code: set[CodeType] = set()  # of the cached functions
        self.module_names: set[str] = set()  # the keys of `sys.modules` that the run depends on
        self._uses: dict[Node, _CacheUse] = {}

    def watch(self, node: Node) -> Iterable[Any]:
        """Take in a cached function. Returns the results that the run may get from it."""
        function = node.value.__wrapped__
        code = getattr(function, "__code__", None)
        if code is None:  # nothing would tell when an entry is being filled
            raise Unsupported(f"{node.path} caches a {type(function).__name__}, which is not a function")
        self.code.add(code)
        if file_origin(code.co_filename) is not Origin.USER:  # A library caches only constants.
            return ()
        self._uses[node] = _CacheUse(node.value)
        return ENTRIES.read(node.value).values()

    def _uses_of(self, code: CodeType) -> list[_CacheUse]:
        return [use for use in self._uses.values() if use.cache.__wrapped__.__code__ is code]

    def is_filling(self, code: CodeType) -> bool:
        """Whether `code`, which is starting, may have been called by a cache."""
        missed = [use.has_missed() for use in self._uses_of(code)]
        return any(missed) or not missed

    def note_fills(self) -> None:
        """The misses so far are accounted for, those of nested calls included."""
        for use in self._uses.values():
            use.has_missed()

    def require_room(self, code: CodeType) -> None:
        """`code` is about to fill an entry."""
        for use in self._uses_of(code):
            use.require_room()

    def used(self) -> Iterator[Store]:
        """After the run, the entries that must stay as they are. Others may come and go."""
        for node, use in self._uses.items():
            entries = use.entries()
            if entries:
                yield Store(node, ENTRIES, entries, watched=dict(entries), global_names=set())
        if self.module_names:
            table = Node(SYS_MODULES, "sys.modules", Sort.ENTITY, pinned=True)
            modules = {name: SYS_MODULES[name] for name in self.module_names if name in SYS_MODULES}
            yield Store(table, ATTRIBUTES, modules, watched=dict(modules), global_names=self.module_names)
