"""Finds attention in a trace: product, pointwise score, softmax, pointwise factor, product."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from tracefuse.tracer import composites, ops, prims
from tracefuse.tracer.analysis import producers
from tracefuse.tracer.expr import hint
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Kind, Op, Value, flatten, leaves
from tracefuse.tracer.traits import has_empty, is_matmul

from .factors import (
    REARRANGING,
    Label,
    Labels,
    are_equal,
    arranged,
    finest,
    fresh,
    of_argument,
    of_result,
    shape_of,
)

_LONGEST_CHAIN = 64  # ops between the first product and the softmax
Labelled = tuple[Value, Labels]


def is_pointwise(op: Op) -> bool:
    """Whether `op` can be applied in any shape, element by element."""
    if op.symbol in (prims.copy, prims.check) or not isinstance(op.result, Value):
        return False
    parts = all(part.symbol.kind is Kind.ELEMENTWISE for part in flatten([op]))
    return parts and all(x.shape == op.result.shape for x in op.inputs)


@dataclass(frozen=True)
class Match:
    """`chain` has the ops from the first product to the last one, and `labels` those of their results.

    `end` is the last product, or a copy of its result in another layout.
    """

    chain: list[Op]
    end: Op
    labels: dict[Value, Labels]
    softmax: Op
    operands: tuple[Labelled, Labelled, Labelled]  # queries, keys and values, before any copy for a product
    keys: Label
    depth: Label
    width: Label

    @cached_property
    def shared(self) -> list[Label]:
        """The batch dims in which keys or values differ."""
        varying = finest(*self.operands[1][1], *self.operands[2][1])
        return [[f] for f in self._batch if f in varying]

    @cached_property
    def rows(self) -> list[Label]:
        """The dims of queries that share keys and values. The longest comes last."""
        shared = finest(*self.shared)
        dims = [[f for f in finest(label) if f not in shared] for label in self._query_labels]
        queries = max(reversed(dims), key=lambda label: hint(shape_of([label])[0]), default=[])
        return [*([f] for f in self._batch if f not in (*shared, *queries)), queries]

    @property
    def scores(self) -> Labels:
        return [*self.shared, *self.rows, self.keys]

    @property
    def results(self) -> Labels:
        return [*self.shared, *self.rows, self.width]

    @property
    def factors(self) -> list[Value]:
        """What the weights are multiplied or divided by."""
        after = self.chain[self.chain.index(self.softmax) + 1 : -1]
        return [x for op in after for x in op.inputs if x not in self.labels]

    @property
    def order(self) -> tuple[int, ...]:
        """The dims of the results from slow to fast in memory, as `end` has them."""
        labels, results = self.labels[self.end.result], self.results
        stored = finest(*(labels[dim] for dim in self.end.result.type.order))
        places = [stored.index(finest(label)[0]) if label else -1 for label in results]
        return (*sorted(range(len(results) - 1), key=places.__getitem__), len(results) - 1)

    def arguments(self) -> tuple[Value, Value, Value]:
        """Queries, keys and values as the op `attention` takes them."""
        batch = [*self.shared, *[[]] * (len(self.rows) - 1)]
        query, key, value = self.operands
        return (
            arranged(*query, [*self.shared, *self.rows, self.depth]),
            arranged(*key, [*batch, self.keys, self.depth]),
            arranged(*value, [*batch, self.keys, self.width]),
        )

    @property
    def _query_labels(self) -> Labels:
        dim = self.softmax.args[1]
        return [label for at, label in enumerate(self.labels[self.softmax.result]) if at != dim]

    @property
    def _batch(self) -> Label:
        return finest(*self._query_labels)


class Matcher:
    """`visible` has the values that the caller gets, whose gradients must still pass through them."""

    def __init__(self, live: Sequence[Op], visible: Container[Value]) -> None:
        self.ops, self.visible, self.producer = live, visible, producers(live)
        self.order = {op: position for position, op in enumerate(live)}
        self.ends: set[Value] = set()  # of the matches so far
        self.users: dict[Value, list[Op]] = {}
        for op in live:
            for value in dict.fromkeys(op.inputs):
                self.users.setdefault(value, []).append(op)

    def matches(self) -> Iterator[Match]:
        """No two share a product."""
        taken: set[Op] = set()
        for op in self.ops:
            if op.symbol is composites.softmax and op.result.dtype == torch.float32:
                match = self._match(op)
                if match is not None and match.chain[0] not in taken:
                    taken.add(match.chain[-1])
                    self.ends.add(match.end.result)
                    yield match

    def _match(self, softmax: Op) -> Match | None:
        scores, dim, _ = softmax.args
        start = [fresh(size) for size in scores.shape]
        keys = start[dim]
        labels: dict[Value, Labels] = {softmax.result: start}
        after = self._to_last_product(softmax, labels)
        chains = (self._from_product(first, softmax) for first in self._products_before(scores))
        before = next(filter(None, chains), None)
        if not keys or not after or not before or not self._label(before, softmax, labels):
            return None
        first, last = before[0], after[-1]
        if any(has_empty(op) or len({x.dtype for x in op.inputs}) > 1 for op in (first, last)):
            return None

        *batch, rows, columns = labels[first.result]
        left, right = first.args[-2:]
        depth = fresh(left.shape[-1])
        query, key = (left, [*batch, rows, depth]), (right, [*batch, depth, columns])
        if not set(finest(keys)) <= set(finest(columns)):
            query, key, columns = key, query, rows

        is_left = last.args[0] in labels
        value = last.args[is_left]
        *batch, rows, inner = labels[last.args[not is_left]]
        width = fresh(value.shape[-1 if is_left else -2])
        if is_left:
            values, labels[last.result] = [*batch, inner, width], [*batch, rows, width]
        else:
            values, labels[last.result], inner = [*batch, width, rows], [*batch, width, inner], rows
        if not are_equal([inner], [keys]) or not set(finest(keys)) <= set(finest(columns)):
            return None
        operands = self._source(*query), self._source(*key), self._source(value, values)
        end = self._copy_after(last, labels) or last
        return Match([*before, softmax, *after], end, labels, softmax, operands, keys, depth, width)

    def _copy_after(self, op: Op, labels: dict[Value, Labels]) -> Op | None:
        while (user := self._only_user(op.result)) is not None and user.symbol in REARRANGING:
            found = of_result(user, labels[op.result])
            if found is None:
                break
            labels[user.result], op = found, user
            if op.symbol is prims.copy:
                return op
        return None

    def _only_user(self, value: Value) -> Op | None:
        users = self.users.get(value, [])
        is_alone = len(users) == 1 and users[0].inputs.count(value) == 1 and value not in self.visible
        return users[0] if is_alone else None

    def _to_last_product(self, op: Op, labels: dict[Value, Labels]) -> list[Op] | None:
        """The weights may be rounded and multiplied by something, as dropout does."""
        chain = []
        while (user := self._only_user(op.result)) is not None:
            chain.append(user)
            if user.symbol.run in (aten.mm.default, aten.bmm.default):
                return chain
            scales = user.symbol is prims.mul or (user.symbol is prims.div and user.args[0] is op.result)
            rounds = user.symbol is prims.convert and ops.compute_dtype(user.result.dtype) == torch.float32
            is_linear = scales or rounds or user.symbol in REARRANGING
            found = of_result(user, labels[op.result]) if is_linear else None
            if found is None:
                break
            labels[user.result], op = found, user
        return None

    def _products_before(self, scores: Value) -> Iterator[Op]:
        pending, seen = [scores], {scores}
        while pending and len(seen) < 4 * _LONGEST_CHAIN:
            op = self.producer.get(pending.pop())
            if op is not None and is_matmul(op):
                yield op
            elif op is not None and (op.symbol in REARRANGING or is_pointwise(op)):
                pending += [x for x in reversed(op.inputs) if x not in seen]
                seen.update(op.inputs)

    def _from_product(self, first: Op, softmax: Op) -> list[Op] | None:
        """The ops that depend on `first`, if they are pointwise and nothing but the softmax reads them."""
        chain, pending = {first}, [first]
        while pending:
            value = pending.pop().result
            users = [op for op in self.users.get(value, []) if op is not softmax and op not in chain]
            fits = all(op.symbol in REARRANGING or is_pointwise(op) for op in users)
            if not fits or value in self.visible or len(chain) > _LONGEST_CHAIN:
                return None
            chain.update(users)
            pending += users
        return sorted(chain, key=self.order.__getitem__)

    def _label(self, chain: list[Op], softmax: Op, labels: dict[Value, Labels]) -> bool:
        """Whether each score depends on one dot product alone, which is not so in `s + s.mT`."""
        results = set(leaves([op.result for op in chain], Value))
        labels[softmax.args[0]] = labels[softmax.result]
        for op in reversed(chain[1:]):
            found = of_argument(op, labels[op.result]) if op.result in labels else None
            for x in results.intersection(op.inputs):
                if found is None or not are_equal(labels.setdefault(x, found), found):
                    return False
        return True

    def _source(self, x: Value, labels: Labels) -> Labelled:
        """What `x` was copied or repeated from for the product's sake."""
        while x not in self.visible and x not in self.ends and (op := self.producer.get(x)) is not None:
            found = of_argument(op, labels) if op.symbol in (*REARRANGING, prims.broadcast) else None
            if found is None:
                break
            x, labels = op.args[0], found
        return x, labels
