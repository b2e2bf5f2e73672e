"""Where torch's fake kernel gives another result than its real kernel, a fake like the real result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import leaves, map_leaves

from . import real_kernels
from .fakes import forget_constants
from .numbers import SYMBOLIC, hint

_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}


def _as_a_clone(op: OpOverload, x: Tensor, *args: Any) -> Tensor:
    op(x, *args)  # for its errors
    return torch.empty_like(x)


def _padded(op: OpOverload, x: Tensor, pad: Sequence[Any], *value: Any) -> Tensor:
    """Where nothing is added, eager clones what is left of `x`."""
    result = op(x, pad, *value)
    if any(amount > 0 for amount in pad):
        return result
    return torch.empty_like(x[tuple(map(slice, result.shape))])


def _filled(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """The fake kernel would fix a float that varies. A narrow type may overflow, so there it has to."""
    result = op(*args[:-1], 0.0, **kwargs) if isinstance(args[-1], torch.SymFloat) else None
    is_wide = result is not None and result.dtype in (torch.float32, torch.float64)
    return result if is_wide else op(*args, **kwargs)  # type: ignore[return-value]


def _loop_order(shape: Sequence[Any], operands: Sequence[Sequence[Any]]) -> list[int]:
    """Dims from slowest to fastest, as eager's pointwise loops sort them by the strides of `operands`."""

    def compare(a: int, b: int) -> int:
        for strides in (s for s in operands if s[a] != 0 and s[b] != 0):
            if strides[a] != strides[b]:
                return 1 if strides[a] > strides[b] else -1
            if shape[a] > shape[b]:
                return 1
        return 0

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for other in reversed(range(moving)):
            if (verdict := compare(order[other], order[moving])) < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order[::-1]


def _index(op: OpOverload, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """The fake kernel forgets that the strides of the indices, and of dims of size 1, count too."""
    result = op(x, indices)
    found = {dim: index for dim, index in enumerate(indices) if index is not None}
    has_ones = result.ndim > 2 and any(type(size) is int and size == 1 for size in result.shape)
    if result.numel() == 0 or (not has_ones and all(index.is_contiguous() for index in found.values())):
        return result
    rank = result.ndim - x.ndim + len(found)
    before = min(found) if max(found) - min(found) == len(found) - 1 else 0
    others = [x.stride(dim) for dim in range(x.ndim) if dim not in found]
    common = result.shape[before : before + rank]
    padded = (*[1] * before, *common, *[1] * (len(others) - before))
    spread = [index if index.shape == common else index.expand(common) for index in found.values()]
    strides = [index.reshape(padded).expand(result.shape).stride() for index in spread]
    if x.device.type != "cpu" and strides.count(strides[0]) != len(strides):
        return result  # eager makes them contiguous
    operands = [[*others[:before], *[0] * rank, *others[before:]], *strides]
    order = _loop_order(result.shape, operands)
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)


