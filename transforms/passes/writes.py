"""Finds the updates that can be made in place, and turns each into a `prims.write`.

`x[2][rows] = v` is recorded as a view, a `put`, and an `overlay` that takes the result back to `x`. This pass
follows the views by their strides, and sees one write to the memory of `x`. A `write` is still pure: the
executors make it in place where they find that the old tensor is not read again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.expr import Size, hint
from tracefuse.tracer.layout import Shape, same_layout, view_strides
from tracefuse.tracer.rewrite import needed_ops, rewrite
from tracefuse.tracer.trace import Builder, Kind, Op, Trace, Value, builder, leaves
from tracefuse.tracer.traits import is_matmul

from .bounds_checks import keep
from .rewrites import is_position
from .simplify import simplify

_WORTH_A_KERNEL = 2**14  # bytes; a slice of a smaller tensor is replaced by the kernel that reads it
_LONG_CHAIN = 6  # of slices, each of which is a branch for every element if they are fused
_NARROW_ROW = 32  # bytes; for these a table with an entry for each row costs more than the tensor

Fuses = Callable[[Op], bool]


@dataclass(eq=False)
class _Version:
    """What the memory of `base` holds after some writes. The last is `op`, made through `window`."""

    base: Value
    before: _Version | None = None
    op: Op | None = None
    window: _Window | None = None
    shown: list[Value] = field(default_factory=list)  # the values that have most of its elements


@dataclass(frozen=True)
class _Window:
    """Where a value lies in a version, and the views that lead there."""

    version: _Version
    shape: Shape
    strides: Shape
    offset: Size = 0
    views: tuple[Op, ...] = ()

    @staticmethod
    def whole(version: _Version) -> _Window:
        return _Window(version, version.base.shape, version.base.type.strides)

    def has_place_of(self, other: _Window) -> bool:
        is_alike = (self.shape, self.offset) == (other.shape, other.offset)
        return is_alike and same_layout(self.shape, self.strides, other.strides)

    def through(self, view: Op) -> _Window | None:
        offset, args = self.offset, view.args[1:]
        if view.symbol is prims.reshape:
            strides = view_strides(self.shape, self.strides, view.result.shape)
        else:
            assert view.symbol.infer is not None
            type = replace(view.result.type, shape=self.shape, strides=self.strides)
            strides = view.symbol.infer(Value(type), *args).strides
            offset = offset + (args[1] * self.strides[args[0]] if view.symbol is prims.narrow else 0)
        if strides is None:
            return None
        found = _Window(self.version, view.result.shape, strides, offset, (*self.views, view))
        whole = _Window.whole(self.version)
        return whole if found.has_place_of(whole) else found


class _Versions:
    """Follows each tensor through its views and updates."""

    def __init__(self, trace: Trace, fuses: Fuses) -> None:
        self.windows: dict[Value, _Window] = {}
        self.writes: dict[Value, _Version] = {}  # by the result of the op that is the write
        self.producer = producers(trace.ops)
        for op in filter(fuses, trace.ops):
            window = self._follow(op)
            if window is not None:
                self.windows[op.result] = window
                if 2 * hint(op.result.numel) > hint(window.version.base.numel):
                    window.version.shown.append(op.result)

    def of(self, x: Value) -> _Window:
        if x not in self.windows:
            self.windows[x] = _Window.whole(_Version(x))
        return self.windows[x]

    def _follow(self, op: Op) -> _Window | None:
        if op.symbol in (prims.permute, prims.narrow, prims.reshape):
            return self.of(op.args[0]).through(op)
        if op.symbol is prims.copy:
            window = self.of(op.args[0])
            return window if window.version.before else None
        if op.symbol is prims.put:
            return self._written(op, op, self.of(op.args[0]))
        if op.symbol is prims.convert and (found := self._widened_put(op)):
            return self._written(op, found[0], self.of(found[1]))
        if op.symbol is prims.overlay:
            x, patch, dim, start, step = op.args
            result = Value(patch.type)
            part = self.of(x).through(Op(prims.narrow, (x, dim, start, patch.shape[dim], step), {}, result))
            assert part is not None
            is_made = self._is_written_part(self.of(patch), part)
            return replace(
                self.of(x), version=(self.of(patch) if is_made else self._written(op, op, part)).version
            )
        return None

    def _written(self, op: Op, update: Op, window: _Window) -> _Window:
        version = self.writes[op.result] = _Version(window.version.base, window.version, update, window)
        return replace(window, version=version)

    def _widened_put(self, cast: Op) -> tuple[Op, Value] | None:
        """For a narrow dtype, the `put` between two casts, and the tensor that it updates."""
        put = self.producer.get(cast.args[0])
        first = self.producer.get(put.args[0]) if put and put.symbol is prims.put else None
        if put is None or first is None or first.symbol is not prims.convert or put.args[3] == "set":
            return None
        x = first.args[0]
        is_widened = x.dtype == cast.result.dtype and x.dtype.itemsize < 4 and put.result.dtype.itemsize == 4
        is_exact = x.dtype.is_floating_point == put.result.dtype.is_floating_point
        return (put, x) if is_widened and is_exact else None

    @staticmethod
    def _is_written_part(patch: _Window, part: _Window) -> bool:
        """Whether `patch` is `part` after writes that changed nothing outside of it."""
        version = patch.version
        if version is part.version or not patch.has_place_of(part):
            return False
        while version is not part.version:
            if version.before is None or version.window is None or not _is_inside(version.window, part):
                return False
            version = version.before
        return True


def _is_inside(window: _Window, part: _Window) -> bool:
    """Whether `window` is reached by way of the very elements of `part`."""
    step: _Window | None = _Window.whole(part.version)
    for view in window.views:
        assert step is not None
        if step.has_place_of(part):
            return True
        step = step.through(view)
    return step is not None and step.has_place_of(part)


def _chosen(trace: Trace, versions: _Versions, targets: Mapping[Value, Value], fuses: Fuses) -> set[_Version]:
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
        return x not in outputs and order[readers[x][-1]] <= order[update]

    chosen: set[_Version] = set()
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
    versions = _Versions(trace, fuses)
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
    versions = _Versions(trace, fuses)
    chosen = _chosen(trace, versions, targets, fuses)
    if not chosen:
        return trace
    ends = {versions.of(new).version for new in targets}
    lasting: set[_Version | None] = set()  # those that lead to the new value of an input
    for version in reversed(versions.writes.values()):
        if version in ends or version in lasting:
            lasting.update((version, version.before))
    memory: dict[_Version, Value] = {}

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
    return _checks_first(_reads_first(found, fuses), fuses)


def _closes_gaps(view: Value, base: Value) -> bool:
    """Whether `view` is better copied by itself than taken of a dense copy of all of `base`."""
    return view.type.is_dense and not base.type.is_dense


def _write(x: Value, version: _Version, is_lasting: bool) -> Value:
    """A write that reaches an input must not fail halfway, so its indices are checked beforehand."""
    assert version.op is not None and version.window is not None
    op, window = version.op, version.window
    indices, updates, combine = op.args[1:] if op.symbol is prims.put else ((), op.args[1], "set")
    if is_lasting and indices:
        is_valid = reduce(ops.bitwise_and, ((i >= 0) & (i < size) for i, size in zip(indices, window.shape)))
        builder().add(_in_range, (ops.reduce(prims.amin, is_valid, range(is_valid.rank)),), {}, None)
    place = window.shape, window.strides, window.offset
    return prims.write(x, x.type.strides, place, indices, updates, combine, not is_lasting)


_in_range = replace(keep, name="in_range")  # stands for a check until `_checks_first` has placed it


def _checks_first(trace: Trace, fuses: Fuses) -> Trace:
    """Check at the very start, and at once, all indices that follow from the inputs by plain arithmetic.

    The writes after the last step that may fail then need no journal.
    """
    known = set(trace.inputs)
    for op in trace.ops:
        if fuses(op) and op.symbol.kind is not Kind.SCATTER and known.issuperset(op.inputs):
            known.update(op.outputs)
    early = [op.args[0] for op in trace.ops if op.symbol is _in_range and op.args[0] in known]
    with Builder(needed_ops(trace.ops, early, keep_effects=False)) as target:
        moved = set(target.ops)

        def require(conditions: Sequence[Value]) -> None:
            is_valid = reduce(ops.bitwise_and, conditions)
            target.add(keep, (prims.check(is_valid, is_valid),), {}, None)

        for device in dict.fromkeys(x.device for x in early):
            target.follow(target.ops[-1])
            require([x for x in early if x.device == device])
        for op in trace.ops:
            if op.symbol is not _in_range:
                target.ops += [] if op in moved else [op]
            elif op.args[0] not in known:
                target.follow(op)
                require(op.args)
    return trace.after("writes", target.ops)


def _reads_first(trace: Trace, fuses: Fuses) -> Trace:
    """Store what is read from a tensor before a write and used after it, or fusion would delay the read."""
    producer = producers(trace.ops)
    last_use: dict[Value, float] = {x: at for at, op in enumerate(trace.ops) for x in op.inputs}
    last_use |= dict.fromkeys(leaves(trace.outputs, Value), len(trace.ops))
    readers: dict[Value, list[Value]] = {op.args[0]: [] for op in trace.ops if op.symbol is prims.write}
    sources = {x: {x} for x in readers}
    copies: dict[Value, Value] = {}
    with Builder() as target:
        for at, op in enumerate(trace.ops):
            target.follow(op)
            if op.symbol is prims.write and (base := op.args[0]) in readers:
                own = {*op.args[3]} if _reads_in_step(op, readers[base], producer) else {*op.inputs[1:]}
                late = [x for x in readers.pop(base) if last_use.get(x, 0) > at or x in own]
                views = [x for x in late if viewed(x, producer) is base]
                lasting = [x for x in views if last_use[x] > at]
                is_cheaper = sum(x.type.nbytes for x in late) < base.type.nbytes
                if late and is_cheaper and last_use[base] == at and all(x.type.is_dense for x in lasting):
                    copies |= {x: prims.copy(x, x.type.dense().strides) for x in views if x not in copies}
                    stored = dict.fromkeys(copies.get(x) or viewed(x, producer) for x in late)
                    target.add(keep, tuple(stored), {}, None)
            elif (
                op.outputs
                and (op.symbol.kind is Kind.VIEW or fuses(op) or is_matmul(op))
                and op.symbol.kind is not Kind.SCATTER
            ):
                read = {base for x in op.inputs for base in sources.get(x, ()) if base in readers}
                for y in op.outputs:
                    sources[y] = sources.get(y, set()) | read
                    for base in read:
                        readers[base].append(y)
            target.append(op.reading(copies))
    return trace.after("writes", target.ops, outputs=tuple(copies.get(y, y) for y in trace.outputs))


def _reads_in_step(write: Op, readers: Collection[Value], producer: Mapping[Value, Op]) -> bool:
    """Whether each element of a slice is computed from no other one of the tensor, as in `x[1:] += y`."""
    base, _, place, indices, updates, *_ = write.args
    wanted, first = _Window(_Version(base), *place), _Window.whole(_Version(base))

    def window_of(x: Value) -> _Window | None:
        op = producer.get(x)
        if x is base or op is None or op.symbol not in (prims.permute, prims.narrow, prims.reshape):
            return first if x is base else None
        return (inner := window_of(op.args[0])) and inner.through(op)

    def without_ones(window: _Window) -> Any:
        return window.offset, [pair for pair in zip(window.shape, window.strides) if pair[0] != 1]

    pending, seen, reading = [updates], set(), {base, *readers}
    while pending and not indices:
        if (x := pending.pop()) in reading and x not in seen:
            seen.add(x)
            if (window := window_of(x)) is not None:
                if without_ones(window) != without_ones(wanted):
                    return False
            elif producer[x].symbol.kind is Kind.ELEMENTWISE or producer[x].symbol is prims.reshape:
                pending += producer[x].inputs
            else:
                return False
    return not indices
