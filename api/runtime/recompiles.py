"""What a function learns from the calls that none of its recordings fits."""

import re
import time
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from tracefuse.tracer.errors import FirstUse, SourceLine, Unsupported, UnsupportedContext, line_of, user_line
from tracefuse.tracer.record.symbolic import Varying
from tracefuse.tracer.state import Miss
from tracefuse.tracer.state.stores import reachable
from tracefuse.tracer.torch_private import marked_dims

from .entry import Entry

_PATIENCE = 3  # how often to try again after a refusal, or after a miss that the function's own writes caused
_MOST_REASONS = 3
UNMET_ASSUMPTION = "a size or number is not as the code assumes"
_MOST_ELEMENTS = 256  # of one sequence that become generic: more are data, and each costs milliseconds


@dataclass(frozen=True)
class Recompilation:
    reason: str
    line: SourceLine | None  # of the call

    def __str__(self) -> str:
        return self.reason


# For each recording: the dims and numbers that it was to be generic in, and what kept it from that.
_wishes: WeakKeyDictionary[Entry, tuple[dict[str, list[int]], list[str], Recompilation | None]] = (
    WeakKeyDictionary()
)


class AutomaticDynamic:
    """Decides from a function's cache misses which sizes and numbers its next recording is generic in."""

    def __init__(self, dynamic: bool | None) -> None:
        self.varying = Varying(all_arguments=bool(dynamic))
        self.place = "a piece between graph breaks"  # what to call the function if it is a part of another
        self.failing_guard = "it is given other modules"
        self.unstable_guard: str | None = None  # state that the function changes so that no recording lasts
        self._sizes_may_vary = dynamic is not False
        self._retries: Counter[Hashable] = Counter()
        self._still_there: dict[Hashable, bool] = {}
        self._self_inflicted: Counter[str] = Counter()
        self._modules: list[int] | None = None  # that the last miss was given
        self._began = time.monotonic(), user_line()
        self._first_split_ended: float | None = None
        self._recompilation: tuple[float, Recompilation] | None = None

    def last_recompilation(self, parts: Sequence["AutomaticDynamic"]) -> Recompilation | None:
        """`parts` are those of the pieces and submodules, if the function is not one graph."""
        events = [self._recompilation] if self._recompilation else []
        events += [
            (when, Recompilation(f"in {part.place}, {last.reason}", last.line))
            for part in parts
            for when, last in filter(None, [part._recompilation])
        ]
        events += [
            (when, Recompilation("the program took a new path, with a piece that had not run before", line))
            for when, line in (part._began for part in parts)
            if self._first_split_ended is not None and when > self._first_split_ended
        ]
        return max(events, key=lambda event: event[0])[1] if events else None

    def note_stops(self, kind: Hashable, refusal: Unsupported, stops: Container[SourceLine | None]) -> None:
        """`stops` are the lines at which a call in pieces could not go on queueing."""
        self._first_split_ended = self._first_split_ended or time.monotonic()
        if refusal.at in stops:
            self._still_there[kind] = True
        elif self._still_there.get(kind):
            self._still_there[kind] = False

    def deserves_retry(self, kind: Hashable, refusal: Unsupported) -> bool:
        """What stood in the way may have been initialisation, or a message that is logged once."""
        may_be_gone = type(refusal) in (UnsupportedContext, FirstUse) or self._still_there.get(kind) is False
        if not may_be_gone or self._retries[kind] >= _PATIENCE:
            return False
        self._retries[kind] += 1
        self._still_there.pop(kind, None)
        return True

    def learn(
        self, entries: Sequence[Entry], kin: Sequence[Entry], modules: list[int], args: Any, kwargs: Any
    ) -> None:
        """Where only sizes or numbers keep a recording from applying, the next is to be generic in them.

        `entries` were recorded with these `modules` as arguments, and `kin` with others of their classes.
        """
        self.unstable_guard = None
        reasons = [] if entries or self._modules in (None, modules) else [["it was given another module"]]
        self._modules = modules
        for age, entry in enumerate([*entries, *kin[:_PATIENCE]]):
            misses = entry.capture.prologue.misses(args, kwargs)
            if age == 0:
                self._note_failure(entry, misses)
            self._note_changes(entry, misses)
            if age >= len(entries) and (len(kin) < _PATIENCE or _has_other_weights(entry, misses)):
                continue  # a few layers of one class are better off with sizes of their own
            shapes = [(miss.path, miss.old, miss.new) for miss in misses if miss.kind == "shape"]
            found = None if misses else entry.check(args, kwargs)
            if found is not None:
                given = zip(entry.capture.inputs, found[0])
                shapes = [(item.path, item.shape, getattr(now, "shape", ())) for item, now in given]
            reasons.append([*map(str, misses)] or _broken_assumption(shapes))
            same_ranks = all(len(old) == len(new) for _, old, new in shapes)
            # What the function itself set on its first call says nothing against the sizes' varying.
            own = entry.capture.epilogue.written
            if same_ranks and all(miss.kind != "other" or miss.path in own for miss in misses):
                self._generalize(misses, shapes)
                reasons = reasons[-1:]
                break
        if reasons:  # measured against the recording that came nearest to fitting
            nearest = min(reasons, key=len)
            more = [f"and {len(nearest) - _MOST_REASONS} more"] if len(nearest) > _MOST_REASONS else []
            reason = "; ".join([*nearest[:_MOST_REASONS], *more])
            self._recompilation = time.monotonic(), Recompilation(reason, user_line())

    def _note_failure(self, entry: Entry, misses: list[Miss]) -> None:
        self.failing_guard = str(misses[0]) if misses else UNMET_ASSUMPTION
        if misses:
            own = {m.path for m in misses if m.kind == "other" and m.path in entry.capture.epilogue.written}
        else:
            own = {item.path for item in entry.capture.inputs if item.item_name}
        # In a row: a cache that is filled by one call and used by the next is no sign of this.
        self._self_inflicted = Counter({path: self._self_inflicted[path] + 1 for path in own})
        self.unstable_guard = next(
            (path for path in sorted(own) if self._self_inflicted[path] >= _PATIENCE), None
        )

    def _note_changes(self, entry: Entry, misses: list[Miss]) -> None:
        history = self.varying.history
        used = {item.path for item in entry.capture.inputs[: len(entry.capture.trace.inputs)]}
        for miss in misses:
            if miss.kind == "shape" and miss.path not in used:
                history.resized.add(re.split(r"\[\d+\]", miss.path)[0])
            if miss.kind == "shape" or miss.path in entry.capture.epilogue.written:
                continue
            if miss.path.startswith("len("):
                history.resized.add(miss.subject)
            history.note_value(miss.subject, itself=miss.kind == "other" or not self._sizes_may_vary)
            if miss.is_replacement:
                history.objects.add(miss.path)

    def _generalize(self, misses: list[Miss], shapes: list[tuple[str, Any, Any]]) -> None:
        numbers = [miss for miss in misses if miss.kind == "number"]
        counts = Counter(map(_sequence_of, numbers))
        numbers = [miss for miss in numbers if counts[_sequence_of(miss)] <= _MOST_ELEMENTS]
        self.varying.numbers.update(
            m.path for m in numbers if self._sizes_may_vary or isinstance(m.new, float)
        )
        for path, old, new in shapes if self._sizes_may_vary else ():
            if changed := {dim for dim in range(len(old)) if old[dim] != new[dim]}:
                self.varying.dims.setdefault(path, set()).update(changed)

    def attempts(self, args: Any, kwargs: Any) -> Iterator[Varying]:
        """Some code cannot take symbols where it takes numbers: all that varies, then less of it."""
        varying = self.varying
        varying.marks = has_marks(args, kwargs)
        if varying:
            yield varying
        if varying.numbers and (varying.dims or varying.all_arguments or varying.marks):
            yield replace(varying, numbers=set())
            yield replace(varying, dims={}, all_arguments=False, marks=False)


