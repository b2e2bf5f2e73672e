"""Lets a `write` take over its tensor where that is not read again, so that it costs what it changes.

A call that fails must have changed nothing. So if a write into an input comes before a step that may fail,
a kernel first saves the old elements, and a journal puts them back.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import indexing, prims, reference
from tracefuse.tracer.analysis import Producers, viewed
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.trace import Kind, Op, Symbol, Value, leaves

from .loops import Kernel, Store, count, gathers, linear, load, size
from .partition import Region
from .scatters import temporary


class _Thread(threading.local):
    journal: list[Callable[[], object]] | None = None


_thread = _Thread()


@contextmanager
def undone_on_error() -> Iterator[None]:
    journal: list[Callable[[], object]] = []
    outer, _thread.journal = _thread.journal, journal
    try:
        yield
    except BaseException:
        for undo in reversed(journal):
            undo()
        raise
    finally:
        _thread.journal = outer


def on_failure(undo: Callable[[], object]) -> None:
    if _thread.journal is not None:
        _thread.journal.append(undo)


def put_back(x: Tensor, places: Tensor, old: Tensor) -> None:
    reference.memory_of(x.data)[places] = old


def _note(x: Tensor, places: Tensor, old: Tensor) -> None:
    on_failure(partial(put_back, x, places, old))


note_for_undo = Symbol("note_for_undo", Kind.OPAQUE, _note)


def _assign(x: Tensor, index: tuple[Any, ...], value: Any) -> Tensor:
    x.data[index] = value  # the call's effects count the write
    return x


def _write_window(x: Tensor, strides: Any, window: Any, indices: Any, updates: Tensor, *rest: Any) -> Tensor:
    if not same_layout(x.shape, x.stride(), strides):
        return reference.write(x, strides, window, indices, updates, *rest)
    shape, steps, offset = window
    x.data.as_strided(shape, steps, x.storage_offset() + offset).copy_(updates)
    return x


_assign_in_place = Symbol("assign_in_place", Kind.OPAQUE, _assign)
# The forms in which torch runs these ops on a tensor that is not read again.
IN_PLACE = {
    indexing.copy_with_setitem: _assign_in_place,
    indexing.masked_assign: _assign_in_place,
    prims.write: Symbol("write_in_place", Kind.OPAQUE, _write_window),
}


def assigned_by(op: Op) -> Value | None:
    """If torch runs `op` as a copy of a tensor and an assignment, that tensor."""
    is_assignment = op.symbol in IN_PLACE and not (op.symbol is prims.write and op.args[3])
    return op.args[0] if is_assignment and op.args[0].type == op.result.type else None


def fails_before_writing(assignment: Op) -> bool:
    return all(map(indexing.is_mask, leaves(assignment.args[1], Value)))


def written_by(step: Op | Region) -> Value | None:
    """If `step` is a write into a tensor that is in memory, that tensor."""
    if isinstance(step, Op) or step.ops[-1].symbol is not prims.write:
        return None
    base = step.ops[-1].args[0]
    return None if any(op.result is base for op in step.ops) else base


def into_inputs(
    steps: list[Op | Region], targets: Mapping[Value, Value], views: Producers, kept: Collection[Value]
) -> set[Value]:
    """The inputs whose new values come from them by writes alone, and their values in between.

    None of those may be `kept` beyond the call, whose last write would change it.
    """
    before = {step.outputs[0]: base for step in steps if (base := written_by(step))}
    found: set[Value] = set()
    for new, target in targets.items():
        chain = [viewed(new, views)]
        while chain[-1] in before:
            chain.append(before[chain[-1]])
        if chain[-1] is target and not any(x in kept for x in chain[1:]):
            found.update(chain[1:])
    return found


def take_over(region: Region, base: Value) -> bool:
    """Drop the kernel that copies `base`, unless the write reads elements that it may have changed."""
    _, *others, last = region.kernels
    (store,) = last.stores
    loads = [node for node in last.nodes if node.op == "load" and node.attr is base]
    if loads and (store.combine or gathers(store.offset) or any(n.index != store.offset for n in loads)):
        return False
    region.kernels = [*others, replace(last, stores=(replace(store, reuses=base),))]
    return True


def saving(region: Region, base: Value) -> list[Op | Region]:
    """The steps that note in the journal what `region` is about to write over."""
    kernel = region.kernels[-1]
    at, each, place = linear(kernel.axes), count(kernel.axes), kernel.stores[0].offset
    places = temporary("places", each, torch.int64, base.device)
    old = temporary("old", each, base.dtype, base.device)
    stores = Store(places, at, size(place)), Store(old, at, load(base, place))
    return [
        Region(region.ops, [Kernel((), (), kernel.axes, stores)], [places, old]),
        Op(note_for_undo, (base, places, old), {}, None, region.ops[-1].line),
    ]
