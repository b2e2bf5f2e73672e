"""One direction of one layer of `nn.RNN`, `nn.GRU` or `nn.LSTM` over a whole sequence, and its backward.

`projected` holds the products with the inputs, [steps, batch, gates * size]. A state is [1, batch, size], or
for an LSTM [2, batch, size]. `kept` is what backward needs, [parts, steps, batch, size]; it begins with the
state before each step. The functions here say what the ops mean, and autograd can follow them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Shape, dense_strides
from .trace import Kind, Symbol, TensorType, Value

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class Cell:
    """`step(projected, hidden, *state)` gives the next state, and what to keep beside the old one.

    `step_back(gradients, *kept)` gives the gradients of `projected` and, if it is another, of `hidden`; and
    those of the old state, without what passes through `hidden`.
    """

    gates: int
    states: int
    kept: int
    step: Callable[..., tuple[Tensors, Tensors]]
    step_back: Callable[..., tuple[Tensors, Tensors]]
    has_own_bias: bool = False  # that of `hidden` cannot be added to `projected` beforehand


def _plain(activation: Callable[[Tensor], Tensor], back: Callable[[Tensor, Tensor], Tensor]) -> Cell:
    def step(projected: Tensor, hidden: Tensor, h: Tensor) -> tuple[Tensors, Tensors]:
        new = activation(projected + hidden)
        return [new], [new]

    return Cell(1, 1, 2, step, lambda gradients, h, new: ([back(gradients[0], new)], [torch.zeros_like(h)]))


def _gru(projected: Tensor, hidden: Tensor, h: Tensor) -> tuple[Tensors, Tensors]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = projected.chunk(3, 1), hidden.chunk(3, 1)
    reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
    new = (x_new + h_new * reset).tanh()
    return [(h - new) * update + new], [reset, update, new, h_new]


def _gru_back(gradients: Tensors, *kept: Tensor) -> tuple[Tensors, Tensors]:
    (g,), (h, reset, update, new, h_new) = gradients, kept
    by_new = g * (1 - update) * (1 - new * new)
    by_gates = [by_new * h_new * reset * (1 - reset), g * (h - new) * update * (1 - update)]
    return [torch.cat([*by_gates, by_new], 1), torch.cat([*by_gates, by_new * reset], 1)], [g * update]


def _lstm(projected: Tensor, hidden: Tensor, h: Tensor, c: Tensor) -> tuple[Tensors, Tensors]:
    enter, forget, new, leave = (projected + hidden).chunk(4, 1)
    enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    c = forget * c + enter * new
    return [leave * c.tanh(), c], [enter, forget, new, leave]


def _lstm_back(gradients: Tensors, *kept: Tensor) -> tuple[Tensors, Tensors]:
    (by_h, by_c), (h, c, enter, forget, new, leave) = gradients, kept
    squashed = (forget * c + enter * new).tanh()
    by_c = by_c + by_h * leave * (1 - squashed * squashed)
    by_gates = [
        by_c * new * enter * (1 - enter),
        by_c * c * forget * (1 - forget),
        by_c * enter * (1 - new * new),
        by_h * squashed * leave * (1 - leave),
    ]
    return [torch.cat(by_gates, 1)], [torch.zeros_like(h), by_c * forget]


CELLS = {  # by the name of torch's function
    "rnn_tanh": _plain(torch.tanh, lambda g, y: g * (1 - y * y)),
    "rnn_relu": _plain(torch.relu, lambda g, y: g.masked_fill(y <= 0, 0)),
    "gru": Cell(3, 1, 5, _gru, _gru_back, has_own_bias=True),
    "lstm": Cell(4, 2, 6, _lstm, _lstm_back),
}


def _forward(
    cell: str, projected: Tensor, initial: Tensor, weight: Tensor, bias: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    order = slice(None, None, -1 if reverse else 1)
    state: Tensors = initial.unbind()
    outputs, kept = [], []
    for row in projected.unbind()[order]:
        before = state
        state, parts = CELLS[cell].step(row, torch.nn.functional.linear(state[0], weight, bias), *state)
        outputs.append(state[0])
        kept.append(torch.stack([*before, *parts]))
    return torch.stack(outputs[order]), torch.stack([*state]), torch.stack(kept[order], 1)


def _backward(
    cell: str, by_outputs: Tensor, by_last: Tensor, kept: Tensor, weight: Tensor, reverse: bool
) -> tuple[Tensor, ...]:
    order = slice(None, None, 1 if reverse else -1)
    state, rows = [*by_last.unbind()], []
    for g, parts in zip(by_outputs.unbind()[order], kept.unbind(1)[order]):
        by_gates, direct = CELLS[cell].step_back([state[0] + g, *state[1:]], *parts.unbind())
        state = [direct[0] + by_gates[-1] @ weight, *direct[1:]]
        rows.append(by_gates)
    return torch.stack(state), *map(torch.stack, zip(*rows[order]))


def _types(like: Value, *shapes: Shape) -> tuple[TensorType, ...]:
    return tuple(TensorType(shape, like.dtype, like.device, dense_strides(shape)) for shape in shapes)


def _forward_types(cell: str, projected: Value, initial: Value, *_: object) -> tuple[TensorType, ...]:
    outputs = projected.shape[0], *initial.shape[1:]
    return _types(projected, outputs, initial.shape, (CELLS[cell].kept, *outputs))


def _backward_types(cell: str, by_outputs: Value, by_last: Value, *_: object) -> tuple[TensorType, ...]:
    by_gates = *by_outputs.shape[:2], CELLS[cell].gates * by_outputs.shape[2]
    return _types(by_outputs, by_last.shape, *[by_gates] * (1 + CELLS[cell].has_own_bias))


# Gives the outputs, the last state and `kept`.
forward = Symbol("recurrence.forward", Kind.OPAQUE, _forward, _forward_types)
# Gives the gradients of the initial state, of `projected`, and of `hidden` if that is another.
backward = Symbol("recurrence.backward", Kind.OPAQUE, _backward, _backward_types)
