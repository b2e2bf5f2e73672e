"""Batching: a trace for one example becomes one for many, whose batched values have one more dim in front.

`rule(whole, *args)` is given the op's own arguments, and `whole`, which gives the batched form of one.
An op without a rule gets torch's, recorded, or else runs once for each example.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import composites, ops, prims
from tracefuse.tracer.decompositions.table import takes_torch_gradient
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.expr import Size
from tracefuse.tracer.layout import Shape, dense_strides, replaced, span
from tracefuse.tracer.printing import identifier
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import _is_vmap_fallback_enabled, _set_vmap_fallback_enabled
from tracefuse.tracer.trace import (
    Builder,
    Kind,
    Op,
    Symbol,
    TensorType,
    Trace,
    Value,
    builder,
    flatten,
    leaves,
    map_leaves,
)
from tracefuse.tracer.traits import draws

from .jvp import POINTWISE_COMPOSITES
from .torch_formula import differentiable, recorded, require_logical

RULES: dict[Symbol, Callable[..., Any]] = {}
# Every tensor of these has the same first dim, along which they work independently. Torch would loop.
_BATCH_FIRST = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}
# These too, whether that dim is a batch or the channels. Torch's rules would fix the number of examples.
_BY_IMAGE = re.compile(r"aten\.((adaptive_)?(max|avg)_pool\dd\w*|pixel_(un)?shuffle|im2col|col2im)\.")


@dataclass
class _Batch:
    size: Size
    randomness: str
    values: dict[Value, Value]

    def __call__(self, tree: Any) -> Any:
        return map_leaves(tree, Value, lambda x: self.values.get(x) or ops.expand(x, (self.size, *x.shape)))

    def touches(self, op: Op) -> bool:
        if not self.values.keys().isdisjoint(op.inputs):
            return True
        return any(self._draws_otherwise(leaf) for leaf in flatten([op]) if draws(leaf))

    def _draws_otherwise(self, op: Op) -> bool:
        """Under torch's `vmap` a mask is drawn in row-major order, even one that all examples share."""
        is_permuted_mask = op.symbol is prims.bernoulli and not op.result.type.is_contiguous
        return self.randomness == "different" or is_permuted_mask


def vmap(
    trace: Trace, size: Size, inputs: Sequence[bool] | None = None, randomness: str = "different"
) -> Trace:
    """A decomposed trace for `size` examples at once.

    The inputs that `inputs` selects, by default all, and every output have the examples along dim 0.
    Each example draws its own random numbers, unless `randomness` is "same".
    """
    flags = [True] * len(trace.inputs) if inputs is None else inputs
    given = {x: Value(prims.stacked_type(x, size), x.name) for x, flag in zip(trace.inputs, flags) if flag}
    with Builder() as target:
        outputs = _Batch(size, randomness, batch(trace.ops, given, size, randomness))(trace.outputs)
    arguments = tuple(given.get(x, x) for x in trace.inputs)
    return trace.after("vmap", inline_escaping(target.ops, outputs), inputs=arguments, outputs=outputs)


def batch(tape: Iterable[Op], given: dict[Value, Value], size: Size, randomness: str) -> dict[Value, Value]:
    """Add `tape` to the trace being built, and give the batched form of each value that has one."""
    target, whole = builder(), _Batch(size, randomness, dict(given))
    for op in flatten(tape, keep=lambda op: not whole.touches(op) or _is_batched_whole(op)):
        if not whole.touches(op):
            target.append(op)
            continue
        target.follow(op)
        result = RULES[op.symbol](whole, *op.args) if op.symbol in RULES else _by_torch(whole, op)
        whole.values.update(zip(op.outputs, leaves(result, Value), strict=True))
    return whole.values


def _is_batched_whole(op: Op) -> bool:
    """Whether `op` is batched without decomposing, as its gradient is not that of its parts."""
    if op.symbol in RULES:
        return True
    if op.symbol.run is aten.index_fill.int_Tensor:  # torch's rule loops, and writes to an expanded tensor
        return False
    return takes_torch_gradient(op) and op.symbol.kind is not Kind.VIEW and not op.symbol.random


