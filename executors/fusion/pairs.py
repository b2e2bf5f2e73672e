"""Turns complex tensors into real ones with a last dim of two, which is all that kernels know of them.

The decompositions have written the arithmetic in terms of the parts, so the ops that are left only move, add,
split and join complex numbers. Torch and the caller get complex views of the kernels' results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import Size
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Kind, Op, Operand, Symbol, TensorType, Trace, Value, builder
from tracefuse.tracer.traits import has_complex

_AS_REAL, _AS_COMPLEX = operator(aten.view_as_real.default), operator(aten.view_as_complex.default)
_Pairs = Callable[[Operand], Value]


def _paired(type: TensorType) -> TensorType:
    strides = (*(2 * stride for stride in type.strides), 1)
    return TensorType((*type.shape, 2), type.dtype.to_real(), type.device, strides)


def _part(pairs: Value, which: int) -> Value:
    return ops.reshape(ops.narrow(pairs, pairs.rank - 1, which, 1), pairs.shape[:-1])


def _joined(real: Value, imag: Value) -> Value:
    return prims.cat(tuple(ops.unsqueeze(part, [part.rank]) for part in (real, imag)), real.rank)


def _alike(symbol: Symbol, pairs: _Pairs, out: TensorType, z: Value, *rest: Any) -> Value:
    """The same op, for one that leaves later dims alone."""
    return symbol(pairs(z), *rest)


def _convert(pairs: _Pairs, out: TensorType, x: Value, _: Any) -> Value:
    if x.dtype.is_complex:
        return prims.convert(pairs(x), out.dtype)
    real = ops.convert(x, out.dtype)
    return _joined(real, ops.full_like(real, 0))


def _sum(pairs: _Pairs, out: TensorType, z: Value, dims: tuple[int, ...]) -> Value:
    """Along memory each part is a row. Together they would be two long columns, which are slower."""
    if [dim for dim in z.type.order if z.shape[dim] != 1 or dim in dims][-1] in dims:
        return _joined(*(prims.sum(_part(pairs(z), which), dims) for which in (0, 1)))
    return prims.sum(pairs(z), dims)


def _where(pairs: _Pairs, out: TensorType, condition: Value, a: Operand, b: Operand) -> Value:
    return ops.where(ops.unsqueeze(condition, [condition.rank]), pairs(a), pairs(b))


def _overlay(
    pairs: _Pairs, out: TensorType, z: Value, patch: Value, dim: int, start: Size, step: Size
) -> Value:
    return prims.overlay(pairs(z), pairs(patch), dim, start, step)


# A rule gets what turns an operand into pairs, the result's type as a real tensor, and the op's arguments.
RULES: dict[Symbol, Callable[..., Value]] = {
    **{s: partial(_alike, s) for s in (prims.narrow, prims.flip, prims.take, prims.neg)},
    prims.broadcast: lambda pairs, out, z, shape: ops.expand(pairs(z), out.shape),
    prims.reshape: lambda pairs, out, z, shape: ops.reshape(pairs(z), out.shape),
    prims.permute: lambda pairs, out, z, dims: ops.permute(pairs(z), (*dims, z.rank)),
    prims.copy: lambda pairs, out, z, strides: prims.copy(pairs(z), out.strides),
    prims.full: lambda pairs, out, shape, fill, *_: prims.copy(
        ops.expand(pairs(fill), out.shape), out.strides
    ),
    prims.cat: lambda pairs, out, parts, dim: prims.cat(tuple(map(pairs, parts)), dim),
    prims.add: lambda pairs, out, z, w: pairs(z) + pairs(w),
    prims.real: lambda pairs, out, z: prims.copy(_part(pairs(z), 0), out.strides),
    prims.imag: lambda pairs, out, z: prims.copy(_part(pairs(z), 1), out.strides),
    prims.complex: lambda pairs, out, real, imag: _joined(real, imag),
    prims.sum: _sum,
    prims.convert: _convert,
    prims.where: _where,
    prims.overlay: _overlay,
}


def has_rule(op: Op) -> bool:
    """A cast that drops the imaginary part is left to torch, which warns of it."""
    return op.symbol in RULES and (op.symbol is not prims.convert or op.result.dtype.is_complex)


def as_pairs(trace: Trace, claims: Callable[[Op], bool]) -> Trace:
    """Rewrite the complex ops that an executor `claims`. Views stay, for as long as torch reads them."""
    if not any(has_complex(op) and claims(op) for op in trace.ops):
        return trace
    known: dict[Value, Value] = {}

    def apply(op: Op) -> Value:
        out = _paired(op.result.type) if op.result.dtype.is_complex else op.result.type

        def pairs(x: Operand) -> Value:
            if isinstance(x, Value):
                return read(x)
            parts = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
            return _joined(*(ops.full((), part, out.dtype, out.device) for part in parts))

        return RULES[op.symbol](pairs, out, *op.args)

    def read(z: Value) -> Value:
        if z not in known:
            known[z] = behind_views(z)
        return known[z]

    def behind_views(z: Value) -> Value:
        op = builder().producers.get(z)
        if op is not None and op.symbol is _AS_COMPLEX:
            return op.args[0]
        if op is not None and op.symbol.run is aten._conj.default:
            return _joined(_part(read(op.args[0]), 0), -_part(read(op.args[0]), 1))
        if op is not None and op.symbol in RULES and op.symbol.kind is Kind.VIEW:
            return apply(op)
        return builder().add(_AS_REAL, (z,), {}, Value(_paired(z.type)))

    def rule(op: Op) -> Value | None:
        if op.symbol is _AS_REAL:
            return read(op.args[0])
        if op.symbol.kind is Kind.VIEW or not (has_complex(op) and claims(op)):
            return None
        result = apply(op)
        if not op.result.dtype.is_complex:
            return result
        strides = _paired(op.result.type).strides  # torch wants even ones, also in dims of size 1
        result = result if result.type.strides == strides else prims.copy(result, strides)
        return builder().add(_AS_COMPLEX, (result,), {}, Value(op.result.type))

    return rewrite(trace, "complex as pairs", rule, prune=True)
