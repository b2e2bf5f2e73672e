"""Finds the first part of a failing program that fails by itself, and makes it as small as it can."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.settings import Settings
from tracefuse.tracer.trace import Op

from .case import Case
from .made_up import fill_like
from .trial import Trial, Verdict

MOST_TRIES = 120  # each is a compilation


class Shrinker:
    """A part is tried on the values that eager computes before it, so no error reaches it from elsewhere."""

    def __init__(self, case: Case, settings: Settings, kind: Any) -> None:
        self.whole, self.kind = case, kind
        self.settings = replace(settings, dynamic=case.is_generic, fullgraph=False, on_record=None)
        self.tries = 0
        self._known: dict[tuple[Op, ...], bool] = {}

    def verdict(self, case: Case, made_up: bool = False) -> Verdict:
        self.tries += 1
        try:
            with torch.random.fork_rng(), torch.enable_grad(), torch._C._DisableAutocast():
                return Trial(case.function(), case.arguments(made_up), {}).judge(self.settings)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # eager rejects this part, or these numbers
            return Verdict()

    def fails(self, ops: Sequence[Op]) -> bool:
        key = tuple(ops)
        if key not in self._known and ops and self.tries < MOST_TRIES:
            self._known[key] = self.verdict(self.whole.part(ops)).kind == self.kind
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
            case = next((other for other in fewer if self.verdict(other).kind == self.kind), case)
        return case

    def _window(self, ops: Sequence[Op]) -> Sequence[Op]:
        """The first short run of `ops` that fails."""
        while len(ops) > 1:
            middle = len(ops) // 2
            half = next(filter(self.fails, (ops[:middle], ops[middle:])), None)
            if half is None:  # it takes ops from both sides
                end = self._fewest(lambda count: ops[: middle + count], len(ops) - middle) + middle  # noqa: B023
                return ops[middle - self._fewest(lambda count: ops[middle - count : end], middle) : end]  # noqa: B023
            ops = half
        return ops

    def _fewest(self, part: Any, most: int) -> int:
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
        likes = ({x: fill_like(case.data[x], special) for x in case.inputs} for special in (False, True))
        floats = ({x: fill for x, fill in like.items() if x.dtype.is_floating_point} for like in likes)
        integers = {x: fill_like(case.data[x], True) for x in case.inputs}
        others = (replace(case, chosen=chosen) for chosen in ({}, *floats, integers))
        return next((other for other in others if self.verdict(other, made_up=True).kind == self.kind), None)


def _linked(ops: Sequence[Op], backwards: bool) -> list[Op]:
    """The ops that the last one depends on, or those that depend on the first."""
    order = list(reversed(ops) if backwards else ops)
    kept, values = order[:1], set(order[0].inputs if backwards else order[0].outputs)
    for op in order[1:]:
        if not values.isdisjoint(op.outputs if backwards else op.inputs):
            kept.append(op)
            values.update(op.inputs if backwards else op.outputs)
    return kept[::-1] if backwards else kept