def _shifted(dims: Any) -> Any:
    return tuple(dim + 1 for dim in dims) if isinstance(dims, tuple | list) else dims + 1


def _alongside(symbol: Symbol, dims_at: int | None, whole: _Batch, *args: Any) -> Any:
    """The same op, in which the argument at `dims_at` names dims."""
    return symbol(*(_shifted(x) if at == dims_at else whole(x) for at, x in enumerate(args)))


for _dims_at, _symbols in {
    None: [
        *(symbol for symbol in vars(prims).values() if getattr(symbol, "kind", None) is Kind.ELEMENTWISE),
        *(*POINTWISE_COMPOSITES, prims.watch, prims.stop_gradient, prims.stop_tangent, prims.keep_gradient),
    ],
    1: [
        *(prims.narrow, prims.flip, prims.cat, prims.sum, prims.prod, prims.amax, prims.amin, prims.scan),
        *(composites.softmax, composites.log_softmax, composites.standardize, composites.variance),
        composites.pick,
    ],
    2: [prims.overlay, composites.split],
}.items():
    RULES.update({symbol: partial(_alongside, symbol, _dims_at) for symbol in _symbols})


def _laid_out(x: Value, strides: Shape) -> Value:
    """The examples one after the other, each with these strides."""
    return ops.with_strides(x, (1 if 0 in x.shape else span(x.shape[1:], strides), *strides))


RULES[prims.copy] = lambda whole, x, strides: _laid_out(whole(x), strides)
RULES[prims.conform] = lambda whole, x, shape, strides, dtype: ops.convert(whole(x), dtype)
RULES[prims.broadcast] = lambda whole, x, shape: ops.expand(whole(x), (whole.size, *shape))
RULES[prims.reshape] = lambda whole, x, shape: ops.reshape(whole(x), (whole.size, *shape))
RULES[prims.permute] = lambda whole, x, dims: ops.permute(whole(x), (0, *_shifted(dims)))


def _mask(symbol: Symbol, whole: _Batch, shape: Shape, strides: Shape, *rest: Any) -> Value:
    """As in torch, the examples draw one after the other."""
    shape = (whole.size, *shape) if whole.randomness == "different" else shape
    mask = symbol(shape, dense_strides(shape), *map_leaves(rest, Value, lambda _: None))
    return mask if whole.randomness == "different" else whole(mask)


RULES.update({symbol: partial(_mask, symbol) for symbol in (prims.bernoulli, prims.dropout_mask)})


def _with_example(whole: _Batch, indices: tuple[Value, ...]) -> tuple[Value, ...]:
    found = whole(indices)
    return ops.positions(found[0].shape, 0, found[0].device), *found


def _take(whole: _Batch, x: Value, indices: tuple[Value, ...]) -> Value:
    if x not in whole.values:
        return prims.take(x, whole(indices))
    return prims.take(whole(x), _with_example(whole, indices))


def _put(whole: _Batch, x: Value, indices: tuple[Value, ...], updates: Value, combine: str) -> Value:
    return prims.put(whole(x), _with_example(whole, indices), whole(updates), combine)


def _custom_gradient(whole: _Batch, outputs: Any, inputs: Any, residuals: Any, backward: Trace) -> Any:
    """Backward gives a gradient for each example. Those of an input that is not batched are then added up."""
    flags = [True] * 2 * len(outputs) + [x in whole.values for x in residuals]
    batched = vmap(backward, whole.size, flags, whole.randomness)
    operands = [*whole(outputs), *(whole.values.get(x, x) for x in residuals)]
    slots = batched.inputs[len(outputs) :]
    operands = [x if x.type == slot.type else _as(x, slot) for x, slot in zip(operands, slots)]
    sources = tuple(whole.values.get(x, x) for x in inputs)
    return prims.custom_gradient(
        tuple(operands[: len(outputs)]), sources, tuple(operands[len(outputs) :]), batched
    )


def _as(x: Value, slot: Value) -> Value:
    return ops.with_strides(x, slot.type.strides)


RULES.update({prims.take: _take, prims.put: _put, prims.custom_gradient: _custom_gradient})


