"""One recording of a function, compiled."""

import contextlib
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count, pairwise
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.layout import span
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.tensors import READ_ONLY_POINTER
from tracefuse.tracer.trace import Trace, flatten, with_inner
from tracefuse.tracer.traits import arguments_by_name, draws

from .program import Program

_address = getattr(Tensor, READ_ONLY_POINTER)


@dataclass(frozen=True, eq=False)
class Entry:
    """A call runs `check`, `scalars`, the program and `finish`, in this order."""

    capture: Capture
    recorded: list[Trace]  # the stages before the program's
    program: Program
    check: Callable[..., Any]  # the guards; gives the inputs and the epilogue's context, or None
    scalars: Callable[..., tuple[Any, ...] | None] | None  # generic sizes and numbers, from the inputs
    early_effects: dict[int, Callable[..., Any]]  # as `split_effects` gives them
    effects: Callable[..., Any] | None
    has_writes: bool  # to inputs, Python objects, or generators that a checkpoint does not restore
    generators: list[torch.Generator]  # that the program draws from
    # Both are guarded, so they are the same in every call that reaches this entry.
    under_autocast: bool
    needs_grad_mode: bool

    @property
    def stages(self) -> list[Trace]:
        return [*self.recorded, *self.program.stages]

    def generator_states(self) -> list[tuple[torch.Generator, Tensor]]:
        """To start from again if the call fails and runs eagerly, unless a CUDA graph is being captured."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return [(generator, generator.get_state()) for generator in self.generators if not is_capturing]

    def writes_shared_memory(self, inputs: list[Any]) -> bool:
        """Whether an input that the program writes overlaps another. The trace takes them to be apart."""
        # Tensors over one NumPy array each have a storage of their own, so only addresses tell.
        tensors = inputs[: len(self._is_written)]
        starts = list(map(_address, tensors))
        known, written = self._apart[0]
        if starts == known:
            return False
        lengths = self._lengths or [_bytes_spanned(x.shape, x.stride(), x.dtype) for x in tensors]
        moved: Sequence[int] = [*compress(count(), map(operator.ne, starts, known))]
        if not known or any(self._is_written[at] for at in moved):
            moved = range(len(starts))
            written = sorted(
                (starts[at], starts[at] + lengths[at]) for at in self.capture.mutated if lengths[at]
            )
            if any(start < end for (_, end), (start, _) in pairwise(written)):
                return True
        for at in moved:
            before = bisect_left(written, (starts[at] + lengths[at],))
            if before and written[before - 1][1] > starts[at] and lengths[at] and not self._is_written[at]:
                return True
        if self._lengths:
            self._apart[0] = starts, written
        return False

    @cached_property
    def _apart(self) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Holds the last addresses at which inputs of fixed sizes did not overlap, and the written ranges."""
        return [([], [])]

    @cached_property
    def _is_written(self) -> list[bool]:
        return [position in self.capture.mutated for position in range(len(self.capture.trace.inputs))]

    @cached_property
    def _lengths(self) -> list[int] | None:
        """The bytes that each input spans, unless sizes vary."""
        types = [x.type for x in self.capture.trace.inputs]
        return None if self.scalars else [_bytes_spanned(t.shape, t.strides, t.dtype) for t in types]

    def finish(
        self, inputs: list[Any], scalars: tuple[Any, ...], outputs: tuple[Tensor, ...], context: Any
    ) -> Any:
        """Write changed inputs back, take the caller's views, and replay the writes to Python objects."""
        if self.effects is not None:
            with torch.enable_grad() if self.needs_grad_mode else contextlib.nullcontext():
                outputs = self.effects(*inputs[: len(self.capture.trace.inputs)], *outputs, *scalars)
        return self.capture.epilogue.run(context, outputs)


def _bytes_spanned(shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> int:
    return 0 if 0 in shape else span(shape, strides) * dtype.itemsize


def generators_of(trace: Trace) -> list[torch.Generator]:
    found: dict[torch.Generator, None] = {}
    for op in with_inner(trace.ops, lambda ops: flatten(ops, keep=draws)):
        if op.bodies or not draws(op):
            continue
        device, given = op.outputs[0].device, arguments_by_name(op).get("generator")
        if given is not None or device.type == "cpu":
            found[given or torch.default_generator] = None
        elif device.type == "cuda" and torch.cuda.is_initialized():
            found[torch.cuda.default_generators[device.index or 0]] = None
    return list(found)
