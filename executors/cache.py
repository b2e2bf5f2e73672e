"""The on-disk cache of compiled code.

An entry is a small file in `names/` that names a file in `objects/`, which is named by its own checksum.
So damage to either is seen, the stored bytes stay as they were given, and equal contents are kept once.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
import uuid
import warnings
from pathlib import Path

from tracefuse.tracer.errors import TracefuseWarning

# For each cache folder that could not be written, the private folder that takes its new entries.
_stand_ins: dict[Path, Path] = {}


def folder() -> Path:
    """Where compiled kernels and repro scripts go. It may not exist yet."""
    if not (chosen := os.environ.get("TRACEFUSE_CACHE_DIR")):
        import platformdirs  # a bare checkout with the variable set works without it

        chosen = platformdirs.user_cache_dir("tracefuse")
    return Path(chosen).expanduser().absolute()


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
        return _write(root, name, data)
    except OSError as error:
        if root not in _stand_ins:
            _stand_ins[root] = _private_folder()
            warnings.warn(
                f"cannot write to the kernel cache {root} ({error.strerror}), so later runs will compile "
                "again. Set TRACEFUSE_CACHE_DIR to a writable folder.",
                TracefuseWarning,
                stacklevel=2,
            )
        return _write(_stand_ins[root], name, data)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_intact(path: Path) -> bool:
    try:
        return _checksum(path.read_bytes()) == path.stem
    except OSError:
        return False


def _read(root: Path, name: str) -> Path | None:
    try:
        path = root / "objects" / (root / "names" / name).read_text("ascii")
        return path if _is_intact(path) else None
    except (OSError, ValueError):
        return None


def _write(root: Path, name: str, data: bytes) -> Path:
    path = root / "objects" / (_checksum(data) + Path(name).suffix)
    if not _is_intact(path):
        _replace(path, data)
    _replace(root / "names" / name, path.name.encode())
    return path


def _replace(path: Path, data: bytes) -> None:
    """Write `path` atomically: a reader sees the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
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
