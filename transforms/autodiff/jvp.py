"""Forward-mode differentiation: each op is followed by ordinary ops that give its tangents.

`rule(tangents, out, *args)` is given the arguments with a tangent, or None, in place of each tensor.
NotImplemented asks for torch's formula.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import composites, indexing, ops, prims
from tracefuse.tracer.analysis import selected
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.printing import identifier
from tracefuse.tracer.rewrite import inline_escaping, needed_ops
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import (
    Builder,
    Kind,
    Op,
    Symbol,
    Trace,
    Value,
    builder,
    flatten,
    leaves,
    map_leaves,
)
from tracefuse.tracer.traits import draws, has_gradient, is_shape_only

from . import vjp_rules
from .torch_formula import differentiable, recorded, require_logical
from .vjp import is_differentiated_whole

RULES: dict[Symbol, Callable[..., Any]] = {}
# Random operators that only fill a tensor like their first argument.
_FILLS = ("aten.bernoulli.", "aten.normal_functional.", "aten.uniform.", "aten.exponential.")


def jvp(trace: Trace, inputs: Sequence[bool] | None = None) -> Trace:
    """The trace `(*inputs, *tangents) -> (*outputs, *tangents)`, from a decomposed one.

    It takes a tangent for each input that `inputs` selects, by default every float tensor. It gives one
    for each output: None if that depends on none of them.
    """
    given = {x: Value(x.type.dense(), "tangent") for x in selected(trace.inputs, inputs)}
    with Builder() as target:
        tangents = push_forward(trace.ops, given)
    outputs = (*trace.outputs, *map(tangents.get, trace.outputs))
    joint = inline_escaping(target.ops, outputs)
    return trace.after("jvp", joint, inputs=(*trace.inputs, *given.values()), outputs=outputs)


def push_forward(tape: Iterable[Op], given: dict[Value, Value]) -> dict[Value, Value]:
    """Add `tape` to the trace being built, and give the tangent of each value that has one."""
    target, tangents = builder(), dict(given)
    for whole in tape:
        target.append(whole)
        for op in flatten([whole], keep=lambda op: op.symbol in RULES or _has_formula_only(op)):
            if tangents.keys().isdisjoint(op.inputs) or not any(map(has_gradient, op.outputs)):
                continue
            target.follow(op)
            with target.nested() as added:
                pairs = zip(op.outputs, _pushed(op, tangents))
                found = {y: ops.convert(t, y.dtype) for y, t in pairs if t is not None and has_gradient(y)}
            target.ops += needed_ops(added, list(found.values()))
            tangents |= found
    return tangents


def _has_formula_only(op: Op) -> bool:
    return op.symbol not in vjp_rules.RULES and is_differentiated_whole(op)


def _pushed(op: Op, tangents: dict[Value, Value]) -> Sequence[Value | None]:
    if is_shape_only(op) or op.symbol.name.startswith(_FILLS):
        return ()
    if op.symbol in RULES:
        found = RULES[op.symbol](map_leaves(op.args, Value, tangents.get), op.result, *op.args, **op.kwargs)
        if found is not NotImplemented:
            return found if isinstance(found, tuple) else (found,)
    if draws(op):
        raise Unsupported(f"the tangent of {op.symbol} would need its random numbers", op.line)
    return _torch_formula(op, tangents)


def _total(terms: Iterable[Value | None]) -> Value | None:
    found = [term for term in terms if term is not None]
    return reduce(ops.add, found) if found else None


def _symmetric(rule: Callable[..., Any], tangents: Any, y: Value, *args: Any) -> Value | None:
    """The Jacobian for each argument is diagonal or symmetric, so the VJP rule serves both ways."""
    return _total(rule(t, y, *args)[at] for at, t in enumerate(tangents) if isinstance(t, Value))


def _linear(function: Callable[..., Any], tangents: Any, y: Any, *args: Any) -> Any:
    def operand(x: Any, t: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(operand, x, t))
        return (t or ops.full_like(x, 0)) if has_gradient(x) else x

    return function(*map(operand, args, tangents))


POINTWISE_COMPOSITES = (
    *(composites.sigmoid, composites.relu, composites.silu, composites.gelu, composites.gelu_tanh),
    *(composites.truncated_quotient, composites.spread, composites.power),
)
for _symbol, _rule in vjp_rules.RULES.items():
    if _symbol.kind is Kind.ELEMENTWISE or _symbol in POINTWISE_COMPOSITES:
        RULES[_symbol] = partial(_symmetric, _rule)
for _symbol in (composites.softmax, composites.standardize):
    RULES[_symbol] = partial(_symmetric, vjp_rules.RULES[_symbol])
for _symbol in (
    *(prims.broadcast, prims.permute, prims.narrow, prims.flip, prims.cat, prims.overlay, prims.take),
    *(prims.sum, composites.split, composites.pick),
    *(indexing.masked_assign, indexing.masked_sum, indexing.masked_add),
    *(prims.watch, prims.stop_gradient, prims.keep_gradient),  # `no_grad` does not stop a tangent
):
    RULES[_symbol] = partial(_linear, _symbol)

RULES[prims.reshape] = partial(_linear, ops.reshape)
RULES[prims.conform] = lambda ts, y, *_: ts[0]
RULES[prims.stop_tangent] = lambda ts, y, x: None
RULES[prims.put] = lambda ts, y, *args: (
    _linear(prims.put, ts, y, *args) if args[3] in ("sum", "set") else NotImplemented
)
RULES[prims.scan] = lambda ts, y, x, dim, how: prims.scan(ts[0], dim, how) if how == "sum" else NotImplemented
RULES[composites.log_softmax] = lambda ts, y, x, dim: (
    ts[0] - ops.sum(prims.exp(y) * ts[0], [dim], keepdim=True)
)
RULES[composites.variance] = lambda ts, y, x, dims: (
    2.0 * ops.mean(composites.centred(x, dims) * ts[0], dims, keepdim=True)
)


def _extreme(tangents: Any, y: Value, x: Value, dims: tuple[int, ...]) -> Value:
    winners = ops.convert(ops.eq(x, ops.unsqueeze(y, dims)), x.dtype)
    return ops.sum(winners * tangents[0], dims) / ops.sum(winners, dims)


def _bilinear(product: Any, tangents: Any, y: Value, a: Value, b: Value) -> Value | None:
    """The rule of a bilinear op. Unlike torch's formula, it skips the term of an absent tangent."""
    pairs = (pair for pair in ((tangents[0], b), (a, tangents[1])) if all(pair))
    return _total(recorded(product, pair)[0] for pair in pairs)


