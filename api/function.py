"""A compiled function: its cache of recordings, and what happens when none of them applies."""

from __future__ import annotations

import functools
import logging
import threading
import time
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors import Executor, Options
from tracefuse.tracer.capture import capture, recording_lock
from tracefuse.tracer.errors import (
    CompileError,
    GraphBreakError,
    TracefuseWarning,
    Unsupported,
    line_of,
    located,
    user_line,
)
from tracefuse.tracer.symbolic import Varying
from tracefuse.tracer.trace import Trace

from .entry import Entry, Transform
from .program import Compiler
from .repro import write_repro

RECOMPILE_LIMIT = 16
_log = logging.getLogger("tracefuse")


@dataclass(frozen=True)
class Settings:
    executors: Sequence[Executor]
    transforms: Sequence[Transform] = ()
    dynamic: bool | None = None
    fullgraph: bool = False
    on_error: str = "fallback"
    save_inputs: bool = True


class _Thread(threading.local):
    recording = False


_thread = _Thread()
_missing_warned: set[Executor] = set()


@contextmanager
def recording() -> Iterator[None]:
    """Compiled functions that a recording calls become part of it."""
    was, _thread.recording = _thread.recording, True
    try:
        yield
    finally:
        _thread.recording = was


class JitFunction:
    _tracefuse_opaque = True  # inside another recording, only `__wrapped__` matters

    def __init__(self, fn: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self.settings = settings
        self.entries: list[Entry] = []
        self.refusals: dict[Hashable, Unsupported] = {}
        self.last: Entry | Unsupported | None = None
        self.last_miss: str | None = None
        self.hits = self.misses = 0
        self._varying = Varying(all_arguments=bool(settings.dynamic))
        self._warned: set[Hashable] = set()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return JitFunction, (self.__wrapped__, self.settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.recording:
            return self.__wrapped__(*args, **kwargs)
        for entry in self.entries:
            found = entry.check(args, kwargs)
            if (
                found is not None
                and (scalars := entry.scalars(*found[0]) if entry.scalars else ()) is not None
            ):
                self.hits += 1
                return self._run(entry, *found, scalars, args, kwargs)
        return self._miss(args, kwargs)

    def _run(
        self, entry: Entry, inputs: list[Any], context: Any, scalars: Any, args: Any, kwargs: Any
    ) -> Any:
        if entry.capture.mutated and entry.writes_shared_memory(inputs):
            return self._unrecorded(
                Unsupported("an input that is changed in place overlaps another"), args, kwargs
            )
        self.last = entry
        try:
            outputs = entry.compute(inputs, scalars)
        except Exception as error:
            failure = error.with_traceback(None) if isinstance(error, torch.OutOfMemoryError) else error
        else:
            return entry.finish(inputs, scalars, outputs, context)
        # Nothing has changed yet. If the fault is the program's, eager now raises its own error.
        result = self.__wrapped__(*args, **kwargs)
        if not isinstance(failure, torch.OutOfMemoryError):
            self._failed(failure, entry.recorded[0])
        return result

    # Misses

    def _miss(self, args: Any, kwargs: Any) -> Any:
        kind = _kind_of_call(self.__wrapped__, args, kwargs)
        if kind in self.refusals:
            return self._unrecorded(self.refusals[kind], args, kwargs)
        self.misses += 1
        with recording_lock:
            self._learn_what_varies(args, kwargs)
        if len(self.entries) + len(self.refusals) >= RECOMPILE_LIMIT:
            reason = f"it was compiled {RECOMPILE_LIMIT} times, and a guard keeps failing: {self.last_miss}"
            self.last = Unsupported(reason)
            self._warn(
                "limit", f"{self._name} runs eagerly from now on where no compilation fits: {self.last}"
            )
            return self.__wrapped__(*args, **kwargs)
        try:
            entry = self._compile(args, kwargs)
        except Unsupported as refusal:
            outcome: BaseException = refusal.with_traceback(None)
        except Exception as error:
            outcome = error
        else:
            found = entry.check(args, kwargs)
            scalars = found and (entry.scalars(*found[0]) if entry.scalars else ())
            self.entries = [entry, *self.entries]
            if found is not None and scalars is not None:
                return self._run(entry, *found, scalars, args, kwargs)
            return self.__wrapped__(
                *args, **kwargs
            )  # recording filled some cache, or another thread changed state
        if isinstance(outcome, Unsupported):
            self.refusals[kind] = outcome
            return self._unrecorded(outcome, args, kwargs)
        if isinstance(outcome, CompileError):
            raise outcome
        # The run on fake tensors raised. If the fault is the program's, eager now raises its own error.
        result = self.__wrapped__(*args, **kwargs)
        reason = f"{type(outcome).__name__} on fake tensors: {str(outcome).partition(chr(10))[0]}"
        self.last = self.refusals[kind] = Unsupported(reason, line_of(outcome))
        self._announce(self.last)
        return result

    def _learn_what_varies(self, args: Any, kwargs: Any) -> None:
        """Where only sizes or numbers keep a recording from applying, the next is to be generic in them."""
        sizes_may_vary = self.settings.dynamic is not False
        for age, entry in enumerate(self.entries):
            misses = entry.capture.prologue.misses(args, kwargs)
            if age == 0:
                self.last_miss = (
                    str(misses[0]) if misses else "a size is outside of what the compiled code assumes"
                )
            shapes = [(miss.path, miss.old, miss.new) for miss in misses if miss.kind == "shape"]
            if not misses and (found := entry.check(args, kwargs)) is not None:
                shapes = [
                    (i.path, i.shape, getattr(now, "shape", ()))
                    for i, now in zip(entry.capture.inputs, found[0])
                ]
            if all(miss.kind != "other" for miss in misses) and all(
                len(old) == len(new) for _, old, new in shapes
            ):
                numbers = (miss for miss in misses if miss.kind == "number")
                self._varying.numbers.update(
                    m.path for m in numbers if sizes_may_vary or isinstance(m.new, float)
                )
                for path, old, new in shapes if sizes_may_vary else ():
                    if changed := {dim for dim in range(len(old)) if old[dim] != new[dim]}:
                        self._varying.dims.setdefault(path, set()).update(changed)
                return

    def _compile(self, args: Any, kwargs: Any) -> Entry:
        """Some code cannot take symbols where it takes numbers: try with fewer, and at last with none."""
        dims, numbers, everywhere = self._varying.dims, self._varying.numbers, self._varying.all_arguments
        attempts = [self._varying] if self._varying else []
        if numbers and (dims or everywhere):
            attempts += [Varying(dims, all_arguments=everywhere), Varying(numbers=numbers)]
        for varying in attempts:
            try:
                return self._compile_for(varying, args, kwargs)
            except (Exception, Unsupported) as error:
                if isinstance(error, CompileError):
                    raise
                _log.debug("%s cannot be recorded with %s", self._name, varying, exc_info=True)
        return self._compile_for(Varying(), args, kwargs)

    def _compile_for(self, varying: Varying, args: Any, kwargs: Any) -> Entry:
        start = time.perf_counter()
        with recording():
            recorded = capture(self.__wrapped__, args, kwargs, varying)
        settings = self.settings
        compiler = Compiler(
            _usable(settings.executors, recorded.trace),
            Options(self._failed),
            recorded.symbols,
            settings.save_inputs,
        )
        compiler.seconds["record"] = time.perf_counter() - start
        try:
            return Entry(recorded, compiler, settings.transforms)
        except CompileError:
            raise
        except Exception as error:
            self._failed(error, recorded.trace)
            raise Unsupported(f"tracefuse failed ({type(error).__name__})") from None

    # Running without a trace

    def _unrecorded(self, refusal: Unsupported, args: Any, kwargs: Any) -> Any:
        self.last = refusal
        self._announce(refusal)
        return self.__wrapped__(*args, **kwargs)

    def _announce(self, refusal: Unsupported) -> None:
        if self.settings.fullgraph:
            raise GraphBreakError(f"{self._name} is not one graph: {refusal}")
        if not refusal.reason.startswith("tracefuse failed"):
            self._warn((refusal.reason, refusal.at), f"{self._name} runs eagerly: {refusal}")

    def _failed(self, error: Exception, trace: Trace) -> None:
        """Our own code failed on `trace`."""
        at = next((op.line for op in trace.ops if op.line), None) or user_line()
        summary = f"tracefuse failed on {self._name} ({type(error).__name__}: {error})"
        if self.settings.on_error == "raise":
            raise CompileError(located(summary, at)) from error
        if "failure" not in self._warned:
            script = write_repro(trace, [executor.name for executor in self.settings.executors], error)
            self._warn(
                "failure", located(f"{summary}; torch runs that part. To reproduce: python {script}", at)
            )

    def _warn(self, key: Hashable, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            _warn(message)

    @property
    def _name(self) -> str:
        return getattr(self.__wrapped__, "__qualname__", type(self.__wrapped__).__name__)


def _warn(message: str) -> None:
    at = user_line()
    warnings.warn_explicit(
        f"tracefuse: {message}", TracefuseWarning, at.file if at else "", at.number if at else 0
    )


def _usable(executors: Sequence[Executor], trace: Trace) -> list[Executor]:
    """The executors that this trace can use, with one warning for each that lacks an installation."""
    devices = {value.device for op in trace.ops for value in (*op.inputs, *op.outputs)}
    usable = []
    for executor in executors:
        if not any(map(executor.runs_on, devices)) and executor is not executors[-1]:
            continue
        if (advice := executor.missing()) is None:
            usable.append(executor)
        elif executor not in _missing_warned:
            _missing_warned.add(executor)
            _warn(f"torch runs what the {executor.name!r} executor would fuse, because {advice}")
    return usable


def _kind_of_call(fn: Any, args: Any, kwargs: Any) -> Hashable:
    """What calls share if one's refusal is likely to be the other's. A wrong guess costs only speed."""

    def kind(item: Any) -> Hashable:
        if isinstance(item, Tensor):
            return type(item), item.dtype, item.layout, item.ndim
        return (
            item if item is None or isinstance(item, bool) else (type(item), getattr(item, "training", None))
        )

    modes = (
        torch.is_grad_enabled(),
        torch._C._are_functorch_transforms_active(),
        torch._C._len_torch_dispatch_stack(),
    )
    return *map(kind, (fn, *args, *kwargs.values())), *kwargs, *modes, torch._C._len_torch_function_stack()
