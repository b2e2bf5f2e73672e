"""From C++ text to loaded libraries, through the host compiler and the kernel cache.

Nothing here takes a lock, so a fork cannot inherit one. Threads that race at worst compile a unit twice.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

from tracefuse.tracer.errors import CompileError

from . import cache

# Libraries by cache entry. Those that share a file share one mapping, since dlopen counts references.
_loaded: dict[str, ctypes.CDLL] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.started: dict[str, Callable[[], None]] = {}  # by cache entry, what finishes its build


_thread = _Thread()


def compiler() -> str | None:
    """The C++ compiler, as a shell command: `$CXX` if that is set, else the first one on `PATH`."""
    return _find_compiler(os.environ.get("CXX", "").strip(), os.environ.get("PATH"))


def is_clang() -> bool:
    """Whether `compiler()` is Clang, going by its name. On macOS `g++` is Clang too."""
    names = [path.name for path in _programs(compiler() or "")]
    return any("clang" in name or (platform.system() == "Darwin" and name.endswith("++")) for name in names)


def load_libraries(
    units: Sequence[str],
    flags: Sequence[str],
    *,
    prelude: str = "",
    link_flags: Sequence[str] | None = None,
) -> list[ctypes.CDLL]:
    """For each unit, a loaded library that holds its `extern "C"` functions.

    Units are cached one by one, but the missing ones are compiled several to a file, behind `prelude`:
    different units must not define the same name. With `link_flags`, the linker gets those and not `flags`.
    """
    with loading(units, flags, prelude=prelude, link_flags=link_flags) as libraries:
        return libraries()


@contextlib.contextmanager
def loading(
    units: Sequence[str],
    flags: Sequence[str],
    *,
    prelude: str = "",
    headers: Sequence[tuple[str, str]] = (),
    link_flags: Sequence[str] | None = None,
) -> Iterator[Callable[[], list[ctypes.CDLL]]]:
    """`load_libraries` beside the block's own work. Gives a function that waits for the libraries.

    What an enclosing block has started is not started again. Compilers that outlast the block are stopped.
    `headers` are pairs of a name and a text, which follows the prelude in the files that mention the name.
    """
    command = compiler()
    if command is None:
        wanted = os.environ.get("CXX") or "g++, c++ or clang++"
        raise CompileError(f"no C++ compiler: cannot find {wanted}. Install one, or point CXX at it.")
    texts = (prelude, *itertools.chain(*headers), *flags, repr(link_flags and [*link_flags]))
    setting = cache.key(_identity(command), _processor(), *texts)
    names, outer = [cache.key(setting, unit) + ".so" for unit in units], _thread.started
    missing = {name: unit for name, unit in zip(names, units) if name not in outer and not _load_cached(name)}
    batches = _share_out(missing, _cores())
    sources = [_source(prelude, headers, "\n".join(batch.values())) for batch in batches]

    with _building(shlex.split(command), sources, flags, link_flags) as binaries:

        @functools.cache
        def finish() -> None:
            for batch, binary in zip(batches, binaries()):
                for name in batch:
                    path = cache.store(name, binary)
                    try:
                        _loaded[name] = ctypes.CDLL(str(path))
                    except OSError as error:
                        message = f"cannot load the library that {command} built: {error}"
                        raise CompileError(message) from error

        def libraries() -> list[ctypes.CDLL]:
            for name in names:
                if name in started:
                    started[name]()
            return [_loaded[name] for name in names]

        started = _thread.started = outer | dict.fromkeys(missing, finish)
        try:
            yield libraries
        finally:
            _thread.started = outer


def _source(prelude: str, headers: Sequence[tuple[str, str]], text: str) -> str:
    return "\n".join([prelude, *(header for name, header in headers if name in text), text])


def _load_cached(name: str) -> bool:
    """A library counts only while its file exists, since the caller may link others against it."""
    if name in _loaded and os.path.exists(_loaded[name]._name):
        return True
    if path := cache.lookup(name):
        with contextlib.suppress(OSError):  # Built against other system libraries: build it again.
            _loaded[name] = ctypes.CDLL(str(path))
            return True
    return False


@functools.cache
def _find_compiler(chosen: str, search_path: str | None) -> str | None:
    for program, *arguments in [shlex.split(chosen)] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if found := shutil.which(program, path=search_path):
            return shlex.join([os.path.abspath(found), *arguments])
    return None


def _programs(command: str) -> list[Path]:
    """The files behind a command. A launcher, as in `ccache g++`, makes it two."""
    return [Path(found).resolve() for found in map(shutil.which, shlex.split(command)) if found]


@functools.cache
def _identity(command: str) -> str:
    """Text that changes when the compiler does."""
    return repr(
        [command, *((path, path.stat().st_size, path.stat().st_mtime) for path in _programs(command))]
    )


@functools.cache
def _processor() -> str:
    """Text that differs between machines on which `-march=native` does."""
    try:
        with open("/proc/cpuinfo") as lines:
            first = itertools.takewhile(str.strip, lines)
            facts = [line for line in first if line.startswith(("flags", "Features", "model", "CPU ", "isa"))]
    except OSError:
        facts = []
    return platform.machine() + ("".join(facts) or platform.node())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _share_out(units: dict[str, str], jobs: int) -> list[dict[str, str]]:
    """Split `units` into at most `jobs` batches with about equally much text."""
    batches: list[dict[str, str]] = [{} for _ in range(min(jobs, len(units)))]
    for name, unit in sorted(units.items(), key=lambda item: -len(item[1])):
        min(batches, key=lambda batch: sum(map(len, batch.values())))[name] = unit
    return [batch for batch in batches if batch]


@contextlib.contextmanager
def _building(
    command: list[str], sources: list[str], flags: Sequence[str], link_flags: Sequence[str] | None
) -> Iterator[Callable[[], list[bytes]]]:
    """Start to compile all `sources` at once, each to a shared library. Gives a function that ends that."""
    if not sources:
        yield list
        return
    with contextlib.ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="tracefuse-build-", ignore_cleanup_errors=True)
        scratch, stems = stack.enter_context(folder), [f"kernels{index}" for index in range(len(sources))]
        for stem, source in zip(stems, sources):
            Path(scratch, f"{stem}.cpp").write_text(source, "utf-8")
        first, *later = zip(*(build_steps(stem, flags, link_flags) for stem in stems))
        running = [_start([*command, *arguments], scratch, stack) for arguments in first]

        def binaries() -> list[bytes]:
            _wait(running)
            for step in later:
                _wait([_start([*command, *arguments], scratch, stack) for arguments in step])
            try:
                return [Path(scratch, f"{stem}.so").read_bytes() for stem in stems]
            except OSError as error:
                raise CompileError(f"{shlex.join(command)} reported success but wrote no library") from error

        yield binaries


def build_steps(stem: str, flags: Sequence[str], link_flags: Sequence[str] | None) -> list[list[str]]:
    """The compiler's arguments for each step from `stem.cpp` to `stem.so`."""
    compiling, linking = [f"{stem}.cpp", "-fPIC", *flags], ["-shared", "-o", f"{stem}.so"]
    if link_flags is None:
        return [[*compiling, *linking]]
    return [[*compiling, "-c", "-o", f"{stem}.o"], [f"{stem}.o", *link_flags, *linking]]


def _start(command: list[str], scratch: str, stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
    """However `stack` ends, neither the process nor its children are left running."""
    try:
        child = subprocess.Popen(
            command,
            cwd=scratch,
            env={**os.environ, "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error}") from error
    stack.enter_context(child)
    stack.callback(_kill_group, child)
    return child


def _wait(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        output = child.communicate()[0].decode(errors="replace")
        if child.returncode:
            command = shlex.join(cast(list[str], child.args))
            raise CompileError(f"{command} failed with status {child.returncode}:\n{output}")


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
