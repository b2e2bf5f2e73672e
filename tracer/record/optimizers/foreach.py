"""`_foreach_*` operators are recorded one tensor at a time, as the CPU runs them, so that they fuse."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.torch_private import OpOverload

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc"""
_METHODS = {name: name for name in _SAME_NAME.split()} | {"maximum": "clamp_min", "minimum": "clamp_max"}
_PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, method) for name, method in _METHODS.items()},
    **{f"{name}_": getattr(Tensor, f"{method}_") for name, method in _METHODS.items()},
    "addcmul": lambda x, a, b, value=1: x.addcmul(a, b, value=value),
    "addcmul_": lambda x, a, b, value=1: x.addcmul_(a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: x.addcdiv(a, b, value=value),
    "addcdiv_": lambda x, a, b, value=1: x.addcdiv_(a, b, value=value),
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "max": torch.max,
    "copy_": Tensor.copy_,
    "zero_": Tensor.zero_,
}


@cache
def _per_tensor(op: OpOverload) -> Callable[..., Tensor] | None:
    prefix, _, name = op.overloadpacket.__name__.partition("_foreach_")
    # The `Tensor` overloads of addcmul and addcdiv read their factors out of a tensor.
    reads_values = name.startswith("addc") and op._overloadname == "Tensor"
    usable = op.namespace == "aten" and not (prefix or reads_values or op._overloadname.endswith("out"))
    return _PER_TENSOR.get(name) if usable else None


def unrolled(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `op` tensor by tensor. NotImplemented for other operators, and for lists that eager refuses."""
    function = _per_tensor(op)
    if function is None:
        return NotImplemented
    lengths = {len(item) for item in args if isinstance(item, list | tuple)}
    if len(lengths) != 1 or 0 in lengths or any(isinstance(x, Tensor) and x.ndim for x in args):
        return NotImplemented
    results = [
        function(*(item[i] if isinstance(item, list | tuple) else item for item in args), **kwargs)
        for i in range(lengths.pop())
    ]
    return results if op._schema.returns else None
