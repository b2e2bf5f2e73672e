"""`jit`, and the functions that show what it did."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from tracefuse.executors import Executor, resolve
from tracefuse.tracer.state import Prologue
from tracefuse.tracer.trace import Trace
from tracefuse.transforms.interface import Transform, blaming, having, name_of

from .function import JitFunction
from .inspect.listings import Stages
from .integrations import dynamo
from .module import JitForward, JitMethod, JitModule
from .pipeline import backward_stages
from .runtime.entry import Entry
from .runtime.fallback import Split
from .settings import Settings


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    executors: Iterable[str | Executor] | None = None,
    transforms: Sequence[Callable[[Trace], Trace]] = (),
    dynamic: bool | None = None,
    fullgraph: bool = False,
    on_error: str = "fallback",
    save_inputs: bool = True,
) -> Any:
    """Compile a function, method or module. It gives eager's results, and `.backward()` works as before.

    executors: names or objects in priority order; by default "cuda", "cpu", "torch".
    transforms: functions from trace to trace, applied before differentiation, or `Transform`s.
    dynamic: True compiles for any sizes at once, False never, None once a size has changed.
    fullgraph: raise if the program cannot be recorded as one trace.
    on_error: when tracefuse itself fails, "fallback" warns and lets torch run that part; "raise" raises.
    save_inputs: let backward keep a large input that eager would not keep, where that saves memory.
    """
    if on_error not in ("fallback", "raise"):
        raise ValueError(f'on_error must be "fallback" or "raise", not {on_error!r}')
    if dynamic not in (None, True, False):
        raise ValueError(f"dynamic must be None, True or False, not {dynamic!r}")
    transforms = (transforms,) if callable(transforms) else tuple(transforms)
    for transform in transforms:
        if isinstance(transform, type):
            raise TypeError(f"transforms holds the class {transform.__name__}; write {transform.__name__}()")
        if not callable(transform):
            raise TypeError(
                f"a transform is a function from trace to trace, or a Transform, not {transform!r}"
            )
    settings = Settings(resolve(executors), transforms, dynamic, fullgraph, on_error, save_inputs)
    return functools.partial(_wrap, settings=settings) if fn is None else _wrap(fn, settings)


def _wrap(fn: Any, settings: Settings) -> Any:
    if not callable(fn):
        raise TypeError(f"jit takes a function or an nn.Module, not {type(fn).__name__}")
    rebuilding = having("module", settings.transforms)
    if isinstance(fn, JitFunction | JitModule):
        earlier = [t for t in _function(fn).settings.transforms if t not in settings.transforms]
        fn, settings = (
            fn.__wrapped__,
            dataclasses.replace(settings, transforms=(*earlier, *settings.transforms)),
        )
    if any(isinstance(transform, Transform) and transform.fullgraph for transform in settings.transforms):
        settings = dataclasses.replace(settings, fullgraph=True)
    for transform in rebuilding:
        if not isinstance(fn, nn.Module):
            raise TypeError(
                f"the transform {name_of(transform)!r} changes a module, and jit was given a function; "
                f"use `model = {name_of(transform)}(...).module(model)` on the module that it calls"
            )
        with blaming(transform):
            if not isinstance(fn := transform.module(fn), nn.Module):
                raise TypeError(f"`module` returned {type(fn).__name__}, not a module")
    return JitModule(fn, settings) if isinstance(fn, nn.Module) else JitFunction(fn, settings)


def function_of(compiled: Any) -> JitFunction | None:
    """What a call of `compiled` runs."""
    found = compiled.__func__ if isinstance(compiled, types.MethodType) else compiled
    found = found._tracefuse if isinstance(found, JitModule | JitForward | JitMethod) else found
    return found if isinstance(found, JitFunction) else None


def last_called(compiled: Any) -> JitFunction | None:
    """The same; but for a module, that of whichever of its methods has last computed something."""
    return (isinstance(compiled, JitModule) and compiled._last_method) or function_of(compiled)


def _function(compiled: Any) -> JitFunction:
    function = last_called(compiled)
    if function is None:
        raise TypeError(f"expected what tracefuse.jit returned, not {type(compiled).__name__}")
    return function


def last_entries(compiled: Any) -> list[Entry]:
    """The recordings that the last call ran."""
    if (call := dynamo.last_call(compiled)) is not None:
        return list(dict.fromkeys(call.pieces().entries))
    function = _function(compiled)
    if function._last is None:
        raise ValueError("this compiled function has not been called yet")
    if isinstance(function._last, Split):
        return list(dict.fromkeys(function._last.entries))
    return [function._last] if isinstance(function._last, Entry) else []


def last_traces(compiled: Any) -> list[Trace]:
    """The last call's forward, one trace for each stage. The last of them is what ran."""
    return Stages(trace for entry in last_entries(compiled) for trace in entry.stages)


def last_backward_traces(compiled: Any) -> list[Trace]:
    """The same for its backward; empty if no output requires a gradient."""
    programs = (entry.program for entry in last_entries(compiled) if entry.program.trains)
    return Stages(t for program in programs for stages in backward_stages(program) for t in stages)


def last_prologue_traces(compiled: Any) -> list[Prologue]:
    """The guards that let the last call use its recording. Each prints as Python."""
    return [entry.capture.prologue for entry in last_entries(compiled)]


def cache_hits(compiled: Any) -> int:
    return _function(compiled)._hits


def cache_misses(compiled: Any) -> int:
    return _function(compiled)._misses
