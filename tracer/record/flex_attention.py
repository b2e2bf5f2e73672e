"""`flex_attention` as the plain torch calls that eager makes for it, which are recorded like any others.

Torch's function checks its arguments and then has `torch.compile` run a higher-order operator.
`patches.py` puts these functions in the place of those two.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_INLINE = "tracefuse: inline"  # as the name of a back end
_SLOW_PATH_WARNING = "flex_attention_performance"


def environment() -> Any:
    return nullcontext(_INLINE)


def compile_unless_inline(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return args[0] if options.get("backend") is _INLINE else original(*args, **options)


def warn_unless_of_speed(original: Callable[..., None], warning_id: str, *args: Any, **options: Any) -> None:
    if warning_id != _SLOW_PATH_WARNING:
        original(warning_id, *args, **options)


class _IndexingByTensors(TorchFunctionMode):
    """`table[q_index]` gathers, although the index has no dims and would otherwise be read as a number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            x, items = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(i, Tensor) for i in items) and all(isinstance(i, Tensor | int) for i in items):
                indices = [i if isinstance(i, Tensor) else torch.full((), i, device=x.device) for i in items]
                return torch.ops.aten.index.Tensor(x, indices)
        return func(*args, **(kwargs or {}))


def _at_each_position(
    function: Callable[..., Tensor], shape: torch.Size, device: Any, *scores: Tensor
) -> Tensor:
    for dim in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if at == dim else None for at in range(4))))
    with _IndexingByTensors():
        return function(*scores, *(torch.arange(size, device=device) for size in shape))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and to base 2 the logarithm of each row's sum and its peak.

    As in eager, only the function of the block mask counts.
    """
    kind = query.device.type
    if torch.is_autocast_enabled(kind):
        half = torch.get_autocast_dtype(kind)
        query, key, value = (x if x.dtype == torch.float64 else x.to(half) for x in (query, key, value))
        with torch.autocast(kind, enabled=False):
            return attend(query, key, value, score_mod, block_mask, scale, options)
    if key.shape[0] not in (1, query.shape[0]):
        raise RuntimeError(f"a batch of {key.shape[0]} keys does not fit one of {query.shape[0]} queries")
    wide = torch.promote_types(query.dtype, torch.float32)
    times = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(times, 1) for x in (key.to(wide), value.to(query.dtype)))
    scores = query.to(wide) @ key.mT * scale
    visible = _at_each_position(block_mask[-1], scores.shape, scores.device)
    scores = torch.where(
        visible, _at_each_position(score_mod, scores.shape, scores.device, scores), -math.inf
    )
    result = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value

    order = sorted(range(3), key=lambda dim: -query.stride()[dim])
    result = result.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
    unwanted = scores.new_empty(0)
    sums = scores.logsumexp(-1) / math.log(2) if options["OUTPUT_LOGSUMEXP"] else unwanted
    return result, sums, scores.amax(-1) / math.log(2) if options["OUTPUT_MAX"] else unwanted
