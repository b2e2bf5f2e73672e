import errno
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tracefuse.executors.build import cache
from tracefuse.tracer.errors import TracefuseWarning


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(root):
    return [path for path in root.rglob("*") if path.is_file()]


def test_folder_follows_the_environment(root, monkeypatch):
    assert cache.folder() == root
    monkeypatch.delenv("TRACEFUSE_CACHE_DIR")
    assert "tracefuse" in cache.folder().parts


def test_key_sees_where_parts_end():
    assert cache.key("ab", "c") == cache.key("ab", "c")
    assert len({cache.key("ab", "c"), cache.key("a", "bc"), cache.key("abc"), cache.key("abc", "")}) == 4


def test_stored_file_holds_exactly_the_data():
    assert cache.lookup("a.cubin") is None
    path = cache.store("a.cubin", b"\0data")
    assert (path.read_bytes(), path.suffix) == (b"\0data", ".cubin")
    assert cache.lookup("a.cubin") == cache.store("b.cubin", b"\0data") == path


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[::-1], lambda b: bytes(len(b)), lambda b: b"\xff" + b],
)
def test_damaged_entry_is_missing_until_stored_again(root, which, damage):
    cache.store("a.so", b"some code")
    victim = sorted(files(root))[which]
    victim.write_bytes(damage(victim.read_bytes()))
    assert cache.lookup("a.so") is None
    cache.store("a.so", b"some code")
    assert cache.lookup("a.so").read_bytes() == b"some code"


def test_racing_writers_never_show_a_partial_entry(root):
    contents = [bytes([byte]) * 100_000 for byte in range(8)]

    def write_and_read(data):
        cache.store("a.so", data)
        return cache.lookup("a.so").read_bytes()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, contents * 8)) <= set(contents)
    assert len(files(root)) == 9


def test_unwritable_folder_warns_once(root):
    root.write_text("a file where the folder should be")
    with pytest.warns(TracefuseWarning, match="TRACEFUSE_CACHE_DIR"):
        path = cache.store("a.so", b"a")
    with warnings.catch_warnings(action="error"):
        cache.store("b.so", b"b")
    assert cache.lookup("a.so") == path
    assert cache.lookup("b.so").read_bytes() == b"b"


def test_full_disk_leaves_nothing_behind_and_old_entries_readable(root, monkeypatch):
    old, before, write = cache.store("old.so", b"old"), files(root), Path.write_bytes

    def write_until_full(path, data):
        if path.is_relative_to(root):
            write(path, data[:1])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.warns(TracefuseWarning, match="No space"):
        assert cache.store("new.so", b"new").read_bytes() == b"new"
    assert files(root) == before
    assert cache.lookup("old.so") == old


def aged(path, seconds):
    os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_the_limit_evicts_what_was_unused_for_longest(root, monkeypatch):
    monkeypatch.setenv("TRACEFUSE_CACHE_LIMIT", "100K")
    for number in range(30):
        aged(cache.store(f"{number}.so", bytes([number]) * 10_000), 1000 - number)
        assert cache.lookup("0.so")
        assert sum(path.stat().st_size for path in files(root)) == cache.usage()[1] <= 100 * 1024
    assert cache.lookup("29.so") and cache.lookup("26.so") and not cache.lookup("1.so")
    assert len(files(root)) == 2 * cache.usage()[0]


def test_what_was_just_stored_stays_until_exit(root, monkeypatch):
    at_exit = []
    monkeypatch.setenv("TRACEFUSE_CACHE_LIMIT", "0")
    monkeypatch.setattr(
        cache.atexit, "register", lambda *call, **options: at_exit.append(partial(*call, **options))
    )
    assert all(path.exists() for path in [cache.store("a.cubin", b"a"), cache.store("a.json", b"b")])
    (trim,) = at_exit
    trim()
    assert files(root) == []


@pytest.mark.parametrize(("text", "size"), [("123", 123), ("1.5k", 1536), ("2 GiB", 2**31), ("5MB", 5 << 20)])
def test_limits(monkeypatch, text, size):
    monkeypatch.setenv("TRACEFUSE_CACHE_LIMIT", text)
    assert cache.limit() == size


def test_a_bad_limit_is_named_and_ignored(monkeypatch):
    monkeypatch.setenv("TRACEFUSE_CACHE_LIMIT", "-1")
    with pytest.warns(TracefuseWarning, match="TRACEFUSE_CACHE_LIMIT must be a size"):
        assert cache.limit() == cache.DEFAULT_LIMIT


def test_only_the_owner_can_read_the_cache(root):
    before = os.umask(0)
    try:
        cache.store("a.so", b"a")
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o077 for path in (root, *root.rglob("*")))


@pytest.mark.parametrize(
    ("place", "mode"), [(".", 0o777), (".", 0o1777), ("names", 0o770), ("objects", 0o707)]
)
def test_a_folder_that_others_can_write_is_not_used(root, place, mode):
    cache.store("a.so", b"a")
    (root / place).chmod(mode)
    assert cache.lookup("a.so") is None
    with pytest.warns(TracefuseWarning, match="other users can write"):
        path = cache.store("a.so", b"a")
    assert not path.is_relative_to(root) and cache.lookup("a.so") == path


def test_a_file_that_others_can_write_is_written_again():
    cache.store("a.so", b"a").chmod(0o666)
    assert cache.lookup("a.so") is None
    assert cache.store("a.so", b"a") == cache.lookup("a.so")