def _by_torch(whole: _Batch, op: Op) -> Sequence[Value]:
    if op.symbol.run in _BATCH_FIRST and not draws(op):
        return _folded(whole, op)
    if _BY_IMAGE.match(op.symbol.name):
        found = recorded(
            op.symbol.run, *map_leaves((op.args, op.kwargs), Value, lambda x: _merged(whole(x), 0))
        )
        return [ops.reshape(new, (whole.size, *y.shape)) for new, y in zip(found, op.outputs)]
    if op.symbol.run is aten.linalg_lu_solve.default:
        return _solved(whole, op)
    if op.symbol.run is aten.convolution.default:
        if whole.values.keys().isdisjoint(op.inputs[1:]):
            return _parted(whole, op, (_merged(whole(op.args[0]), 0), *op.args[1:]), [(op.result, 0)])
        return _grouped(whole, op, op.args, [1, 0, 0], [(op.result, 1)])
    if op.symbol.run is aten.convolution_backward.default:
        return _convolution_gradients(whole, op)
    if op.symbol.run is aten.mm.default and op.args[0].shape[1] == 1:
        return [whole(op.args[0]) * whole(op.args[1])]  # a weight's gradient for one example, which fuses
    require_logical(op)
    if (
        draws(op) and whole.randomness == "different"
    ):  # or some would draw once, for an argument that is shared
        whole = replace(whole, values={x: whole(x) for x in op.inputs})
    flags = tuple(x in whole.values for x in op.inputs)

    def operand(x: Value) -> Value:
        is_viewed = op.symbol.kind is Kind.VIEW and x.type.is_dense and x in whole.values
        return _laid_out(whole(x), x.type.strides) if is_viewed else whole.values.get(x, x)

    args, kwargs = map_leaves((op.args, op.kwargs), Value, operand)
    randomness = whole.randomness if draws(op) else "same"
    try:
        found = recorded(_mapped(op.symbol, flags, randomness), (whole.size, *args), kwargs)
        if [y.shape[1:] for y in found] == [y.shape for y in op.outputs]:
            return [ops.convert(new, y.dtype) for new, y in zip(found, op.outputs)]
    except (Exception, Unsupported) as error:  # torch has no rule either
        if draws(op) and randomness == "same":
            raise Unsupported(
                f"{op.symbol} cannot draw the same numbers for each example", op.line
            ) from error
    shapes = [(whole.size, *y.shape) for y in op.outputs]
    types = [
        TensorType(shape, y.dtype, y.device, dense_strides(shape)) for y, shape in zip(op.outputs, shapes)
    ]
    return builder().add(_looped(op.symbol, flags), (whole.size, *args), kwargs, tuple(map(Value, types)))


def _folded(whole: _Batch, op: Op) -> list[Value]:
    """Merge the examples with the op's own batch."""
    first = op.inputs[0]

    def merged(x: Value) -> Value:
        shape = (first.shape[0], 1, *x.shape) if x.rank == 2 else (first.shape[0], *x.shape[1:])  # a mask
        x = ops.reshape(whole(x), (whole.size, *[1] * (len(shape) - x.rank), *x.shape))
        x = ops.reshape(ops.expand(x, (whole.size, *shape)), (whole.size * shape[0], *shape[1:]))
        return x if x.rank < 4 or x.type.strides[-1] == 1 else ops.with_strides(x, dense_strides(x.shape))

    found = recorded(op.symbol.run, *map_leaves((op.args, op.kwargs), Value, merged))
    return [ops.reshape(new, (whole.size, *y.shape)) for new, y in zip(found, op.outputs)]


def _solved(whole: _Batch, op: Op) -> list[Value]:
    """Batch a solve with one batch dim: torch's kernel steps by the last one's stride, even at size 1."""
    shape = (whole.size, *op.result.shape)

    def flat(x: Value, rank: int) -> Value:
        x = ops.unsqueeze(whole(x), range(1, 1 + len(shape) - 3 + rank - x.rank))
        own = x.shape[-rank:]
        return ops.reshape(ops.expand(x, (*shape[:-2], *own)), (math.prod(shape[:-2]), *own))

    return [ops.reshape(recorded(op.symbol.run, [*map(flat, op.args, (2, 1, 2))], op.kwargs)[0], shape)]


