"""Finds the updates that can be made in place, and turns each into a `prims.write`.

`x[2][rows] = v` is recorded as a view, a `put`, and an `overlay` that takes the result back to `x`. This pass
follows the views by their strides, and sees one write to the memory of `x`. A `write` is still pure: the
executors make it in place where they find that the old tensor is not read again.

The whole tensor is copied if its old values are needed later, by backward too, or if it is an input of a
dtype that only torch can write through an index tensor.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.rewrite import needed_ops, rewrite
from tracefuse.tracer.trace import Op, Trace, Value, builder, leaves

from .rewrites import is_position
from .simplify import simplify
from .versions import Fuses, Version, Versions
from .write_order import checks_first, in_range, reads_first

_WORTH_A_KERNEL = 2**14  # bytes; a slice of a smaller tensor is replaced by the kernel that reads it
_LONG_CHAIN = 6  # of slices, each of which is a branch for every element if they are fused
_NARROW_ROW = 32  # bytes; for these a table with an entry for each row costs more than the tensor


def _chosen(trace: Trace, versions: Versions, targets: Mapping[Value, Value], fuses: Fuses) -> set[Version]:
    """The versions that are better made by a write than by the kernels that read them."""
    readers: dict[Value, list[Op]] = {}
    for op in trace.ops:
        for x in op.inputs:
            readers.setdefault(x, []).append(op)
    outputs, order = set(leaves(trace.outputs, Value)), {op: at for at, op in enumerate(trace.ops)}
    ends = {versions.of(new).version: target for new, target in targets.items()}

    def is_stored(x: Value) -> bool:
        return x in outputs or not all(map(fuses, readers.get(x, ())))

    def is_read(x: Value) -> bool:
        return x in outputs or any(y not in versions.windows for op in readers.get(x, ()) for y in op.outputs)

    def dies_at(x: Value, update: Op) -> bool:
        later = (op for op in readers[x] if order[op] > order[update])
        return x not in outputs and all(op.symbol is prims.overlay and op.args[0] is x for op in later)

    chosen: set[Version] = set()
    for last in reversed(versions.writes.values()):
        if last in chosen or not any(map(is_read, last.shown)):
            continue
        chain, base = [last], last.base
        while (version := chain[-1].before) is not None and version.op is not None:
            chain.append(version)
        updates = [version.op for version in chain if version.op is not None]
        puts = [op for op in updates if op.symbol is prims.put]
        maker, is_large = versions.producer.get(base), base.type.nbytes >= _WORTH_A_KERNEL
        if ends.get(last) is base:
            is_better = bool(puts) or is_large
        elif not base.type.is_dense:
            is_better = False
        elif maker is not None and not fuses(maker) and dies_at(base, updates[-1]):
            is_better = bool(puts) or (is_large and any(map(is_stored, last.shown)))
        else:
            is_long = len(puts) > 1 or (is_large and len(updates) >= _LONG_CHAIN)
            is_better = is_long or (
                is_large and ((last in ends and bool(puts)) or any(map(_needs_long_table, puts)))
            )
        if is_better:
            chosen.update(chain)
    return chosen


def _needs_long_table(put: Op) -> bool:
    x, indices, updates, combine = put.args
    if indices[0].rank == x.rank > 1 and 1 in indices[0].shape:  # one place in each line needs no table
        return False
    row = hint(updates.numel) // hint(indices[0].numel) * x.dtype.itemsize
    return combine == "set" and row < _NARROW_ROW and hint(indices[0].numel) > 1


def fuse_sets(trace: Trace, targets: Mapping[Value, Value], fuses: Fuses) -> Trace:
    """Turn each "set" that will not be a write into a gather, which fuses and can be recomputed."""
    if not any(op.symbol is prims.put and op.args[3] == "set" for op in trace.ops):
        return trace
    versions = Versions(trace, fuses)
    chosen = _chosen(trace, versions, targets, fuses)

    def rule(op: Op) -> Value | None:
        is_set = op.symbol is prims.put and op.args[3] == "set"
        return _gathered(*op.args[:3]) if is_set and versions.writes.get(op.result) not in chosen else None

    gathered = rewrite(trace, "simplify", rule)
    return trace if gathered is trace else simplify(gathered)


def _gathered(x: Value, indices: tuple[Value, ...], updates: Value) -> Value:
    places, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    given = [d for d, index in enumerate(indices) if index.rank != x.rank or not _counts(index, d, x)]
    if len(indices) == x.rank == indices[0].rank and len(given) == 1 and indices[0].shape[given[0]] == 1:
        (dim,) = given  # one place in each line, so that no two updates meet
        place = prims.take(prims.iota(x.shape[dim], x.device), (indices[dim],))  # which checks its range
        return ops.where(ops.eq(ops.positions(x.shape, dim, x.device), place), updates, x)
    nobody = ops.full(places, -1, indices[0].dtype, x.device)
    winner = prims.put(nobody, indices, ops.numbered(indices[0].shape, x.device), "amax")
    rows = ops.reshape(updates, (indices[0].numel, *rest))
    written = ops.reshape(winner >= 0, (*places, *[1] * len(rest)))
    return ops.where(written, prims.take(rows, (ops.maximum(winner, 0),)), x)


def _counts(index: Value, dim: int, x: Value) -> bool:
    return index.shape[dim] == x.shape[dim] and is_position(index, dim)


def find_writes(trace: Trace, targets: Mapping[Value, Value], fuses: Fuses) -> Trace:
    """`targets` has the inputs that may change, under their new values."""
    if not any(op.symbol in (prims.put, prims.overlay) for op in trace.ops):
        return trace
    versions = Versions(trace, fuses)
    chosen = _chosen(trace, versions, targets, fuses)
    if not chosen:
        return trace
    ends = {versions.of(new).version for new in targets}
    lasting: set[Version | None] = set()  # those that lead to the new value of an input
    for version in reversed(versions.writes.values()):
        if version in ends or version in lasting:
            lasting.update((version, version.before))
    memory: dict[Version, Value] = {}

    def rule(op: Op) -> Value | None:
        window = versions.windows.get(op.result) if isinstance(op.result, Value) else None
        if window is None or window.version not in chosen:
            return None
        version = window.version
        if op.result in versions.writes:
            assert version.before is not None
            memory[version] = _write(memory.get(version.before, version.base), version, version in lasting)
        elif window.views and op.symbol is not prims.overlay and not _closes_gaps(op.result, version.base):
            return None
        return reduce(lambda x, view: view.symbol(x, *view.args[1:]), window.views, memory[version])

    found = rewrite(trace, "writes", rule)
    # An input with gaps gets its new value as it lies, not a dense copy.
    outputs = list(found.outputs)
    for y, target in targets.items():
        window = versions.of(y)
        if window.version in chosen and window.version.base is target and not window.views:
            outputs[trace.outputs.index(y)] = memory[window.version]
    found = found.after("writes", needed_ops(found.ops, outputs), outputs=tuple(outputs))
    return checks_first(reads_first(found, fuses), fuses)


def _closes_gaps(view: Value, base: Value) -> bool:
    """Whether `view` is better copied by itself than taken of a dense copy of all of `base`."""
    return view.type.is_dense and not base.type.is_dense


def _write(x: Value, version: Version, is_lasting: bool) -> Value:
    """A write that reaches an input must not fail halfway, so its indices are checked beforehand."""
    assert version.op is not None and version.window is not None
    op, window = version.op, version.window
    indices, updates, combine = op.args[1:] if op.symbol is prims.put else ((), op.args[1], "set")
    if is_lasting and indices:
        is_valid = reduce(ops.bitwise_and, ((i >= 0) & (i < size) for i, size in zip(indices, window.shape)))
        builder().add(in_range, (ops.reduce(prims.amin, is_valid, range(is_valid.rank)),), {}, None)
    place = window.shape, window.strides, window.offset
    return prims.write(x, x.type.strides, place, indices, updates, combine, not is_lasting)
