"""The updates behind `fused=True`, written as tensor arithmetic.

Torch's operators take the learning rate as a constant, so a schedule would compile them on every step. These
take it as a number that varies, and fuse with what is around them. Half types are widened, as torch's are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _store(target: Tensor, new: Tensor, found_inf: Tensor | None) -> None:
    """A `GradScaler` has the whole step skipped if a gradient has overflowed."""
    target.copy_(new if found_inf is None else torch.where(found_inf.reshape(()) == 1, target, new))


def _unscaled(grad: Tensor, maximize: bool, scale: Tensor | None, found_inf: Tensor | None) -> Tensor:
    wide = _wide(grad)
    if scale is not None:
        _store(grad, wide := wide / scale.reshape(()), found_inf)
    return -wide if maximize else wide


def _adam(
    *lists: Sequence[Tensor], decoupled: bool, lr: Any, beta1: Any, beta2: Any, weight_decay: Any, eps: Any,
    amsgrad: bool, maximize: bool, grad_scale: Tensor | None = None, found_inf: Tensor | None = None,
) -> None:  # fmt: skip
    *lists_of_tensors, peaks, steps = lists
    for i, (param, grad, mean, square) in enumerate(zip(*lists_of_tensors, strict=True)):
        p, g, step = _wide(param), _unscaled(grad, maximize, grad_scale, found_inf), steps[i].double()
        if weight_decay != 0:
            p, g = (p * (1 - lr * weight_decay), g) if decoupled else (p, g + p * weight_decay)
        m, v = _wide(mean).lerp(g, 1 - beta1), _wide(square) * beta2 + g * (1 - beta2) * g
        _store(mean, m, found_inf)
        _store(square, v, found_inf)
        if amsgrad:
            _store(peaks[i], v := torch.maximum(_wide(peaks[i]), v), found_inf)
        first, second = (1 - (torch.ones_like(step) * beta) ** step for beta in (beta1, beta2))
        size, root = (first.reciprocal() * lr).to(p.dtype), second.sqrt().to(p.dtype)
        _store(param, p - size * m / (v.sqrt() / root + eps), found_inf)


def _sgd(
    params: Sequence[Tensor], grads: Sequence[Tensor], velocities: Sequence[Tensor], *, weight_decay: Any,
    momentum: Any, lr: Any, dampening: Any, nesterov: bool, maximize: bool, is_first_step: bool,
    grad_scale: Tensor | None = None, found_inf: Tensor | None = None,
) -> None:  # fmt: skip
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        p, g = _wide(param), _unscaled(grad, maximize, grad_scale, found_inf)
        if weight_decay != 0:
            g = g + p * weight_decay
        if velocities:
            v = g if is_first_step else _wide(velocities[i]) * momentum + g * (1 - dampening)
            _store(velocities[i], v, found_inf)
            g = g + v * momentum if nesterov else v
        _store(param, p - g * lr, found_inf)


_UPDATES: dict[str, Callable[..., None]] = {
    "_fused_adam_": partial(_adam, decoupled=False),
    "_fused_adamw_": partial(_adam, decoupled=True),
    "_fused_sgd_": _sgd,
}


def unfused(func: Any) -> Any:
    """What to record in place of the torch function `func`: for all but these, itself."""
    return _UPDATES.get(getattr(func, "__name__", ""), func)
