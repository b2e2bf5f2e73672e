"""What the primitives do on real tensors, where that is more than one torch call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .errors import KernelFault
from .layout import dense_strides, same_layout, span


def full(shape: Sequence[int], fill: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    # Through a cast, so that a number out of the dtype's range wraps or overflows as in arithmetic.
    exact = (
        torch.complex128 if isinstance(fill, complex) else torch.float64 if isinstance(fill, float) else None
    )
    wide = torch.tensor(fill, dtype=exact, device="cpu")
    return torch.full(shape, wide.to(dtype).item(), dtype=dtype, device=device)


def on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(*operands: Any) -> Tensor:
        like = next(x for x in operands if isinstance(x, Tensor))
        return function(
            *(x if isinstance(x, Tensor) else full((), x, like.dtype, like.device) for x in operands)
        )

    return run


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return on_tensors(lambda a, b: torch.where(condition, a, b))(a, b)


def copy(x: Tensor, strides: Sequence[int]) -> Tensor:
    result = x.new_empty_strided(x.shape, strides)
    return result.copy_(x) if x.numel() else result


def check(x: Tensor, ok: Tensor) -> Tensor:
    if not ok.all():
        raise KernelFault("an index is out of range, or an integer was divided by zero")
    return x.clone()


def narrow(x: Tensor, dim: int, start: int, length: int, step: int) -> Tensor:
    return torch.ops.aten.slice.Tensor(x, dim, start, start + length * step, step)


def convolution(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, margins: Any
) -> Tensor:
    x = torch.nn.functional.pad(x.movedim(3, 1), (*margins[1], *margins[0]))
    result = torch.conv2d(x, weight.movedim(3, 1), None, stride, padding, dilation, groups)
    return result.movedim(1, 3).contiguous()


def conform(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if x.shape != shape:
        raise KernelFault(
            f"torch gave a result of shape {list(x.shape)} where it had announced {list(shape)}"
        )
    if x.dtype is not dtype or x.is_conj():  # a type has no lazy conjugation
        x = x.to(dtype).resolve_conj()
    if x.stride() == strides:
        return x
    if same_layout(x.shape, x.stride(), strides):
        return x.as_strided(x.shape, strides)
    # `strides` may repeat elements; such a dim is written once.
    single = x[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]
    result = x.new_empty_strided(x.shape, strides)
    result.as_strided(single.shape, strides).copy_(single)
    return result


def slice_scatter(x: Tensor, patch: Tensor, dim: int, start: int, step: int) -> Tensor:
    x = x.clone() if 0 in x.stride() else x  # `slice_scatter` keeps the strides of `x`
    return torch.slice_scatter(x, patch, dim, start, start + patch.shape[dim] * step, step)


def _in_range(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(check(index, (index >= 0) & (index < size)) for index, size in zip(indices, x.shape))


def take(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return torch.ops.aten.index.Tensor(x, _in_range(x, indices)).clone()


def put(x: Tensor, indices: Sequence[Tensor], updates: Tensor, combine: str) -> Tensor:
    indexed, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    strides: Any = dense_strides(indexed)
    rows: Any = sum(index * stride for index, stride in zip(_in_range(x, indices), strides))
    updates = updates.reshape(rows.numel(), math.prod(rest))
    flat = x.reshape(math.prod(indexed), math.prod(rest))
    rows = rows.reshape(-1)
    if combine != "set":
        return flat.scatter_reduce(0, rows[:, None].expand_as(updates), updates, combine).reshape(x.shape)
    numbers = torch.arange(len(rows), device=x.device)
    last = numbers.new_zeros(len(flat)).scatter_reduce(0, rows, numbers, "amax")
    return flat.index_put((rows,), updates[last[rows]]).reshape(x.shape)


def write(
    x: Tensor,
    strides: Sequence[int],
    window: tuple[Sequence[int], Sequence[int], int],
    indices: Sequence[Tensor],
    updates: Tensor,
    combine: str,
    checks: bool,
) -> Tensor:
    result = copy(x, strides)
    view = result.as_strided(*window)
    view.copy_(put(view.to(updates.dtype), indices, updates, combine) if indices else updates)
    return result


def reduce(name: str, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    if name == "prod":
        for dim in reversed(dims):
            x = x.prod(dim, dtype=x.dtype)
        return x
    return x.sum(dims, dtype=x.dtype) if name == "sum" else getattr(x, name)(dims)


def scan(x: Tensor, dim: int, combine: str) -> Tensor:
    if combine in ("amax", "amin"):
        return getattr(x, f"cum{combine[1:]}")(dim).values
    return getattr(x, f"cum{combine}")(dim, dtype=x.dtype)


def bernoulli(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, p: float
) -> Tensor:
    # The dtype changes the draws only on a GPU, where float64 takes wider numbers.
    drawn = dtype if dtype == torch.float64 and device.type != "cpu" else torch.bool
    return torch.empty_strided(shape, strides, dtype=drawn, device=device).bernoulli_(p).bool()


def dropout_mask(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    p: float,
    x: Tensor | None,
) -> Tensor:
    x = torch.empty_strided(shape, strides, dtype=dtype, device=device) if x is None else x
    return torch.native_dropout(x, p, True)[1]


def memory_of(x: Tensor) -> Tensor:
    """All elements from the tensor's first to its last, as one row."""
    return x.detach().as_strided((span(x.shape, x.stride()) if x.numel() else 0,), (1,))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    a_end, b_end = (x.data_ptr() + span(x.shape, x.stride()) * x.element_size() for x in (a, b))
    return a.numel() > 0 and b.numel() > 0 and a.data_ptr() < b_end and b.data_ptr() < a_end
