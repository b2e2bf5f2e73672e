"""Operators that are taken apart by torch code, mostly torch's own, and differentiated by its formulas."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import decomposition_table

from .table import decomposes, decomposes_in_torch

_NAMES = """
    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward
    softplus softplus_backward softshrink threshold threshold_backward sigmoid_backward tanh_backward
    gelu_backward silu_backward _softmax_backward_data _log_softmax_backward_data log_sigmoid_forward
    _prelu_kernel _prelu_kernel_backward logit logit_backward native_dropout_backward
    native_layer_norm_backward _fused_rms_norm_backward

    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward
    binary_cross_entropy_backward binary_cross_entropy_with_logits soft_margin_loss
    soft_margin_loss_backward nll_loss_backward nll_loss2d_backward

    lerp nan_to_num logaddexp logaddexp2 xlogy special_xlog1py special_entr sinc mvlgamma
    addr renorm _weight_norm_interface affine_grid_generator grid_sampler_2d

    select_backward slice_backward diagonal_backward diag_embed tril_indices triu_indices
    trace block_diag rot90
    pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im unfold_backward _chunk_cat
    _unsafe_masked_index _unsafe_masked_index_put_accumulate
"""
for _packet in (getattr(aten, name) for name in _NAMES.split()):
    for _overload in (getattr(_packet, name) for name in _packet.overloads()):
        if _overload in decomposition_table:
            decomposes_in_torch(_overload)(decomposition_table[_overload])


def _in_floats(decomposition: Callable[..., Tensor], *args: Any, dtype: Any = None, **options: Any) -> Any:
    """Use a decomposition for floats only: it does not round an integer range's ends as eager does."""
    return (
        decomposition(*args, dtype=dtype, **options)
        if dtype is None or dtype.is_floating_point
        else NotImplemented
    )


for _overload in (getattr(op, name) for op in (aten.linspace, aten.logspace) for name in op.overloads()):
    if _overload in decomposition_table:
        decomposes_in_torch(_overload)(partial(_in_floats, decomposition_table[_overload]))


@decomposes_in_torch(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims or not x.ndim:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


@decomposes_in_torch(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(g: Tensor, x: Tensor, width: float) -> Tensor:
    return torch.where((x >= -width) & (x <= width), 0, g)


@decomposes(aten.log_sigmoid_backward.default, in_torch=True, torch_gradient=True, any_tensor=True)
def log_sigmoid_backward(g: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    """On CUDA `buffer` is empty."""
    return decomposition_table[aten.log_sigmoid_backward.default](
        g, x, buffer if buffer.numel() else (-x.abs()).exp()
    )


@decomposes_in_torch(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    rows, column = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = margin - rows.gather(1, column) + rows
    counted = (excess > 0) & (torch.arange(rows.shape[1], device=x.device) != column)
    terms = torch.where(counted, excess**p if weight is None else excess**p * weight[column], 0)
    losses = terms.mean(1)
    return losses.view(target.shape) if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


@decomposes_in_torch(aten._weight_norm_interface_backward.default)
def weight_norm_backward(g: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    g, direction, length = (x.to(norms.dtype) for x in (g, direction, length))
    along = (g * direction).sum_to_size(norms.shape) / norms
    return length / norms * (g - direction * (along / norms)), along


@decomposes_in_torch(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Any:
    """With an integer exponent eager scales exactly, even where the power alone would overflow."""
    return (
        x * torch.pow(2.0, exponent)
        if exponent.dtype == x.dtype and x.is_floating_point()
        else NotImplemented
    )


@decomposes_in_torch(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, index: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    planes = x.new_zeros(*x.shape[: -len(size)], *size)
    flat = [v.flatten(-len(size)) for v in (planes, index, x)]
    return flat[0].scatter(-1, *flat[1:]).view(planes.shape)
