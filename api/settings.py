"""The options of `jit`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tracefuse.executors import Executor
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.trace import Trace
from tracefuse.transforms.interface import having, inexact, name_of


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

    @property
    def inexact(self) -> list[str]:
        """The names of the transforms that may change results."""
        return [name_of(transform) for transform in inexact(self.transforms)]

    @functools.cached_property
    def trace_transforms(self) -> list[Any]:
        """The transforms that act on traces, and so only on what is compiled."""
        return [t for hook in ("__call__", "split", "executed") for t in having(hook, self.transforms)]

    @functools.cached_property
    def changes_calls(self) -> bool:
        """Whether the transforms do more than rebuild a module."""
        return bool(self.trace_transforms or self.contexts)

    def unapplied(self, outer: Sequence[Any]) -> list[str]:
        """The transforms that would be lost if the function became part of one that has `outer`."""
        return [name_of(transform) for transform in self.trace_transforms if transform not in outer]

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
