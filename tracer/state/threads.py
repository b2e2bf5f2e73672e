"""Pause the other threads while a function is recorded.

A recording puts stand-ins into the program's objects, and undoes every change that it finds afterwards. With
the other threads paused, none of them meets a stand-in, and every change is the recording thread's own.

The pause ends before the trace is compiled. If the recording stands still, as in a loop that polls a flag,
the others go on until it moves, and what they write meanwhile counts as the function's own.
"""

import ctypes
import itertools
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .values import Origin, file_origin, package_of

# Seconds for which the recording thread may stand still, before the others go on. It may need one's lock.
PATIENCE = 1.0
# Threads in these only serve the terminal or the notebook.
_DISPLAY_PACKAGES = {"tqdm", "ipykernel", "jupyter_client", "tornado", "zmq"}
_DISPLAY_MODULE = "tracefuse.runtime.progress"

TraceFunction = Callable[[FrameType, str, Any], Any]


class _Pause:
    """The trace function of the other threads. It waits before their next instruction."""

    def __init__(self) -> None:
        self.over = threading.Event()
        self._recorder = threading.get_ident()
        self._blocked_at: tuple[FrameType, int] | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        if self.over.is_set() or threading.get_ident() == self._recorder:
            return None
        if not _only_displays(frame):
            self._wait()
        return self

    def _wait(self) -> None:
        position = self._position()
        while position != self._blocked_at and not self.over.wait(PATIENCE):
            before, position = position, self._position()
            if position == before:
                self._blocked_at = position

    def _position(self) -> tuple[FrameType, int] | None:
        frame = sys._current_frames().get(self._recorder)
        return None if frame is None else (frame, frame.f_lasti)


def _only_displays(frame: FrameType) -> bool:
    for caller, _ in traceback.walk_stack(frame):
        if file_origin(caller.f_code.co_filename) is not Origin.STDLIB:
            module = caller.f_globals.get("__name__")
            return module == _DISPLAY_MODULE or package_of(module) in _DISPLAY_PACKAGES
    return False


def _frames_of_other_threads() -> list[FrameType]:
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]
    return [frame for top in innermost.values() for frame, _ in traceback.walk_stack(top)]


@contextmanager
def other_threads_paused() -> Iterator[None]:
    """Other threads run no Python inside the block. Their native calls and waits go on."""
    if not _frames_of_other_threads():
        yield
        return
    pause = _Pause()
    saved: dict[FrameType, tuple[Any, bool]] = {}
    try:
        _trace_other_threads(pause)
        for frame in _frames_of_other_threads():
            saved[frame] = None if frame.f_trace is pause else frame.f_trace, frame.f_trace_opcodes
            frame.f_trace, frame.f_trace_opcodes = pause, True
        _trace_other_threads(pause)  # Python 3.12 looks at `f_trace_opcodes` only here.
        yield
    finally:
        try:
            _trace_other_threads(threading.gettrace())
            for frame, (trace, opcodes) in saved.items():
                frame.f_trace, frame.f_trace_opcodes = trace, opcodes
        finally:
            pause.over.set()


def _trace_other_threads(function: Callable[..., Any] | None) -> None:
    own = sys.gettrace()
    try:
        _trace_all_threads(function)
    finally:
        sys.settrace(own)


if sys.version_info >= (3, 12):
    _trace_all_threads = sys._settraceallthreads
else:

    class _ThreadState(ctypes.Structure):
        """The start of Python 3.11's `PyThreadState`."""

        _fields_ = (
            ("links", ctypes.c_void_p * 3),
            ("counters", ctypes.c_int * 7),
            ("cframe", ctypes.c_void_p),
            ("c_profilefunc", ctypes.c_void_p),
            ("c_tracefunc", ctypes.c_void_p),
        )

    def _api(name: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Any:
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))

    _interpreter, _own_state = _api("PyInterpreterState_Get"), _api("PyThreadState_Get")
    _first_state = _api("PyInterpreterState_ThreadHead", ctypes.c_void_p)
    _next_state = _api("PyThreadState_Next", ctypes.c_void_p)
    _set_trace = _api("_PyEval_SetTrace", *[ctypes.c_void_p] * 3, result=ctypes.c_int)

    def _trace_all_threads(function: Callable[..., Any] | None) -> None:
        """What `threading.settrace_all_threads` does from Python 3.12 on."""
        sys.settrace(function)
        trampoline = _ThreadState.from_address(_own_state()).c_tracefunc
        address = None if function is None else id(function)
        # One native call walks the list of threads, so that none can end and free its state meanwhile.
        visited: list[int] = []
        states = itertools.chain(map(_first_state, [_interpreter()]), map(_next_state, visited))
        to_visit, to_trace = itertools.tee(itertools.takewhile(bool, states))
        errors = map(_set_trace, to_trace, itertools.repeat(trampoline), itertools.repeat(address))
        visited.extend(itertools.compress(to_visit, map(operator.not_, errors)))
