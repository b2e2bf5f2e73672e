"""The contracts of torch's three CUDA attention kernels: layouts, checks, where seeds live, what is cached.

They follow `attention.cu`, `attention_backward.cu` and `cudnn/MHA.cpp` in torch's `aten/src/ATen/native`.
Where a GPU would crash, these raise.
"""

import functools

import torch
import torch.nn.functional as F

from . import probes
from .attention_math import Attention, draw_seed

KERNELS = {}


def _kernel(function):
    name = f"_scaled_dot_product_{function.__name__}"

    @functools.wraps(function)
    def logged(*args, **kwargs):
        probes.log_call(name, [probes.used_strides(x) for x in args if isinstance(x, torch.Tensor)])
        return function(*args, **kwargs)

    KERNELS[name] = logged
    return logged


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_operands(*operands):
    for x in operands:
        _require(x.device == operands[0].device, "attention's operands are on different devices")
        _require(x.stride(-1) == 1 or x.shape[-1] == 1, "attention's last dimension must be contiguous")
        _require(x.data_ptr() % 16 == 0, "misaligned address: an operand of attention")


def _like(model, values):
    """`values`, with the device, dtype and order of dims of `model`."""
    order = sorted(range(model.ndim), key=lambda dim: -model.stride(dim))
    if values.shape == model.shape:
        return torch.empty_like(model).copy_(values)
    return torch.empty_permuted(values.shape, order, dtype=model.dtype, device=model.device).copy_(values)


def _length_before_heads(model, values):
    return values.to(model).transpose(1, 2).contiguous().transpose(1, 2)


# Memory-efficient attention


def _check_efficient(query, key, value, bias):
    _check_operands(query, key, value)
    _require(query.shape[1] == key.shape[1], "efficient attention needs as many key heads as query heads")
    if bias is not None:
        _check_operands(query, bias)
        _require(bias.dtype == query.dtype, "invalid dtype for bias")
        _require(bias.shape == (*query.shape[:3], key.shape[2]), "attn_bias: wrong shape")
        outer = [stride for stride, size in zip(bias.stride()[:3], bias.shape) if size > 1]
        is_aligned = all(stride * bias.itemsize % 16 == 0 for stride in outer)
        _require(is_aligned, f"attn_bias is not correctly aligned: {bias.stride()}")


@_kernel
def efficient_attention(query, key, value, bias, wants_logsumexp, dropout=0.0, causal=False, *, scale=None):
    _check_efficient(query, key, value, bias)
    seed = draw_seed(dropout).to(query.device if probes.is_capturing() else "cpu")
    out, logsumexp = Attention(query, key, value, bias, dropout, seed, causal, scale).forward()
    logsumexp = F.pad(logsumexp, (0, -query.shape[2] % 32)) if wants_logsumexp else logsumexp[..., :0]
    return _length_before_heads(query, out), logsumexp.to(query.device), seed, torch.zeros_like(seed)


@_kernel
def efficient_attention_backward(
    grad, query, key, value, bias, out, logsumexp, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    _check_efficient(query, key, value, bias)
    if dropout and probes.is_capturing():
        _require(
            seed.is_cuda and offset.is_cuda, "illegal address: a captured kernel reads a seed on the host"
        )
    elif dropout:
        _require(seed.is_cpu and offset.is_cpu, "segmentation fault: the host reads a seed on the device")
    length = query.shape[2]
    _require(logsumexp.shape[-1] >= length, "the forward computed no logsumexp")
    is_packed = length == 1 or out.stride(2) == out.shape[1] * out.shape[3]
    _require(is_packed, f"the kernel assumes the forward's layout of the output, not {out.stride()}")
    attention = Attention(query, key, value, bias, dropout, seed, causal, scale)
    *grads, d_bias = attention.backward(grad, out, logsumexp[..., :length])
    keys = key.shape[2]
    d_bias = F.pad(d_bias, (0, -keys % 16)).to(bias)[..., :keys] if bias is not None and wanted[3] else None
    return *(_length_before_heads(query, x) for x in grads), d_bias


# Flash attention


@_kernel
def flash_attention(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    _check_operands(query, key, value)
    seed = draw_seed(dropout)
    out, logsumexp = Attention(query, key, value, None, dropout, seed, causal, scale).forward()
    state = seed.repeat(2).to(query.device).view(torch.uint64)
    lengths = None, None, query.shape[2], key.shape[2]
    return (
        _like(query, out),
        logsumexp.to(query.device),
        *lengths,
        state,
        state.new_empty(()),
        query.new_empty(0),
    )


@_kernel
def flash_attention_backward(grad, query, key, value, out, logsumexp, *rest, scale=None):
    query_starts, _, _, _, dropout, causal, state, _ = rest
    _check_operands(query, key, value)
    _require(query_starts is None, "a defined cum_seq_q selects the kernel for nested tensors")
    _require(logsumexp.is_contiguous(), "the kernel assumes a contiguous logsumexp")
    _require(state.is_cuda, "illegal address: the kernel reads a seed on the host")
    attention = Attention(query, key, value, None, dropout, state.view(torch.int64)[0], causal, scale)
    return tuple(map(_like, (query, key, value), attention.backward(grad, out, logsumexp)))


# cuDNN attention


@_kernel
def cudnn_attention(
    query, key, value, bias, wants_logsumexp, dropout=0.0, causal=False, debug=False, *, scale=None
):
    _check_operands(query, key, value)
    seed = draw_seed(dropout).to(query.device)
    out, logsumexp = Attention(query, key, value, bias, dropout, seed, causal, scale).forward()
    logsumexp = logsumexp[..., None].to(query.device) if wants_logsumexp else None
    lengths = None, None, query.shape[2], key.shape[2]
    return _like(query, out), logsumexp, *lengths, seed, torch.zeros_like(seed), None


@_kernel
def cudnn_attention_backward(grad, query, key, value, out, logsumexp, seed, offset, bias, *rest, scale=None):
    query_starts, _, _, _, dropout, causal = rest
    _check_operands(query, key, value)
    _require(query_starts is None, "a defined cum_seq_q selects the kernel for nested tensors")
    _require(logsumexp is not None, "the forward computed no logsumexp")
    _require(not dropout or seed.is_cuda, "illegal address: the kernel reads a seed on the host")
    if grad.stride(-1) != 1:
        grad = _like(out, grad)
    layouts = tuple((x.shape, x.stride()) for x in (query, key, value, bias) if x is not None)
    plan = probes.cudnn_plans.setdefault(
        (layouts, query.device, query.dtype, dropout, causal), (grad.stride(), out.stride())
    )
    grad, out = (x.as_strided(x.shape, strides) for x, strides in zip((grad, out), plan))
    attention = Attention(query, key, value, bias, dropout, seed, causal, scale)
    return tuple(map(_like, (query, key, value), attention.backward(grad, out, logsumexp[..., 0])))
