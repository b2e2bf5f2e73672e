"""Chooses the *roots*, the values with a place in a loop nest. Others are computed where they are used."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tracefuse.tracer import prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.trace import Kind, Op, Value

_LOOPS = (Kind.REDUCTION, Kind.SCAN, Kind.SCATTER, Kind.CONTRACTION)
_SAME_POINT = {prims.permute, prims.reshape, prims.broadcast}
COSTLY = frozenset(
    """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    erf erfc lgamma pow atan2 hypot approx_exp approx_tanh keeps""".split()
)
_UNPACKING = {prims.bitwise_and, prims.shift_right, prims.cat, prims.copy}
_DEQUANTIZING = {*_UNPACKING, prims.convert, prims.mul, prims.add, prims.sub}
_MAX_PROLOGUE_OPS = 24
_MAX_OPS = 120  # in one expression: bounds recursion, and the work that is repeated
_MAX_SHARED_OPS = 40  # in an expression that several loop nests each compute
_MAX_TABLE_OPS = 16  # on positions alone, like the weights of an interpolation; with more they become a table
_MAX_POINTS = 6  # at which one loop nest computes a value, as a chain of shifts would


@dataclass
class Roots:
    inlined: dict[Value, Op]
    stored: set[Value]  # needed in memory by torch or the caller
    reads: dict[Op, dict[Value, None]]  # for each op, the values in memory or the roots that it needs


def choose_roots(
    ops: Sequence[Op], outputs: Sequence[Value], claimed: Container[Op], short_axis: int = 0
) -> Roots:
    stored = set(outputs)
    roots: set[Value] = set()
    users: dict[Value, list[Op]] = {}
    paths: dict[Value, dict[Op, set[int]]] = {}  # the loop nests that want a value, and their ways to it
    stretched: dict[Value, int] = {}  # how often broadcasts would have each element computed
    in_every_row: set[Value] = set()  # those that cannot be computed outside the innermost loop
    producer = {op.result: op for op in ops if op in claimed}
    shuffled: set[Value] = set()  # read across a short axis: as roots they could not join their readers
    for op in reversed(ops):
        kind, result = op.symbol.kind, op.result
        if op not in claimed or (kind is Kind.VIEW and result in stored):
            stored.update(op.inputs)
        if op not in claimed:
            continue
        if kind is Kind.CONTRACTION:
            bases = (_behind_views(value, producer) for value in op.inputs)
            stored.update(x for x in bases if op.symbol is not prims.product or not _is_prologue(x, producer))
        wanted = paths.get(result, {})
        if kind is not Kind.VIEW and (
            result in stored or kind in _LOOPS or (op.inputs and _too_many_points(wanted))
        ):
            roots.add(result)
            wanted = {op: {0}}
        if op.symbol is prims.narrow and op.args[3] == 1 and hint(op.args[0].shape[op.args[1]]) <= short_axis:
            wanted = {nest: {hash(op.args[1:3])} for nest in wanted}  # one entry, whichever way led here
            shuffled.add(op.args[0])
        elif kind is not Kind.ELEMENTWISE and op.symbol not in _SAME_POINT:
            wanted = {nest: {hash((way, op)) for way in ways} for nest, ways in wanted.items()}
        for value in op.inputs:
            users.setdefault(value, []).append(op)
            if result in shuffled and result not in roots:
                shuffled.add(value)
            known = paths.setdefault(value, {})
            for nest, ways in wanted.items():
                # A few nests are enough to tell that a value is shared; any with several ways matters.
                if len(known) < 4 or nest in known or (len(ways) > 1 and len(known) < 32):
                    known.setdefault(nest, set()).update(ways)
            repeats = stretched.get(result, 1) if kind is Kind.VIEW else 1
            if op.symbol is prims.broadcast:
                repeats *= hint(result.numel) // max(hint(value.numel), 1)
            stretched[value] = max(repeats, stretched.get(value, 1))
            if kind is Kind.VIEW and (result in in_every_row or _repeats_rows(op)):
                in_every_row.add(value)

    inlined: dict[Value, Op] = {}
    reads: dict[Op, dict[Value, None]] = {}
    work: dict[Value, frozenset[Op]] = {}
    # What follows a convolution pointwise is done in its kernel, and not by each pool or cat that reads it.
    epilogue = {op.result for op in ops if op.symbol is prims.convolution}
    for op in ops:
        reads[op] = {}
        for value in op.inputs:
            reads[op].update(reads[inlined[value]] if op in claimed and value in inlined else {value: None})
        if op not in claimed or op.result in roots:
            continue
        value = op.result
        is_pointwise = op.symbol.kind is Kind.ELEMENTWISE
        if (is_pointwise or op.symbol in _SAME_POINT) and not epilogue.isdisjoint(op.inputs):
            if is_pointwise and any(
                user.symbol.kind is not Kind.ELEMENTWISE for user in users.get(value, ())
            ):
                continue
            epilogue.add(value)
        behind = frozenset([op]).union(*(work.get(v, ()) for v in op.inputs))
        if op.symbol.kind is not Kind.VIEW:
            shared = len(paths.get(value, ())) > 1 and _times_read(value, users) > 1
            traffic = sum(min(v.type.nbytes, hint(value.numel) * v.dtype.itemsize) for v in reads[op])
            costly = any(o.symbol.name.removeprefix("prims.") in COSTLY for o in behind)
            most_traffic = (3 if value in shuffled else 1.4) * value.type.nbytes
            if (
                len(behind) > _MAX_OPS
                or (op.symbol is prims.convert and any(_is_sums(x, producer) for x in reads[op]))
                or (shared and (traffic > most_traffic or len(behind) > _MAX_SHARED_OPS))
                or (op.symbol is prims.take and value in in_every_row and stretched[value] >= 16)
                or (costly and stretched.get(value, 1) >= 4)
                or (not reads[op] and len(behind) > _MAX_TABLE_OPS and stretched.get(value, 1) >= 64)
            ):
                continue
        inlined[value], work[value] = op, behind
    return Roots(inlined, stored, reads)


def _behind_views(value: Value, producer: dict[Value, Op]) -> Value:
    while value in producer and producer[value].symbol.kind is Kind.VIEW:
        value = producer[value].args[0]
    return value


def _is_sums(value: Value, producer: dict[Value, Op]) -> bool:
    """Whether `value` is a contraction's float32 result, which is rounded before it goes to memory."""
    return value in producer and producer[value].symbol.kind is Kind.CONTRACTION


