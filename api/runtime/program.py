"""The pipeline: from a recorded trace to the functions that run its forward and its backward."""

from __future__ import annotations

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tracefuse.executors import Executor, Options, claim, claimant, execute
from tracefuse.executors.base import adopt, kept_by_custom_ops
from tracefuse.executors.fusion.executor import Fusion, is_region
from tracefuse.executors.fusion.loops import span
from tracefuse.tracer import prims
from tracefuse.tracer.decompositions.driver import has_empty, without_hidden_values
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.record.capture import recording_lock
from tracefuse.tracer.record.symbolic import Symbols
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Builder, Op, Trace, Value, flatten, producers, viewed
from tracefuse.transforms.autodiff.backward import feeding_outputs, gradient_trace, independent_groups
from tracefuse.transforms.autodiff.cotangents import specialize
from tracefuse.transforms.autodiff.min_cut import split
from tracefuse.transforms.autodiff.vjp import vjp
from tracefuse.transforms.interface import apply_executed, apply_split
from tracefuse.transforms.passes.attention import fold_attention
from tracefuse.transforms.passes.bounds_checks import keep_checks
from tracefuse.transforms.passes.chunked_loss import chunk_linear_cross_entropy
from tracefuse.transforms.passes.idle_draws import without_idle_draws
from tracefuse.transforms.passes.outputs import own_outputs
from tracefuse.transforms.passes.rng import seed_once
from tracefuse.transforms.passes.simplify import dce, has_effect, needed_ops, simplify

from .progress import progress

# An input that eager would not save is saved all the same only from this size, where a copy would hurt.
WORTH_BORROWING = 2**20
_MOST_LINKED = 64  # outputs; the edges between them grow with the square of their number


@dataclass
class Compiler:
    """What the programs of one recording share."""

    executors: Sequence[Executor]
    options: Options
    symbols: Symbols
    save_inputs: bool = True
    seconds: dict[str, float] = field(default_factory=dict)
    transforms: Sequence[Any] = ()

    def fuses(self, op: Op) -> bool:
        executor = claimant(op, self.executors)
        return executor is not None and executor.fuses(op)

    def execute(self, trace: Trace, phase: str, **options: Any) -> list[Trace]:
        stages = execute(trace, self.executors, replace(self.options, **options))
        return [*stages, *apply_executed(self.transforms, stages[-1], phase)]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with recording_lock, self.symbols.active(), progress(name):
            # Passes allocate many small objects, and each full collection would walk the whole process.
            collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collecting:
                    gc.enable()
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start


@dataclass(frozen=True)
class Signature:
    """What autograd would know about a trace's inputs and outputs in eager."""

    requires_grad: Sequence[bool]
    differentiable: Sequence[bool]
    saved_by_eager: Sequence[bool]  # for each input, then each output
    leaves: Sequence[int] = ()  # positions of inputs
    mutated: Sequence[int] = ()


@dataclass
class Backward:
    stages: list[Trace]
    run: Callable[..., Any]


