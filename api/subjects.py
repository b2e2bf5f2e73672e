"""What `explain`, `check`, `save_repro` and `export` are given: a function or module, compiled or not."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from tracefuse.executors import Options, resolve
from tracefuse.executors.fusion.executor import is_region
from tracefuse.tracer.errors import TracefuseError
from tracefuse.tracer.trace import Op, Trace, flatten

from .compile import function_of, last_entries
from .integrations import dynamo
from .pipeline import compile_program, compile_recording
from .runtime.entry import Entry
from .settings import Settings

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def original_of(fn: Any) -> tuple[Callable[..., Any], Settings]:
    """What was compiled, and with which settings; or `fn` itself and the defaults."""
    if not callable(fn) or isinstance(fn, type):
        given = f"the class {fn.__name__}" if isinstance(fn, type) else type(fn).__name__
        raise TypeError(f"expected a function or an nn.Module, not {given}")
    if (function := function_of(fn)) is None:
        return dynamo.unwrapped(fn), dynamo.settings_of(fn) or Settings(resolve(None))
    original = function.__wrapped__
    return original.__get__(fn.__self__) if inspect.ismethod(fn) else original, function.settings


def as_last_run(fn: Any) -> tuple[Callable[..., Any], Settings]:
    """`original_of`, with generic sizes if the last call had them, so that a fault there shows again."""
    function, (original, settings) = function_of(fn), original_of(fn)
    was_called = function is not None and function._last is not None
    is_generic = was_called and any(entry.scalars for entry in last_entries(function))
    return original, replace(settings, dynamic=True) if is_generic else settings


def without_graphs(ops: Iterable[Op]) -> Iterator[Op]:
    """The ops of a final trace, with each CUDA graph opened into the launches that it replays."""
    return flatten(ops, keep=lambda op: not any(map(is_region, op.children)))


def strict_options(load: bool = True) -> Options:
    """For a compilation that has no call to fall back for."""

    def fail(error: Exception, trace: Trace) -> None:
        raise error

    return Options(fail, load=load)


def compiled_again(entry: Entry, settings: Settings, load: bool = True) -> Entry:
    """The same recording under other executors."""
    if settings.inexact and entry.capture.trace.stage != "record":  # they would be applied a second time
        raise TracefuseError("a training step with transforms cannot be compiled again for other executors")
    return compile_recording(entry.capture, settings, strict_options(load))


def as_standalone(entry: Entry) -> Entry:
    """The same recording, with one backward for all cotangents, and no write that a failure must undo."""
    old, strides = entry.program, [y.type.strides for y in entry.capture.trace.outputs]
    if not (old.trains or old.is_journaled):
        return entry
    program = compile_program(entry.recorded[-1], old.signature, old.compiler, strides, standalone=True)
    return replace(entry, program=program)


def passes_arguments_on(tool: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Python's complaint about the function's arguments gets a note, as the slip may be in the tool's own."""

    @functools.wraps(tool)
    def noting(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        __tracebackhide__ = True
        try:
            return tool(*args, **kwargs)
        except TypeError as error:
            if re.search(r"missing \d+ required|unexpected keyword|positional arguments? but", str(error)):
                parameters = inspect.signature(tool).parameters.values()
                own = ", ".join(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
                error.add_note(
                    f"Give {tool.__name__} the arguments too: it passes all but its own options ({own}) "
                    "on to the function."
                )
            raise

    return noting
