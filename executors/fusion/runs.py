"""Launches a run of small regions by one native call. Values that stay inside it get no tensors."""

import ctypes
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from tracefuse.executors.base import Executor
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Expr, Size, Variable
from tracefuse.tracer.printing import define
from tracefuse.tracer.tensors import READ_ONLY_POINTER
from tracefuse.tracer.trace import Float, Kind, Op, Trace, Value, leaves, map_leaves
from tracefuse.transforms.passes.bounds_checks import keep

from .executor import Fusion
from .in_place import note_for_undo, on_failure, put_back
from .loops import span
from .writer import Rendered

_MOST_HELD = 8  # times `Run.small_bytes`, of inputs that could have been freed before the run ends
_ALIGNMENT = 64
_Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))

Word = int | str  # an argument that is a constant, or Python that gives an integer in each call


def join_runs(trace: Trace, executor: Executor, run: type["Run"]) -> Trace:
    """Replace each long run of `executor`'s regions by one op, which has them as its children."""
    needed = set(leaves(trace.outputs, Value))
    ops: list[Op] = []
    for fits, stretch in reversed(list(_stretches(trace, executor, run))):
        if fits and run.is_worthwhile([_kernels(op) for op in stretch if _kernels(op)]):
            views = [op for op in stretch if _is_view(op)]
            needed.update(x for op in views for x in op.inputs)
            stretch = [_joined([op for op in stretch if not _is_view(op)], needed, executor, run), *views]
        needed.update(x for op in stretch for x in op.inputs)
        ops += reversed(stretch)
    return trace if set(ops) == set(trace.ops) else trace.after(trace.stage, reversed(ops))


def _is_view(op: Op) -> bool:
    return op.symbol.kind is Kind.VIEW and op.symbol.infer is not None


def _kernels(op: Op) -> tuple[Rendered, ...]:
    return op.symbol.kernels if isinstance(op.symbol, Fusion) else ()


def _stretches(trace: Trace, executor: Executor, run: type["Run"]) -> Iterator[tuple[bool, list[Op]]]:
    """The ops in groups, and whether each may be a run: no region of one reads a view, so views can wait."""
    kept = {*leaves(trace.outputs, Value), *(() if trace.boxed else trace.inputs)}
    stretch: list[Op] = []
    known: set[Value] = set()
    views: set[Value] = set()
    held, device = 0, None
    for op in trace.ops:
        own = _own(op, executor)
        fresh = (s.buffer for k in own for s in k.kernel.stores if s.reuses is None)
        is_small = all(x in kept or x.type.nbytes <= run.small_bytes for x in fresh)
        fits = (
            (own and is_small and all(map(run.takes, own)))
            or _is_view(op)
            or op.symbol in (keep, note_for_undo)
        )
        before, device = device, own[0].kernel.writes[0].device if own else device
        held += sum(x.type.nbytes for x in op.inputs if x not in known and x not in kept)
        reads_view = not _is_view(op) and not views.isdisjoint(op.inputs)
        if not fits or held > _MOST_HELD * run.small_bytes or reads_view or before not in (None, device):
            yield True, stretch
            stretch, known, views, held = [], set(), set(), 0
        if not fits:
            yield False, [op]
            continue
        stretch.append(op)
        known.update(op.inputs, op.outputs)
        views.update(op.outputs if _is_view(op) else ())
    yield True, stretch


def _own(op: Op, executor: Executor) -> tuple[Rendered, ...]:
    return _kernels(op) if getattr(op.symbol, "executor", None) is executor else ()


def _joined(ops: list[Op], needed: Container[Value], executor: Executor, run: type["Run"]) -> Op:
    made = dict.fromkeys(x for op in ops for x in op.outputs)
    inputs = list(dict.fromkeys(x for op in ops for x in op.inputs if x not in made))
    outputs = [x for x in made if x in needed]
    numbers = (n for op in ops for n in leaves(op.args, (Expr, Float)))
    scalars = list(dict.fromkeys(v for n in numbers for v in (expr.variables(n) if type(n) is Expr else [n])))
    function = run(ops, inputs, outputs, scalars).function()
    kernels = tuple(kernel for op in ops for kernel in _kernels(op))
    symbol = Fusion("kernels", Kind.OPAQUE, function, is_group=True, executor=executor, kernels=kernels)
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


