"""One recording of a function, compiled."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.reference import overlap
from tracefuse.tracer.trace import Trace

from .program import Program


@dataclass(frozen=True, eq=False)
class Entry:
    """A call runs `check`, `scalars`, the program and `finish`, in this order."""

    capture: Capture
    recorded: list[Trace]  # the stages before the program's
    program: Program
    check: Callable[..., Any]  # the guards; gives the inputs and the epilogue's context, or None
    scalars: Callable[..., tuple[Any, ...] | None] | None  # generic sizes and numbers, from the inputs
    effects: Callable[..., Any] | None
    # Both are guarded, so they are the same in every call that reaches this entry.
    under_autocast: bool
    needs_grad_mode: bool

    @property
    def stages(self) -> list[Trace]:
        return [*self.recorded, *self.program.stages]

    def writes_shared_memory(self, inputs: list[Any]) -> bool:
        """Whether an input that the program writes overlaps another. The trace takes them to be apart."""
        tensors = inputs[: len(self.capture.trace.inputs)]
        sharing: dict[int, list[int]] = {}
        for position, tensor in enumerate(tensors):
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(position)
        return len(sharing) < len(tensors) and any(
            other != position and overlap(tensors[position], tensors[other])
            for position in self.capture.mutated
            for other in sharing[tensors[position].untyped_storage().data_ptr()]
        )

    def finish(
        self, inputs: list[Any], scalars: tuple[Any, ...], outputs: tuple[Tensor, ...], context: Any
    ) -> Any:
        """Write changed inputs back, take the caller's views, and replay the writes to Python objects."""
        if self.effects is not None:
            with torch.enable_grad() if self.needs_grad_mode else contextlib.nullcontext():
                outputs = self.effects(*inputs[: len(self.capture.trace.inputs)], *outputs, *scalars)
        return self.capture.epilogue.run(context, outputs)
