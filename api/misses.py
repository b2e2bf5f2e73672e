"""What a function learns from the calls that none of its recordings fits."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import torch

from tracefuse.tracer.errors import SourceLine, Unsupported, UnsupportedContext
from tracefuse.tracer.state import Miss
from tracefuse.tracer.symbolic import Varying

from .entry import Entry

_PATIENCE = 3  # how often to try again after a refusal, or after a miss that the function's own writes caused


class Lessons:
    def __init__(self, dynamic: bool | None) -> None:
        self.varying = Varying(all_arguments=bool(dynamic))
        self.failing_guard = "it is given other modules"
        self.restless: str | None = None  # state that the function changes so that no recording lasts
        self._sizes_may_vary = dynamic is not False
        self._retries: Counter[Hashable] = Counter()
        self._still_there: dict[Hashable, bool] = {}
        self._self_inflicted: Counter[str] = Counter()

    def note_stops(self, kind: Hashable, refusal: Unsupported, stops: Container[SourceLine | None]) -> None:
        """`stops` are the lines at which a call in pieces could not go on queueing."""
        if refusal.at in stops:
            self._still_there[kind] = True
        elif self._still_there.get(kind):
            self._still_there[kind] = False

    def deserves_retry(self, kind: Hashable, refusal: Unsupported) -> bool:
        """What stood in the way may have been initialisation, or a message that is logged once."""
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:  # type: ignore[attr-defined]
            return False  # a checkpoint's second run must be like its first
        may_be_gone = type(refusal) is UnsupportedContext or self._still_there.get(kind) is False
        if not may_be_gone or self._retries[kind] >= _PATIENCE:
            return False
        self._retries[kind] += 1
        self._still_there.pop(kind, None)
        return True

    def learn(self, entries: Sequence[Entry], args: Any, kwargs: Any) -> None:
        """Where only sizes or numbers keep a recording from applying, the next is to be generic in them."""
        self.restless = None
        for age, entry in enumerate(entries):
            misses = entry.capture.prologue.misses(args, kwargs)
            if age == 0:
                self._note_failure(entry, misses)
            shapes = [(miss.path, miss.old, miss.new) for miss in misses if miss.kind == "shape"]
            if not misses and (found := entry.check(args, kwargs)) is not None:
                given = zip(entry.capture.inputs, found[0])
                shapes = [(item.path, item.shape, getattr(now, "shape", ())) for item, now in given]
            same_ranks = all(len(old) == len(new) for _, old, new in shapes)
            if same_ranks and all(miss.kind != "other" for miss in misses):
                self._generalize(misses, shapes)
                return

    def _note_failure(self, entry: Entry, misses: list[Miss]) -> None:
        self.failing_guard = str(misses[0]) if misses else "a size or number is not as the code assumes"
        if misses:
            own = {m.path for m in misses if m.kind == "other" and m.path in entry.capture.epilogue.written}
        else:
            own = {item.path for item in entry.capture.inputs if item.item_name}
        self._self_inflicted.update(own)
        self.restless = next((path for path in sorted(own) if self._self_inflicted[path] >= _PATIENCE), None)

    def _generalize(self, misses: list[Miss], shapes: list[tuple[str, Any, Any]]) -> None:
        numbers = (miss for miss in misses if miss.kind == "number")
        self.varying.numbers.update(m.path for m in numbers if self._sizes_may_vary or type(m.new) is float)
        for path, old, new in shapes if self._sizes_may_vary else ():
            if changed := {dim for dim in range(len(old)) if old[dim] != new[dim]}:
                self.varying.dims.setdefault(path, set()).update(changed)

    def attempts(self) -> Iterator[Varying]:
        """Some code cannot take symbols where it takes numbers: all that varies, then less of it."""
        varying = self.varying
        if varying:
            yield varying
        if varying.numbers and (varying.dims or varying.all_arguments):
            yield Varying(varying.dims, all_arguments=varying.all_arguments)
            yield Varying(numbers=varying.numbers)
