"""Runs writes to a few elements in place, wherever the old tensor is not needed again.

A write into an input is noted in a journal, so that a call that fails later has changed nothing.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.indexing import Window, copy_with_write, view_through
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.trace import Builder, Kind, Op, Symbol, Trace, Value, leaves, substituted

from .base import kept_by_custom_ops
from .fusion.executor import is_region
from .torch_executor import free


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


def _undo(view: Tensor, method: str, args: tuple[Any, ...]) -> Callable[[], object]:
    """Reads the elements that are about to change."""
    if method == "copy_":
        return partial(view.copy_, view.clone())
    if method.startswith("scatter"):
        return partial(view.scatter_, args[0], args[1], view.gather(args[0], args[1]))
    index = args[0] if method == "__setitem__" else (*[slice(None)] * (args[0] % view.ndim), args[1])
    old = view[index]
    return partial(view.__setitem__, index, old.clone() if old._is_view() else old)


def _write(is_input: bool, x: Tensor, strides: Any, window: Window, method: str, *args: Any) -> Tensor:
    if x.stride() != strides and not same_layout(x.shape, x.stride(), strides):
        return copy_with_write.run(x, strides, window, method, *args)
    x = x.data  # the call's effects count the write
    view = view_through(x, window)
    if is_input and _thread.journal is not None:
        _thread.journal.append(_undo(view, method, args))
    getattr(view, method)(*args)
    return x


write = Symbol("write_in_place", Kind.OPAQUE, partial(_write, False))
write_input = Symbol("write_into_input", Kind.OPAQUE, partial(_write, True))
WRITES = (copy_with_write, write, write_input)


def read_before_writes(trace: Trace) -> Trace:
    """Store the small results that read a tensor before it is written, or fusion would delay them."""
    if not any(op.symbol is copy_with_write for op in trace.ops):
        return trace
    producer, ops = producers(trace.ops), []
    readers: dict[Value, list[Value]] = {}
    for op in trace.ops:
        if op.symbol is copy_with_write:
            whole = viewed(op.args[0], producer)
            small = [y for y in readers.pop(whole, ()) if 2 * y.type.nbytes <= whole.type.nbytes]
            ops += [Op(_stored, tuple(small), {}, None, op.line)] if small else []
        elif op.symbol.kind not in (Kind.VIEW, Kind.OPAQUE):
            for x in op.inputs:
                readers.setdefault(viewed(x, producer), []).extend(op.outputs)
        ops.append(op)
    return trace.after("order writes", ops) if len(ops) > len(trace.ops) else trace


_stored = Symbol("stored", Kind.OPAQUE, lambda *values: None)


def _allocates(op: Op) -> bool:
    return is_region(op) or op.symbol is copy_with_write or op.symbol.name.startswith(("aten.", "prims."))


def write_in_place(trace: Trace, targets: Mapping[Value, Value]) -> Trace:
    """For the trace that will run. `targets` has the inputs that may change, under their new values."""
    if not any(op.symbol is copy_with_write for op in trace.ops):
        return trace
    ops = [op for op in trace.ops if op.symbol is not _stored]
    producer = producers(ops)
    last_use = {viewed(x, producer): op for op in ops if op.symbol is not free for x in op.inputs}
    kept = {*kept_by_custom_ops(ops), *(viewed(y, producer) for y in leaves(trace.outputs, Value))}

    def base_of(op: Op) -> Value | None:
        """The tensor that the write may take over."""
        whole = viewed(op.args[0], producer)
        is_dead = last_use[whole] is op and whole not in kept
        return whole if is_dead and whole.type == op.result.type else None

    chosen: dict[Op, Symbol] = {}
    for op in ops:
        base = base_of(op) if op.symbol is copy_with_write else None
        if base is not None and base in producer and _allocates(producer[base]):
            chosen[op] = write
    for result, target in targets.items():
        chain: list[Op] = []
        value: Value | None = viewed(result, producer)
        while value is not None and value in producer and producer[value].symbol is copy_with_write:
            chain.append(producer[value])
            value = base_of(chain[-1])
        if value is target:
            chosen.update(dict.fromkeys(chain, write_input))

    with Builder() as builder:
        for op in ops:
            if op in chosen:
                whole = viewed(op.args[0], producer)
                aliases = (x for x in op.inputs[1:] if viewed(x, producer) is whole)
                builder.follow(op)
                copies = {x: prims.copy(x, x.type.dense().strides) for x in aliases}
                op = replace(op, symbol=chosen[op], args=(op.args[0], *substituted(op.args[1:], copies)))
            builder.append(op)
    return trace.after("write in place", builder.ops)
