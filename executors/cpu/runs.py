"""Launches a run of small regions by one native call. Values that stay inside it get no tensors."""

import ctypes
import struct
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.base import Executor
from tracefuse.executors.fusion.executor import Fusion, overwritten
from tracefuse.executors.fusion.in_place import note_for_undo, on_failure, put_back
from tracefuse.executors.fusion.loops import span
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer import expr
from tracefuse.tracer.errors import KernelFault
from tracefuse.tracer.expr import Expr, Size, Variable
from tracefuse.tracer.printing import define
from tracefuse.tracer.tensors import READ_ONLY_POINTER
from tracefuse.tracer.trace import Float, Kind, Op, Trace, Value, leaves, map_leaves
from tracefuse.transforms.passes.bounds_checks import keep

from . import linking

_FEWEST_REGIONS = 8  # fewer are easier to read one by one, and save little
_SMALL_BYTES = 256 << 10  # beside a kernel that writes more, a launch costs nothing
_MOST_HELD = 2 << 20  # bytes of inputs that could have been freed before the run ends
_ALIGNMENT = 64
_Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))


def fault(kernel: str) -> KernelFault:
    return KernelFault(f"{kernel} met an index out of range, or an integer division by zero")


def join_runs(trace: Trace, executor: Executor) -> Trace:
    """Replace each long run of `executor`'s regions by one op, which has them as its children."""
    stretches = list(_stretches(trace, executor))
    needed = set(leaves(trace.outputs, Value))
    ops: list[Op] = []
    for stretch in reversed(stretches):
        if sum(isinstance(op.symbol, Fusion) for op in stretch) >= _FEWEST_REGIONS:
            views = [op for op in stretch if _is_view(op)]
            needed.update(x for op in views for x in op.inputs)
            stretch = [_joined([op for op in stretch if not _is_view(op)], needed, executor), *views]
        needed.update(x for op in stretch for x in op.inputs)
        ops += reversed(stretch)
    return trace if len(ops) == len(trace.ops) else trace.after(trace.stage, reversed(ops))


def _is_view(op: Op) -> bool:
    return op.symbol.kind is Kind.VIEW and op.symbol.infer is not None


def _kernels(op: Op) -> tuple[Rendered, ...]:
    return op.symbol.kernels if isinstance(op.symbol, Fusion) else ()


def _stretches(trace: Trace, executor: Executor) -> Iterator[list[Op]]:
    """The ops in groups. In each, no region reads a view, so the views can be taken after the regions."""
    kept = {*leaves(trace.outputs, Value), *(() if trace.boxed else trace.inputs)}
    stretch: list[Op] = []
    known: set[Value] = set()
    views: set[Value] = set()
    held = 0
    for op in trace.ops:
        fresh = (s.buffer for k in _own(op, executor) for s in k.kernel.stores if s.reuses is None)
        is_small = all(x in kept or x.type.nbytes <= _SMALL_BYTES for x in fresh)
        fits = (_own(op, executor) and is_small) or _is_view(op) or op.symbol in (keep, note_for_undo)
        held += sum(x.type.nbytes for x in op.inputs if x not in known and x not in kept)
        if not fits or held > _MOST_HELD or (not _is_view(op) and not views.isdisjoint(op.inputs)):
            yield stretch
            stretch, known, views, held = [], set(), set(), 0
        if not fits:
            yield [op]
            continue
        stretch.append(op)
        known.update(op.inputs, op.outputs)
        views.update(op.outputs if _is_view(op) else ())
    yield stretch


def _own(op: Op, executor: Executor) -> tuple[Rendered, ...]:
    return _kernels(op) if getattr(op.symbol, "executor", None) is executor else ()


def _joined(ops: list[Op], needed: Container[Value], executor: Executor) -> Op:
    made = dict.fromkeys(x for op in ops for x in op.outputs)
    inputs = list(dict.fromkeys(x for op in ops for x in op.inputs if x not in made))
    outputs = [x for x in made if x in needed]
    numbers = (n for op in ops for n in leaves(op.args, (Expr, Float)))
    scalars = list(dict.fromkeys(v for n in numbers for v in (expr.variables(n) if type(n) is Expr else [n])))
    run = _Run(ops, inputs, outputs, scalars, _plan(ops, inputs, outputs))
    kernels = tuple(kernel for op in ops for kernel in _kernels(op))
    symbol = Fusion("kernels", Kind.OPAQUE, run.function(), is_group=True, executor=executor, kernels=kernels)
    args = (*inputs, *(s if isinstance(s, Float) else s.expr for s in scalars))
    return Op(symbol, args, {}, tuple(outputs), ops[-1].line, tuple(ops))


