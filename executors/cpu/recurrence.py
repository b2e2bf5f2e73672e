"""Runs each pass of a recurrent layer over its sequence as one call of a C++ kernel."""

import ctypes
import functools
import struct
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.fusion.writer import C_TYPES
from tracefuse.tracer import recurrence
from tracefuse.tracer.analysis import use_counts
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.tensors import READ_ONLY_POINTER
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, builder

from . import build

SOURCE = resources.files("tracefuse.executors.cpu").joinpath("recurrence.h").read_text("utf-8")
_WIDEST_PANEL = 32  # units
_pack = struct.Struct("9P5q").pack  # a `Layer`
_address = getattr(Tensor, READ_ONLY_POINTER)


@functools.cache
def _kernel(direction: str, cell: str, dtype: torch.dtype, *flags: bool) -> Callable[[bytes], None]:
    type, name = C_TYPES[dtype], "recurrent_layer"
    call = f"{direction}<{', '.join([cell, type, *(str(flag).lower() for flag in flags)])}>(*layer)"
    entry = (
        f'using namespace tf::recurrence;\nextern "C" void {name}(const Layer<{type}>* layer) {{ {call}; }}\n'
    )
    (library,) = build.load([SOURCE + entry])
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)((name, library))


def _launch(kernel: Callable[[bytes], None], tensors: list[Tensor | None], reverse: bool) -> None:
    """`tensors` are those of a `Layer`."""
    given: list[Any] = [None if x is None else x.contiguous() for x in tensors]
    (steps, batch, size), weight = given[0].shape, given[4]
    given.append(weight.new_empty(len(weight) * (size + _WIDEST_PANEL)))
    addresses = [0 if x is None else _address(x) for x in given]
    kernel(_pack(*addresses, steps, batch, size, reverse, torch.get_num_threads()))


def _forward(
    keeps: bool,
    cell: str,
    projected: Tensor,
    initial: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reverse: bool,
) -> tuple[Tensor | None, ...]:
    kernel = _kernel("forward", cell, weight.dtype, keeps)
    shape = len(projected), *initial.shape[1:]
    outputs, last = weight.new_empty(shape), weight.new_empty(initial.shape)
    kept = weight.new_empty((recurrence.CELLS[cell].kept, *shape)) if keeps else None
    _launch(kernel, [outputs, initial, last, kept, weight, bias, projected, None], reverse)
    return outputs, last, kept


def _backward(
    cell: str, by_outputs: Tensor, by_last: Tensor, kept: Tensor, weight: Tensor, reverse: bool
) -> tuple[Tensor, ...]:
    kernel = _kernel("backward", cell, weight.dtype)
    by_initial, shape = weight.new_empty(by_last.shape), (*by_outputs.shape[:2], len(weight))
    by_gates = [weight.new_empty(shape) for _ in range(1 + recurrence.CELLS[cell].has_own_bias)]
    _launch(kernel, [by_outputs, by_initial, by_last, kept, weight, None, by_gates[0], by_gates[-1]], reverse)
    return by_initial, *by_gates


_KERNELS = {
    recurrence.forward: Symbol("recurrence_forward", Kind.OPAQUE, _forward),
    recurrence.backward: Symbol("recurrence_backward", Kind.OPAQUE, _backward),
}


def compile_recurrences(trace: Trace) -> Trace:
    if not any(op.symbol in _KERNELS for op in trace.ops):
        return trace
    used = use_counts(trace.ops, trace.outputs)

    def rule(op: Op) -> Any:
        if op.symbol not in _KERNELS:
            return None
        flags = [op.outputs[2] in used] if op.symbol is recurrence.forward else []
        try:
            _kernel(op.symbol.name.partition(".")[2], op.args[0], op.outputs[0].dtype, *flags)
        except RuntimeError:  # the compiler fails, which the kernels around this one report
            return None
        return builder().add(_KERNELS[op.symbol], (*flags, *op.args), {}, op.result)

    return rewrite(trace, "recurrences", rule)