def _addmm(tangents: Any, y: Value, bias: Value, a: Value, b: Value, **scales: Any) -> Any:
    if scales:
        return NotImplemented
    shifted = tangents[0] and ops.expand(tangents[0], y.shape)
    return _total([_bilinear(aten.mm.default, tangents[1:], y, a, b), shifted])


def _custom(*_: Any) -> Any:
    raise Unsupported("jvp meets an autograd.Function", builder().line)


RULES.update({prims.amax: _extreme, prims.amin: _extreme, prims.custom_gradient: _custom})
RULES.update({operator(op): partial(_bilinear, op) for op in (aten.mm.default, aten.bmm.default)})
RULES[operator(aten.addmm.default)] = _addmm


def _torch_formula(op: Op, tangents: dict[Value, Value]) -> Sequence[Value | None]:
    """Torch's forward formula, recorded or else run. It wants a primal and its tangent dense and alike."""
    if op.symbol.name.startswith("gradient_of_"):
        raise Unsupported("jvp meets a gradient that torch works out at run time", op.line)
    require_logical(op)
    moving = [x for x in op.inputs if x in tangents]
    args, kwargs = map_leaves(
        (op.args, op.kwargs),
        Value,
        lambda x: ops.with_strides(x, x.type.dense().strides) if x in tangents else x,
    )
    given = tuple(ops.with_strides(tangents[x], x.type.dense().strides) for x in moving)
    symbol = _forward_of(op.symbol, tuple(x in tangents for x in op.inputs))
    try:
        found = recorded(symbol.run, (given, *args), kwargs, as_autograd_would=True)
    except NotImplementedError as error:
        raise Unsupported(f"torch has no forward derivative for {op.symbol}", op.line) from error
    except (Exception, Unsupported):  # it reads values, or has no fake kernel
        results = tuple(Value(y.type.dense()) for y in op.outputs if has_gradient(y))
        found = builder().add(symbol, (given, *args), kwargs, results)
    remaining = iter(found)
    return [next(remaining) if has_gradient(y) else None for y in op.outputs]


@cache
def _forward_of(symbol: Symbol, moving: tuple[bool, ...]) -> Symbol:
    def run(tangents: tuple[Tensor, ...], /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        def call(*duals: Tensor) -> tuple[Tensor, ...]:
            flags, remaining = iter(moving), iter(duals)
            given, options = map_leaves(
                (args, kwargs), Tensor, lambda x: next(remaining) if next(flags) else x
            )
            results = leaves(differentiable(symbol)(*given, **options), Tensor)
            return tuple(y for y in results if y.is_floating_point() or y.is_complex())

        primals = tuple(x for x, flag in zip(leaves((args, kwargs), Tensor), moving) if flag)
        return tuple(t.clone() for t in torch.func.jvp(call, primals, tangents)[1])

    return Symbol(identifier(f"tangent_of_{symbol.name}"), Kind.OPAQUE, run)
