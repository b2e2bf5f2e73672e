"""The passes, in order: from a recording to the functions that run its forward and its backward."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors import Options, claim, execute
from tracefuse.executors.base import adopt, adopts, kept_by_custom_ops
from tracefuse.executors.fusion.executor import is_region
from tracefuse.executors.registry import usable
from tracefuse.tracer import prims
from tracefuse.tracer.analysis import producers, selected, viewed
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import Shape
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.rewrite import dce, inline_escaping
from tracefuse.tracer.torch_private import _is_any_autocast_enabled
from tracefuse.tracer.trace import Trace, Value, flatten
from tracefuse.transforms.autodiff.backward import (
    feeding_outputs,
    gradient_trace,
    independent_groups,
    second_order_inputs,
    specialize,
    unrelated_inputs,
)
from tracefuse.transforms.autodiff.eager_layouts import (
    layouts_reach_attention,
    maybe_attended,
    with_eager_layouts,
)
from tracefuse.transforms.autodiff.expand import expand_markers, has_markers, with_watched_sources
from tracefuse.transforms.autodiff.min_cut import Signature, saving_policy, split
from tracefuse.transforms.autodiff.vjp import vjp
from tracefuse.transforms.interface import apply_executed, apply_split, checked, having, inexact, name_of
from tracefuse.transforms.passes.attention import fold_attention
from tracefuse.transforms.passes.bounds_checks import keep_checks
from tracefuse.transforms.passes.chunked_loss import chunk_linear_cross_entropy
from tracefuse.transforms.passes.outputs import exact_strides, own_outputs
from tracefuse.transforms.passes.rng import seed_once
from tracefuse.transforms.passes.simplify import simplify

from .runtime.entry import Entry
from .runtime.program import Backward, Compiler, Program, Tape
from .runtime.progress import progress
from .settings import Settings

_MOST_LINKED = 64  # outputs; the edges between them grow with the square of their number


class Passes:
    """Runs passes one after another, and keeps the trace after each that makes a stage."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.stages: list[Trace] = []

    def run(self, rewrite: Callable[..., Trace], *args: Any) -> None:
        self.add(rewrite(self.trace, *args))

    def add(self, trace: Trace) -> None:
        if trace is not self.trace:
            self.stages.append(trace)
        self.trace = trace


def compile_recording(capture: Capture, settings: Settings, options: Options, seconds: float = 0.0) -> Entry:
    """`seconds` is the time that recording took."""
    executors = usable(settings.executors, capture.trace, options)
    compiler = Compiler(
        executors, options, capture.symbols, settings.save_inputs, {"record": seconds}, settings.transforms
    )
    transforms = having("__call__", settings.transforms)
    passes = Passes(capture.trace)
    with compiler.stage("decompose"):
        if has_markers(capture.trace):
            # The program takes derivatives itself, and they must be those of what the transforms make of it.
            early = inexact(transforms)
            transforms = [transform for transform in transforms if transform not in early]
            passes.run(with_watched_sources)
            passes.run(decompose)
            for transform in early:
                passes.run(checked(transform, settings.changers))
            passes = _expand(passes.trace, capture, compiler, optimize=not transforms)
        else:
            passes.run(decompose)
        for transform in transforms:
            passes.run(checked(transform, settings.changers))
    leaves = [p for p, flag in enumerate(capture.requires_grad) if flag and capture.inputs[p].is_leaf]
    signature = Signature(
        capture.requires_grad, capture.differentiable, capture.saved_by_eager, leaves, capture.mutated
    )
    strides = [output.type.strides for output in capture.trace.outputs]
    program = compile_program(passes.trace, signature, compiler, strides)
    effects = capture.effects
    has_effects = effects.ops or effects.outputs != effects.inputs[len(capture.trace.inputs) :]
    return Entry(
        capture=capture,
        recorded=[capture.trace, *passes.stages],
        program=program,
        check=capture.prologue.check,
        scalars=capture.scalars_function() if capture.symbols.env is not None else None,
        effects=effects.python_callable() if has_effects else None,
        unrelated=unrelated_inputs(capture.trace, signature) if program.trains and not transforms else set(),
        under_autocast=_is_any_autocast_enabled(),
        needs_grad_mode=program.trains and not torch.is_grad_enabled(),
    )


def _expand(marked: Trace, capture: Capture, compiler: Compiler, optimize: bool) -> Passes:
    """Work out the `grad`, `jvp`, `vmap` and `backward()` that the program calls itself.

    Markers cannot run, so the result takes the place of the recorded trace.
    """
    symbols = {op.symbol for op in marked.ops}
    if prims.pull_back in symbols and (splitting := having("split", compiler.transforms)):
        raise Unsupported(f"{name_of(splitting[0])} needs a backward that is apart from the forward")

    def expanded(adopting: bool) -> Trace:
        passes = Passes(marked)
        # Executors bring no rules for `jvp` and `vmap`, and only a plain training step is optimised.
        adopting &= symbols.isdisjoint((prims.push_forward, prims.stack_examples))
        is_plain = symbols.isdisjoint((prims.watch, prims.example))
        _before_autodiff(passes, capture.requires_grad, compiler, adopting, optimize and is_plain)
        passes.run(expand_markers)
        return passes.trace

    capture.trace = expanded(adopting=False)  # repro scripts and exports need it free of users' executors
    passes = Passes(capture.trace)
    if any(map(adopts, compiler.executors)):
        passes.add(expanded(adopting=True))
    return passes


