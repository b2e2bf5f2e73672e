"""Errors and warnings, and the user's line that they name."""

import linecache
import os
import sys
import sysconfig
import traceback
import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import FrameType

import torch


@dataclass(frozen=True, slots=True)
class SourceLine:
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{_cell(self.file) or os.path.basename(self.file)}:{self.number}"


def _cell(file: str) -> str | None:
    """What IPython calls the notebook cell that `file` stands for, such as "In[3]"."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and shell.compile.format_code_name(file)
    return label[1] if label else None


_STDLIB = sysconfig.get_path("stdlib") + os.sep


def is_stdlib_file(file: str) -> bool:
    return file.startswith(("<frozen", _STDLIB)) and "-packages" not in file


@cache
def is_user_file(file: str) -> bool:
    """Whether `file` lies outside tracefuse, torch and the standard library."""
    if file.startswith("<tracefuse") or is_stdlib_file(file):
        return False
    here = os.path.dirname(os.path.dirname(__file__))
    ours = [os.path.join(here, folder) for folder in ("tracer", "transforms", "executors")]
    folders = [*ours, *sys.modules["tracefuse"].__path__, *torch.__path__]
    return not file.startswith(tuple(folder + os.sep for folder in folders))


# The global in which generated code maps its line numbers to the user's lines.
ORIGINAL_LINES = "__tracefuse_lines__"
# While queued calls are made, the line that asked for the current one.
replayed_line: ContextVar[SourceLine | None] = ContextVar("replayed_line", default=None)


def user_line(frame: FrameType | None = None) -> SourceLine | None:
    """The innermost line of the user's code on the stack."""
    line = replayed_line.get()
    if frame is None and line is not None:
        return line
    frame = frame or sys._getframe(1)
    while frame is not None:
        if ORIGINAL_LINES in frame.f_globals:
            if line := frame.f_globals[ORIGINAL_LINES].get(frame.f_lineno):
                return line
        elif is_user_file(frame.f_code.co_filename):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def line_of(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's code that `error` passed through."""
    lines = [
        SourceLine(frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
    ]
    return next((line for line in reversed(lines) if is_user_file(line.file)), None)


def located(message: str, at: SourceLine | None) -> str:
    return message if at is None else f"{message}\n  {_cell(at.file) or at.file}:{at.number}: {at.text}"


class TracefuseWarning(UserWarning):
    """The program runs with eager's result, but more slowly than it could."""


class TracefuseError(RuntimeError):
    """Base of the errors that tracefuse raises itself."""


class CompileError(TracefuseError):
    """A stage of tracefuse, or a compiler that it calls, failed."""


class GraphBreakError(TracefuseError):
    """`fullgraph=True` was asked for, and the program is not one graph."""


class KernelFault(TracefuseError):
    """A kernel met an index out of range or an integer division by zero."""


class FailedAssertion(TracefuseError):
    """A condition on tensors under which the program raises was met by its trace."""


class Unsupported(BaseException):
    """The recorder cannot follow the program here.

    Not an `Exception`, so that a `try` in the user's code cannot swallow it.
    """

    def __init__(self, reason: str, at: SourceLine | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.at = at or user_line()

    def __str__(self) -> str:
        return located(self.reason, self.at)


class UnsupportedContext(Unsupported):
    """The obstacle is how the function is called, so splitting the program would not get around it."""


class ReadsValue(Unsupported):
    """The obstacle is that the program reads one number out of a tensor."""


class Disabled(Unsupported):
    """The obstacle is a function under `torch.compiler.disable`."""


class FirstUse(Unsupported):
    """The obstacle is gone once the call has run for real, as when it fills a cache."""


class ExtensionError(CompileError):
    """A transform or an executor that `jit` was given failed, or cannot be applied. The message names it."""


class NonFiniteError(TracefuseError, FloatingPointError):
    """`find_nans` met a NaN or an infinity."""


def deliberate(error: Exception) -> Exception:
    """Mark an error of a running trace as meant for the caller, so that eager does not try the call again."""
    vars(error)["_tracefuse_deliberate"] = True
    return error


def is_deliberate(error: Exception) -> bool:
    return "_tracefuse_deliberate" in vars(error)


def warn(message: str) -> None:
    """A `TracefuseWarning` that points at the user's line."""
    at = user_line()
    warnings.warn_explicit(
        f"tracefuse: {message}", TracefuseWarning, at.file if at else "", at.number if at else 0
    )
