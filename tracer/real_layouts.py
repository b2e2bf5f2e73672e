"""Where a fake tensor is laid out otherwise than the CPU kernel's result, the kernel's layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .torch_calls import aten
from .torch_private import OpOverload, suggest_memory_format


def _like_input_channels(result: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.empty_like(result, memory_format=suggest_memory_format(x))


_LAYOUTS: dict[Any, Callable[..., Any]] = {
    aten.max_unpool2d.default: _like_input_channels,
}


def corrected(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """The fake `result` of `op`, or fresh fakes in its place that have eager's strides."""
    layout = _LAYOUTS.get(op)
    first = result[0] if layout and isinstance(result, tuple | list) else result
    return layout(result, *args, **kwargs) if layout and first.device.type == "cpu" else result
