"""Writes files for the user, and never over one that holds work of theirs."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from tracefuse.executors.build import cache


def place(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"expected the path to write to, before any arguments, and got a {type(path).__name__}"
        )
    return Path(path).expanduser()


def write_files(files: Mapping[Path, bytes], overwrite: bool) -> None:
    """Without `overwrite`, a file is replaced only if it was written here and has not changed since.

    Saved tensors are never replaced by others: unlike generated code, they cannot be made again.
    """
    for path, data in files.items():
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, and a file was to be written there")
        if file := next((above for above in path.parents if above.is_file()), None):
            raise FileExistsError(f"{file} is a file, and a folder was to be there. Nothing was written")
        if not overwrite and path.suffix == ".pt" and path.exists() and path.read_bytes() != data:
            raise FileExistsError(
                f"{path} holds other tensors. Nothing was written: choose another place, "
                "or pass overwrite=True"
            )
        if not overwrite and path.exists() and not _may_go(path.read_bytes(), data):
            raise FileExistsError(
                f"{path} exists, and is not as tracefuse wrote it. Nothing was written: choose another "
                "place, or pass overwrite=True"
            )
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        cache.store(_mark(data), b"written")


def _may_go(old: bytes, new: bytes) -> bool:
    return old == new or cache.lookup(_mark(old)) is not None


def _mark(data: bytes) -> str:
    return f"written_{hashlib.sha256(data).hexdigest()[:32]}"