def _before_autodiff(
    passes: Passes,
    requires_grad: Sequence[bool],
    compiler: Compiler,
    adopting: bool = True,
    optimize: bool = True,
    trains: bool = True,
) -> None:
    if adopting:
        passes.run(adopt, requires_grad, compiler.executors, compiler.options)
    if optimize and len(compiler.executors) > 1:  # torch alone runs the program as it was written
        passes.run(fold_attention, trains)
        passes.run(chunk_linear_cross_entropy, requires_grad)


def compile_program(
    trace: Trace, signature: Signature, compiler: Compiler, strides: Sequence[Shape] = ()
) -> Program:
    """`strides` are those of the outputs in eager."""
    passes, trains, count = Passes(trace), any(signature.differentiable), len(trace.outputs)
    with compiler.stage("transform"):
        _before_autodiff(passes, signature.requires_grad, compiler, trains=trains)
        passes.run(keep_checks)
        passes.run(seed_once, compiler.fuses)
        trace = passes.trace
        if trains:
            tape, owners = _differentiate(passes, signature, compiler)
        else:
            passes.run(claim, compiler.executors)
            passes.run(simplify)
            tape, owners = Tape(trace), []
        passes.run(own_outputs, [*range(count), *owners], passes.trace.inputs)
        passes.run(exact_strides, strides)
    with compiler.stage("generate and compile"):
        # Saving for backward may still fail, so a forward that trains leaves its inputs alone.
        targets = {} if trains else _written_in_place(passes.trace, signature.mutated)
        _execute(passes, compiler, "forward", targets=targets)
        forward = passes.trace.python_callable()
    producer = producers(passes.trace.ops)
    views = [p for p, value in enumerate(passes.trace.outputs[:count]) if not is_region(producer[value])]
    return Program(trace, signature, compiler, passes.stages, forward, trains, tape, count, views)


def _differentiate(passes: Passes, signature: Signature, compiler: Compiler) -> tuple[Tape, list[Any]]:
    """Leaves the forward in `passes`. Also returns the owners of what that returns beside its outputs."""
    trace = passes.trace
    passes.run(vjp, signature.requires_grad, signature.differentiable, False)
    joint = passes.trace
    gradients = joint.outputs[len(trace.outputs) :]
    # A gradient may share memory with a cotangent, or with another, only where it does in eager.
    cotangents, producer = joint.inputs[len(trace.inputs) :], producers(flatten(joint.ops))
    gradient_owners = [None if g is None or viewed(g, producer) in cotangents else id(g) for g in gradients]
    held, draws = second_order_inputs(joint, len(trace.inputs), gradients)
    outputs = (*trace.outputs, *draws, *gradients)
    passes.trace = joint.after(joint.stage, inline_escaping(joint.ops, outputs), outputs=outputs)
    passes.run(claim, compiler.executors)
    passes.run(simplify)

    weights, shareable = saving_policy(trace, passes.trace, signature, compiler.save_inputs)
    kept = len(trace.outputs) + len(draws)
    usual, backward = split(passes.trace, len(trace.inputs), kept, compiler.fuses, weights)
    forward, backward = apply_split(compiler.transforms, usual, backward, kept)
    passes.add(forward)
    if forward is not usual and compiler.save_inputs:  # as a checkpoint does, keep the inputs themselves
        shareable |= {x: True for p, x in enumerate(trace.inputs) if p not in signature.mutated}

    saved = forward.outputs[kept:]
    borrowable = {x for x, eager in zip(trace.inputs, signature.saved_by_eager) if not eager}
    kept_elsewhere = {*draws, *kept_by_custom_ops(forward.ops)}
    changed = (p for p in held if p in signature.mutated and not signature.requires_grad[p])
    returned = [flag and p >= len(signature.mutated) for p, flag in enumerate(signature.differentiable)]
    has_history = [flag and p not in signature.leaves for p, flag in enumerate(signature.requires_grad)]
    attended = maybe_attended(selected(trace.inputs, has_history))
    tape = Tape(
        backward=backward,
        cotangents=[value.type for value in backward.inputs[len(saved) :]],
        saved=[value.type for value in (*saved, *(trace.inputs[p] for p in held), *draws)],
        exposed=[p for p, value in enumerate(saved) if shareable.get(value) or not value.type.is_dense],
        borrowed={p: x.name for p, x in enumerate(saved) if shareable.get(x) and x in borrowable},
        private=[value for value in saved if not shareable.get(value) and value not in kept_elsewhere],
        held=held,
        held_as_copies=[p for p in changed if trace.inputs[p].type.is_dense],
        draws=draws,
        gradient_owners=gradient_owners,
        feeders=feeding_outputs(trace, returned) if sum(returned) <= _MOST_LINKED else {},
        attended={
            p: x for p, x in enumerate(selected(trace.inputs, signature.requires_grad)) if x in attended
        },
        layouts_matter=bool(attended) or layouts_reach_attention(trace),
        groups=independent_groups(dce(trace), signature.requires_grad, signature.differentiable)
        if len(cotangents) > 1
        else [0],
    )
    return tape, [None] * len(draws) + [None if shareable.get(value) else "saved" for value in saved]