class Run:
    """The table that `tf_launch` (launch.h) goes through, and what Python does around that call.

    A back end says which native function takes each kernel's arguments, and what to do if that fails.
    """

    small_bytes: ClassVar[int]  # beside a kernel that writes more, a launch costs nothing

    def __init__(self, ops: list[Op], inputs: list[Value], outputs: list[Value], scalars: list[Any]) -> None:
        self.ops, self.inputs, self.outputs, self.scalars = ops, inputs, outputs, scalars
        self.plan = _plan(ops, inputs, outputs)
        self.kernels: list[Any] = [kernel for op in ops for kernel in _kernels(op)]
        self.device = self.kernels[0].kernel.writes[0].device
        self.ends = list(accumulate(len(_kernels(op)) for op in ops))
        self.tensors = len(inputs) + len(self.plan.fresh) + len(self.plan.sizes)
        self.written = {self.plan.places[x][0] for k in self.kernels for x in k.kernel.writes}
        self.launch = _Launch(("tf_launch", self.load()))
        self.words = {"0": 0}  # the Python for the bases after tensors and scalars, and their order
        self.table = self._table()

    @classmethod
    def takes(cls, kernel: Any) -> bool:
        return True

    @classmethod
    def is_worthwhile(cls, regions: Sequence[Sequence[Rendered]]) -> bool:
        """Whether to make a run of regions with these kernels."""
        raise NotImplementedError

    def load(self) -> ctypes.CDLL:
        """Load the kernels, and give a library that has `tf_launch`."""
        raise NotImplementedError

    def entry(self, kernel: Any, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The native function that launches `kernel`, and what it takes: `arguments` and `Word`s."""
        raise NotImplementedError

    def opening(self, tensors: Sequence[str]) -> list[str]:
        """Lines of Python that come first."""
        return []

    def namespace(self) -> dict[str, object]:
        """The names that those lines and the `Word`s use, and `allocate(shape, strides, dtype)`."""
        raise NotImplementedError

    def recover(
        self, status: int, done: ctypes.c_int64, tensors: Sequence[Tensor], scalars: Sequence[Any]
    ) -> None:
        """Kernel number `done` returned `status`. Raise, or do its work and move `done` on."""
        raise NotImplementedError

    def _table(self) -> array:
        """The number of kernels; where each one's entry is; the entries. See launch.h."""
        slots = self.plan.places | {s: (at, 0) for at, s in enumerate(self.scalars, self.tensors)}
        first_word = self.tensors + len(self.scalars)

        def slot(argument: Any) -> tuple[int, int]:
            if isinstance(argument, str):
                return first_word + self.words.setdefault(argument, len(self.words)), 0
            return (first_word, argument) if isinstance(argument, int) else slots[argument]

        table = array("Q", [len(self.kernels)] * (len(self.kernels) + 1))
        for number, rendered in enumerate(self.kernels, 1):
            kernel = rendered.kernel
            function, arguments = self.entry(rendered, (*kernel.reads, *kernel.writes, *kernel.scalars))
            table[number] = len(table)
            table.extend([ctypes.cast(function, ctypes.c_void_p).value or 0, len(arguments)])
            table.extend(word for argument in arguments for word in slot(argument))
        return table

    def function(self) -> Callable[..., Any]:
        plan, count = self.plan, len(self.inputs)
        tensors, scalars = [f"t{at}" for at in range(self.tensors)], [s.name for s in self.scalars]
        made = [f"{x.shape}, {x.type.strides}, {x.dtype}" for x in plan.fresh]
        made += [f"({size},), (1,), torch.uint8" for size in plan.sizes]
        lines = self.opening(tensors)
        lines += [f"{name} = allocate({type})" for name, type in zip(tensors[count:], made)]
        pointers = [
            f"{x}.{'data_ptr' if at in self.written else READ_ONLY_POINTER}()" for at, x in enumerate(tensors)
        ]
        context = f"done, ({', '.join(tensors)},), ({''.join(f'{s}, ' for s in scalars)})"
        lines += [f"bases = pack({', '.join([*pointers, *scalars, *self.words])})", "done = counter()"]
        if any(op.symbol is note_for_undo for op in self.ops):
            lines.append(f"on_failure(partial(run.undo, {context}))")
        lines += ["while status := launch(table, bases, done):", f"    run.recover(status, {context})"]
        results = []
        for x in self.outputs:
            at = plan.places[x][0]
            is_retyped = at < count and self.inputs[at].type != x.type
            results.append(tensors[at] + (f".as_strided_({x.shape}, {x.type.strides})" if is_retyped else ""))
        lines.append(f"return ({''.join(f'{result}, ' for result in results)})")
        formats = "P" * self.tensors + "".join("d" if isinstance(s, Float) else "q" for s in self.scalars)
        namespace = self.namespace() | {
            "torch": torch,
            "pack": struct.Struct(formats + "q" * len(self.words)).pack,
            "counter": ctypes.c_int64,
            "launch": self.launch,
            "table": self.table.buffer_info()[0],
            "on_failure": on_failure,
            "partial": partial,
            "run": self,
        }
        source = "\n    ".join([f"def kernels({', '.join([*tensors[:count], *scalars])}):", *lines])
        return define(source + "\n", "kernels", namespace)

    def undo(self, done: ctypes.c_int64, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        for op, end in zip(reversed(self.ops), reversed(self.ends)):
            if op.symbol is note_for_undo and end <= done.value:
                put_back(*self.real(op.args, tensors, scalars))

    def real(self, tree: Any, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> Any:
        """`tree` with tensors and numbers in place of its values and sizes."""
        numbers: dict[Variable | Float, Any] = dict(zip(self.scalars, scalars))

        def of(x: Value | Expr | Float) -> Any:
            if not isinstance(x, Value):
                return numbers[x] if isinstance(x, Float) else expr.evaluate(x, numbers.__getitem__)
            at, offset = self.plan.places[x]
            shape, strides = map_leaves((x.shape, x.type.strides), Expr, of)
            start = tensors[at].storage_offset() + offset // x.dtype.itemsize
            return (
                tensors[at]
                .new_empty(0, dtype=x.dtype)
                .set_(tensors[at].untyped_storage(), start, shape, strides)
            )

        return map_leaves(tree, (Value, Expr, Float), of)
