"""A tensor as `alpha=` or `value=`, which is how optimizers pass a learning rate that is a tensor.

Torch reads its value on the host, which would end the graph. Multiplying by it first does not.
"""

from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.trace import leaves, map_leaves

# The keyword, which in each case scales the second argument.
_FACTORS = {
    f"{prefix}{name}{suffix}": keyword
    for name, keyword in {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.items()
    for prefix in ("", "_foreach_")
    for suffix in ("", "_")
}


def multiplied_out(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments of the torch function `name`, without such a factor."""
    factor = kwargs.get(_FACTORS.get(name, ""))
    if not isinstance(factor, Tensor) or factor.ndim or factor.requires_grad or len(args) < 2:
        return args, kwargs
    scaled = list(leaves(args[1], Tensor))
    # A half type would round the product, and a factor must not widen it.
    is_exact = all(x.dtype in (torch.float32, torch.float64) for x in (*scaled, *leaves(args[0], Tensor)))
    if not (scaled and is_exact and factor.is_floating_point()):
        return args, kwargs
    product = map_leaves(args[1], Tensor, lambda x: x * factor.to(x.dtype))
    return (args[0], product, *args[2:]), {k: v for k, v in kwargs.items() if k != _FACTORS[name]}
