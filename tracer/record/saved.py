"""What eager's graph would keep for backward, so that a compiled call keeps and checks the same."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tracefuse.tracer.analysis import reach, union
from tracefuse.tracer.trace import Trace, Value

from .functionalize import Storage


class Saved(NamedTuple):
    """A fake at the moment when autograd saved it."""

    fake: Tensor
    storage: Storage | None = None  # None for a Python number that torch wrapped
    version: int = 0
    unnoticed: int = 0

    @property
    def is_overwritten(self) -> bool:
        """Whether eager's backward would refuse it."""
        return self.storage is not None and self.fake._version != self.version

    @property
    def is_changed_unnoticed(self) -> bool:
        """Whether eager's backward would read its new values."""
        return self.storage is not None and self.storage.unnoticed > self.unnoticed


def saved_unseen(result: object) -> list[Saved]:
    """Some nodes keep what no hook sees, a number or another node, and so cannot run twice either."""
    if not isinstance(result, Tensor) or not torch.is_grad_enabled() or result._is_view():
        return []
    keeps = type(result.grad_fn).__name__ in ("MulBackward0", "DivBackward0", "CopySlices")
    return [Saved(result)] if keeps else []


@dataclass(frozen=True)
class Saver:
    """Nodes of eager's graph that keep tensors, and that the same backward calls run."""

    outputs: int  # a bit for each output of the trace from which backward gets here
    inputs: int  # a bit for each input to which it goes on
    tensors: frozenset[int]  # those that the caller can reach, counting the inputs and then the outputs
    is_overwritten: bool  # the program itself has changed a saved tensor


def savers_of(
    trace: Trace,
    requires_grad: Sequence[bool],
    differentiable: Sequence[bool],
    storages: Sequence[Storage],
    calls: Iterable[tuple[Sequence[Value], Sequence[Saved]]],
) -> tuple[Saver, ...]:
    """`storages` are those of the inputs and outputs. `calls` has each call's results, and what it saved."""
    if not any(differentiable):
        return ()
    outputs = reach(trace.ops, [y if flag else None for y, flag in zip(trace.outputs, differentiable)], True)
    inputs = reach(trace.ops, [x if flag else None for x, flag in zip(trace.inputs, requires_grad)], False)
    positions: dict[Storage | None, list[int]] = {}
    for position, storage in enumerate(storages):
        positions.setdefault(storage, []).append(position)
    groups: dict[tuple[int, int], list[Saved]] = {}
    for results, saved in calls:
        key = union(outputs[y] for y in results), union(inputs[y] for y in results)
        if all(key):
            groups.setdefault(key, []).extend(saved)
    return tuple(
        Saver(
            *key,
            frozenset(position for item in saved for position in positions.get(item.storage, ())),
            any(item.is_overwritten for item in saved),
        )
        for key, saved in groups.items()
    )