def _is_prologue(value: Value, producer: dict[Value, Op]) -> bool:
    """Whether `value` casts or dequantises tensors in memory, which a product can do as it reads."""
    found: set[Op] = set()
    sources: set[Value] = set()
    pending = [value]
    while pending and len(found) <= _MAX_PROLOGUE_OPS:
        op = producer.get(x := pending.pop())
        if op is None:
            sources.add(x)
        elif op.symbol.kind is not Kind.VIEW and op.symbol not in _DEQUANTIZING:
            return False
        elif op not in found:
            found.add(op)
            pending += op.inputs
    is_cast = all(op.symbol is prims.convert or op.symbol.kind is Kind.VIEW for op in found)
    is_packed = any(x.dtype.itemsize == 1 or not x.dtype.is_floating_point for x in sources)
    return not pending and (
        is_cast or (is_packed and sum(x.type.nbytes for x in sources) < value.type.nbytes)
    )


def _repeats_rows(op: Op) -> bool:
    return op.symbol is prims.broadcast and op.inputs[0].shape[-1:] == op.result.shape[-1:] != (1,)


def _too_many_points(paths: dict[Op, set[int]]) -> bool:
    return any(len(ways) > _MAX_POINTS for ways in paths.values())


def _times_read(value: Value, users: dict[Value, list[Op]]) -> Fraction:
    """How many ops use an element of `value` on average, directly or through views. Slices take a share."""
    total = Fraction()
    for op in users.get(value, ()):
        if op.symbol is prims.narrow:
            total += _times_read(op.result, users) * Fraction(hint(op.result.numel), hint(value.numel) or 1)
        else:
            total += _times_read(op.result, users) if op.symbol.kind is Kind.VIEW else 1
    return total