def _grouped_mm(op: OpOverload, a: Tensor, b: Tensor, offsets: Any = None, *rest: Any) -> Tensor:
    """The fake kernel takes only bfloat16. The real one takes more, and starts each row on 16 bytes."""
    if (
        a.dtype != b.dtype
        or a.dtype not in (torch.float32, torch.float16)
        or any(v is not None for v in rest)
    ):
        return op(a, b, offsets, *rest)
    groups = [] if a.ndim != b.ndim else [a.shape[0] if a.ndim == 3 else offsets.shape[0]]
    alignment, columns = 16 // a.dtype.itemsize, b.shape[-1]
    padded = a.new_empty([*groups, a.shape[-2], (columns + alignment - 1) // alignment * alignment])
    return a.new_empty_strided([*groups, a.shape[-2], columns], padded.stride())


def _recurrent(op: OpOverload, *args: Any) -> Any:
    if torch.is_grad_enabled() or op is not aten.mkldnn_rnn_layer.default:
        raise Unsupported(f"{op} keeps a workspace whose size only its kernel knows")
    return op(*args)


def _with_seeds_on_the_host(op: OpOverload, query: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """That is where efficient attention leaves its seed and offset, unless a CUDA graph is being captured."""
    results = list(op(query, *args, **kwargs))
    if query.is_cuda and torch.version.hip is None:
        results[2:4] = (torch.empty_like(seed, device="cpu") for seed in results[2:4])
    return tuple(results)


_EVERYWHERE: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.index_fill.int_Scalar: _as_a_clone,
    aten.index_fill.int_Tensor: _as_a_clone,
    aten._grouped_mm.default: _grouped_mm,
    aten.constant_pad_nd.default: _padded,
    aten._efficient_attention_forward.default: _with_seeds_on_the_host,
    aten._scaled_dot_product_efficient_attention.default: _with_seeds_on_the_host,
    **{op.default: _filled for op in (aten.full, aten.new_full, aten.full_like)},
    **{op.default: _recurrent for op in (aten.mkldnn_rnn_layer, aten._cudnn_rnn, aten.miopen_rnn)},
}


def _plain(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return hint(x)
    shape, strides = tuple(map(hint, x.shape)), tuple(map(hint, x.stride()))
    return real_kernels.Operand(shape, strides, x.dtype, x.device.type == "cpu")


def real_call(op: OpOverload, args: Any, kwargs: Any, result: Any) -> real_kernels.Call:
    arguments = map_leaves((args, kwargs), (Tensor, *SYMBOLIC), _plain)
    return real_kernels.Call(op, arguments, [*map(_plain, leaves(result, Tensor))])


def _as_in_one_loop(op: OpOverload, args: Any, kwargs: Any, result: Tensor) -> Tensor:
    """A pointwise result. Its strides count in dims of size 1 too, where they sway the layouts of later ones.

    Eager works them out alike on all devices, except that only the CPU copies operands to promote them.
    """
    given = list(leaves((args, kwargs), Tensor))
    if any(result is x for x in given) or all(_plain(x).is_row_major for x in (*given, result)):
        return result
    if not result.is_cpu and len({x.dtype for x in given if x.ndim}) > 1:
        return result
    call = real_call(op, args, kwargs, result)
    found = real_kernels.pointwise_layout(call)
    if isinstance(found, int):
        return result.new_empty_strided(result.shape, given[found].stride())
    if found is None or dense_strides(call.results[0].shape, found) == call.results[0].strides:
        return result
    return torch.empty_permuted(result.shape, found, dtype=result.dtype, device=result.device)


def _as_on_the_cpu(op: OpOverload, args: Any, kwargs: Any, result: Any) -> Any:
    """Fake kernels are right for contiguous operands. For others, the real kernel says how results lie."""
    given, made = list(leaves((args, kwargs), Tensor)), list(leaves(result, Tensor))
    if any(x.layout is not torch.strided or x.is_nested for x in (*given, *made)):
        return result
    if real_kernels.is_pointwise(op) and isinstance(result, Tensor):
        return _as_in_one_loop(op, args, kwargs, result)
    if all(x.ndim < 2 or _plain(x).is_contiguous for x in given) or not all(x.is_cpu for x in given):
        return result
    call = real_call(op, args, kwargs, result)
    orders = zip(real_kernels.orders(call), call.results)

    def laid_out(fake: Tensor) -> Tensor:
        order, assumed = next(orders)
        if order is None or order == assumed.order or any(fake is x for x in given):
            return fake
        moved = iter(order)
        dims = [next(moved) if dim in order else dim for dim in range(fake.ndim)]
        return torch.empty_permuted(fake.shape, dims, dtype=fake.dtype, device=fake.device)

    return map_leaves(result, Tensor, laid_out)


def fake_result(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)` on fake tensors, for an operator that is no view."""
    if not _QUANTIZED.isdisjoint(leaves((args, kwargs), torch.dtype)):  # the fake result would be plain
        raise Unsupported("quantized tensors are not recorded")
    varies = any(True for _ in leaves((args, kwargs), SYMBOLIC))
    if varies and real_kernels.is_pointwise(op) and any(x.dtype.is_complex for x in leaves(args, Tensor)):
        # The fake kernel would call `complex` on a number that varies, and so fix it.
        args, kwargs = map_leaves((args, kwargs), SYMBOLIC, hint)
    result = _EVERYWHERE[op](op, *args, **kwargs) if op in _EVERYWHERE else op(*args, **kwargs)
    if varies:  # torch may have computed the result, with some other number in that one's place
        forget_constants(result)
    if op is aten.rrelu_with_noise.default and result.is_cpu:  # it draws, so it cannot be tried
        return result.contiguous()
    return _as_on_the_cpu(op, args, kwargs, result)
