"""Gathers what lies between attention's products into a `Score`."""

import math
from collections.abc import Callable, Container
from functools import partial

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import Producers
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.trace import Builder, Kind, Op, TensorType, Trace, Value, builder, flatten, map_leaves

from .factors import REARRANGING, arranged, shape_of
from .matching import Match, is_pointwise
from .operators import Score

Placement = Callable[[Value], Value]  # from some shape to that of the scores

_MOVES = (*REARRANGING, prims.broadcast, prims.narrow, prims.flip, prims.take)
_CHEAP = {
    *(
        prims.add,
        prims.sub,
        prims.mul,
        prims.div,
        prims.neg,
        prims.abs,
        prims.maximum,
        prims.minimum,
        prims.convert,
    ),
    *(prims.eq, prims.ne, prims.lt, prims.le, prims.where, prims.check, prims.iota, prims.full),
    *(prims.bitwise_and, prims.bitwise_or, prims.bitwise_xor, prims.bitwise_not, *_MOVES),
}
_SMALL_TABLE = 1 << 21  # elements; up to here, a costly function of the positions is kept for all heads
_MANY = 4
_MOST_OPS = 200


class ScoreBuilder:
    """Ops that make something as large as a head's scores move into the score. What they read is an operand.

    `active` values need a gradient, and those of the `visible` ones must pass through them.
    """

    def __init__(
        self, match: Match, producer: Producers, active: Container[Value], visible: Container[Value]
    ) -> None:
        self.match, self.producer, self.active, self.visible = match, producer, active, visible
        self.shape = shape_of(match.scores)
        self._operands: list[tuple[Value, Value]] = []  # each outside the score, and inside
        self._terms: list[tuple[Value, Value, int | None]] = []  # in `terms`, in `formula`, and the source
        self._making = Builder()
        self._copies: dict[Value, Value] = {}
        self._placed: dict[tuple[Value, Placement], Value] = {}

    def build(self) -> tuple[Score, tuple[Value, ...]]:
        """The score and its operands."""
        first, *rest, _ = self.match.chain
        softmax, dots = self.match.softmax, self._input(torch.float32)
        with Builder() as target:
            made = {first.result: self._product(first, dots)}
            for op in rest:
                place = self._placement(op.result)
                if op is softmax:
                    made[op.result] = ops.full(self.shape, 1, torch.float32, dots.device)
                elif op.symbol in REARRANGING or (op.symbol is prims.convert and softmax.result in made):
                    made[op.result] = made[op.args[0]]
                else:
                    inputs = {x: made[x] if x in made else self._term(x, place) for x in op.inputs}
                    wide = {x: ops.widen(y) for x, y in inputs.items()} if softmax.result in made else inputs
                    made[op.result] = _applied(op, wide)
        results = [made[softmax.args[0]], made[rest[-1].result]]
        results = results[: 1 if results[1] is made[softmax.result] else 2]
        outside, inside = (tuple(pair[side] for pair in self._operands) for side in (0, 1))
        terms, given, sources = zip(*self._terms) if self._terms else ((), (), ())
        formula = decompose(Trace("formula", (dots, *given), tuple(target.ops), tuple(results)))
        making = Trace("terms", inside, tuple(self._making.ops), terms)
        return Score(making, formula, sources, softmax.args[2]), outside

    def _input(self, dtype: torch.dtype) -> Value:
        return Value(
            TensorType(self.shape, dtype, self.match.softmax.result.device, dense_strides(self.shape))
        )

    def _placement(self, value: Value) -> Placement:
        return partial(arranged, labels=self.match.labels[value], wanted=self.match.scores)

    def _product(self, op: Op, dots: Value) -> Value:
        """The result of `mm` or `bmm`, or of their forms that add something."""
        alpha, beta = op.kwargs.get("alpha", 1), op.kwargs.get("beta", 1)
        if alpha != 1:
            dots = dots * alpha
        if len(op.args) == 3 and beta != 0:
            place = self._placement(op.result)
            addend = ops.widen(self._term(op.args[0], lambda x: place(ops.expand(x, op.result.shape))))
            dots = dots + (addend if beta == 1 else addend * beta)
        return ops.convert(dots, op.result.dtype)

    def _term(self, value: Value, place: Placement) -> Value:
        """`place(value)` in the formula. Pointwise ops that need a gradient are done there, in full shape."""
        if (value, place) not in self._placed:
            self._placed[value, place] = self._new_term(value, place)
        return self._placed[value, place]

    def _new_term(self, value: Value, place: Placement) -> Value:
        op, is_active = self.producer.get(value), value in self.active
        if is_active and op is not None and value not in self.visible and len(self._placed) < _MOST_OPS:
            if (
                op.symbol in _MOVES
                and (op.symbol.kind is Kind.VIEW or self._is_large(value))
                and not self._is_table(op)
            ):
                return self._term(op.args[0], partial(self._moved, op, place))
            if is_pointwise(op) and self._is_large(value):
                return _applied(op, {x: self._term(x, place) for x in op.inputs})
        source = len(self._operands) if is_active else None
        with self._making:
            term = place(self._operand(value) if is_active else self._copy(value))
        self._terms.append((term, self._input(value.dtype), source))
        return self._terms[-1][1]

    def _moved(self, op: Op, place: Placement, x: Value) -> Value:
        return place(op.symbol(x, *map_leaves(op.args[1:], Value, self._copy)))

    def _operand(self, value: Value) -> Value:
        self._operands.append((value, Value(value.type)))
        return self._operands[-1][1]

    def _copy(self, value: Value) -> Value:
        """`value` among the terms, without a gradient."""
        if value not in self._copies:
            op = self.producer.get(value)
            if op is not None and len(self._copies) < _MOST_OPS and self._moves_in(op):
                inputs = {x: self._copy(x) for x in op.inputs}
                self._copies[value] = _again(op, inputs)
            else:
                self._copies[value] = self._operand(value)
        return self._copies[value]

    def _moves_in(self, op: Op) -> bool:
        if not all(_is_index_arithmetic(part) for part in flatten([op])) or len(op.outputs) > 1:
            return False
        if op.symbol.kind is Kind.VIEW or self._is_positional(op.result):
            return True
        is_worth_storing = self._is_table(op) or (
            hint(op.result.numel) <= _SMALL_TABLE and not self._is_cheap(op)
        )
        return self._is_large(op.result) and not is_worth_storing

    def _is_table(self, op: Op) -> bool:
        """Whether `op` gathers something small that many entries of the batch read."""
        size = hint(op.result.numel)
        return (
            op.symbol is prims.take and size <= _SMALL_TABLE and size * _MANY <= hint(math.prod(self.shape))
        )

    def _is_large(self, value: Value) -> bool:
        return value.type.nbytes >= hint(self.shape[-2] * self.shape[-1]) * value.dtype.itemsize

    def _is_positional(self, value: Value, depth: int = 8) -> bool:
        """Whether it follows cheaply from positions and numbers. The kernel then sees what it is."""
        op = self.producer.get(value)
        if op is None or not depth or op.symbol not in _CHEAP or op.symbol is prims.take:
            return False
        return all(self._is_positional(x, depth - 1) for x in op.inputs)

    def _is_cheap(self, op: Op, depth: int = 12) -> bool:
        """Whether `op`, and the large values before it, cost less to compute for each head than to read."""
        if not _is_index_arithmetic(op) and not op.children:
            return True  # it is read from memory either way
        before = (self.producer[x] for x in op.inputs if x in self.producer and self._is_large(x))
        is_cheap = depth > 0 and all(part.symbol in _CHEAP for part in flatten([op]))
        return is_cheap and all(self._is_cheap(other, depth - 1) for other in before)


def _is_index_arithmetic(op: Op) -> bool:
    return op.symbol.kind is Kind.ELEMENTWISE or op.symbol in (*_MOVES, prims.iota, prims.full)


def _again(op: Op, values: dict[Value, Value]) -> Value:
    """The primitives of `op` on other inputs."""
    values = dict(values)
    for part in flatten([op]):
        values[part.result] = part.symbol(*map_leaves(part.args, Value, values.__getitem__))
    return values[op.result]


def _applied(op: Op, values: dict[Value, Value]) -> Value:
    """The pointwise `op` on inputs of another shape. An operator stays one, since its gradient is torch's."""
    args, kwargs = map_leaves((op.args, op.kwargs), Value, values.__getitem__)
    if op.symbol.infer or op.symbol.decompose:
        return op.symbol(*args)
    like = values[op.inputs[0]].type
    return builder().add(op.symbol, args, kwargs, Value(like.dense(dtype=op.result.dtype)))