class Program:
    """`forward(*inputs, *scalars)` returns the outputs and, if it `trains`, `draws` and the saved values."""

    def __init__(
        self, trace: Trace, signature: Signature, compiler: Compiler, strides: Sequence[Shape] = ()
    ) -> None:
        self.signature, self.compiler = signature, compiler
        self.stages: list[Trace] = []
        self.outputs = len(trace.outputs)
        self.trains = any(signature.differentiable)
        self._backwards: dict[Any, Backward] = {}
        self._unfused: dict[Any, tuple[Callable[..., Any], list[bool]]] = {}
        self._gradients: dict[Any, tuple[Program, list[bool]]] = {}
        self.last_backward: Backward | None = None
        with compiler.stage("transform"):
            adopted = adopt(trace, signature.requires_grad, compiler.executors, compiler.options)
            trace = self._then(adopted, unless=trace)
            if len(compiler.executors) > 1:  # torch alone runs the program as it was written
                trace = self._then(fold_attention(trace, self.trains), unless=trace)
                trace = self._then(chunk_linear_cross_entropy(trace, signature.requires_grad), unless=trace)
            trace = without_idle_draws(trace)
            trace = self._then(keep_checks(trace), unless=trace)
            self._trace = self._then(seed_once(trace, compiler.fuses), unless=trace)
            if self.trains:
                forward, owners = self._split()
            else:
                forward, owners = self._then(simplify(self._then(claim(self._trace, compiler.executors)))), []
            forward = self._then(
                own_outputs(forward, [*range(self.outputs), *owners], forward.inputs), unless=forward
            )
            forward = self._then(_with_exact_strides(forward, strides), unless=forward)
        with compiler.stage("generate and compile"):
            self.stages += compiler.execute(forward, "forward", targets=self._targets(forward))
            self.forward = self.stages[-1].python_callable()
        made = producers(self.stages[-1].ops)
        regions = (op.symbol for op in self.stages[-1].ops if isinstance(op.symbol, Fusion))
        stores = (
            s for region in regions for k in region.kernels if hasattr(k, "kernel") for s in k.kernel.stores
        )
        self.written_in_place = {s.reuses.name for s in stores if s.reuses and s.reuses in forward.inputs}
        results = self.stages[-1].outputs[: self.outputs]
        self.maybe_views = [position for position, value in enumerate(results) if not is_region(made[value])]

    def _targets(self, forward: Trace) -> dict[Value, Value]:
        """The new values that a kernel may write straight into the inputs that they are for."""
        producer = producers(forward.ops)
        bases = Counter(viewed(value, producer) for value in forward.outputs)
        return {
            value: forward.inputs[position]
            for value, position in zip(forward.outputs, self.signature.mutated)
            if bases[value] == 1 and not self.trains  # saving for backward may still fail
        }

    def _then(self, trace: Trace, unless: Trace | None = None) -> Trace:
        if trace is not unless:
            self.stages.append(trace)
        return trace

    def _split(self) -> tuple[Trace, list[Any]]:
        trace, signature, compiler = self._trace, self.signature, self.compiler
        joint = self._then(vjp(trace, signature.requires_grad, signature.differentiable, create_graph=False))
        gradients = joint.outputs[self.outputs :]
        returned = [flag and p >= len(signature.mutated) for p, flag in enumerate(signature.differentiable)]
        self.feeders = feeding_outputs(trace, returned) if sum(returned) <= _MOST_LINKED else {}
        # A gradient may share memory with a cotangent, or with another, only where it does in eager.
        cotangents, producer = joint.inputs[len(trace.inputs) :], producers(flatten(joint.ops))
        self._gradient_owners = [
            None if g is None or viewed(g, producer) in cotangents else id(g) for g in gradients
        ]

        # A second derivative starts again from the inputs, and from the random numbers that were drawn.
        # The parts of an op on empty tensors read nothing, but its gradient has a history all the same.
        ops = list(flatten(joint.ops, lambda op: op.symbol.random or (has_empty(op) and not has_effect(op))))
        read = {value for op in needed_ops(ops, gradients, keep_effects=False) for value in op.inputs}
        self.held = [position for position, value in enumerate(trace.inputs) if value in read]
        self.draws = tuple(value for op in ops if op.symbol.random for value in op.outputs if value in read)
        outputs = (*trace.outputs, *self.draws, *gradients)
        joint = joint.after(joint.stage, without_hidden_values(list(joint.ops), outputs), outputs=outputs)

        joint = self._then(simplify(self._then(claim(joint, compiler.executors))))
        weights, shareable = self._saving_policy(joint)
        kept = self.outputs + len(self.draws)
        usual, backward = split(joint, len(trace.inputs), kept, compiler.fuses, weights)
        forward, self._backward = apply_split(compiler.transforms, usual, backward, kept)
        if forward is not usual and compiler.save_inputs:  # as a checkpoint does, keep the inputs themselves
            shareable |= {x: True for p, x in enumerate(trace.inputs) if p not in signature.mutated}
        saved = forward.outputs[kept:]
        self.cotangents = [value.type for value in self._backward.inputs[len(saved) :]]
        eager = {value for value, flag in zip(trace.inputs, signature.saved_by_eager) if flag}
        self.saved = [value.type for value in (*saved, *(trace.inputs[p] for p in self.held), *self.draws)]
        self.exposed = [
            position
            for position, value in enumerate(saved)
            if shareable.get(value) or not value.type.is_dense
        ]
        self.borrowed = {
            p: saved[p].name
            for p in self.exposed
            if shareable.get(saved[p]) and saved[p] in trace.inputs and saved[p] not in eager
        }
        # Such as a spectral norm's vectors, which a second derivative needs as they were.
        self.held_as_copies = [
            p
            for p in self.held
            if p in signature.mutated and not signature.requires_grad[p] and trace.inputs[p].type.is_dense
        ]
        owners = [None] * len(self.draws) + [None if shareable.get(value) else "saved" for value in saved]
        # What the forward made for backward alone, backward may write over.
        kept_elsewhere = {*self.draws, *kept_by_custom_ops(forward.ops)}
        self._private = [value for value in saved if not shareable.get(value) and value not in kept_elsewhere]
        return self._then(forward), owners

    def _saving_policy(self, joint: Trace) -> tuple[dict[Value, float], dict[Value, bool]]:
        """The weights for the cut, and whether backward may keep each input and output without a copy.

        The caller may write to a tensor that eager would not have saved, and backward must still work.
        """
        signature, producer = self.signature, producers(joint.ops)
        weights: dict[Value, float] = {}
        shareable: dict[Value, bool] = {}
        count = len(self._trace.inputs)
        for value, eager in zip(joint.outputs[: self.outputs], signature.saved_by_eager[count:]):
            base = viewed(value, producer)
            shareable[base] = eager and shareable.get(base, True)
            weights[base] = 1 if shareable[base] else 2
        # A wider copy of an input costs real memory; a clone says that the caller means to change it.
        widened = {viewed(op.inputs[0], producer) for op in joint.ops if _widens(op)}
        recorded = producers(flatten(self._trace.ops))
        operators = flatten(self._trace.ops, keep=lambda op: op.symbol.run is aten.clone.default)
        cloned = {
            viewed(op.inputs[0], recorded)
            for op in operators
            if op.symbol.run is aten.clone.default and not op.kwargs
        }
        for position, (value, eager) in enumerate(zip(joint.inputs[:count], signature.saved_by_eager)):
            large = self.compiler.save_inputs and value.type.nbytes >= WORTH_BORROWING and value not in cloned
            alive = eager or (large and position in signature.leaves)  # the graph keeps a leaf anyway
            borrowed = (large and value in widened) or not _is_cheap_to_copy(value, self.compiler.save_inputs)
            shareable[value] = position not in signature.mutated and (alive or borrowed)
            weights[value] = 0.95 if shareable[value] and alive else 2.01
        return weights, shareable

    def backward(self, strides: tuple[Shape | None, ...] | None = None, is_last: bool = True) -> Backward:
        """For cotangents with these strides, None where one is absent; by default all, laid out densely.

        If it `is_last` to need the saved values, it may write over them.
        """
        strides = tuple(type.strides for type in self.cotangents) if strides is None else strides
        key = strides, is_last or not self._private
        if key not in self._backwards:
            stages = [self._backward]
            with progress("compiling the backward"):
                with self.compiler.stage("transform"):
                    stages.append(simplify(specialize(self._backward, strides)))
                    last = own_outputs(stages[-1], self._gradient_owners, stages[-1].inputs)
                with self.compiler.stage("generate and compile"):
                    last, spent = (
                        last.after(last.stage, last.ops, boxed=True),
                        self._private if is_last else (),
                    )
                    stages += self.compiler.execute(last, "backward", spent=spent)
                    self._backwards[key] = Backward(stages, stages[-1].python_callable())
        self.last_backward = found = self._backwards[key]
        return found

    def unfused_backward(self, present: tuple[bool, ...]) -> tuple[Callable[..., Any], list[bool]]:
        """The backward as plain torch calls, for cotangents of any kind, and which saved values it reads."""
        if present not in self._unfused:
            with self.compiler.stage("transform"):
                strides = [type.strides if flag else None for type, flag in zip(self.cotangents, present)]
                trace = specialize(self._backward, strides)
                read = {*trace.outputs, *(value for op in trace.ops for value in op.inputs)}
                saved = self._backward.inputs[: -len(present)]
                self._unfused[present] = trace.python_callable(), [value in read for value in saved]
        return self._unfused[present]

    @cached_property
    def groups(self) -> list[int]:
        """For each cotangent. In eager, backward from one group's outputs leaves the others' graphs alone."""
        return independent_groups(
            dce(self._trace), self.signature.requires_grad, self.signature.differentiable
        )

    @property
    def backward_count(self) -> int:
        return len(self._backwards)

    def gradients(
        self, outputs: tuple[bool, ...], stops: tuple[int, ...] = (), tracked: bool = True
    ) -> tuple[Program, list[bool]]:
        """`gradient_trace` for these outputs, as a program of `(*held, *draws, *cotangents)`.

        `tracked` says whether the cotangents require a gradient.
        """
        if (key := (outputs, stops, tracked)) not in self._gradients:
            source, requires_grad = self._trace, self.signature.requires_grad
            given = [*(source.inputs[position] for position in self.held), *self.draws]
            with self.compiler.stage("transform"):
                trace, exists = gradient_trace(
                    source, requires_grad, outputs, given, [source.outputs[p] for p in stops]
                )
            flags = [requires_grad[position] for position in self.held]
            flags += [False] * len(self.draws) + [tracked or not any(flags)] * sum(outputs)
            count = len(trace.outputs)
            signature = Signature(flags, [True] * count, [True] * len(flags) + [False] * count)
            self._gradients[key] = Program(trace, signature, self.compiler), exists
        return self._gradients[key]


