"""Lowers attention to a kernel: where its matrices lie, and what becomes of one dot product."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from tracefuse.tracer import expr, prims
from tracefuse.tracer.analysis import producers
from tracefuse.tracer.expr import Size, ceil_divide, hint
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.trace import Op, TensorType, Trace, Value
from tracefuse.tracer.traits import arguments_by_name
from tracefuse.transforms.passes.attention.operators import (
    Score,
    attention,
    attention_backward,
    flash_attention_backward,
)

from .anchors import position
from .intervals import number
from .loops import TRUE, Axis, Fold, Kernel, Node, Store, axes_of, count, holds, linear, load, make
from .lowering import Lowering, Point, converted, offset, scalar
from .machine import Machine
from .schedule import schedule

_SMALL_GRADIENT = 1 << 14  # elements; its parts are added up in float64
_FEWEST_TASKS = 4


@dataclass(frozen=True)
class Matrix:
    """For each entry of the batch, a matrix in `buffer`. `start` varies with the batch's axes."""

    buffer: Value
    start: Size
    row: Size
    column: Size
    element: Node


@dataclass(frozen=True)
class Pointwise:
    """Functions of the nodes `dots` and `cotangent`, which is that of the score."""

    score: Node
    factor: Node | None = None  # of the weight
    learned: tuple[Node, ...] = ()  # the terms that need a gradient
    slope: Node | None = None  # the gradient of `dots`
    gradients: tuple[Store, ...] = ()  # of the score's operands


@dataclass(frozen=True, eq=False)
class AttentionKernel(Kernel):
    """`outer` has the axes of `shared` and `members`, and the queries; `serial` the keys and the depth.

    `matrices` go by the names in attention.h. If `chain` is not 0, a task takes so many points of `shared`.
    """

    anchor: Op = field(kw_only=True)
    shared: tuple[Axis, ...] = field(kw_only=True)
    members: tuple[Axis, ...] = field(kw_only=True)
    chain: Size = field(kw_only=True)
    matrices: Mapping[str, Matrix] = field(kw_only=True)
    origins: Mapping[Value, Node] = field(kw_only=True)  # the load of each input's first element
    dots: Node = field(kw_only=True)
    cotangent: Node = field(kw_only=True)
    pointwise: Pointwise = field(kw_only=True)
    safe: bool = field(kw_only=True)

    @property
    def family(self) -> str:
        return self.anchor.symbol.name.removeprefix("flash_")

    @property
    def multiplications(self) -> Size:
        """Two products in forward; in backward the scores again, and four more."""
        keys, depth, width = (axis.extent for axis in (*self.serial, *self.inner))
        each = depth + width if self.pointwise.slope is None else 3 * depth + 2 * width
        return count(self.outer) * keys * each

    @cached_property
    def indices(self) -> list[Size]:
        strides = (size for x in self.matrices.values() for size in (x.start, x.row, x.column))
        return [*Kernel.indices.func(self), *strides]  # type: ignore[attr-defined]


def _given(name: str, *args: Node) -> Node:
    """A value that the main loop computes from these."""
    return make(name, torch.float32, args)


class _TraceLowering(Lowering):
    """Lowers a trace of primitives, whose inputs' elements come from `inputs`."""

    def __init__(self, trace: Trace, inputs: Sequence[Callable[[Point, Node], Node]]) -> None:
        super().__init__(producers(trace.ops), {})
        self.inputs = dict(zip(trace.inputs, inputs, strict=True))

    def at(self, value: Value, point: Point, mask: Node = TRUE) -> Node:
        return self.inputs[value](point, mask) if value in self.inputs else super().at(value, point, mask)


