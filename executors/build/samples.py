"""Made-up tensors, for repro scripts, exports and timing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import span
from tracefuse.tracer.trace import Value

_PERIOD = 2**16  # elements after which a tensor for timing repeats itself


def example(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: str = "cpu",
    *,
    grad: bool = False,
    offset: int = 0,
    scale: float = 1.0,
    between: tuple[float, float] | None = None,
    step: float = 0,
    special: Sequence[float] = (),
    ascending: bool = False,
    count: int | None = None,
) -> Tensor:
    """A tensor of made-up numbers, from torch's generator.

    Floats are normal times `scale`, or uniform `between` two bounds; then rounded to multiples of `step`,
    and sprinkled with `special` ones. Integers lie `between`, and are distinct where there is room.
    A mask has `count` true entries, or else some of each kind in every row.
    """
    length = offset + (span(shape, strides) if 0 not in shape else 0)
    low, high = between or (0, 2 if dtype is torch.bool else 10)
    is_mask = not dtype.is_floating_point and (low, high) == (0, 2) and not ascending
    if dtype.is_floating_point or dtype.is_complex:
        data = torch.randn(length, dtype=torch.complex128 if dtype.is_complex else torch.float64) * scale
        data = data if between is None else torch.rand_like(data) * (high - low) + low
        data = (data / step).round() * step if step else data
        for number in special:
            data[torch.randperm(length)[: length // 8 + 1]] = number
    elif is_mask:
        data = torch.rand(length) < 0.75 if count is None else torch.randperm(length) < count
    elif length <= high - low <= 2**24:
        data = torch.randperm(int(high - low))[:length] + int(low)
    else:
        data = torch.randint(int(low), int(high), (length,))
    if ascending and length:
        data = data.sort().values - (0 if dtype.is_floating_point else data.min())
    tensor = data.to(device, dtype).as_strided(shape, strides, offset).detach()
    if is_mask and count is None and length and shape and shape[-1] > 1:
        tensor[..., 0], tensor[..., -1] = True, False
    return tensor.requires_grad_(grad)


def example_for_timing(value: Value, indices: int = 1) -> Tensor:
    """Floats lie within 0 and 1, which most functions take, and integers below `indices`."""
    length, dtype = max(1, hint(span(value.shape, value.type.strides))), value.dtype
    between: tuple[float, float] = (0.1, 0.9)
    if not (dtype.is_floating_point or dtype.is_complex):
        between = (0, 2 if dtype is torch.bool else min(indices, torch.iinfo(dtype).max))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        period = example([min(length, _PERIOD)], [1], dtype, str(value.device), between=between)
    memory = period.repeat(-(-length // _PERIOD))
    return memory.as_strided([*map(hint, value.shape)], [*map(hint, value.type.strides)])
