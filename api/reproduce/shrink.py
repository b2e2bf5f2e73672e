"""Finds the first part of a failing program that fails by itself, and makes it as small as it can.

It halves the program and then drops ops one by one. Next it makes up inputs: ordinary random numbers, or else
ones with the range, ties, zeros, infinities and NaN of the real values. Last it cuts each size to the
smallest of a few that still shows the fault. All that takes at most about 120 compilations.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tracefuse.settings import Settings
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import Op

from .case import Case
from .made_up import fill_like
from .trial import Trial

MOST_TRIES = 120  # each is a compilation
_SIZES = (4, 17, 64, 257, 1024, 4097)  # a fault may need whole vectors, or a remainder


class Shrinker:
    """A part is tried on the values that eager computes before it, so no error reaches it from elsewhere."""

    def __init__(self, case: Case, settings: Settings, kind: Any) -> None:
        self.whole, self.kind = case, kind
        self.settings = replace(settings, dynamic=case.is_generic, fullgraph=False, on_record=None)
        self.tries = 0
        self._known: dict[tuple[Op, ...], bool] = {}

    def shows_fault(self, case: Case, made_up: bool = False) -> bool:
        self.tries += 1
        with _unless_rejected(), torch.random.fork_rng(), torch.enable_grad(), _DisableAutocast():
            return Trial(case.function(), case.arguments(made_up), {}).judge(self.settings).kind == self.kind
        return False

    def fails(self, ops: Sequence[Op]) -> bool:
        key = tuple(ops)
        if key not in self._known and ops and self.tries < MOST_TRIES:
            self._known[key] = self.shows_fault(self.whole.part(ops))
        return self._known.get(key, False)

    def smallest(self) -> Case | None:
        """None if the fault does not show in this program."""
        self.whole = self.whole.with_all_values()
        everything = self.whole.ops
        if not self.fails(everything):
            return None
        ops = self._thinned(self._window(everything))
        case = self.whole.part(ops)
        if len(case.outputs) > 1:
            fewer = (replace(case, outputs=(value,)) for value in case.outputs[:8])
            case = next(filter(self.shows_fault, fewer), case)
        return case

    def _window(self, ops: Sequence[Op]) -> Sequence[Op]:
        """The first short run of `ops` that fails."""
        if len(ops) == 1:
            return ops
        middle = len(ops) // 2
        if half := next(filter(self.fails, (ops[:middle], ops[middle:])), None):
            return self._window(half)
        # It takes ops from both sides.
        end = middle + self._fewest(lambda count: ops[: middle + count], len(ops) - middle)
        return ops[middle - self._fewest(lambda count: ops[middle - count : end], middle) : end]

    def _fewest(self, part: Callable[[int], Sequence[Op]], most: int) -> int:
        """The least count for which `part(count)` fails, as it does for `most`. It is mostly small."""
        passing, failing = 0, most
        while failing - passing > 1:
            count = min(2 * passing or 1, (passing + failing) // 2)
            passing, failing = (passing, count) if self.fails(part(count)) else (count, failing)
        return failing

    def _thinned(self, ops: Sequence[Op]) -> Sequence[Op]:
        """Leave out what has no part in the fault: all that is not linked to the ends, then shorter runs."""
        for backwards in (True, False):
            fewer = _linked(ops, backwards)
            ops = fewer if len(fewer) < len(ops) and self.fails(fewer) else ops
        length = max(len(ops) // 2, 1)
        while length and len(ops) > 1:
            start = 0
            while start < len(ops):
                if self.fails(fewer := [*ops[:start], *ops[start + length :]]):
                    ops = fewer
                else:
                    start += length
            length //= 2
        return ops

    def made_up(self, case: Case) -> Case | None:
        """The case with made-up numbers on which it fails too, if there are such."""
        if case.may_not_end:
            return None
        plain, odd = ({x: fill_like(case.data[x], special) for x in case.inputs} for special in (False, True))
        floats = ({x: fill for x, fill in like.items() if x.dtype.is_floating_point} for like in (plain, odd))
        others = (replace(case, chosen=chosen) for chosen in ({}, *floats, odd))
        return next((other for other in others if self.shows_fault(other, made_up=True)), None)

    def smallest_sizes(self, case: Case, made_up: bool) -> tuple[Case, dict[int, int]]:
        """The case with sizes as small as still show the fault, and the new size for each old one."""
        cuts: dict[int, int] = {}
        if case.may_not_end:
            return case, cuts
        for old in sorted({size for x in case.inputs for size in case.data[x].shape}, reverse=True):
            for new in (size for size in _SIZES if 2 * size <= old and self.tries < MOST_TRIES):
                with _unless_rejected():
                    other = case.resized(old, new, self.settings)
                    if other and self.shows_fault(other, made_up):
                        case, cuts[old] = other, new
                        break
        return case, cuts


@contextmanager
def _unless_rejected() -> Iterator[None]:
    """Suppress errors: eager may reject a part of a program, or other numbers or sizes for it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        pass


def _linked(ops: Sequence[Op], backwards: bool) -> list[Op]:
    """The ops that the last one depends on, or those that depend on the first."""
    order = list(reversed(ops) if backwards else ops)
    kept, values = order[:1], set(order[0].inputs if backwards else order[0].outputs)
    for op in order[1:]:
        if not values.isdisjoint(op.outputs if backwards else op.inputs):
            kept.append(op)
            values.update(op.inputs if backwards else op.outputs)
    return kept[::-1] if backwards else kept
