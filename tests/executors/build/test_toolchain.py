import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tracefuse.executors.build import cache, toolchain
from tracefuse.tracer.errors import CompileError

pytestmark = pytest.mark.skipif(toolchain.compiler() is None, reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_loaded", {})


@pytest.fixture
def commands(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda args, **kw: started.append(args) or popen(args, **kw))
    return started


def unit(number, body=None):
    return f'extern "C" int f{number}() {{ return {body or number}; }}'


def results(numbers):
    libraries = toolchain.load_libraries([unit(number) for number in numbers], [])
    return [getattr(library, f"f{number}")() for library, number in zip(libraries, numbers)]


def test_units_are_batched_but_cached_one_by_one(commands, monkeypatch):
    monkeypatch.setattr(toolchain, "_cores", lambda: 2)
    assert results([1, 2, 1, 3, 4, 5]) == [1, 2, 1, 3, 4, 5]
    assert len(commands) == 2
    toolchain._loaded.clear()
    assert results([5, 2]) == [5, 2]
    assert results([]) == []
    assert len(commands) == 2
    assert results([2, 6]) == [2, 6]
    assert len(commands) == 3


def test_key_covers_prelude_flags_and_processor(commands, monkeypatch):
    def value(prelude, flag):
        return toolchain.load_libraries([unit(0, "A + B")], [flag], prelude=prelude)[0].f0()

    assert value("#define A 1", "-DB=10") == 11
    assert value("#define A 2", "-DB=10") == 12
    assert value("#define A 2", "-DB=20") == 22
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    assert value("#define A 2", "-DB=20") == 22
    assert len(commands) == 4


def test_link_flags_replace_flags_when_linking(commands):
    assert toolchain.load_libraries([unit(0, "A")], ["-DA=7"], link_flags=["-lm"])[0].f0() == 7
    assert [("-DA=7" in command, "-lm" in command) for command in commands] == [(True, False), (False, True)]


def test_a_header_goes_only_into_files_that_mention_it():
    headers = [("seven", "constexpr int seven = 7;"), ("eight", "#error not wanted")]
    with toolchain.loading([unit(0, "seven")], [], headers=headers) as libraries:
        assert libraries()[0].f0() == 7
    with toolchain.loading([unit(0, "seven")], [], headers=[("seven", "int seven = 1;")]) as libraries:
        assert libraries()[0].f0() == 1


def test_a_build_that_a_block_started_is_not_started_again(commands):
    with toolchain.loading([unit(1)], []):
        assert len(commands) == 1
        assert results([1, 2]) == [1, 2]
    assert len(commands) == 2


def test_a_build_that_nobody_waits_for_ends_with_its_block(monkeypatch):
    children, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **kw: children.append(popen(*a, **kw)) or children[-1]
    )
    with toolchain.loading([unit(1)], []):
        pass
    assert children[0].returncode is not None and not cache.folder().exists()
    assert results([1]) == [1]


def test_truncated_library_is_built_again(commands):
    results([1])
    toolchain._loaded.clear()
    (path,) = (cache.folder() / "objects").iterdir()
    start = path.read_bytes()[:5000]
    path.unlink()  # It is still mapped.
    path.write_bytes(start)
    assert results([1]) == [1]
    assert len(commands) == 2


def test_a_loaded_library_gets_a_file_again_after_the_cache_is_cleared():
    toolchain.load_libraries([unit(7)], [])
    cache.clear()
    assert Path(toolchain.load_libraries([unit(7)], [])[0]._name).exists()


def test_failure_carries_the_compilers_message():
    with pytest.raises(CompileError, match="no_such_name"):
        toolchain.load_libraries([unit(0, "no_such_name")], [])
    assert not cache.folder().exists()


def test_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert toolchain.compiler() is None
    with pytest.raises(CompileError, match="no-such-compiler"):
        results([1])


def test_compiler_may_carry_arguments(monkeypatch):
    monkeypatch.setenv("CXX", f"{toolchain.compiler()} -DA=3")
    assert toolchain.load_libraries([unit(0, "A")], [])[0].f0() == 3


def test_threads():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(results, [[1], [1], [2]])) == [[1], [1], [2]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_shares_the_cache(commands):
    if (child := os.fork()) == 0:
        try:
            results([1])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert results([1]) == [1]
    assert not commands


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")
def test_interrupt_stops_the_compilers_children(tmp_path, monkeypatch):
    script, record = tmp_path / "slow++", tmp_path / "pid"
    script.write_text(f"#!/bin/sh\nsleep 60 &\necho $! > pid\nmv pid '{record}'\nwait\n")
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))

    def soon(condition):
        return any(condition() or time.sleep(0.02) for _ in range(1000))

    def interrupt():
        if soon(record.exists):
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def has_ended():
        try:
            return Path("/proc", record.read_text().strip(), "stat").read_text().split()[2] == "Z"
        except OSError:
            return True

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            results([1])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert soon(has_ended)
    assert not cache.folder().exists()
