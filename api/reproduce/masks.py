"""Kernels draw other dropout masks than eager. Here are two ways to give both runs the same ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tracefuse.function import JitFunction
from tracefuse.runtime.entry import Entry
from tracefuse.runtime.fallback import Split
from tracefuse.tracer import prims, reference
from tracefuse.tracer.decompositions import rule_for
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import TorchDispatchMode
from tracefuse.tracer.trace import Kind, Op, Symbol, flatten

Draw = tuple[int, Sequence[int]]  # a Philox stream, and how its numbers are permuted to make the mask


def draws_of(function: JitFunction) -> list[Draw] | None:
    """One for each mask that kernels drew in the last call. None if all its random numbers were eager's."""
    ran = function.last.entries if isinstance(function.last, Split) else [function.last]
    entries = [entry for entry in ran if isinstance(entry, Entry)]
    ops = [
        op for e in entries for trace in e.stages if trace.stage == "seed once" for op in flatten(trace.ops)
    ]
    permuted = {op.args[0]: op.args[1] for op in ops if op.symbol is prims.permute}
    streams = (op for op in ops if op.symbol is prims.philox)
    draws = [(op.args[1], permuted.get(op.result, ())) for op in streams]
    is_unfused = any(op.symbol is prims.uniform for entry in entries for op in entry.stages[-1].ops)
    return draws if draws or is_unfused else None


class KernelMasks(TorchDispatchMode):
    """Eager draws the masks that the kernels should, by Philox in torch. Each graph starts at stream 0."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        super().__init__()
        self._draws, self._drawn = draws, 0
        self._seeds: dict[torch.device, Tensor] = {}

    @property
    def was_in_step(self) -> bool:
        """It is not if a checkpoint draws a mask again, or torch draws one between two graphs."""
        return self._drawn == len(self._draws)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (aten.bernoulli_.float, aten.bernoulli.p) and kwargs.get("generator") is None:
            target = args[0].new_empty(args[0].shape) if func is aten.bernoulli.p else args[0]
            return target.copy_(self._mask(*args))
        if func is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            mask = torch.empty_like(args[0], dtype=torch.bool).copy_(self._mask(args[0], 1 - args[1]))
            return mask * args[0] * (1 / (1 - args[1])), mask
        return func(*args, **kwargs)

    def _mask(self, like: Tensor, probability: float = 0.5) -> Tensor:
        stream, dims = self._draws[self._drawn % len(self._draws)] if self._draws else (0, ())
        self._drawn += 1
        if stream == 0:
            self._seeds.clear()
        if like.device not in self._seeds:
            self._seeds[like.device] = prims.seed.run(like.device)
        positions = torch.arange(like.numel(), device=like.device)
        noise = reference.philox(self._seeds[like.device], stream, positions)
        dims = dims if len(dims) == like.ndim else range(like.ndim)
        shape = [size for _, size in sorted(zip(dims, like.shape))]
        return noise.view(shape).permute(tuple(dims)) < probability


def leave_masks_to_torch(capture: Capture, args: Any, kwargs: Any) -> None:
    """For `on_record`. Torch's generator then gives the compiled call eager's masks."""
    capture.trace = replace(capture.trace, ops=tuple(map(_drawn_by_torch, capture.trace.ops)))


def _drawn_by_torch(op: Op) -> Op:
    if op.children:
        return replace(op, children=tuple(map(_drawn_by_torch, op.children)))
    return replace(op, symbol=_undecomposed(op.symbol)) if op.symbol.random and rule_for(op.symbol) else op


@cache
def _undecomposed(symbol: Symbol) -> Symbol:
    """The same operator, under a name that no rule knows."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if symbol.run is aten.bernoulli.p:  # eager drew in place, in the order of these strides
            return torch.empty_like(args[0]).bernoulli_(*args[1:], **kwargs)
        return symbol.run(*args, **kwargs)

    return Symbol("draw", Kind.OPAQUE, run, random=True)
