"""One recording of a function, compiled."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.reference import overlap
from tracefuse.tracer.trace import Trace, flatten
from tracefuse.tracer.traits import arguments_by_name, draws

from .program import Program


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
    has_writes: bool  # to inputs or to Python objects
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
        tensors = inputs[: len(self.capture.trace.inputs)]
        # Tensors over one NumPy array each have a storage of their own, so only addresses tell.
        storages = [tensor.untyped_storage() for tensor in tensors]
        reach, written = 0, set(self.capture.mutated)
        seen: list[int] = []  # the inputs whose storages reach the next one
        for start, position in sorted(zip([s.data_ptr() for s in storages], range(len(tensors)))):
            if start >= reach:
                seen = []
            for other in seen:
                if (position in written or other in written) and overlap(tensors[position], tensors[other]):
                    return True
            seen.append(position)
            reach = max(reach, start + storages[position].nbytes())
        return False

    def finish(
        self, inputs: list[Any], scalars: tuple[Any, ...], outputs: tuple[Tensor, ...], context: Any
    ) -> Any:
        """Write changed inputs back, take the caller's views, and replay the writes to Python objects."""
        if self.effects is not None:
            with torch.enable_grad() if self.needs_grad_mode else contextlib.nullcontext():
                outputs = self.effects(*inputs[: len(self.capture.trace.inputs)], *outputs, *scalars)
        return self.capture.epilogue.run(context, outputs)


def generators_of(trace: Trace) -> list[torch.Generator]:
    found: dict[torch.Generator, None] = {}
    for op in filter(draws, flatten(trace.ops, keep=draws)):
        device, given = op.outputs[0].device, arguments_by_name(op).get("generator")
        if given is not None or device.type == "cpu":
            found[given or torch.default_generator] = None
        elif device.type == "cuda" and torch.cuda.is_initialized():
            found[torch.cuda.default_generators[device.index or 0]] = None
    return list(found)
