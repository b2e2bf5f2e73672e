"""Keeps attention on the library's fastest kernels, which an explicit mask or repeated heads rule out."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracefuse.tracer import ops, prims
from tracefuse.tracer.decompositions import decompose, record_call, signature
from tracefuse.tracer.decompositions.driver import without_hidden_values
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.torch_calls import aten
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
    producers,
    running,
    substituted,
    viewed,
)

from .simplify import has_effect, needed_ops, simplify

_FUSED = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
}
_LARGEST_MASK = 2**27  # elements; the proof is by computing the mask


def fold_attention(trace: Trace, trains: bool = False) -> Trace:
    """Turn a constant causal mask into `is_causal=True`, and repeated key/value heads into `enable_gqa`."""
    calls = [op for op in flatten(trace.ops) if op.symbol.run in _FUSED]
    if not calls:
        return trace
    everything = list(flatten(trace.ops))
    producer = producers(everything)
    used = {*(value for op in everything for value in op.inputs), *leaves(trace.outputs, Value)}
    arguments = {op: _arguments(op) for op in calls if used.isdisjoint(op.outputs[1:])}
    causal = _causal_masks(
        trace, everything, [given["mask"] for given in arguments.values() if given["mask"]]
    )
    values: dict[Value, Value] = {}
    with Builder() as builder:
        for op in flatten(trace.ops, keep=lambda op: not any(leaf in arguments for leaf in flatten([op]))):
            builder.line = op.line
            result = _folded(arguments[op], causal, producer, values, trains) if op in arguments else None
            if result is None:
                builder.append(op.reading(values))
            else:
                values[op.outputs[0]] = ops.with_strides(result, op.outputs[0].type.strides)
    if not values:
        return trace
    outputs = substituted(trace.outputs, values)
    return trace.after(
        "fold attention", needed_ops(without_hidden_values(builder.ops, outputs), outputs), outputs=outputs
    )


def _small_slices(operands: list[Value], producer: Mapping[Value, Op]) -> list[Value]:
    """Those that would keep a much larger result alive until backward, like `v` of a fused `qkv`."""
    bases = {x: viewed(x, producer) for x in operands}
    return [
        x
        for x, base in bases.items()
        if base in producer
        and not x.type.is_dense
        and 0 not in x.type.strides
        and 2 * sum(y.type.nbytes for y in bases if bases[y] is base) < base.type.nbytes
    ]


def _arguments(op: Op) -> dict[str, Any]:
    named = dict(zip((argument.name for argument in op.symbol.run._schema.arguments), op.args)) | op.kwargs  # type: ignore[attr-defined]
    return {
        **{name: named[name] for name in ("query", "key", "value")},
        "mask": named.get("attn_mask") or named.get("attn_bias"),
        "options": {
            name: named.get(name, default)
            for name, default in (("dropout_p", 0.0), ("is_causal", False), ("scale", None))
        },
    }


def _causal_masks(trace: Trace, everything: list[Op], masks: list[Value]) -> set[Value]:
    """The additive masks that depend on no input, and hide exactly what lies above the diagonal."""
    varying = set(trace.inputs)
    for op in everything:
        if has_effect(op) or not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
    masks = [mask for mask in masks if mask not in varying and isinstance(mask.numel, int)]
    masks = [mask for mask in masks if mask.type.nbytes <= _LARGEST_MASK * mask.dtype.itemsize]
    program = simplify(
        Trace("masks", (), tuple(needed_ops(everything, masks, keep_effects=False)), tuple(masks))
    )
    if any(not isinstance(x.numel, int) for op in program.ops for x in op.outputs) or _has_scalars(program):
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


def _has_scalars(program: Trace) -> bool:
    return any(True for op in program.ops for _ in leaves((op.args, op.kwargs), Expr | Float))


def _is_causal(mask: Tensor) -> bool:
    if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    mask = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride()[:-2])]
    visible = torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").tril()
    # Adding the least float32 or bfloat16 leaves a weight of exactly zero, as -inf does.
    return bool(torch.where(visible, mask == 0, mask.float() < -1e38).all())


def _unrepeated(x: Value, producer: Mapping[Value, Op]) -> Value | None:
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
    given: dict[str, Any],
    causal: set[Value],
    producer: Mapping[Value, Op],
    values: dict[Value, Value],
    trains: bool,
) -> Value | None:
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "mask"))
    options = dict(given["options"])
    if mask in causal and mask.shape[-2:] == (query.shape[-2], key.shape[-2]):
        mask, options["is_causal"] = None, True
    few_keys, few_values = _unrepeated(key, producer), _unrepeated(value, producer)
    worth_a_call = mask is not given["mask"] or (trains and _small_slices([query, key, value], producer))
    attempts = [([query, key, value], options)] if worth_a_call else []
    if few_keys and few_values and few_keys.shape[1] == few_values.shape[1]:
        attempts.insert(0, ([query, few_keys, few_values], options | {"enable_gqa": True}))
    for operands, settings in attempts:
        copies = {
            x: ops.with_strides(values.get(x, x), x.type.dense().strides)
            for x in (_small_slices(operands, producer) if trains else ())
        }
        operands = [copies.get(x) or values.get(x, x) for x in ([*operands, mask] if mask else operands)]
        call = _recorded(operands, settings)
        if any(op.symbol.run in _FUSED for op in flatten(call.ops)):  # and not torch's slow, unfused form
            return inline(call, operands)[0]
    return None


def _recorded(operands: list[Value], settings: dict[str, Any]) -> Trace:
    """What torch would run for this call."""
    symbols = active_symbols()
    key = "attention", signature((operands, settings))
    if key not in symbols.recorded:

        def attend(recorder: Any, *fakes: Any) -> list[Tensor]:
            with torch.enable_grad():  # so that the kernel also returns what its backward needs
                return [F.scaled_dot_product_attention(*fakes, **symbols.for_torch(settings))]

        flags = [position < 3 for position in range(len(operands))]
        symbols.recorded[key] = decompose(record_call(attend, [x.type for x in operands], flags))
    return symbols.recorded[key]
