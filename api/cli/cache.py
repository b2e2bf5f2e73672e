"""`tracefuse cache`: the size of the kernel cache, and clearing it."""

import os
import sys

from humanize import naturalsize

from tracefuse.executors.build import cache


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def status() -> str:
    entries, size = cache.usage()
    used, most = (naturalsize(number, binary=True) for number in (size, cache.limit()))
    nearest = next(place for place in (cache.folder(), *cache.folder().parents) if os.path.exists(place))
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    advice = "" if is_writable else "; it cannot be written, so set TRACEFUSE_CACHE_DIR to another folder"
    if cache.is_exposed(cache.folder()):
        advice = "; other users can write to it, so it is not used"
    return f"{cache.folder()}: {_entries(entries)}, {used} of at most {most}{advice}"


def clear() -> int:
    before = cache.usage()
    cache.clear()
    entries, size = (old - new for old, new in zip(before, cache.usage()))
    print(f"Removed {_entries(entries)} ({naturalsize(size, binary=True)}) from {cache.folder()}")
    if entries < before[0]:
        print(f"{_entries(before[0] - entries)} left: the folder is read-only, or in use", file=sys.stderr)
    return int(entries < before[0])
