"""Keeps attention on the library's fastest kernels, which an explicit mask or repeated heads rule out.

On CUDA it also moves attention that was written by hand to those kernels.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import Producers, dependents, producers, use_counts, viewed
from tracefuse.tracer.decompositions import decompose, record_call
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.rewrite import needed_ops, rewrite
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import (
    Builder,
    Float,
    Op,
    Trace,
    Value,
    flatten,
    inline,
    leaves,
    map_leaves,
    running,
    signature,
    substituted,
)
from tracefuse.tracer.traits import arguments_by_name, has_effect, is_fused_attention
from tracefuse.transforms.passes.simplify import simplify

from .operators import Score

_LARGEST_MASK = 2**27  # elements; the proof is by computing the mask


def fold_attention(trace: Trace, trains: bool = False) -> Trace:
    """Turn a constant causal mask into `is_causal=True`, and repeated key/value heads into `enable_gqa`."""
    everything = list(flatten(trace.ops))
    if not any(map(is_fused_attention, everything)):
        return trace
    producer, uses = producers(everything), use_counts(everything, trace.outputs)
    calls = (op for op in filter(is_fused_attention, everything) if not any(map(uses.get, op.outputs[1:])))
    arguments = {op.outputs: arguments_by_name(op) for op in calls}
    causal = _causal_masks(trace, everything, list(filter(None, map(_mask, arguments.values()))))

    def rule(op: Op) -> Any:
        given = None if op.children else arguments.get(op.outputs)
        result = given and _folded(op, given, causal, producer, trains)
        return result and (result, *op.outputs[1:])  # nothing reads the others

    return rewrite(trace, "fold attention", rule, descend=True, prune=True)


def _small_slices(operands: list[Value], producer: Producers) -> list[Value]:
    """Those that would keep a much larger result alive until backward, like `v` of a fused `qkv`.

    On a GPU, attention gets eager's layouts: cuDNN keeps its plans by them.
    """
    bases = {x: viewed(x, producer) for x in operands}
    return [
        x
        for x, base in bases.items()
        if base in producer
        and x.device.type != "cuda"
        and not x.type.is_dense
        and 0 not in x.type.strides
        and 2 * sum(y.type.nbytes for y in bases if bases[y] is base) < base.type.nbytes
    ]


def _mask(given: dict[str, Any]) -> Value | None:
    return given.get("attn_mask") or given.get("attn_bias")


def _causal_masks(trace: Trace, everything: Sequence[Op], masks: list[Value]) -> set[Value]:
    """The additive masks that depend on no input, and hide exactly what lies above the diagonal."""
    from_inputs = dependents(
        everything, [*trace.inputs, *(y for op in everything if has_effect(op) for y in op.outputs)]
    )
    masks = [mask for mask in masks if mask not in from_inputs and isinstance(mask.numel, int)]
    masks = [mask for mask in masks if mask.type.nbytes <= _LARGEST_MASK * mask.dtype.itemsize]
    program = simplify(
        Trace("masks", (), tuple(needed_ops(everything, masks, keep_effects=False)), tuple(masks))
    )
    facts = [(op.args, op.kwargs, [y.shape for y in op.outputs]) for op in program.ops]
    if list(leaves(facts, Expr | Float)):  # sizes or numbers that vary
        return set()
    computed: dict[Value, Any] = {}
    with running(), torch.no_grad(), _DisableAutocast():
        for op in program.ops:
            args, kwargs = map_leaves(
                substituted((op.args, op.kwargs), computed), torch.device, lambda _: torch.device("cpu")
            )
            args = map_leaves(args, Tensor, Tensor.cpu)  # a constant that the program spelled out
            computed.update(zip(op.outputs, leaves(op.symbol.run(*args, **kwargs), Tensor)))
        verdicts = {value: _is_causal(computed[value]) for value in set(program.outputs)}
    return {mask for mask, value in zip(masks, program.outputs) if verdicts[value]}


def _is_causal(mask: Tensor) -> bool:
    if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    mask = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride()[:-2])]
    visible = torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").tril()
    # Adding the least float32 or bfloat16 leaves a weight of exactly zero, as -inf does.
    return bool(torch.where(visible, mask == 0, mask.float() < -1e38).all())


def _unrepeated(x: Value, producer: Producers) -> Value | None:
    """`y`, if `x` is `y[:, :, None].expand(...).reshape(...)`: each head of `y` several times in a row."""
    steps = [x]
    for symbol in (prims.reshape, prims.copy, prims.broadcast, prims.reshape):
        op = producer.get(steps[-1])
        if op is not None and op.symbol is symbol:
            steps.append(op.args[0])
        elif symbol is not prims.copy:  # a single head is repeated without a copy
            return None
    spread, spaced, y = steps[-3:]
    if y.rank != 4 or spread.rank != 5:
        return None
    (batch, heads, *rest), times = y.shape, spread.shape[2]
    shapes = ((batch, heads * times, *rest), (batch, heads, times, *rest), (batch, heads, 1, *rest))
    return y if (x.shape, spread.shape, spaced.shape) == shapes else None


def _folded(
    op: Op, given: dict[str, Any], causal: set[Value], producer: Producers, trains: bool
) -> Value | None:
    query, key, value, mask = given["query"], given["key"], given["value"], _mask(given)
    options = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
    if mask and mask in causal and mask.shape[-2:] == (query.shape[-2], key.shape[-2]):
        mask, options["is_causal"] = None, True
    few_keys, few_values = _unrepeated(key, producer), _unrepeated(value, producer)
    worth_a_call = mask is not _mask(given) or (trains and _small_slices([query, key, value], producer))
    attempts = [([query, key, value], options)] if worth_a_call else []
    if few_keys and few_values and few_keys.shape[1] == few_values.shape[1]:
        attempts.insert(0, ([query, few_keys, few_values], options | {"enable_gqa": True}))
    for operands, settings in attempts:
        small = _small_slices(operands, producer) if trains else []
        copies = {x: ops.with_strides(x, x.type.dense().strides) for x in small}
        operands = substituted([*operands, mask] if mask else operands, copies)
        call = _recorded(operands, settings)
        kernels = [part.symbol for part in flatten(call.ops) if is_fused_attention(part)]
        if op.symbol in kernels or (kernels and not active_symbols().pins_attention):
            return inline(call, operands)[0]
    return None


def _recorded(operands: list[Value], settings: dict[str, Any]) -> Trace:
    """What torch would run for this call."""
    symbols = active_symbols()
    key = "attention", signature((operands, settings))
    if key not in symbols.recorded:

        def attend(recorder: Any, fakes: Any, options: Any) -> list[Tensor]:
            with torch.enable_grad():  # so that the kernel also returns what its backward needs
                return [F.scaled_dot_product_attention(*fakes, **options)]

        symbols.recorded[key] = decompose(record_call(attend, (operands, settings), [True] * 3))
    return symbols.recorded[key]


def as_library_call(tensors: Sequence[Value], score: Score) -> Value | None:
    """The result of an `attention` by a fused kernel of torch's, if the score is at most scaled and causal.

    Other masks they would add to the scores. A NaN in a masked key, or a row without keys, would then differ.
    """
    query, key, value, *operands = tensors
    form = _scaled_and_masked(score, operands)
    if form is None or query.dtype != value.dtype:
        return None
    scale, is_causal = form
    groups = math.prod(key.shape[:-2])
    heads = math.prod(query.shape[:-2]) // groups
    batch = query.shape[0] if query.rank > 3 and key.shape[0] != 1 else 1
    joined = 1 if is_causal else heads  # without a mask, the queries of a group are all alike
    shape = (batch, groups // batch * heads // joined, joined * query.shape[-2], query.shape[-1])
    given = [
        ops.reshape(query, shape),
        *(ops.reshape(x, (batch, groups // batch, *x.shape[-2:])) for x in (key, value)),
    ]
    call = _recorded(
        given, {"scale": scale, "is_causal": is_causal, "enable_gqa": shape[1] != groups // batch}
    )
    if not any(map(is_fused_attention, flatten(call.ops))) or active_symbols().pins_attention:
        return None
    result = ops.reshape(inline(call, given)[0], (*query.shape[:-1], value.shape[-1]))
    if not is_causal:
        return result
    # The kernel skips later values. A product would turn their NaN or infinity into NaN.
    rows = value.rank - 2
    bad = ops.where(prims.abs(value) < math.inf, 0, ops.positions(value.shape, rows, value.device))
    last_bad = ops.reduce(prims.amax, bad, [rows], keepdim=True)
    return ops.where(ops.positions(result.shape, rows, value.device) < last_bad, math.nan, result)


def _scaled_and_masked(score: Score, operands: Sequence[Value]) -> tuple[float, bool] | None:
    """The number that the dot products are multiplied by, and whether a constant causal mask follows."""
    formula = score.primitives
    producer, dots = producers(formula.ops), formula.inputs[0]
    x, scale, mask = formula.outputs[0], 1.0, None
    while x is not dots and x in producer:
        op = producer[x]
        if op.symbol in (prims.mul, prims.div) and isinstance(op.args[1], int | float) and op.args[1] > 0:
            x, scale = op.args[0], scale * op.args[1] if op.symbol is prims.mul else scale / op.args[1]
        elif op.symbol is prims.convert and op.result.dtype.is_floating_point:
            x = op.args[0]
        elif op.symbol is prims.where and mask is None and scale == 1:
            x, mask = next((y for y in op.args[1:] if y in dependents(formula.ops, [dots])), None), op
        else:
            return None
    if x is not dots or len(formula.outputs) > 1 or operands or not 0 < scale < math.inf:
        return None
    if mask is None:
        return scale, False
    kept = next(y for y in mask.args[1:] if y in dependents(formula.ops, [dots]))
    if any(y not in formula.inputs[1:] for y in mask.inputs if y is not kept) or mask.inputs.count(kept) > 1:
        return None
    with Builder() as target:
        terms = dict(zip(formula.inputs[1:], inline(score.terms, ())))
        given = [
            ops.full((), 0, kept.dtype, kept.device) if y is kept else terms.get(y, y) for y in mask.args
        ]
        addend = ops.where(*map_leaves(given, Value, _unexpanded))
    is_square = addend.shape[-2:] == dots.shape[-2:]
    empty = Trace("mask", (), (), ())
    return (scale, True) if is_square and _causal_masks(empty, target.ops, [addend]) else None


def _unexpanded(x: Value) -> Value:
    for dim, stride in enumerate(x.type.strides):
        x = ops.narrow(x, dim, 0, 1) if stride == 0 else x
    return x
