"""Runs a program as one graph while the values that it reads out of tensors lead it the same way.

The trace checks each of them. If one differs, nothing has changed yet, and the call runs as it did before.

This is for programs whose breaks only read single values, such as `if x.max() > tol`, `item()` or `allclose`.
A path that fails often is dropped.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

from tracefuse.settings import Settings
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.record import readings
from tracefuse.tracer.record.capture import Capture

from . import payoff
from .entry import Entry
from .fallback import Split

_AGREEING_CALLS = 3  # in a row, that must have taken one path
_WATCHED_CALLS = 5
_MOST_TORCH_CALLS = 2000  # on that path
_MOST_COMPILATIONS = 2  # the second is for sizes and numbers that vary
_SUCCESSES_PER_FAILURE = 16  # that make up for its wasted run
_MOST_FAILURES = 2  # that have not been made up for


class Whole(Protocol):
    """The compiled function that is not one graph."""

    settings: Settings
    _last: Entry | Unsupported | None
    _misses: int

    def _speculative(self, settings: Settings) -> Any: ...


class Speculation:
    """Watches the first calls in pieces. If they agree, it records their path and runs that."""

    def __init__(self, whole: Whole, refusal: Unsupported) -> None:
        self.function: Any = None  # the compiled function of the path
        self.is_watching, self.is_running = True, False
        self._whole = whole
        reason = f"{refusal.reason}; it is one graph while it takes the path of its first calls"
        self._reason = Unsupported(reason, refusal.at)
        self._other_path = Unsupported(f"{refusal.reason}; no graph fits the path that it took", refusal.at)
        self._log: readings.Log = {}
        self._watched = self._agreeing = self._debt = self._calls = 0

    def note(self, log: readings.Log, calls: int, calls_in_modules: int) -> None:
        """A call in pieces has read `log`. It made so many torch calls itself, and in compiled modules."""
        if not self.is_watching:
            return
        self._watched += 1
        self._agreeing = self._agreeing + 1 if _path(log) == _path(self._log) else 1
        self._log, self._calls = log, calls + calls_in_modules + sum(map(len, log.values()))
        # Where modules do most of the work, compiling them again would gain little.
        is_fit = bool(log) and calls_in_modules <= calls and self._calls <= _MOST_TORCH_CALLS
        if is_fit and self._agreeing == _AGREEING_CALLS:
            self.function = self._whole._speculative(replace(self._whole.settings, on_record=self._admit))
            self.is_running = True
        can_agree = self._agreeing + _WATCHED_CALLS - self._watched >= _AGREEING_CALLS
        self.is_watching = is_fit and can_agree and not self.is_running

    def run(self, args: Any, kwargs: Any) -> Any:
        """The call's result, or `NotImplemented` if it takes another path and has not run."""
        function, whole = self.function, self._whole
        compiled, token = len(function.entries), readings.expected.set(self._log)
        try:
            result = function(*args, **kwargs)
        finally:
            readings.expected.reset(token)
        whole._misses += len(function.entries) - compiled
        if result is NotImplemented:
            self._debt += _SUCCESSES_PER_FAILURE
            self.is_running = bool(function.entries) and self._debt <= _MOST_FAILURES * _SUCCESSES_PER_FAILURE
            whole._last = self._other_path
            return result
        self._debt = max(self._debt - 1, 0)
        if len(function.entries) > compiled:
            self.is_running = payoff.gain(function.entries[0], (args, kwargs), calls=self._calls) > 0
        whole._last = Split(self._reason)
        whole._last.note(function._last)
        return result

    def _admit(self, recorded: Capture, args: Any, kwargs: Any) -> None:
        if len(self.function.entries) >= _MOST_COMPILATIONS or payoff.promise_of_recording(recorded) <= 0:
            raise Unsupported("one graph for this path would not pay")
        if self._whole.settings.on_record is not None:
            self._whole.settings.on_record(recorded, args, kwargs)


def _path(log: readings.Log) -> readings.Log:
    """Floats may differ between calls that take one path."""
    return {site: [None if type(x) is float else x for x in values] for site, values in log.items()}