def _written_in_place(forward: Trace, mutated: Sequence[int]) -> dict[Value, Value]:
    """The new values that a kernel may write straight into the inputs that they are for."""
    producer = producers(forward.ops)
    bases = Counter(viewed(value, producer) for value in forward.outputs)
    return {value: forward.inputs[p] for value, p in zip(forward.outputs, mutated) if bases[value] == 1}


def _execute(passes: Passes, compiler: Compiler, phase: str, **options: Any) -> None:
    stages = execute(passes.trace, compiler.executors, replace(compiler.options, **options))
    passes.stages += [*stages, *apply_executed(compiler.transforms, stages[-1], phase)]
    passes.trace = passes.stages[-1]


def compile_backward(
    program: Program, strides: tuple[Shape | None, ...] | None = None, is_last: bool = True
) -> Backward:
    """For cotangents with these strides, None where one is absent; by default all, laid out densely.

    If it `is_last` to need the saved values, it may write over them.
    """
    tape, compiler = program.tape, program.compiler
    strides = tuple(type.strides for type in tape.cotangents) if strides is None else strides
    key = "backward", strides, is_last or not tape.private, torch.are_deterministic_algorithms_enabled()
    if key not in program.variants:
        passes = Passes(tape.backward)
        with progress("compiling the backward"):
            with compiler.stage("transform"):
                specialized = specialize(tape.backward, strides)
                if tape.layouts_matter:
                    outputs = selected(program.trace.outputs, program.signature.differentiable)
                    arriving = [(y, given) for y, given in zip(outputs, strides) if given is not None]
                    specialized = with_eager_layouts(specialized, program.trace, arriving, tape.attended)
                passes.add(simplify(specialized))
                passes.trace = own_outputs(passes.trace, tape.gradient_owners, passes.trace.inputs)
            with compiler.stage("generate and compile"):
                passes.trace = replace(passes.trace, boxed=True)
                _execute(passes, compiler, "backward", spent=tape.private if is_last else ())
                run = passes.trace.python_callable()
        program.variants[key] = Backward([tape.backward, *passes.stages], run)
        program.backward_count += 1
    program.last_backward = found = program.variants[key]
    return found


def backward_stages(program: Program) -> list[Trace]:
    """Of the backward that ran last, or else of the usual one."""
    return (program.last_backward or compile_backward(program)).stages


def compile_unfused(program: Program, present: tuple[bool, ...]) -> tuple[Callable[..., Any], list[bool]]:
    """The backward as plain torch calls, for cotangents of any kind, and which saved values it reads."""
    tape, key = program.tape, ("unfused", present)
    if key not in program.variants:
        with program.compiler.stage("transform"):
            strides = [type.strides if flag else None for type, flag in zip(tape.cotangents, present)]
            trace = specialize(tape.backward, strides)
            read = {*trace.outputs, *(value for op in trace.ops for value in op.inputs)}
            saved = tape.backward.inputs[: -len(present)]
            program.variants[key] = trace.python_callable(), [value in read for value in saved]
    return program.variants[key]


def compile_gradients(
    program: Program,
    outputs: tuple[bool, ...],
    strides: tuple[Shape, ...],
    stops: tuple[int, ...],
    tracked: bool,
) -> tuple[Program, list[bool]]:
    """`gradient_trace` for these outputs, as a program of `(*held, *draws, *cotangents)`.

    The cotangents have `strides`, and `tracked` says whether they require a gradient.
    """
    tape, source, key = program.tape, program.trace, ("gradients", outputs, strides, stops, tracked)
    if key not in program.variants:
        requires_grad = program.signature.requires_grad
        given = [*(source.inputs[position] for position in tape.held), *tape.draws]
        with program.compiler.stage("transform"):
            ends = [source.outputs[position] for position in stops]
            trace, exists = gradient_trace(source, requires_grad, outputs, given, ends, strides)
        flags = [requires_grad[position] for position in tape.held]
        flags += [False] * len(tape.draws) + [tracked or not any(flags)] * sum(outputs)
        count = len(trace.outputs)
        signature = Signature(flags, [True] * count, [True] * len(flags) + [False] * count)
        program.variants[key] = compile_program(trace, signature, program.compiler), exists
    return program.variants[key]
