"""Operators that have no CPU kernel, or whose CPU kernel has another contract than the CUDA one."""

import warnings
from functools import partial

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def register(kernels):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some replace the CPU kernels that the library has registered
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA")


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *results, reserve


def _batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_rstd, eps, reserve):
    statistics = mean, variance, saved_mean, saved_rstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _softmax(op, x, dim, half_to_float):
    x = x.float() if half_to_float else x
    return op.out(x, dim, False, out=x.new_empty(x.shape))


def _softmax_backward(op, grad, result, dim, input_dtype):
    out = {op.out._schema.arguments[-1].name: grad.new_empty(grad.shape)}
    return op.out(grad, result, dim, grad.dtype, **out).to(input_dtype)


def _rms_norm(x, shape, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    result = wide * rstd if weight is None else wide * rstd * weight
    return result.to(x.dtype).contiguous(), rstd


def _padded(op, x, padding):
    """Only the CPU kernels keep a channels-last layout."""
    return op.out(x.contiguous(), padding, out=x.new_empty(0))


def _svd(x, full_matrices=False, compute_uv=True, *, driver=None):
    """cuSOLVER gives `Vh` by rows, and LAPACK by columns."""
    out = {"U": x.new_empty(0), "S": x.real.new_empty(0), "Vh": x.new_empty(0)}
    u, s, vh = aten._linalg_svd.U(x, full_matrices, compute_uv, **out)
    return u, s, vh.contiguous()


_PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (2, 3)]
KERNELS = {
    **{name: partial(_padded, getattr(aten, name)) for name in _PADS},
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_softmax": partial(_softmax, aten._softmax),
    "_log_softmax": partial(_softmax, aten._log_softmax),
    "_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data),
    "_log_softmax_backward_data": partial(_softmax_backward, aten._log_softmax_backward_data),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": decomposition_table[aten._fused_rms_norm_backward.default],
    "_linalg_svd": _svd,
    "record_stream": lambda tensor, stream: None,
}
