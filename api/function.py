"""A compiled function: its cache of recordings, and what happens when none of them applies."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors import Options
from tracefuse.tracer.errors import (
    CompileError,
    FailedAssertion,
    Unsupported,
    UnsupportedContext,
    is_deliberate,
)
from tracefuse.tracer.lazy.mode import current
from tracefuse.tracer.record.capture import Capture, capture, recording_lock
from tracefuse.tracer.record.collectives import awaited
from tracefuse.tracer.record.symbolic import Varying
from tracefuse.tracer.state.limits import TooLarge
from tracefuse.tracer.torch_private import _StopRecomputationError, saved_tensor_hooks
from tracefuse.tracer.traits import communicates

from .pipeline import compile_recording
from .runtime import autograd, checkpoints
from .runtime.entry import Entry
from .runtime.fallback import (
    ErrorListener,
    Failure,
    Fallback,
    LimitReached,
    NothingToCompile,
    Raised,
    RecorderFault,
    kind_of_call,
    refusal_for,
)
from .runtime.graph_breaks import TOTAL_LIMIT, Parts
from .runtime.program import collector_paused
from .runtime.progress import progress
from .runtime.recompiles import AutomaticDynamic, Recompilation, note_wishes, obstacle_in
from .runtime.switches import compiling_is_barred, refusal_to_compile, switched_off
from .settings import Settings

RECOMPILE_LIMIT = 16
is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_log = logging.getLogger("tracefuse")


class _Thread(threading.local):
    recording = False
    transforms: Sequence[Any] | None = None  # those of the function that is being recorded


this_thread = _Thread()


def is_nested() -> bool:
    """Whether a recording or Dynamo is running, and follows the call itself."""
    return is_dynamo_tracing() or this_thread.recording


@contextmanager
def recording(transforms: Sequence[Any] | None = None) -> Iterator[None]:
    """Compiled functions that a recording calls become part of it. Given the recording's `transforms`, one
    that has others breaks the graph instead."""
    was = this_thread.recording, this_thread.transforms
    this_thread.recording, this_thread.transforms = True, transforms
    try:
        yield
    finally:
        this_thread.recording, this_thread.transforms = was


class JitFunction:
    # Its `__dict__` is left to the user, as a function's is.
    __slots__ = (
        *(
            "__dict__",
            "__weakref__",
            "settings",
            "entries",
            "refusals",
            "_last",
            "_hits",
            "_misses",
            "fallback",
        ),
        *("_auto_dynamic", "_modules", "_parts"),
    )
    _tracefuse_opaque = True  # inside another recording, only `__wrapped__` and the user's attributes matter
    _tracefuse_user_attributes = True
    may_compute_nothing = False  # whether a call without any compiled part is in order

    def __new__(cls, fn: Any, settings: Settings, *more: Any) -> JitFunction:
        return super().__new__(
            WithTransforms if cls is JitFunction and settings.transforms and not more else cls
        )

    def __init__(self, fn: Callable[..., Any], settings: Settings, whole: JitFunction | None = None) -> None:
        """`whole` is the function that this one is a piece of."""
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self.settings = settings
        self.entries: list[Entry] = []  # the newest first
        self.refusals: dict[Hashable, Unsupported] = {}
        self._last: Entry | Unsupported | None = None
        self._hits = self._misses = 0
        self._auto_dynamic = AutomaticDynamic(settings.dynamic)
        self._modules: dict[
            Entry, dict[int, int]
        ] = {}  # the ids of the arguments that are, and of their classes
        name = getattr(fn, "__qualname__", type(fn).__name__)
        self.fallback: Fallback = (
            replace(whole.fallback, name=name, is_piece=True) if whole else Fallback(name, settings)
        )
        self._parts: Parts | None = None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """What an LR scheduler asks of `optimizer.step`, so that a compiled one can take its place."""
        if name not in ("__func__", "_wrapped_by_lr_sched"):
            raise AttributeError(f"a compiled function has no attribute {name!r}")
        found = getattr(self.__wrapped__, name)
        return functools.wraps(found)(lambda _, *a, **k: self(*a, **k)) if name == "__func__" else found

    def __repr__(self) -> str:
        return f"<tracefuse.jit of {self.fallback.name}>"

    def parts(self) -> list[JitFunction]:
        """Its compiled pieces and submodules."""
        return self._parts.functions() if self._parts else []

    def last_recompilation(self) -> Recompilation | None:
        return self._auto_dynamic.last_recompilation([part._auto_dynamic for part in self.parts()])

    def __reduce__(self) -> Any:
        """A decorated function goes by its name, which no longer leads to the original."""
        name, home = self.fallback.name, sys.modules.get(getattr(self.__wrapped__, "__module__", ""))
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home) is self:
            return name
        return JitFunction, (self.__wrapped__, self.settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_tracing() or this_thread.recording:
            return self.__wrapped__(*args, **kwargs)
        if (splitter := current.splitter) is not None:
            if splitter.host.is_running(self):  # a recursive call, which would break at the same places
                return self.__wrapped__(*args, **kwargs)
            with splitter.aside(f"{self.fallback.name} is compiled by itself"):
                result = self(*args, **kwargs)
            splitter.host.note(self._last)
            return result
        if saved_tensor_hooks(True) is not None:
            return self._under_hooks(args, kwargs)
        if (refusal := switched_off()) is not None:
            return self._unrecorded(refusal, args, kwargs)
        if self._parts is not None and not self.entries and (settled := self._parts.settled(args, kwargs)):
            return settled(args, kwargs)
        return self._look_up(self.entries, args, kwargs)

    def _under_hooks(self, args: Any, kwargs: Any) -> Any:
        """A checkpoint's recomputation runs as its first run did, whatever has been compiled since."""
        route = checkpoints.earlier_route(self)
        if isinstance(route, Unsupported):
            return self._unrecorded(route, args, kwargs)
        if route is None and (refusal := switched_off()) is not None:
            result = self._unrecorded(refusal, args, kwargs)
        else:
            result = self._look_up(self.entries if route is None else [route, *self.entries], args, kwargs)
        checkpoints.note_route(self, self._last)
        return result

    def _look_up(self, entries: list[Entry], args: Any, kwargs: Any) -> Any:
        seen = self.entries
        for entry in entries:
            found = entry.check(args, kwargs)
            if (
                found is not None
                and (scalars := entry.scalars(*found[0]) if entry.scalars else ()) is not None
            ):
                self._hits += 1
                return self._run(entry, found, scalars, args, kwargs)
        return self._miss(seen, args, kwargs)

    def _run(self, entry: Entry, found: Any, scalars: Any, args: Any, kwargs: Any) -> Any:
        inputs, context = found
        if entry.capture.mutated and entry.writes_shared_memory(inputs):
            refusal = UnsupportedContext("an input that is changed in place overlaps another")
            return self._unrecorded(refusal, args, kwargs)
        if entry.has_writes and checkpoints.is_active() and not self.settings.inexact:
            # Its recomputation repeats the writes up to the last tensor that eager saves, and no others.
            return self._unrecorded(UnsupportedContext("it changes state under a checkpoint"), args, kwargs)
        self._last = entry
        drawn = entry.generator_states() if entry.generators else ()
        try:
            outputs = autograd.compute(entry, inputs, scalars)
        except torch.OutOfMemoryError:
            if entry.capture.mutated or communicates(entry.capture.trace) or self.settings.inexact:
                raise
            failure = None
        except _StopRecomputationError:  # a checkpoint has all that it needs
            raise
        except Exception as error:
            # A second run of collectives would put this rank out of step.
            if is_deliberate(error) or communicates(entry.capture.trace):
                raise
            failure = error
        else:
            return entry.finish(inputs, scalars, outputs, context)
        # Nothing has changed yet. If the fault is the program's, eager now raises its own error.
        for generator, state in drawn:
            generator.set_state(state)
        return self._run_again(entry, failure, args, kwargs)

    def _run_again(self, entry: Entry, failure: Exception | None, args: Any, kwargs: Any) -> Any:
        with ErrorListener() as listener, recording():
            result = self.__wrapped__(*args, **kwargs)
        self.fallback.require_no_transform("its trace raised an error", failure)
        if not (failure is None or listener.heard or isinstance(failure, FailedAssertion)):
            self.fallback.failed(entry.capture, failure, entry.recorded[0])
        return result

    # Misses

    def _miss(self, seen: list[Entry], args: Any, kwargs: Any) -> Any:
        kind = kind_of_call(self.__wrapped__, args, kwargs)
        known = self.refusals.get(kind)
        if not isinstance(known, TooLarge) and (arrived := awaited((args, kwargs))) is not None:
            return self(*arrived[0], **arrived[1])
        is_frozen = compiling_is_barred()
        if known is not None and (is_frozen or not self._auto_dynamic.deserves_retry(kind, known)):
            return self._unrecorded(known, args, kwargs, kind)
        if is_frozen:
            is_optional = self.fallback.is_piece or self.may_compute_nothing
            refusal = refusal_to_compile(self.fallback.name, self.entries, is_optional, args, kwargs)
            return self._unrecorded(refusal, args, kwargs)
        with recording_lock:
            outcome = self._record(kind, args, kwargs) if self.entries is seen else None
        if outcome is None:  # another thread has compiled meanwhile
            return self(*args, **kwargs)
        if isinstance(outcome, Entry):
            found = outcome.check(args, kwargs)
            scalars = found and (outcome.scalars(*found[0]) if outcome.scalars else ())
            if found is not None and scalars is not None:
                return self._run(outcome, found, scalars, args, kwargs)
            self._last = Unsupported("a cache or another thread changed state while it was recorded")
            if self.settings.inexact:
                return self._unrecorded(self._last, args, kwargs)
            return self.__wrapped__(*args, **kwargs)
        if isinstance(outcome, LimitReached):
            return self._unrecorded(outcome, args, kwargs)
        if not isinstance(outcome, Raised) or self.fallback.is_piece:
            self.refusals[kind] = outcome
            return self._unrecorded(outcome, args, kwargs)
        # If the fault is the program's, it now raises its own error, and nothing is held against later calls.
        if self._may_split:
            result = self._in_pieces(outcome, args, kwargs)
        else:
            result = self.__wrapped__(*args, **kwargs)
            self._last = outcome
            self.fallback.announce(outcome)
        if isinstance(outcome, RecorderFault):
            self.fallback.recorder_failed(outcome)
        self.refusals[kind] = outcome
        return result

    def _record(self, kind: Hashable, args: Any, kwargs: Any) -> Entry | Unsupported:
        # A recording is tied to the modules that it was given, such as `self`. Each has its own limit.
        given = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.nn.Module))
        modules = {id(item): id(type(item)) for item in given}
        rivals = [entry for entry in self.entries if [*self._modules[entry]] == [*modules]]
        others = (entry for entry in self.entries if entry not in rivals)
        kin = [entry for entry in others if [*self._modules[entry].values()] == [*modules.values()]]
        is_full = len(rivals) >= RECOMPILE_LIMIT or len(self.entries) + len(self.refusals) >= TOTAL_LIMIT
        if not (is_full and "limit" in self.fallback.warned):  # finding the guard that fails is slow
            self._auto_dynamic.learn(rivals, kin, [*modules], args, kwargs)
        if self._auto_dynamic.unstable_guard and not self.settings.fullgraph:
            return Unsupported(f"each call changes {self._auto_dynamic.unstable_guard}")
        if is_full:
            guard = self._auto_dynamic.failing_guard
            return LimitReached(f"after {len(self.entries)} compilations a guard keeps failing: {guard}")
        self._misses += kind not in self.refusals
        try:
            with progress(f"compiling {self.fallback.name}"), collector_paused():
                entry = self._compile(args, kwargs)
        except Unsupported as refusal:  # its frames would keep the caller's tensors alive
            refusal.__cause__ = refusal.__context__ = None
            return refusal.with_traceback(None)
        except CompileError:
            raise
        except Exception as error:
            return refusal_for(error)
        self._misses += self.refusals.pop(kind, None) is not None
        self._modules[entry] = modules
        self.entries = [entry, *self.entries]
        return entry

    def _compile(self, args: Any, kwargs: Any) -> Entry:
        wanted, obstacle = self._auto_dynamic.varying, None
        for varying in self._auto_dynamic.attempts(args, kwargs):
            try:
                entry = self._compile_for(varying, args, kwargs)
                break
            except (Exception, Unsupported) as error:
                if type(error) in (CompileError, TooLarge, NothingToCompile):
                    raise
                _log.debug("%s cannot be recorded with %s", self.fallback.name, varying, exc_info=True)
                obstacle = obstacle or obstacle_in(error)
        else:
            entry = self._compile_for(Varying(history=wanted.history), args, kwargs)
        note_wishes(entry, wanted, obstacle)
        return entry

    def _compile_for(self, varying: Varying, args: Any, kwargs: Any) -> Entry:
        start = time.perf_counter()
        with recording(self.settings.transforms), progress("record"):
            recorded = capture(self.__wrapped__, args, kwargs, varying, most_repeats=self._most_repeats(args))
        settings = self.settings
        self._admit(recorded, args, kwargs)
        options, seconds = (
            Options(functools.partial(self.fallback.failed, recorded)),
            time.perf_counter() - start,
        )
        try:
            return compile_recording(recorded, settings, options, seconds)
        except CompileError:
            raise
        except Exception as error:
            self.fallback.require_no_transform("tracefuse failed", error)
            self.fallback.failed(recorded, error, recorded.trace)
            raise Failure(f"tracefuse failed ({type(error).__name__})") from None

    def _most_repeats(self, args: Any) -> int | None:
        """Of one torch call in a recording, if that is to be fewer than the general limit."""
        return None

    def _admit(self, recorded: Capture, args: Any, kwargs: Any) -> None:
        """It may raise `Unsupported`, so that the recording is not compiled."""
        if self.settings.on_record is not None:
            self.settings.on_record(recorded, args, kwargs)

    # Running without one trace

    @property
    def _may_split(self) -> bool:
        """The pieces of a checkpoint's two runs may differ where eager's torch calls do not."""
        is_repeated = checkpoints.is_active() and not self.settings.inexact
        return not (self.settings.fullgraph or self.fallback.is_piece or is_repeated)

    def _piece(self, fn: Callable[..., Any], optional: bool = False) -> JitFunction:
        """An `optional` piece returns NotImplemented, and does not run, if it is not one graph."""
        return (_OptionalPiece if optional else JitFunction)(fn, self.settings, self)

    def _speculative(self, settings: Settings) -> JitFunction:
        """An optional piece that is all of this function. It also declines a call whose trace fails."""
        return _Speculative(self.__wrapped__, settings, self)

    def _unrecorded(self, refusal: Unsupported, args: Any, kwargs: Any, kind: Hashable = None) -> Any:
        if self._may_split and not isinstance(refusal, UnsupportedContext):
            return self._in_pieces(refusal, args, kwargs, kind)
        if isinstance(refusal, Raised) and self.settings.inexact:
            self.__wrapped__(*args, **kwargs)  # if the fault is the program's, this raises its own error
        self._last = refusal
        self.fallback.announce(refusal)
        return self.__wrapped__(*args, **kwargs)

    def _in_pieces(self, refusal: Unsupported, args: Any, kwargs: Any, kind: Hashable = None) -> Any:
        self._parts = self._parts or Parts(self)
        return self._parts.run(kind or kind_of_call(self.__wrapped__, args, kwargs), refusal, args, kwargs)

    def fits(self, args: Any) -> bool:
        """Whether a call with these positional arguments would need no compilation."""
        checked = ((entry, entry.check(args, {})) for entry in self.entries)
        return any(found and (not e.scalars or e.scalars(*found[0]) is not None) for e, found in checked)


class WithTransforms(JitFunction):
    """A function with transforms, which must not be lost where it is called by other compiled code."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_tracing():
            return _call_untraced(self, *args, **kwargs)
        if this_thread.transforms is not None and (lost := self.settings.unapplied(this_thread.transforms)):
            raise Unsupported(f"{self.fallback.name} is compiled by itself, with the transform {lost[0]!r}")
        if not self._needs_context(args, kwargs):
            return super().__call__(*args, **kwargs)
        with self.settings.context():
            return super().__call__(*args, **kwargs)

    def _needs_context(self, args: Any, kwargs: Any) -> bool:
        return bool(self.settings.contexts)


_call_untraced = torch.compiler.disable(WithTransforms.__call__)


class _OptionalPiece(JitFunction):
    def _unrecorded(self, refusal: Unsupported, args: Any, kwargs: Any, kind: Hashable = None) -> Any:
        self._last = refusal
        if isinstance(refusal, LimitReached):
            self.refusals[kind_of_call(self.__wrapped__, args, kwargs)] = refusal
        return NotImplemented


class _Speculative(_OptionalPiece):
    def _run_again(self, entry: Entry, failure: Exception | None, args: Any, kwargs: Any) -> Any:
        return NotImplemented
