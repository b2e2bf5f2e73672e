"""Whether running a program in pieces gains more than queueing its calls costs.

Both are estimated in seconds from counts of calls and bytes. The clock is never read, so equal runs decide
alike and give equal bits.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from tracefuse.executors.fusion.executor import is_region
from tracefuse.tracer.trace import Kind, Op, flatten, leaves
from tracefuse.tracer.traits import is_torch_call

from .entry import Entry

SEEN_CALL = 8e-6  # any torch call of a split program, with its share of watching the Python around it
QUEUED_CALL = 25e-6  # on top of that
_PIECE = 40e-6  # to look up and enter a recording
_EAGER_CALL = 4e-6
_EAGER_PYTHON = 6e-6  # around each torch call of a module, which its recording saves
_BYTE = {"cpu": 2e-10, "cuda": 1.5e-12}  # written, and read again
_WITH_BACKWARD = 3
MOST_LOSS = 15e-3  # that pieces may run up before the program runs eagerly

_traffic: WeakKeyDictionary[Entry, tuple[int, int, float, int]] = WeakKeyDictionary()


def _seconds_in_memory(ops: Iterable[Op]) -> float:
    made = (y for op in ops if op.symbol.kind is not Kind.VIEW for y in op.outputs)
    return sum(y.type.nbytes * _BYTE.get(y.device.type, 0) for y in made)


def _counts(entry: Entry) -> tuple[int, int, float, int]:
    """Eager's calls and ours, the time in memory that fusion saves, and the arguments' recorded elements."""
    recorded, final = entry.capture.trace.ops, entry.stages[-1].ops
    ours = [op for op in final if op.outputs and (is_region(op) or op.symbol.kind is not Kind.VIEW)]
    saved = _seconds_in_memory(flatten(recorded, keep=lambda op: not is_torch_call(op))) - _seconds_in_memory(
        ours
    )
    shapes = (
        item.shape for item in entry.capture.inputs if item.is_argument and isinstance(item.fake, Tensor)
    )
    return len(recorded), len(ours), saved, sum(map(math.prod, shapes))


def gain(entry: Entry, arguments: Any, is_module: bool) -> float:
    """Of one run of `entry` over eager."""
    if entry not in _traffic:
        _traffic[entry] = _counts(entry)
    eager_calls, our_calls, in_memory, elements = _traffic[entry]
    if entry.scalars is not None and elements:
        in_memory *= sum(x.numel() for x in leaves(arguments, Tensor)) / elements
    one_way = (eager_calls - our_calls) * _EAGER_CALL + in_memory
    in_python = eager_calls * _EAGER_PYTHON if is_module else 0
    return one_way * (_WITH_BACKWARD if entry.program.trains else 1) + in_python - _PIECE


class Ledger:
    """What a function's pieces have lost, for each kind of call and order of magnitude of its tensors."""

    def __init__(self) -> None:
        self._losses: defaultdict[Hashable, float] = defaultdict(float)

    @staticmethod
    def account(kind: Hashable, arguments: Any) -> Hashable:
        elements = sum(x.numel() for x in leaves(arguments, Tensor))
        return kind, elements.bit_length() // 4

    def is_exhausted(self, account: Hashable) -> bool:
        return self._losses[account] > MOST_LOSS

    def enter(self, account: Hashable, balance: float) -> None:
        self._losses[account] = max(0.0, self._losses[account] - balance)
