"""The on-disk cache of compiled code.

An entry is a small file in `names/` that names a file in `objects/`, which is named by its own checksum.
So damage to either is seen, the stored bytes stay as they were given, and equal contents are kept once.
Reading an object renews its date, and the oldest go when the cache outgrows its limit.
The cache holds code that is loaded, and users' tensors, so only its owner may read or write it.
"""

import atexit
import contextlib
import errno
import functools
import hashlib
import math
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from tracefuse.tracer.errors import TracefuseWarning

# For each cache folder that could not be written, the private folder that takes its new entries.
_stand_ins: dict[Path, Path] = {}

DEFAULT_LIMIT = 2**30
_IN_USE = 60.0  # seconds after its last use during which some process may be about to load an object
_OBJECT, _PARTIAL = re.compile(r"[0-9a-f]{32}\.\w+"), re.compile(r"\.[0-9a-f]{32}\.partial")


def folder() -> Path:
    """Where compiled kernels and repro scripts go. It may not exist yet."""
    if not (chosen := os.environ.get("TRACEFUSE_CACHE_DIR")):
        import platformdirs  # a bare checkout with the variable set works without it

        chosen = platformdirs.user_cache_dir("tracefuse")
    return Path(chosen).expanduser().absolute()


def limit() -> int:
    """The most bytes to keep: `TRACEFUSE_CACHE_LIMIT`, such as "500M" or "4GiB"."""
    if not (text := os.environ.get("TRACEFUSE_CACHE_LIMIT", "").strip()):
        return DEFAULT_LIMIT
    if not (found := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.upper())):
        message = f"TRACEFUSE_CACHE_LIMIT must be a size such as 500M or 4G, not {text!r}; the limit stays 1G"
        warnings.warn(message, TracefuseWarning, stacklevel=1)
        return DEFAULT_LIMIT
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def key(*parts: str) -> str:
    """A hash of `parts` and of where each one ends."""
    return _checksum("".join(f"{len(part)}:{part}" for part in parts).encode())


def lookup(name: str) -> Path | None:
    """The file stored as `name`, or `None` if it is missing or damaged."""
    root = folder()
    found = _read(root, name)
    if found is None and root in _stand_ins:
        return _read(_stand_ins[root], name)
    return found


def store(name: str, data: bytes) -> Path:
    """Keep `data` as `name`, and return a file that holds exactly `data` and has the suffix of `name`."""
    root = folder()
    try:
        path = _write(root, name, data)
    except OSError as error:
        if root not in _stand_ins:
            _stand_ins[root] = _private_folder()
            warnings.warn(
                f"cannot write to the kernel cache {root} ({error.strerror}), so later runs will compile "
                "again. Set TRACEFUSE_CACHE_DIR to a folder that only you can write to.",
                TracefuseWarning,
                stacklevel=2,
            )
        return _write(_stand_ins[root], name, data)
    # Measuring reads the whole folder. Drawing lots does it once for each hundredth of the limit that is
    # written, however many processes share the writing.
    if int(key(name, path.name), 16) / 16**32 * limit() <= 100 * (len(data) + len(path.name)):
        _trim(root, spare=_IN_USE)
    return path


def usage() -> tuple[int, int]:
    """The number of entries, and the bytes that they take."""
    root = folder()
    return len(_names(root)), _size(root)


def clear() -> None:
    """Remove every entry. Whatever else lies in the folder stays."""
    _evict(folder(), math.inf, spare=-math.inf)


def _files(place: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with contextlib.suppress(OSError), os.scandir(place) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another process has removed it
                if entry.is_file(follow_symlinks=False):
                    yield Path(entry.path), entry.stat()


def _objects(root: Path) -> list[tuple[Path, os.stat_result]]:
    """The object files, and the partial files that killed processes left."""
    found = [item for item in _files(root / "objects") if _OBJECT.fullmatch(item[0].name)]
    places = (root / "objects", root / "names")
    return found + [item for place in places for item in _files(place) if _PARTIAL.fullmatch(item[0].name)]


def _names(root: Path) -> dict[Path, str]:
    """The object that each entry names."""
    found = {}
    for path, status in _files(root / "names"):
        with contextlib.suppress(OSError, ValueError):
            text = path.read_text("ascii") if status.st_size == 32 + len(path.suffix) else ""
            if _OBJECT.fullmatch(text):
                found[path] = text
    return found


def _size(root: Path) -> int:
    names = [item for item in _files(root / "names") if item[1].st_size == 32 + len(item[0].suffix)]
    return sum(status.st_size for _, status in (*_objects(root), *names))


def _trim(root: Path, spare: float) -> None:
    """Evict entries once the cache is nine tenths full, which leaves room until it is next measured."""
    most, size = limit(), _size(root)
    if size > 0.9 * most and size - _evict(root, size - 0.75 * most, spare) > 0.9 * most and spare > 0:
        _trim_at_exit(root)


@functools.cache
def _trim_at_exit(root: Path) -> None:
    atexit.register(_trim, root, spare=-math.inf)


def _evict(root: Path, wanted: float, spare: float) -> int:
    """Free `wanted` bytes, of the entries unused for longest, but none used in the last `spare` seconds."""
    names, freed, now = _names(root), 0, time.time()
    named = set(names.values())
    for path, status in sorted(_objects(root), key=lambda item: item[1].st_mtime):
        if freed >= wanted or now - status.st_mtime < spare:
            break
        if path.name in named or _PARTIAL.fullmatch(path.name) or _is_intact(path):  # else it is not ours
            freed += _remove(path)
    orphans = (path for path, name in names.items() if not (root / "objects" / name).exists())
    return freed + sum(map(_remove, orphans))


def _remove(path: Path) -> int:
    try:
        size = path.stat().st_size
        path.unlink()
    except OSError:
        return 0
    return size


def _renew(path: Path) -> Path:
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return path


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_intact(path: Path) -> bool:
    try:
        return _checksum(path.read_bytes()) == path.stem
    except OSError:
        return False


def is_exposed(root: Path) -> bool:
    """Whether another user could put entries into the cache at `root`."""
    return any(
        _others_can_write(place) for place in (root, root / "names", root / "objects") if place.exists()
    )


def _others_can_write(path: Path) -> bool:
    status = path.stat()
    return status.st_uid not in (os.getuid(), 0) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _read(root: Path, name: str) -> Path | None:
    try:
        if is_exposed(root) or _others_can_write(root / "names" / name):
            return None
        path = root / "objects" / (root / "names" / name).read_text("ascii")
        return _renew(path) if _is_sound(path) else None
    except (OSError, ValueError):
        return None


def _is_sound(path: Path) -> bool:
    return _is_intact(path) and not _others_can_write(path)


def _write(root: Path, name: str, data: bytes) -> Path:
    root.mkdir(0o700, parents=True, exist_ok=True)
    if is_exposed(root):
        raise PermissionError(errno.EACCES, "other users can write to it, so nothing is loaded from it")
    for place in (root / "names", root / "objects"):
        place.mkdir(0o700, exist_ok=True)
        place.chmod(0o700)  # it may have been made more open
    path = root / "objects" / (_checksum(data) + Path(name).suffix)
    if not _is_sound(path):
        _replace(path, data)
    _replace(root / "names" / name, path.name.encode())
    return _renew(path)


def _replace(path: Path, data: bytes) -> None:
    """Write `path` atomically: a reader sees the old file or the whole new one."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600)
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _private_folder() -> Path:
    path, owner = Path(tempfile.mkdtemp(prefix="tracefuse-cache-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child inherits this hook.
            shutil.rmtree(path, ignore_errors=True)

    return path
