"""`item()` of a counter that is kept on the CPU, like an optimizer's `step`, which needs no graph break."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tracefuse.tracer import prims
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Op, Value
from tracefuse.tracer.traits import operator_behind

_ADDITIONS = (aten.add.Tensor, aten.add.Scalar, aten._foreach_add.Scalar, aten._foreach_add.Tensor)
_ROUNDINGS: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.float64: np.float64}


def increments(value: Value, producers: Mapping[Value, Op]) -> tuple[Value, list[float]] | None:
    """The input that `value` comes from and the constants added to it since, if that is all that happened."""
    if value.shape or value.device.type != "cpu" or value.dtype not in _ROUNDINGS:
        return None
    added: list[float] = []
    while (op := producers.get(value)) is not None:
        additions = operator_behind(op)
        if additions not in _ADDITIONS or len(op.args) != 2 or op.kwargs.get("alpha", 1) != 1:
            return None
        source, amount = op.args
        source = source if isinstance(source, Value) else source[op.outputs.index(value)]
        maker = producers.get(amount)
        if maker is not None and maker.symbol is prims.full:
            amount = float(_ROUNDINGS.get(amount.dtype, float)(maker.args[1]))
        if type(amount) not in (int, float) or source.type != value.type:
            return None
        value, added = source, [amount, *added]
    return value, added


def add_rounded(count: float, amount: float, dtype: torch.dtype) -> float:
    rounded = _ROUNDINGS[dtype]
    return float(rounded(count) + rounded(amount))