@dataclass
class _Plan:
    """`places` has the number of each value's tensor, and its offset in bytes.

    The tensors are the inputs, the `fresh` outputs, and scratch of the `sizes`. The first scratch is an arena
    for all values of a fixed size.
    """

    places: dict[Value, tuple[int, int]]
    fresh: list[Value]
    sizes: list[Size]


def _plan(ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> _Plan:
    """A value takes the place of a dead one of the same size. Layers repeat, so few places are needed."""
    owner = {x: x for x in inputs}  # the first value in each one's memory
    for kernels in map(_kernels, ops):
        stores = [store for k in kernels for store in k.kernel.stores]
        owner |= {s.buffer: s.buffer for s in stores}
        owner |= {s.buffer: owner[s.reuses] for s in stores if s.reuses is not None}
    last_use = {owner[x]: at for at, op in enumerate(ops) for x in _touched(op)}
    last_use |= {owner[x]: len(ops) for op in ops if op.symbol is note_for_undo for x in op.inputs}
    places = {x: (at, 0) for at, x in enumerate(inputs)}
    fresh = [x for x in outputs if owner[x] not in places]
    places |= {owner[x]: (at, 0) for at, x in enumerate(fresh, len(inputs))}
    arena, sizes = len(inputs) + len(fresh), list[Size]([_ALIGNMENT])
    free: dict[Size, list[tuple[int, int]]] = defaultdict(list)
    taken: dict[Value, Size] = {}
    for at, op in enumerate(ops):
        owners = dict.fromkeys(owner[x] for x in _touched(op))
        for x in (x for x in owners if x not in places):
            size = taken[x] = span(x) * x.dtype.itemsize
            if free[size]:
                places[x] = free[size].pop()
            elif isinstance(size, int):
                places[x] = arena, expr.hint(sizes[0])
                sizes[0] += expr.ceil_divide(size, _ALIGNMENT) * _ALIGNMENT
            else:
                places[x] = arena + len(sizes), 0
                sizes.append(size)
        for x in owners:
            if x in taken and last_use[x] == at:
                free[taken[x]].append(places[x])
    return _Plan({x: places[first] for x, first in owner.items()}, fresh, sizes)


def _touched(op: Op) -> list[Value]:
    return [*op.inputs, *(x for k in _kernels(op) for x in k.kernel.writes)]


class _Run:
    """The table that `tf_launch` (launch.h) goes through, and what Python does around that call."""

    def __init__(
        self, ops: list[Op], inputs: list[Value], outputs: list[Value], scalars: list[Any], plan: _Plan
    ) -> None:
        self.ops, self.inputs, self.outputs, self.scalars, self.plan = ops, inputs, outputs, scalars, plan
        self.kernels = [kernel for op in ops for kernel in _kernels(op)]
        self.ends = list(accumulate(len(_kernels(op)) for op in ops))
        self.tensors = len(inputs) + len(plan.fresh) + len(plan.sizes)
        distinct = {k.name: k for k in self.kernels}
        self.libraries = dict(zip(distinct, linking.load(list(distinct.values()))))
        self.launch = _Launch(("tf_launch", self.libraries[self.kernels[0].name]))
        self.table = self._table()

    def _table(self) -> array:
        """The number of kernels; where each one's entry is; the entries. See launch.h."""
        slots = self.plan.places | {s: (at, 0) for at, s in enumerate(self.scalars, self.tensors)}
        table = array("Q", [len(self.kernels)] * (len(self.kernels) + 1))
        for number, rendered in enumerate(self.kernels, 1):
            kernel, function = rendered.kernel, getattr(self.libraries[rendered.name], rendered.name)
            own = [slots[x] for x in (*kernel.reads, *kernel.writes, *kernel.scalars)]  # type: ignore[index]
            own.append((self.tensors + len(self.scalars), 0))  # the number of threads
            table[number] = len(table)
            table.extend([ctypes.cast(function, ctypes.c_void_p).value or 0, len(own)])
            table.extend(word for slot in own for word in slot)
        return table

    def function(self) -> Callable[..., Any]:
        plan, count = self.plan, len(self.inputs)
        tensors, scalars = [f"t{at}" for at in range(self.tensors)], [s.name for s in self.scalars]
        made = [f"{x.shape}, {x.type.strides}, dtype={x.dtype}" for x in plan.fresh]
        made += [f"({size},), (1,), dtype=torch.uint8" for size in plan.sizes]
        lines = [f"{name} = allocate({type}, device=cpu)" for name, type in zip(tensors[count:], made)]
        written = {plan.places[x][0] for k in self.kernels for x in k.kernel.writes}
        pointers = [
            f"{x}.{'data_ptr' if at in written else READ_ONLY_POINTER}()" for at, x in enumerate(tensors)
        ]
        context = f"done, ({', '.join(tensors)},), ({''.join(f'{s}, ' for s in scalars)})"
        lines += [f"bases = pack({', '.join([*pointers, *scalars])}, threads())", "done = counter()"]
        if any(op.symbol is note_for_undo for op in self.ops):
            lines.append(f"on_failure(partial(run.undo, {context}))")
        lines += ["while launch(table, bases, done):", f"    run.recover({context})"]
        results = []
        for x in self.outputs:
            at = plan.places[x][0]
            is_retyped = at < count and self.inputs[at].type != x.type
            results.append(tensors[at] + (f".as_strided_({x.shape}, {x.type.strides})" if is_retyped else ""))
        lines.append(f"return ({''.join(f'{result}, ' for result in results)})")
        formats = "P" * self.tensors + "".join("d" if isinstance(s, Float) else "q" for s in self.scalars)
        namespace = {
            "torch": torch,
            "cpu": torch.device("cpu"),
            "allocate": torch.empty_strided,
            "threads": torch.get_num_threads,
            "pack": struct.Struct(formats + "q").pack,
            "counter": ctypes.c_int64,
            "launch": self.launch,
            "table": self.table.buffer_info()[0],
            "on_failure": on_failure,
            "partial": partial,
            "run": self,
        }
        source = "\n    ".join([f"def kernels({', '.join([*tensors[:count], *scalars])}):", *lines])
        return define(source + "\n", "kernels", namespace)

    def recover(self, done: ctypes.c_int64, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        """A kernel reported a fault. Its region runs again by itself, and raises or has torch do the work."""
        at = bisect_right(self.ends, done.value)
        op = self.ops[at]
        if overwritten([op]) - {None}:  # its inputs are gone
            raise fault(self.kernels[done.value].name)
        results = op.symbol.run(*self._real(op.args, tensors, scalars))
        for place, result in zip(self._real(op.outputs, tensors, scalars), leaves(results, Tensor)):
            place.copy_(result)
        done.value = self.ends[at]

    def undo(self, done: ctypes.c_int64, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        for op, end in zip(reversed(self.ops), reversed(self.ends)):
            if op.symbol is note_for_undo and end <= done.value:
                put_back(*self._real(op.args, tensors, scalars))

    def _real(self, tree: Any, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> Any:
        """`tree` with tensors and numbers in place of its values and sizes."""
        numbers: dict[Variable | Float, Any] = dict(zip(self.scalars, scalars))

        def real(x: Value | Expr | Float) -> Any:
            if not isinstance(x, Value):
                return numbers[x] if isinstance(x, Float) else expr.evaluate(x, numbers.__getitem__)
            at, offset = self.plan.places[x]
            shape, strides = map_leaves((x.shape, x.type.strides), Expr, real)
            start = tensors[at].storage_offset() + offset // x.dtype.itemsize
            return (
                tensors[at]
                .new_empty(0, dtype=x.dtype)
                .set_(tensors[at].untyped_storage(), start, shape, strides)
            )

        return map_leaves(tree, (Value, Expr, Float), real)
