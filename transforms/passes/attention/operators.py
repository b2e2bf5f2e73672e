"""The ops `attention` and `attention_backward`, which never store the scores if an executor claims them.

Queries are `[*batch, queries, depth]`, keys `[*batch, keys, depth]` and values `[*batch, keys, width]`. Keys
and values have size 1 in the batch dims over which they are shared, and those come last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from tracefuse.tracer import composites, expr, ops, prims
from tracefuse.tracer.analysis import ancestors
from tracefuse.tracer.expr import Expr, Variable
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.rewrite import dce
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import (
    Builder,
    Float,
    Kind,
    Symbol,
    TensorType,
    Trace,
    Value,
    builder,
    flatten,
    inline,
    leaves,
)
from tracefuse.transforms.autodiff.vjp import vjp
from tracefuse.transforms.autodiff.vjp_rules import vjp_rule
from tracefuse.transforms.passes.simplify import simplify


@dataclass(frozen=True, eq=False)
class Score:
    """`terms` spreads the operands out to the shape of the scores, by index arithmetic and pointwise ops.

    `formula(dots, *terms)` is pointwise. It gives the scores, and maybe a factor for each weight.
    A term with a source is that operand's elements, moved about, and needs a gradient.
    """

    terms: Trace
    formula: Trace
    sources: tuple[int | None, ...]
    safe: bool  # a row of -inf gives zeros

    @property
    def passes_gradients(self) -> bool:
        """Whether one reaches the dot products and each term with a source: not so if it is only compared."""
        dots, *terms = self.formula.inputs
        learned = (term for term, source in zip(terms, self.sources) if source is not None)
        return ancestors(self.formula.ops, self.formula.outputs[:1]).issuperset([dots, *learned])

    @cached_property
    def derivative(self) -> Trace:
        """`(dots, *terms, cotangent) -> (*results, *gradients)`: of the dots, then of terms with a source."""
        wanted = [True, *(source is not None for source in self.sources)]
        joint = vjp(self.formula, wanted, [True, False][: len(self.formula.outputs)], create_graph=False)
        return simplify(joint.after(joint.stage, flatten(joint.ops)))

    @cached_property
    def primitives(self) -> Trace:
        """The formula, taken apart."""
        return simplify(self.formula.after(self.formula.stage, flatten(self.formula.ops)))


@dataclass(frozen=True, eq=False)
class Definition:
    """What an op computes, as ordinary ops. Those are its children, and they run if no executor claims it."""

    score: Score
    trace: Trace

    @staticmethod
    def of(score: Score, trace: Trace) -> "Definition":
        parts = list(flatten(trace.ops))
        types = [(x.shape, x.type.strides) for op in parts for x in (*op.inputs, *op.outputs)]
        numbers = list(leaves([types, [op.args for op in parts]], Expr | Float))
        found = (v for x in numbers for v in (expr.variables(x) if isinstance(x, Expr) else [x]))
        return Definition(score, replace(trace, scalars=tuple(dict.fromkeys(found))))

    @property
    def scalars(self) -> tuple[Expr | Float, ...]:
        return tuple(s.expr if isinstance(s, Variable) else s for s in self.trace.scalars)

    @cached_property
    def run(self) -> Callable[..., Any]:
        return self.trace.after("definition", flatten(self.trace.ops)).python_callable()


def _defined(name: str) -> Symbol:
    """An op `(tensors, scalars, definition, *hints)`. Only a kernel reads the hints."""
    return Symbol(
        name,
        Kind.CONTRACTION,
        lambda tensors, scalars, definition, *hints: definition.run(*tensors, *scalars),
        decompose=lambda tensors, scalars, definition, *hints: inline(definition.trace, tensors),
    )


# `(queries, keys, values, *operands) -> (result, peaks, scales)`; a weight is `exp(score - peak) * scale`.
attention = _defined("attention")
# `(queries, keys, values, *operands, cotangent) -> gradients`, of the first three and of the sources.
# Its hints are the results of `attention`.
attention_backward = _defined("attention_backward")

# Torch's kernels for the CPU, in the hands of an executor that generates them.
flash_attention, flash_attention_backward = (
    Symbol(
        name, Kind.CONTRACTION, getattr(aten, f"_scaled_dot_product_flash_attention_for_cpu{suffix}").default
    )
    for name, suffix in (("flash_attention", ""), ("flash_attention_backward", "_backward"))
)
ATTENTIONS = (attention, attention_backward, flash_attention, flash_attention_backward)


def attend(tensors: tuple[Value, ...], score: Score, order: tuple[int, ...]) -> Value:
    """Add an `attention`, whose result has its dims in this `order` in memory."""
    inputs = tuple(Value(x.type) for x in tensors)
    with Builder() as target:
        result, *rest = _plain(score, *inputs)
        results = ops.with_strides(result, dense_strides(result.shape, order)), *rest
    definition = Definition.of(score, Trace("attention", inputs, tuple(target.ops), results))
    return attention(tensors, definition.scalars, definition)[0]


def _plain(score: Score, query: Value, key: Value, value: Value, *operands: Value) -> tuple[Value, ...]:
    dots = _product(ops.widen(query), ops.transpose(ops.widen(key)))
    scores, *factors = inline(score.formula, (dots, *inline(score.terms, operands)))
    weights = composites.softmax(scores, scores.rank - 1, score.safe)
    result = _product(weights * factors[0] if factors else weights, ops.widen(value))
    scores = prims.stop_gradient(scores)
    peaks = ops.reduce(prims.amax, scores, [scores.rank - 1])
    peaks = ops.where(ops.eq(peaks, -torch.inf), 0, peaks)
    totals = ops.sum(prims.exp(scores - ops.unsqueeze(peaks, [peaks.rank])), [peaks.rank])
    scales = ops.where(ops.eq(totals, 0), 0, 1.0 / totals) if score.safe else 1.0 / totals
    return ops.convert(result, value.dtype), peaks, scales


def _product(a: Value, b: Value) -> Value:
    batch = a.shape[:-2]
    count = a.numel // (a.shape[-2] * a.shape[-1])
    a, b = (ops.reshape(ops.expand(x, (*batch, *x.shape[-2:])), (count, *x.shape[-2:])) for x in (a, b))
    shape = (count, a.shape[1], b.shape[2])
    result = Value(TensorType(shape, a.dtype, a.device, dense_strides(shape)))
    return ops.reshape(builder().add(operator(aten.bmm.default), (a, b), {}, result), (*batch, *shape[1:]))


@vjp_rule(attention)
def _attention_vjp(
    cotangents: Sequence[Value], results: Any, tensors: Sequence[Value], scalars: Any, forward: Definition
) -> list[Any]:
    """The backward is defined without the forward's results, so it can be differentiated again."""
    wanted = [position < 3 or position - 3 in forward.score.sources for position in range(len(tensors))]
    joint = vjp(forward.trace, wanted, [True, False, False])
    with Builder(list(joint.ops)) as target:  # two operands that are added have one gradient, but two results
        gradients = tuple(prims.copy(g, g.type.strides) for g in joint.outputs[3:])
    backward = Definition.of(forward.score, dce(joint.after(joint.stage, target.ops, outputs=gradients)))
    cotangent = cotangents[0]
    found = iter(attention_backward((*tensors, cotangent), backward.scalars, backward, *results))
    return [[next(found) if flag else None for flag in wanted]]