def _grouped(whole: _Batch, op: Op, args: Any, dims: list[int], results: list[tuple[Any, int]]) -> Any:
    """A convolution with a set of groups for each example. `dims` are those of the channels in its tensors.

    Torch's rule does the same, but fixes the number of examples.
    """
    groups = 8 if op.symbol.run is aten.convolution.default else 9
    args = [*(x and _merged(whole(x), dim) for x, dim in zip(args, dims)), *args[3:]]
    args[groups] *= whole.size
    return _parted(whole, op, args, results)


def _merged(x: Value, dim: int) -> Value:
    """The examples, one after the other along their own `dim`."""
    return ops.reshape(ops.move_dim(x, 0, dim), replaced(x.shape[1:], dim, x.shape[0] * x.shape[dim + 1]))


def _parted(whole: _Batch, op: Op, args: Any, results: list[tuple[Any, int]]) -> list[Value]:
    """Call `op` on merged `args`, and take apart those of its `results` that are not None."""
    shapes = [y and replaced(y.shape, dim, whole.size * y.shape[dim]) for y, dim in results]
    found = tuple(
        y and Value(TensorType(s, y.dtype, y.device, dense_strides(s))) for s, (y, _) in zip(shapes, results)
    )
    builder().add(op.symbol, args, {}, found if len(found) > 1 else found[0])
    return [
        ops.move_dim(ops.reshape(new, (*y.shape[:dim], whole.size, *y.shape[dim:])), dim, 0)
        for new, (y, dim) in zip(found, results)
        if y
    ]


def _convolution_gradients(whole: _Batch, op: Op) -> list[Value]:
    (g, x, weight, _, *options, wanted), found = op.args, []
    by_x, by_weight, by_bias = (y if flag else None for y, flag in zip(op.result, wanted))
    if by_x and weight not in whole.values:  # the examples are more of the batch
        args = _merged(whole(g), 0), _merged(whole(x), 0), weight, None, *options, [True, False, False]
        found, by_x = _parted(whole, op, args, [(by_x, 0), (None, 0), (None, 0)]), None
    if by_x or by_weight:
        args = g, x, weight, None, *options, [bool(by_x), bool(by_weight), False]
        found += _grouped(whole, op, args, [1, 1, 0], [(by_x, 1), (by_weight, 0), (None, 0)])
    if by_bias:
        found.append(ops.sum(whole(g), [1, *range(3, g.rank + 1)]))
    given = iter(found)  # torch may give what was not asked for, which nothing reads
    return [next(given) if flag else whole(ops.full_like(y, 0)) for y, flag in zip(op.result, wanted) if y]


def _on(symbol: Symbol, flags: tuple[bool, ...], arguments: Any, examples: Iterable[Tensor]) -> list[Tensor]:
    """Call `symbol` with `examples` in place of its batched arguments."""
    remaining, is_batched = iter(examples), iter(flags)
    args, kwargs = map_leaves(arguments, Tensor, lambda x: next(remaining) if next(is_batched) else x)
    return list(leaves(differentiable(symbol)(*args, **kwargs), Tensor))


@cache
def _mapped(symbol: Symbol, flags: tuple[bool, ...], randomness: str) -> Callable[..., Any]:
    def run(size: int, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x, flag in zip(leaves((args, kwargs), Tensor), flags) if flag]
        mapped = torch.func.vmap(lambda *xs: _on(symbol, flags, (args, kwargs), xs), randomness=randomness)
        loops = _is_vmap_fallback_enabled()
        _set_vmap_fallback_enabled(False)  # or the loop would be recorded turn by turn
        try:
            return mapped(*(tensors or [torch.empty(size)]))
        finally:
            _set_vmap_fallback_enabled(loops)

    return run


@cache
def _looped(symbol: Symbol, flags: tuple[bool, ...]) -> Symbol:
    def run(size: int, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        tensors = [x for x, flag in zip(leaves((args, kwargs), Tensor), flags) if flag]
        results = [_on(symbol, flags, (args, kwargs), [x[at] for x in tensors]) for at in range(size)]
        return tuple(map(torch.stack, zip(*results)))

    return Symbol(identifier(f"each_{symbol.name}"), Kind.OPAQUE, run, random=symbol.random)
