"""Records `nn.RNN`, `nn.GRU` and `nn.LSTM` as products, and one op for each pass over the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracefuse.tracer import recurrence
from tracefuse.tracer.torch_private import _is_any_autocast_enabled
from tracefuse.tracer.trace import leaves

if TYPE_CHECKING:
    from .function_mode import Recorder

_MOST_UNROLLED = 2  # steps; for so few it does not pay to pack the weights


def has_rule(recorder: Recorder, cell: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Not for packed sequences, projections, arguments that do not fit, and what no kernel would run."""
    operators, kind = recorder.operators, recurrence.CELLS[cell]
    if kwargs or len(args) != 9 or not isinstance(args[3], bool):
        return False
    if operators.transforms_running or not operators.follows_autograd or _is_any_autocast_enabled():
        return False
    x, initial, weights, has_biases, layers, _, _, is_bidirectional, is_batch_first = args
    if x.dtype not in (torch.float32, torch.float64) or x.ndim != 3 or 0 in x.shape or not weights:
        return False
    if not all(tensor.is_cpu and tensor.dtype == x.dtype for tensor in leaves(args, Tensor)):
        return False
    size, directions = weights[0].shape[0] // kind.gates, 1 + is_bidirectional
    width = kind.gates * size
    expected: list[tuple[Any, ...]] = []
    for number in range(layers * directions):
        expected += [(width, x.shape[2] if number < directions else directions * size), (width, size)]
        expected += [(width,)] * 2 if has_biases else []
    expected += [(layers * directions, x.shape[0 if is_batch_first else 1], size)] * kind.states
    return size > 0 and [tuple(tensor.shape) for tensor in leaves((weights, initial), Tensor)] == expected


def layers(
    recorder: Recorder,
    cell: str,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    """What torch's function of the name `cell` gives, as torch calls on fakes."""
    x = x.transpose(0, 1) if is_batch_first else x
    states, each = torch.stack([*leaves(initial, Tensor)], 1), 4 if has_biases else 2
    lasts: list[Tensor] = []
    for layer in range(count):
        x = F.dropout(x, dropout, is_training) if layer and dropout else x.contiguous()
        outputs = []
        for reverse in (False, True) if is_bidirectional else (False,):
            first = len(lasts) * each
            input_weight, weight, input_bias, bias, *_ = *weights[first : first + each], None, None
            assert input_weight is not None
            if input_bias is not None and bias is not None and not recurrence.CELLS[cell].has_own_bias:
                input_bias, bias = input_bias + bias, None
            projected = F.linear(x, input_weight, input_bias)
            output, last = _sequence(recorder, cell, projected, states[len(lasts)], weight, bias, reverse)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    ends = (torch.stack([last[part] for last in lasts]) for part in range(states.shape[1]))
    return x.transpose(0, 1) if is_batch_first else x, *ends


def _sequence(recorder: Recorder, *args: Any) -> list[Tensor]:
    _, projected, _, weight, *_ = args
    if type(steps := projected.shape[0]) is int and steps <= _MOST_UNROLLED:
        return recurrence.forward.run(*args)[:2]
    operators = recorder.operators
    operands = operators.operands(args)
    with recorder.builder:
        results = recurrence.forward(*operands)
    operators.propagate(operands, results)
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in leaves(args, Tensor))
    if is_tracked:
        recorder.pack(weight)
    return [recorder.autograd.tensor(value, is_tracked) for value in results[:2]]