class _Builder:
    def __init__(self, op: Op, made: Sequence[Value], inlined: Mapping[Value, Op], machine: Machine) -> None:
        self.op, self.made, self.machine, self.lowering = op, made, machine, Lowering(inlined, {})
        self.matrices: dict[str, Matrix] = {}
        self.later: list[Kernel] = []
        self.chain: Size = 0

    def open(self, shared: Sequence[Size], members: Sequence[Size], query: Value, value: Value) -> None:
        self.shared, self.members = ([*map(Axis, sizes)] for sizes in (shared, members))
        self.row, self.depth = map(Axis, query.shape[-2:])
        self.column, self.width = map(Axis, value.shape[-2:])

    def element(self, x: Value, point: Point, mask: Node = TRUE) -> Node:
        """`x` is in memory, or is a view of what is."""
        first = self.lowering.at(x, (0,) * x.rank)
        return load(first.attr, first.index + offset(x, point), mask)

    def place(self, tensors: Mapping[str, Value], of_queries: Point, of_keys: Point) -> None:
        """Note the matrices that the kernel reads or is to write. The points leave out their own dims."""
        for name, x in tensors.items():
            if x in self.op.outputs and x not in self.made:
                continue
            is_keys = name in ("K", "V", "DK", "DV")
            batch, axes = (of_keys, [self.column]) if is_keys else (of_queries, [self.row])
            if name not in ("PEAK", "SCALE"):
                axes.append(self.depth if name in ("Q", "K", "DQ", "DK") else self.width)
            element = self.element(x, (*batch, *map(position, axes)))
            row, column, *_ = *x.type.strides[len(batch) :], 1
            start = expr.substitute(element.index, dict.fromkeys(axes, 0))
            self.matrices[name] = Matrix(element.attr, start, row, 1 if x.shape[-1] == 1 else column, element)
        self.dots = _given("dots", self.matrices["Q"].element, self.matrices["K"].element)
        read = [
            x.element
            for name, x in self.matrices.items()
            if name not in ("Q", "K") and x.buffer not in self.made
        ]
        self.cotangent = _given("softmax_backward", *read)

    def kernels(self, pointwise: Pointwise, safe: bool) -> list[Kernel]:
        parts = [pointwise.score, pointwise.factor, pointwise.slope, self.matrices["V"].element, self.dots]
        is_backward = "COTANGENT" in self.matrices
        result = _given(self.op.symbol.name, *filter(None, parts), *[self.cotangent][:is_backward])
        stores = [
            Store(x.buffer, x.element.index, result) for x in self.matrices.values() if x.buffer in self.made
        ]
        stores += [
            Store(s.buffer, s.offset, _given("accumulate", s.value, result)) for s in pointwise.gradients
        ]
        kernel = AttentionKernel(
            (*self.shared, *self.members, self.row),
            (self.column, self.depth),
            (self.width,),
            tuple(stores),
            anchor=self.op,
            shared=tuple(self.shared),
            members=tuple(self.members),
            chain=self.chain,
            matrices=self.matrices,
            origins={x: self.element(x, (0,) * x.rank) for x in self.op.inputs},
            dots=self.dots,
            cotangent=self.cotangent,
            pointwise=pointwise,
            safe=safe,
        )
        return [kernel, *self.later]

    # Torch's kernel

    def flash(self) -> list[Kernel]:
        given, is_backward = arguments_by_name(self.op), self.op.symbol is flash_attention_backward
        query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
        self.open(key.shape[:2], [query.shape[1] // key.shape[1]], query, value)
        batch, group = map(position, self.shared)
        head = group * self.members[0].extent + position(self.members[0])
        tensors = {"Q": query, "K": key, "V": value}
        if is_backward:
            tensors |= {"COTANGENT": given["grad_out"], "OUT": given["out"], "PEAK": given["logsumexp"]}
        tensors |= dict(zip(["DQ", "DK", "DV"] if is_backward else ["OUT", "PEAK"], self.op.outputs))
        self.place(tensors, (batch, head), (batch, group))

        row, column, score = position(self.row), position(self.column), self.dots
        scale = scalar(query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"], torch.float32)
        if given["is_causal"]:
            score = make("where", torch.float32, (holds(row - column), score, number(-math.inf)))
        score = make("mul", torch.float32, (score, scale))
        if mask is not None:
            point = (batch, head, row, column)[-mask.rank :]
            addend = self.element(mask, tuple(0 if size == 1 else i for i, size in zip(point, mask.shape)))
            score = make("add", torch.float32, (score, addend))
        slope = make("mul", torch.float32, (self.cotangent, scale)) if is_backward else None
        return self.kernels(Pointwise(score, slope=slope), safe=True)

    # Attention that was written by hand

    def written(self) -> list[Kernel]:
        (query, key, value, *operands), _, definition, *hints = self.op.args
        score: Score = definition.score
        batch = query.shape[:-2]
        varying = sum(size != 1 for size in key.shape[:-2])
        self.open(batch[:varying], batch[varying:], query, value)
        of_queries = tuple(map(position, (*self.shared, *self.members)))
        tensors = {"Q": query, "K": key, "V": value}
        tensors |= dict(zip(["OUT", "PEAK", "SCALE"], hints or self.op.outputs))
        if hints:
            tensors |= {"COTANGENT": operands.pop(), **dict(zip(["DQ", "DK", "DV"], self.op.outputs))}
        self.place(tensors, of_queries, (*of_queries[:varying], *[0] * len(self.members)))

        self.point = (*of_queries, position(self.row), position(self.column))
        terms = self._terms(score, operands)
        formula = score.derivative if hints else score.primitives
        inputs = [self.dots, *terms, *([self.cotangent] if hints else [])]
        lowering = _TraceLowering(formula, [lambda point, mask, node=node: node for node in inputs])  # type: ignore[misc]
        nodes = [number(0) if y is None else lowering.at(y, self.point) for y in formula.outputs]
        results = len(score.formula.outputs)
        factor = nodes[1] if results > 1 else None
        learned = tuple(term for term, source in zip(terms, score.sources) if source is not None)
        if not hints:
            return self.kernels(Pointwise(nodes[0], factor, learned), score.safe)
        gradients = self._gradients(score, operands, nodes[results + 1 :])
        return self.kernels(Pointwise(nodes[0], factor, learned, nodes[results], gradients), score.safe)

    def _terms(self, score: Score, operands: Sequence[Value]) -> list[Node]:
        readers = [lambda point, mask, x=x: self.element(x, point, mask) for x in operands]
        lowering = _TraceLowering(score.terms, readers)
        return [lowering.at(term, self.point) for term in score.terms.outputs]

    def _gradients(self, score: Score, operands: list[Value], values: list[Node]) -> tuple[Store, ...]:
        """Each is added where its term was read. Tasks that would meet there have a part each."""
        sources = [(term, at) for term, at in enumerate(score.sources) if at is not None]
        results = dict(zip(sorted(at for _, at in sources), self.op.outputs[3:]))
        places = self._terms(score, [results.get(at, x) for at, x in enumerate(operands)])
        wanted = [(results[at], places[term].index, x) for (term, at), x in zip(sources, values)]
        wanted = [item for item in wanted if item[0] in self.made]
        if not wanted:
            return ()
        gathers = any(op.symbol is prims.take for op in score.terms.ops)
        tasks: list[Axis] = list(self.shared)

        def meeting(index: Size) -> list[Axis]:
            return [
                axis for axis in tasks if axis.extent != 1 and (gathers or not _steps_evenly(index, axis))
            ]

        # Parts of a large gradient cost memory, so one task takes all that meet, while enough tasks are left.
        for index in (index for result, index, _ in wanted if not _is_small(result)):
            for axis in reversed(meeting(index)):
                if hint(count(tasks)) >= _FEWEST_TASKS * hint(axis.extent):
                    tasks.remove(axis)
        chained = [axis for axis in self.shared if axis not in tasks]
        self.shared, joined = [*tasks, *chained], max(1, hint(count(tasks)) // self.machine.tasks)
        self.chain = count(chained) * joined
        stores = []
        for result, index, value in wanted:
            parts, part = count(meeting(index)), linear(meeting(index))
            if _is_small(result) and parts != 1:
                parts, part = ceil_divide(count(tasks), joined), linear(tasks) // joined
            stores.append(self._added(result, index, value, parts, part))
        return tuple(stores)

    def _added(self, result: Value, index: Size, value: Node, parts: Size, own: Size) -> Store:
        dtype = torch.float64 if _is_small(result) else torch.float32
        if parts == 1 and dtype == result.dtype:
            return Store(result, index, value, "sum")
        part, place, shape = Axis(parts), Axis(result.numel), (parts, result.numel)
        buffer = Value(TensorType(shape, dtype, result.device, dense_strides(shape)), "parts")
        total = load(buffer, offset(buffer, (position(part), position(place))))
        over, kept = (tuple([axis][: axis.extent != 1]) for axis in (part, place))
        if over:
            total = make("reduce", dtype, (total,), attr=Fold("sum", over, kept))
        store = Store(result, position(place), converted(total, result.dtype))
        self.later += schedule([*over, *kept], [store], self.machine)
        return Store(buffer, offset(buffer, (own, index)), converted(value, dtype), "sum")


def _is_small(gradient: Value) -> bool:
    return hint(gradient.numel) <= _SMALL_GRADIENT


def _steps_evenly(index: Size, axis: Axis) -> bool:
    along, rest = expr.partition(index, lambda monomial, _: axis in monomial)
    return along != 0 and axis not in axes_of(rest) and axes_of(along) == {axis}


def lower_attention(
    op: Op, made: Sequence[Value], inlined: Mapping[Value, Op], machine: Machine
) -> list[Kernel]:
    """The kernels that store the results of `op` that are in `made`."""
    builder = _Builder(op, made, inlined, machine)
    return builder.written() if op.symbol in (attention, attention_backward) else builder.flash()