def obstacle_in(failure: BaseException) -> Recompilation:
    """Why an attempt at a generic recording failed."""
    if isinstance(failure, Unsupported):
        return Recompilation(failure.reason, failure.at)
    return Recompilation(f"{type(failure).__name__}: {failure}".partition("\n")[0], line_of(failure))


def note_wishes(entry: Entry, varying: Varying, obstacle: Recompilation | None) -> None:
    """`entry` was to be generic in `varying`."""
    dims = {path: sorted(dims) for path, dims in varying.dims.items()}
    _wishes[entry] = dims, sorted(varying.numbers), obstacle


def fixed_sizes(entry: Entry) -> list[Recompilation]:
    """The sizes and numbers that vary, but that this recording has one value of, each with the reason."""
    dims, numbers, obstacle = _wishes.get(entry, ({}, [], None))
    inputs, found = {item.path: item for item in entry.capture.inputs}, []
    names = [(f"{path}.shape[{dim}]", path, dim) for path in dims for dim in dims[path]]
    for name, path, position in [*names, *((path, path, 0) for path in numbers)]:
        formulas = inputs[path].formulas[position:] if path in inputs else []
        if formulas and formulas[0] in entry.capture.symbols.fixed:
            value, line = entry.capture.symbols.fixed[formulas[0]]
            found.append(Recompilation(f"{name} is fixed at {value}, since this line needs its value", line))
    if obstacle is not None:
        found.append(
            Recompilation(
                f"the recording with generic sizes and numbers failed: {obstacle.reason}", obstacle.line
            )
        )
    return found


def has_marks(args: Any, kwargs: Any) -> bool:
    """Whether a tensor among the arguments has been marked dynamic."""
    return any(marked_dims(x)[0] for x in reachable([args, kwargs]) if isinstance(x, Tensor))


def _sequence_of(miss: Miss) -> str:
    return re.sub(r"\[\d+\]$", "", miss.path)


def _has_other_weights(entry: Entry, misses: list[Miss]) -> bool:
    weights = {item.path for item in entry.capture.inputs if not item.is_argument}
    return any(miss.kind == "shape" and miss.path in weights for miss in misses)


def _broken_assumption(shapes: list[tuple[str, Any, Any]]) -> list[str]:
    changed = [Miss(path, "shape", tuple(old), tuple(new)) for path, old, new in shapes if old != tuple(new)]
    subject = f"{changed[0]}, and the new size" if changed else "a number changed, and its new value"
    return [f"{subject} is not one that the generic code was made for"]
