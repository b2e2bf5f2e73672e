"""The entries of a `functools.lru_cache`. A hit runs no Python, so the entries themselves are guarded."""

import gc
from typing import Any

from tracefuse.tracer.errors import Unsupported

from .stores import Access, Contents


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


class CacheUse:
    """What a run does with one cached function."""

    def __init__(self, cache: Any) -> None:
        self.cache, self._before = cache, cache.cache_info()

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
