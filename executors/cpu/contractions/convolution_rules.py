"""Which convolutions are generated, and how each becomes the primitive `convolution`."""

import math
from collections.abc import Callable

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import Size, hint, same
from tracefuse.tracer.layout import dense_strides, same_layout
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Op, TensorType, Value, builder
from tracefuse.tracer.traits import has_empty
from tracefuse.transforms.passes.rewrites import made_by

from .products import FEW_ROWS, has_matrix_unit

_CHANNELS_LAST = (0, 2, 3, 1)
_FEWEST_CHANNELS = 8  # of a convolution that has few filters
_FEWEST_FILTERS = 4  # in a group; with fewer, most lanes of a vector are idle
_WORTH_TURNING = 128  # multiplications for each element that changes its layout
_IN_CACHE = 1 << 16  # elements; turning so few takes less time than a call of torch
_LONGEST_SUM = 1 << 15  # terms; a tile adds them one by one, and their weights should stay in the cache
_UNFOLDED_ELEMENTS = 20480  # up to here, torch convolves a single image by unfolding it


def is_generated(op: Op) -> bool:
    if op.symbol.run is not aten.convolution.default or op.kwargs or has_empty(op):
        return False
    if torch.backends.mkldnn.is_available() and not torch.backends.mkldnn.enabled:
        return False  # the user has asked for torch's plain kernels
    x, weight, *_, transposed, _, groups = op.args
    if transposed or x.rank not in (3, 4) or x.device.type != "cpu" or not _is_valid(op):
        return False
    if x.dtype not in (torch.float32, *ops.HALVES) or has_matrix_unit(x.dtype):
        return False
    filters, channels = hint(weight.shape[0]) // hint(groups), hint(weight.shape[1])
    if channels * hint(math.prod(weight.shape[2:])) > _LONGEST_SUM:
        return False
    is_depthwise = filters == channels == 1 and hint(groups) >= _FEWEST_CHANNELS
    return filters >= _FEWEST_FILTERS or is_depthwise or (groups == 1 and channels >= _FEWEST_CHANNELS)


def gains_alone(op: Op) -> bool:
    """Whether a generated convolution beats torch's although both its image and its result must be turned."""
    x, weight, *_, groups = op.args
    channels, taps = hint(weight.shape[1]), hint(math.prod(weight.shape[2:]))
    turned = hint(x.numel + op.result.numel)
    is_slow_in_torch = x.dtype != torch.float32 or (hint(groups) > 1 and (channels > 1 or taps > 9))
    return (
        is_slow_in_torch
        or turned <= _IN_CACHE
        or hint(op.result.numel) * channels * taps >= _WORTH_TURNING * turned
    )


def _is_valid(op: Op) -> bool:
    """Fake tensors pass some calls that torch refuses. Those are left to it, so that it raises."""
    x, weight, bias, stride, padding, dilation, _, _, groups = op.args
    return (
        all((y.dtype, y.device) == (x.dtype, x.device) for y in (*op.inputs, op.result))
        and weight.rank == x.rank
        and all(len(sizes) in (1, x.rank - 2) for sizes in (stride, padding, dilation))
        and min(groups, *stride, *dilation) > 0
        and min(padding) >= 0
        and same(x.shape[1], weight.shape[1] * groups)
        and same(weight.shape[0] % groups, 0)
        and (bias is None or (bias.rank == 1 and same(bias.shape[0], weight.shape[0])))
    )


def generate(op: Op, image_of: Callable[[Value], Value]) -> Value:
    """The result of `op`, channels-last. `image_of` gives a value in that layout if it has been made so."""
    x, weight, bias, *settings, _, _, groups = op.args
    count = x.rank - 2
    stride, padding, dilation = (
        (*[neutral] * (2 - count), *[*sizes] * (count // len(sizes)))
        for sizes, neutral in zip(settings, (1, 0, 1))
    )
    skips_padding = _torch_skips_padding(x, weight, groups)
    x, margins = _without_zeros(x)
    if not skips_padding:
        margins = [(before + own, after + own) for (before, after), own in zip(margins, padding)]
        padding = (0, 0)
    x, weight = (ops.widen(ops.unsqueeze(y, [2][count - 1 :])) for y in (image_of(x), weight))
    if x.shape[1] != 1 and x.type.strides[1] != 1:
        x = ops.with_strides(x, dense_strides(x.shape, _CHANNELS_LAST))
    if not same_layout(weight.shape, weight.type.strides, dense_strides(weight.shape, _CHANNELS_LAST)):
        weight = ops.with_strides(weight, dense_strides(weight.shape))
    x, weight = (ops.permute(y, _CHANNELS_LAST) for y in (x, weight))
    batch, filters, *sizes = op.result.shape
    pixels = batch * math.prod(sizes)
    is_product = (weight.shape[1:3], stride, padding, groups, *margins) == (
        (1, 1),
        (1, 1),
        (0, 0),
        1,
        (0, 0),
        (0, 0),
    )
    if is_product and hint(pixels) <= FEW_ROWS:  # packing the weights would take longer than using them
        sums = prims.product(
            ops.reshape(x, (pixels, x.shape[3])), ops.transpose(ops.reshape(weight, (filters, x.shape[3])))
        )
    else:
        # The type rule may spell generic sizes otherwise than the recording does.
        shape = (batch, *[1] * (2 - count), *sizes, filters)
        sums = Value(TensorType(shape, torch.float32, x.device, dense_strides(shape)))
        builder().add(
            prims.convolution, (x, weight, stride, padding, dilation, groups, tuple(margins)), {}, sums
        )
    result = ops.move_dim(ops.reshape(sums, (batch, *sizes, filters)), -1, 1)
    if bias is not None:
        result = result + ops.reshape(ops.widen(bias), (filters, *[1] * count))
    return ops.convert(result, op.result.dtype)


def _torch_skips_padding(x: Value, weight: Value, groups: Size) -> bool:
    """oneDNN does, where torch's own kernels multiply it by the weights. It shows if one is not finite."""
    if x.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    is_wide = x.rank == 4 and min(map(hint, weight.shape[2:])) > 3
    return is_wide or max(hint(groups), hint(x.shape[0])) > 1 or hint(x.numel) > _UNFOLDED_ELEMENTS


def _without_zeros(x: Value) -> tuple[Value, list[tuple[Size, Size]]]:
    """The image that `x` pads with zeros, and how many lie before and after it, down and across."""
    margins: list[tuple[Size, Size]] = [(0, 0), (0, 0)]
    while padded := made_by(prims.overlay, _uncopied(x)):
        background, patch, dim, start, step = padded
        filled = made_by(prims.full, _uncopied(background))
        if not filled or filled[1] != 0 or dim < 2 or step != 1:
            break
        before, after = margins[dim - x.rank]
        margins[dim - x.rank] = before + start, after + x.shape[dim] - patch.shape[dim] - start
        x = patch
    return x, margins


def _uncopied(x: Value) -> Value:
    while copied := made_by(prims.copy, x):
        x = copied[0]
    return x
