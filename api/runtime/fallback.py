"""Calls that end up without one recording: why, and the warnings, errors and repro scripts that say so."""

from __future__ import annotations

import dis
import pkgutil
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracefuse.settings import Settings
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import (
    CompileError,
    ExtensionError,
    GraphBreakError,
    SourceLine,
    Unsupported,
    UnsupportedContext,
    deliberate,
    line_of,
    located,
    user_line,
    warn,
)
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.state.values import Origin, file_origin
from tracefuse.tracer.state.watcher import has_native_profiler
from tracefuse.tracer.trace import Trace
from tracefuse.transforms.interface import inexact, name_of

from .entry import Entry

# The one hook by which the runtime reaches a tool. Tools are built on `jit`, so it is looked up when needed.
REPRO_WRITER = "tracefuse.reproduce.script:write_failure"


class LimitReached(UnsupportedContext):
    """The function has been compiled too often."""


class SwitchedOff(UnsupportedContext):
    """The user has asked for eager."""


class NothingToCompile(Unsupported):
    """A method of a module only keeps books."""


class Raised(Unsupported):
    """The run on fake tensors raised. The real one may not."""


class RecorderFault(Raised):
    """The recorder's own code raised. Unless the real run raises too, the fault is ours."""


def refusal_for(error: Exception) -> Raised:
    summary = str(error).partition("\n")[0]
    if (place := _own_fault(error)) is not None:
        return RecorderFault(f"{type(error).__name__} at {place}: {summary}", line_of(error))
    return Raised(f"{type(error).__name__} on fake tensors: {summary}", line_of(error))


def _own_fault(error: Exception) -> SourceLine | None:
    """The line of ours that failed, unless it only passed a call on, or raised what eager would."""
    place, step = None, error.__traceback__
    while step is not None:
        code = step.tb_frame.f_code
        origin = file_origin(code.co_filename)
        if origin is Origin.OURS:
            name = dis.opname[code.co_code[step.tb_lasti]]
            is_meant = name == "CALL_FUNCTION_EX" or (
                name == "RAISE_VARARGS" and type(error) is not AssertionError
            )
            place = None if is_meant else SourceLine(code.co_filename, step.tb_lineno)
        elif origin not in (Origin.USER, Origin.STDLIB):
            place = None
        step = step.tb_next
    return place


class Failure(UnsupportedContext):
    """Our own fault, which has been reported."""


class Split(Unsupported):
    """A call that ran in pieces: why, the recordings that ran, and where one gave way to the next."""

    def __init__(self, refusal: Unsupported) -> None:
        super().__init__(refusal.reason, refusal.at)
        self.entries: list[Entry] = []
        self.breaks: list[Unsupported] = []

    def note(self, last: Entry | Unsupported | None) -> None:
        if isinstance(last, Entry):
            self.entries += [last] if last.capture.trace.ops else []
        elif isinstance(last, Split):
            self.entries += last.entries
            self.breaks += [Unsupported(last.reason, last.at), *last.breaks]
        elif last is not None:
            self.breaks.append(last)


@dataclass
class Fallback:
    """Reports the calls of one function that run eagerly. Its pieces share `warned` and `failures`."""

    name: str
    settings: Settings
    is_piece: bool = False
    warned: set[Hashable] = field(default_factory=set)
    failures: list[Capture] = field(default_factory=list)  # the last recording that we failed on

    def announce(self, refusal: Unsupported) -> None:
        """Say that the call runs eagerly, or raise if it may not."""
        if isinstance(refusal, SwitchedOff):
            for transform in self.settings.trace_transforms:
                raise self.inapplicable(transform, refusal)
            return
        if not self.settings.fullgraph or isinstance(refusal, LimitReached):
            self.require_no_transform(refusal)
        if isinstance(refusal, Failure):
            return
        if isinstance(refusal, LimitReached):
            return self.warn_once("limit", f"{self.name} runs eagerly where no compilation fits: {refusal}")
        if self.settings.fullgraph:
            raise GraphBreakError(f"{self.name} is not one graph: {refusal}")
        if not (self.is_piece and isinstance(refusal, UnsupportedContext)):
            subject = f"a piece of {self.name}" if self.is_piece else self.name
            self.warn_once("eager", f"{subject} runs eagerly: {refusal}")

    def require_no_transform(self, reason: object, cause: Exception | None = None) -> None:
        """Eager cannot stand in for a program whose results a transform may change."""
        reason = f"{reason} ({type(cause).__name__}: {cause})" if cause else reason
        for transform in inexact(self.settings.transforms):
            # A plain function that has changed nothing so far may only be looking on.
            if hasattr(transform, "exact") or id(transform) in self.settings.changers:
                raise self.inapplicable(transform, reason) from cause
            self.warn_once(id(transform), str(self.inapplicable(transform, reason)))

    def inapplicable(self, transform: Any, reason: object) -> ExtensionError:
        return ExtensionError(
            f"the transform {name_of(transform)!r} cannot be applied to {self.name}, because {reason}"
        )

    def failed(self, recorded: Capture, error: Exception, trace: Trace) -> None:
        """Our own code failed on `trace`, a stage of `recorded`."""
        if isinstance(error, ExtensionError):  # not ours, so there is nothing to reproduce
            if self.settings.on_error == "raise":
                raise deliberate(error)
            return self.warn_once(
                str(error).partition(" failed")[0], f"torch runs a part of {self.name}: {error}"
            )
        self.failures[:] = [recorded]
        at = next((op.line for op in trace.ops if op.line), None) or user_line()
        summary = f"tracefuse failed on {self.name} ({type(error).__name__}: {error})"
        if self.settings.on_error == "raise":
            raise CompileError(located(summary, at)) from error
        if "failure" not in self.warned:
            script = pkgutil.resolve_name(REPRO_WRITER)(recorded, self.settings, error)
            self.warn_once(
                "failure", located(f"{summary}; torch runs that part. To reproduce: python {script}", at)
            )

    def recorder_failed(self, fault: RecorderFault) -> None:
        summary = f"tracefuse failed to record {self.name} ({fault.reason})"
        if self.settings.on_error == "raise":
            raise CompileError(located(summary, fault.at))
        self.warn_once("failure", located(f"{summary}; it runs without one graph", fault.at))

    def warn_once(self, key: Hashable, message: str) -> None:
        if key not in self.warned:
            self.warned.add(key)
            warn(message)


class ErrorListener(TorchFunctionMode):
    """Notes whether a torch call raises, as the program may catch the error."""

    heard = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.heard = True
            raise


def kind_of_call(fn: Any, args: Any, kwargs: Any) -> Hashable:
    """What calls share if one's refusal is likely to be the other's. A wrong guess costs only speed."""

    def kind(item: Any) -> Any:
        if isinstance(item, Tensor):
            return type(item), item.dtype, item.layout, item.ndim
        if isinstance(item, torch.nn.Module):
            return type(item), vars(item).get("training") is True
        return item if item is None or isinstance(item, bool) else type(item)

    modes = (
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        private._are_functorch_transforms_active(),
        private._len_torch_dispatch_stack(),
        private._is_tracing(),
        private.forward_ad_level(),
        has_native_profiler(),
    )
    return (*map(kind, (fn, *args, *kwargs.values())), *kwargs, *modes, private._len_torch_function_stack())
