"""Kernels draw other dropout masks than eager. Here are two ways to give both runs the same ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tracefuse.entry import Entry
from tracefuse.function import JitFunction
from tracefuse.refusals import Split
from tracefuse.tracer import meanings, prims
from tracefuse.tracer.capture import Capture
from tracefuse.tracer.decompositions import rule_for
from tracefuse.tracer.layout import dense_strides, memory_order
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import TorchDispatchMode
from tracefuse.tracer.trace import Kind, Op, Symbol


def streams_of(function: JitFunction) -> list[int] | None:
    """The Philox stream of each mask in the last call. None if all its random numbers were eager's."""
    ran = function.last.entries if isinstance(function.last, Split) else [function.last]
    entries = [entry for entry in ran if isinstance(entry, Entry)]
    seeded = (op for entry in entries for t in entry.stages if t.stage == "seed once" for op in t.ops)
    streams = [op.args[1] for op in seeded if op.symbol is prims.philox]
    is_unfused = any(op.symbol is prims.uniform for entry in entries for op in entry.stages[-1].ops)
    return streams if streams or is_unfused else None


class KernelMasks(TorchDispatchMode):
    """Eager draws the masks that the kernels should, by Philox in torch. Each graph starts at stream 0."""

    def __init__(self, streams: Sequence[int]) -> None:
        super().__init__()
        self._streams, self._drawn = streams, 0
        self._seeds: dict[torch.device, Tensor] = {}

    @property
    def was_in_step(self) -> bool:
        """It is not if a checkpoint draws a mask again, or torch draws one between two graphs."""
        return self._drawn == len(self._streams)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (aten.bernoulli_.float, aten.bernoulli.p) and kwargs.get("generator") is None:
            fresh = args[0].new_empty(args[0].shape)
            return (fresh if func is aten.bernoulli.p else args[0]).copy_(self._mask(fresh, *args[1:]))
        if func is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            mask = self._mask(torch.empty_like(args[0]), 1 - args[1])
            return mask * args[0] * (1 / (1 - args[1])), mask
        return func(*args, **kwargs)

    def _mask(self, like: Tensor, probability: float = 0.5) -> Tensor:
        stream = self._streams[self._drawn] if self._drawn < len(self._streams) else 0
        self._drawn += 1
        if stream == 0:
            self._seeds.clear()
        if like.device not in self._seeds:
            self._seeds[like.device] = prims.seed.run(like.device)
        noise = meanings.philox(
            self._seeds[like.device], stream, torch.arange(like.numel(), device=like.device)
        )
        shape = tuple(like.shape)
        return noise.as_strided(shape, dense_strides(shape, memory_order(shape, like.stride()))) < probability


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
