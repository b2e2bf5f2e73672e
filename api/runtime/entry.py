"""One recording of a function, compiled: when it applies, and how a call runs through it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.base import adopt, adopts
from tracefuse.tracer import prims
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.reference import overlap
from tracefuse.tracer.torch_private import _DisableAutocast, _is_any_autocast_enabled
from tracefuse.tracer.trace import Trace, flatten
from tracefuse.transforms.autodiff.expand import expand_markers, has_markers

from . import autograd
from .program import Compiler, Program, Signature

Transform = Callable[[Trace], Trace]


class Entry:
    def __init__(self, capture: Capture, compiler: Compiler, transforms: Sequence[Transform]) -> None:
        self.capture, self.compiler = capture, compiler
        with compiler.stage("decompose"):
            if has_markers(capture.trace):  # they cannot run, so the first trace that is kept has none
                rewrite = len(compiler.executors) > 1 and not transforms
                marked, flags = capture.trace, capture.requires_grad
                capture.trace = expand_markers(marked, flags, rewrite)
                self.recorded = [capture.trace]
                if any(map(adopts, compiler.executors)):
                    early = lambda trace: adopt(trace, flags, compiler.executors, compiler.options)  # noqa: E731
                    self.recorded.append(expand_markers(marked, flags, rewrite, early))
            else:
                self.recorded = [capture.trace, decompose(capture.trace)]
            for transform in transforms:
                trace = transform(self.recorded[-1])
                self.recorded.append(
                    trace.after(getattr(transform, "__name__", type(transform).__name__), trace.ops)
                )
        self._tensors = len(capture.trace.inputs)
        leaves = [p for p, flag in enumerate(capture.requires_grad) if flag and capture.inputs[p].is_leaf]
        signature = Signature(
            capture.requires_grad, capture.differentiable, capture.saved_by_eager, leaves, capture.mutated
        )
        self.program = Program(
            self.recorded[-1], signature, compiler, [x.type.strides for x in capture.trace.outputs]
        )
        self._unrelated = _unrelated_inputs(capture) if self.program.trains and not transforms else set()
        self.check = capture.prologue.check
        self.scalars = capture.scalars_function() if capture.symbols.env is not None else None
        effects = capture.effects
        plain = not effects.ops and effects.outputs == effects.inputs[self._tensors :]
        self._effects = None if plain else effects.python_callable()
        self._epilogue = capture.epilogue.run
        # Both are guarded, so they are the same in every call that reaches this entry.
        self._autocast = _is_any_autocast_enabled()
        self._needs_grad_mode = self.program.trains and not torch.is_grad_enabled()

    @property
    def stages(self) -> list[Trace]:
        return [*self.recorded, *self.program.stages]

    def writes_shared_memory(self, inputs: list[Any]) -> bool:
        """Whether an input that the program writes overlaps another. The trace takes them to be apart."""
        tensors = inputs[: self._tensors]
        sharing: dict[int, list[int]] = {}
        for position, tensor in enumerate(tensors):
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(position)
        return len(sharing) < len(tensors) and any(
            other != position and overlap(tensors[position], tensors[other])
            for position in self.capture.mutated
            for other in sharing[tensors[position].untyped_storage().data_ptr()]
        )

    def compute(self, inputs: list[Any], scalars: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """The pure part of a call: if it raises, nothing has changed."""
        tensors = inputs if self.scalars is None else inputs[: self._tensors]
        if self._unrelated:
            tensors = [x.detach() if i in self._unrelated else x for i, x in enumerate(tensors)]
        if not (self._autocast or self._needs_grad_mode):
            return autograd.run(self.program, tensors, scalars)
        with _DisableAutocast(), torch.set_grad_enabled(self.program.trains):
            return autograd.run(self.program, tensors, scalars)

    def finish(
        self, inputs: list[Any], scalars: tuple[Any, ...], outputs: tuple[Tensor, ...], context: Any
    ) -> Any:
        if self._effects is not None:
            with torch.enable_grad() if self._needs_grad_mode else contextlib.nullcontext():
                outputs = self._effects(*inputs[: self._tensors], *outputs, *scalars)
        return self._epilogue(context, outputs)


def _unrelated_inputs(capture: Capture) -> set[int]:
    """Inputs that require a gradient and get none. Backward must not go on to their graphs and free them."""
    trace = capture.trace
    reached = {value for value, flag in zip(trace.outputs, capture.differentiable) if flag}
    for op in reversed(list(flatten(trace.ops))):
        if op.symbol is not prims.stop_gradient and not reached.isdisjoint(op.outputs):
            reached.update(v for v in op.inputs if v.dtype.is_floating_point or v.dtype.is_complex)
    unrelated = {i for i, x in enumerate(trace.inputs) if capture.requires_grad[i] and x not in reached}
    return unrelated if len(unrelated) < sum(capture.requires_grad) else set()
