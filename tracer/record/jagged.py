"""What jagged nested tensors need beyond the mechanism for all tensor subclasses.

Their ragged size is a *nested int*, which stands for one tensor of offsets. No trace holds it: a result is
built around the caller's own offsets, and so has the caller's nested int.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.subclasses import is_jagged, take_apart
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import NestedTensor, nested_view_from_values_offsets_lengths

from .symbolic import NeedsSymbols


def ragged_dims(x: Any) -> list[tuple[Tensor, int]]:
    """Each part of `x`, and its dim that depends on the lengths or on their number."""
    tensors, _, context = take_apart(x)
    return [(part, context["ragged_idx"] - 1 if name == "_values" else 0) for name, part in tensors.items()]


def require_same_device(args: Any, kwargs: Any) -> None:
    """On another device its offsets would be a new tensor, which eager lets keep the old nested int."""
    if args and is_jagged(args[0]) and kwargs.get("device") not in (None, args[0].offsets().device):
        raise Unsupported("a jagged tensor is moved to another device")


def dummy(recorder: Any) -> Tensor:
    """Operators that make a jagged tensor are given one, only so that they reach its class.

    Torch keeps one for ever, which must neither be made of fakes nor be met by them.
    """
    if recorder.symbols.env is None:
        raise NeedsSymbols("a jagged tensor is made")
    with recorder.quietly():
        return NestedTensor(torch.zeros(3, 3, device="cpu"), torch.zeros(3, dtype=torch.int64, device="cpu"))


def attention(
    original: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On the CPU, torch's own reads the offsets while it is recorded. Ours reads them when it runs."""
    is_plain = attn_mask is None and dropout_p == 0 and not is_causal and not enable_gqa
    if not (is_plain and _are_heads(query, key, value) and torch.backends.cuda.math_sdp_enabled()):
        return original(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    rows = (x.transpose(1, 2).values() for x in (query, key, value))
    result, _ = _attend(*rows, query.offsets(), key.offsets(), scale)
    extremes = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    return nested_view_from_values_offsets_lengths(result, query.offsets(), None, **extremes).transpose(1, 2)


def _are_heads(query: Any, key: Any, value: Any) -> bool:
    """Whether all are `[batch, heads, ragged, depth]` alike, and lie in memory as eager wants them."""
    for x in (query, key, value):
        if not (is_jagged(x) and x.is_cpu and x.ndim == 4 and x._ragged_idx == 2 and x.dtype == query.dtype):
            return False
        if (
            any(x.shape[dim] != query.shape[dim] for dim in (0, 1, 3))
            or not x.transpose(1, 2).is_contiguous()
        ):
            return False
    return (
        key.offsets() is value.offsets()
        and query.is_floating_point()
        and not torch.is_autocast_enabled("cpu")
    )


def _sequences(offsets: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """For each sequence, its rows of `tensors` as a batch of one with the heads first."""
    lengths = offsets.diff().tolist()
    return list(zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in tensors)))


def _blanks(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_zeros(query.shape), query.new_zeros(query.shape[:2], dtype=wide)


@torch.library.custom_op("tracefuse::jagged_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, key_offsets: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Of `[rows, heads, depth]`, sequence by sequence. Also gives the logarithm of each row's sum."""
    results = _blanks(query)
    for (q, *places), (k, v) in zip(
        _sequences(offsets, query, *results), _sequences(key_offsets, key, value)
    ):
        if q.numel() and k.numel():
            found = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
            for place, part in zip(places, found):
                place.copy_(part)
    return results


def _blank_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_zeros(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)


@torch.library.custom_op("tracefuse::jagged_attention_backward", mutates_args=())
def _attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    key_offsets: Tensor,
    result: Tensor,
    sums: Tensor,
    gradient: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _blank_gradients(query, key, value)
    by_query = _sequences(offsets, gradient, query, result, sums, gradients[0])
    for (g, q, y, s, dq), (k, v, dk, dv) in zip(
        by_query, _sequences(key_offsets, key, value, *gradients[1:])
    ):
        if q.numel() and k.numel():
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            for place, part in zip((dq, dk, dv), backward(g, q, k, v, y, s, 0.0, False, scale=scale)):
                place.copy_(part)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], *output)
    ctx.scale = inputs[-1]


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(*ctx.saved_tensors, gradient, ctx.scale), None, None, None


_attend.register_fake(_blanks)
_attend.register_autograd(_gradients, setup_context=_save)
_attend_backward.register_fake(_blank_gradients)
