"""Which attention our main loops take: what they can compute, and where they beat the library."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from tracefuse.tracer.expr import hint
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Op, Trace, Value, builder
from tracefuse.tracer.traits import arguments_by_name
from tracefuse.transforms.passes.attention.operators import (
    attention,
    attention_backward,
    flash_attention,
    flash_attention_backward,
)

from .products import has_matrix_unit

FEW_QUERIES = 8  # as in attention_tiles.h
TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
FLASH = {symbol.run: symbol for symbol in (flash_attention, flash_attention_backward)}
# Beside wider heads the scores are small, and not worth computing twice: for few keys, and for any number.
_USUAL_HEAD, _WIDEST_HEAD = 64, 256
# So many float32 queries are too many to stream so many keys past, and too few to repay packing them.
_THIN, _LONG = range(6, 24), 512


def _suits(query: Value, key: Value, value: Value) -> bool:
    if any(x.device.type != "cpu" or x.dtype not in TYPES or 0 in x.shape for x in (query, key, value)):
        return False
    is_across = any(x.type.strides[-1] != 1 != x.shape[-1] for x in (key, value))
    is_narrow = max(hint(key.shape[-1]), hint(value.shape[-1])) <= _WIDEST_HEAD
    return is_narrow and not (is_across and hint(query.shape[-2]) <= FEW_QUERIES)


def has_main_loop(op: Op, is_fusible: Callable[[Op], bool]) -> bool:
    if op.symbol not in (attention, attention_backward):
        return True  # `generate_attention` has chosen it
    tensors, _, definition, *hints = op.args
    queries, keys, depth = map(hint, (tensors[0].shape[-2], *tensors[1].shape[-2:]))
    if not _suits(*tensors[:3]) or (queries > FEW_QUERIES and depth > max(keys, _USUAL_HEAD)):
        return False
    score = definition.score
    parts = (*score.terms.ops, *(score.derivative if hints else score.primitives).ops)
    return all(map(is_fusible, parts)) and all(0 not in x.shape for x in tensors)


def generate_attention(trace: Trace) -> Trace:
    """Take over the calls of torch's kernel that our main loops win."""

    def rule(op: Op) -> tuple[Value, ...] | None:
        return builder().append(replace(op, symbol=FLASH[op.symbol.run])) if takes_over(op) else None

    return rewrite(trace, "attention", rule)


def takes_over(op: Op) -> bool:
    return op.symbol.run in FLASH and _beats_flash(op)


def _beats_flash(op: Op) -> bool:
    given = arguments_by_name(op)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if not _suits(query, key, value) or given["dropout_p"] != 0 or not isinstance(query.shape[-1], int):
        return False
    # A direct call of the operator may have arguments that do not fit, and then torch says so.
    heads, groups = query.shape[1], key.shape[1]
    fits = key.shape == value.shape and query.shape[::3] == key.shape[::3] and heads % groups == 0
    fits = fits and query.dtype == key.dtype == value.dtype
    fits = fits and (not isinstance(given["scale"], float) or math.isfinite(given["scale"]))
    if mask is not None:
        scores = (*query.shape[:3], key.shape[2])[-mask.rank :]
        fits = fits and mask.rank in (2, 4) and mask.dtype in (query.dtype, torch.float32)
        fits = fits and all(size in (1, full) for size, full in zip(mask.shape, scores))
    queries, keys = hint(query.shape[2]), hint(key.shape[2])
    if query.dtype == torch.float32 and heads == groups and queries in _THIN and keys >= _LONG:
        return False
    return fits and (queries <= FEW_QUERIES or not has_matrix_unit(query.dtype))