def _is_cheap_to_copy(x: Value, may_borrow: bool) -> bool:
    """A copy keeps the strides, so it cannot be made of a tensor that overlaps itself, and spans any gaps."""
    length = hint(span(x))
    if x.type.is_dense or 0 in x.type.strides or length < hint(x.numel):
        return x.type.is_dense
    return not may_borrow or length * x.dtype.itemsize < WORTH_BORROWING


def _widens(op: Op) -> bool:
    casts = op.symbol is prims.convert or op.symbol.run is aten._to_copy.default
    return casts and op.result.dtype.itemsize > op.inputs[0].dtype.itemsize


def _with_exact_strides(trace: Trace, strides: Sequence[Shape]) -> Trace:
    """Give the outputs eager's strides in the dims of size 1 too, which passes treat as free."""
    outputs = list(trace.outputs)
    with Builder(list(trace.ops)) as builder:
        for position, (value, wanted) in enumerate(zip(trace.outputs, strides)):
            if value.type.strides != wanted and same_layout(value.shape, value.type.strides, wanted):
                outputs[position] = prims.conform(value, value.shape, wanted, value.dtype)
    changed = len(builder.ops) > len(trace.ops)
    return trace.after("exact strides", builder.ops, outputs=tuple(outputs)) if changed else trace
