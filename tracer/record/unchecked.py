"""Checks of values that torch's composite functions skip when they are given a fake tensor."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def _are_fractions(input: Tensor, q: Any, *others: Any, **options: Any) -> Tensor | None:
    return ((q >= 0) & (q <= 1)).all() if isinstance(q, Tensor) else None


def _are_classes(input: Tensor, num_classes: int = -1) -> Tensor | None:
    """On a GPU eager leaves this to an assertion in a kernel."""
    return ((input >= 0) & (input < num_classes)).all() if input.is_cpu and num_classes != -1 else None


# By the name of the function: from its arguments to what must hold, if anything.
CONDITIONS: dict[str, Callable[..., Tensor | None]] = {
    "quantile": _are_fractions,
    "nanquantile": _are_fractions,
    "one_hot": _are_classes,
}
