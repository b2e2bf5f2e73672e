"""The options of `jit`, and how a recording is compiled under them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tracefuse.executors import BUILT_IN, Executor, Options
from tracefuse.executors.custom.supervision import Supervised
from tracefuse.tracer import prims
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import TracefuseWarning, Unsupported, user_line
from tracefuse.tracer.record.capture import Capture, capture, recording_lock
from tracefuse.tracer.record.symbolic import Varying
from tracefuse.tracer.trace import Trace
from tracefuse.transforms.autodiff.expand import has_markers, with_watched_sources
from tracefuse.transforms.interface import checked, having, inexact, name_of

from .runtime.entry import Entry
from .runtime.program import Compiler

_missing_warned: set[Executor] = set()


@dataclass(frozen=True)
class Settings:
    executors: Sequence[Executor]
    transforms: Sequence[Callable[[Trace], Trace]] = ()
    dynamic: bool | None = None
    fullgraph: bool = False
    on_error: str = "fallback"
    save_inputs: bool = True
    on_record: Callable[[Capture, Any, Any], None] | None = None  # hears of each recording, and its arguments

    @functools.cached_property
    def changers(self) -> set[int]:
        """The ids of the transforms that have changed a trace."""
        return set()

    def changer_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A transform that would change this torch call, or might together with its neighbours."""
        changers: set[int] = set()
        try:
            recorded = capture(func, args, kwargs, Varying())
        except (Unsupported, Exception):  # a graph break, or the real call will raise the real error
            return None
        with recording_lock, recorded.symbols.active():
            trace = decompose(recorded.trace)
            for transform in inexact(self.transforms):
                checked(transform, changers)(trace)
        return next(
            (t for t in self.transforms if id(t) in changers or getattr(t, "spans_calls", False)), None
        )

    @property
    def inexact(self) -> list[str]:
        """The names of the transforms that may change results."""
        return [name_of(transform) for transform in inexact(self.transforms)]

    def unapplied(self, outer: Sequence[Any]) -> list[str]:
        """The transforms that would be lost if the function became part of one that has `outer`."""
        used = (t for hook in ("__call__", "split", "executed") for t in having(hook, self.transforms))
        return [name_of(transform) for transform in used if transform not in outer]

    @functools.cached_property
    def contexts(self) -> list[Any]:
        return having("context", self.transforms)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """What the transforms put around each call."""
        with contextlib.ExitStack() as stack:
            for transform in self.contexts:
                stack.enter_context(transform.context())
            yield

    def compile(self, recorded: Capture, options: Options, recording_seconds: float = 0.0) -> Entry:
        executors = [
            x if x in BUILT_IN.values() else Supervised(x, options, recorded.trace) for x in self.executors
        ]
        compiler = Compiler(
            _usable(executors, recorded.trace) if options.load else executors,
            options,
            recorded.symbols,
            self.save_inputs,
            {"record": recording_seconds},
            self.transforms,
        )
        rewrites = having("__call__", self.transforms)
        if self.transforms and has_markers(recorded.trace):
            # The program takes derivatives itself, and they must be those of what the transforms make of it.
            runs_backward = any(op.symbol is prims.pull_back for op in recorded.trace.ops)
            if runs_backward and (splitting := having("split", self.transforms)):
                raise Unsupported(f"{name_of(splitting[0])} needs a backward that is apart from the forward")
            early = inexact(rewrites)
            with compiler.stage("decompose"):
                trace = decompose(with_watched_sources(recorded.trace))
                recorded.trace = functools.reduce(
                    lambda trace, t: checked(t, self.changers)(trace), early, trace
                )
            rewrites = [transform for transform in rewrites if transform not in early]
        return Entry(recorded, compiler, [checked(transform, self.changers) for transform in rewrites])


def warn(message: str) -> None:
    at = user_line()
    warnings.warn_explicit(
        f"tracefuse: {message}", TracefuseWarning, at.file if at else "", at.number if at else 0
    )


def _usable(executors: Sequence[Any], trace: Trace) -> list[Executor]:
    """The executors that this trace can use, with one warning for each that lacks an installation."""
    devices = {value.device for op in trace.ops for value in (*op.inputs, *op.outputs)}
    usable = []
    for executor in executors:
        if not any(map(executor.runs_on, devices)) and executor is not executors[-1]:
            continue
        if (advice := executor.missing()) is None:
            usable.append(executor)
        elif (original := getattr(executor, "supervised", executor)) not in _missing_warned:
            _missing_warned.add(original)
            warn(f"torch runs what the {executor.name!r} executor would fuse, because {advice}")
    return usable
