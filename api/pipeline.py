"""The passes, in order: from a recording to the functions that run its forward and its backward."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors import Options, claim, execute
from tracefuse.executors.base import adopt, adopts, head_start, lone_operators, optimize_claimed, redraw_masks
from tracefuse.executors.fusion.executor import is_region, overwritten
from tracefuse.executors.fusion.in_place import note_for_undo
from tracefuse.executors.registry import usable
from tracefuse.tracer import prims
from tracefuse.tracer.analysis import descendants, producers, selected, use_counts, viewed
from tracefuse.tracer.control_flow import carried
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import Shape
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.rewrite import in_bodies, inline_escaping
from tracefuse.tracer.torch_private import _is_any_autocast_enabled
from tracefuse.tracer.trace import Body, Op, Trace, Value, flatten
from tracefuse.tracer.traits import has_gradient
from tracefuse.transforms.autodiff.backward import gradient_trace, second_order_inputs, specialize
from tracefuse.transforms.autodiff.control_flow import keep_for_backward
from tracefuse.transforms.autodiff.eager_layouts import with_eager_layouts
from tracefuse.transforms.autodiff.expand import expand_markers, has_markers, with_watched_sources
from tracefuse.transforms.autodiff.min_cut import Signature, saving_policy, split
from tracefuse.transforms.autodiff.segments import Segment, cut, joint_trace, uncut, with_distinct_outputs
from tracefuse.transforms.autodiff.vjp import is_differentiated_whole
from tracefuse.transforms.interface import apply_executed, apply_split, checked, having, inexact, name_of
from tracefuse.transforms.passes.attention import fold_attention, fuse_attention
from tracefuse.transforms.passes.bodies import compile_bodies, hoist_invariants, own_results, spent_carries
from tracefuse.transforms.passes.bounds_checks import keep_checks
from tracefuse.transforms.passes.chunked_loss import chunk_linear_cross_entropy
from tracefuse.transforms.passes.outputs import exact_strides, own_outputs
from tracefuse.transforms.passes.simplify import simplify
from tracefuse.transforms.passes.writes import find_writes, fuse_sets

from .runtime.effects import split_effects
from .runtime.entry import Entry, generators_of
from .runtime.program import Backward, Compiler, Node, Program, Tape
from .runtime.progress import progress
from .runtime.tape import gradient_owners, lay_out
from .settings import Settings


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
    strides = [output.type.strides for output in capture.trace.outputs]
    with head_start(capture.trace, executors, options):
        program = compile_program(passes.trace, Signature.of(capture), compiler, strides)
    early_effects, effects = split_effects(capture)
    generators = generators_of(capture.trace)
    own_generators = set(generators) - {torch.default_generator, *torch.cuda.default_generators}
    return Entry(
        capture=capture,
        recorded=[capture.trace, *passes.stages],
        program=program,
        check=capture.prologue.check,
        scalars=capture.scalars_function() if capture.symbols.env is not None else None,
        early_effects=early_effects,
        effects=effects,
        has_writes=bool(capture.mutated or capture.epilogue.written or own_generators),
        generators=generators,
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
        passes.run(keep_for_backward, capture.requires_grad)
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
        passes.run(fuse_attention, requires_grad, compiler.generates)
        passes.run(fold_attention, trains)
        passes.run(chunk_linear_cross_entropy, requires_grad)

    def prepared(body: Trace) -> Trace:
        inner, flags = Passes(body), [trains and has_gradient(x) for x in body.inputs]
        _before_autodiff(inner, flags, compiler, adopting, optimize, trains)
        inner.run(keep_checks)
        return inner.trace

    passes.run(in_bodies, "bodies", prepared)


def compile_program(
    trace: Trace,
    signature: Signature,
    compiler: Compiler,
    strides: Sequence[Shape] = (),
    standalone: bool = False,
) -> Program:
    """`strides` are those of the outputs in eager. Tools want it `standalone`: no segments, no journal."""
    passes, trains, count = Passes(trace), any(signature.differentiable), len(trace.outputs)
    with compiler.stage("transform"):
        _before_autodiff(passes, signature.requires_grad, compiler, trains=trains)
        passes.run(redraw_masks, compiler.executors)
        passes.run(keep_checks)
        if trains:
            passes.run(keep_for_backward, signature.requires_grad)
        trace = passes.trace = with_distinct_outputs(passes.trace, signature.differentiable)
        if trains:
            divide = uncut if standalone else cut
            segments = divide(trace, signature.requires_grad, signature.differentiable)
            tape, owners = _differentiate(passes, segments, signature, compiler)
        else:
            passes.run(hoist_invariants)
            # A kernel that writes into an input saves a copy, even if it does nothing else.
            passes.run(claim, compiler.executors, () if signature.mutated else lone_operators(passes.trace))
            passes.run(simplify)
            passes.run(optimize_claimed, compiler.executors)
            passes.run(fuse_sets, _new_values(passes.trace, signature.mutated), compiler.generates)
            tape, owners = Tape(), []
        # A second derivative starts from the inputs as they were. Tools keep no journal for backward.
        spared = signature.mutated if trains and standalone else tape.held
        passes.run(find_writes, _new_values(passes.trace, signature.mutated, spared), compiler.generates)
        own = [None if position in signature.views else position for position in range(count)]
        passes.run(own_outputs, [*own, *owners], passes.trace.inputs)
        passes.run(exact_strides, strides)
    with compiler.stage("generate and compile"):
        targets = {} if trains else _written_in_place(passes.trace, signature.mutated)
        written = _new_values(passes.trace, signature.mutated, spared)
        _execute(passes, compiler, "forward", targets=targets, written=written, has_journal=not standalone)
        forward = passes.trace.python_callable()
    fresh = {value for op in passes.trace.ops if is_region(op) for value in op.outputs}
    views = [p for p, value in enumerate(passes.trace.outputs[:count]) if value not in fresh]
    is_journaled = any(
        op.symbol is note_for_undo for op in flatten(passes.trace.ops, lambda op: not is_region(op))
    )
    reused = overwritten(passes.trace.ops)
    changed = [p for p in signature.mutated if trains and passes.trace.inputs[p] in reused]
    return Program(
        trace, signature, compiler, passes.stages, forward, trains, tape, count, views, is_journaled, changed
    )


def _new_values(forward: Trace, mutated: Sequence[int], spared: Sequence[int] = ()) -> dict[Value, Value]:
    """The inputs that the call changes, under their new values."""
    return {y: forward.inputs[p] for y, p in zip(forward.outputs, mutated) if p not in spared}


def _differentiate(
    passes: Passes, segments: list[Segment], signature: Signature, compiler: Compiler
) -> tuple[Tape, list[Any]]:
    """Leaves the forward in `passes`. Also returns the owners of what that returns beside its outputs."""
    trace = passes.trace
    passes.run(joint_trace, segments)
    joint = passes.trace
    owners = gradient_owners(trace, joint)
    held, draws = second_order_inputs(trace, joint)
    outputs = (*trace.outputs, *draws, *joint.outputs[len(trace.outputs) :])
    passes.trace = joint.after(joint.stage, inline_escaping(joint.ops, outputs), outputs=outputs)
    passes.run(hoist_invariants)
    passes.run(claim, compiler.executors)
    passes.run(simplify)
    passes.run(optimize_claimed, compiler.executors)
    passes.run(fuse_sets, _new_values(passes.trace, signature.mutated), compiler.generates)

    weights, shareable = saving_policy(trace, passes.trace, signature, compiler.save_inputs)
    kept = len(trace.outputs) + len(draws)
    usual, backward = split(passes.trace, len(trace.inputs), kept, compiler.fuses, weights)
    forward, backward = apply_split(compiler.transforms, usual, backward, kept)
    passes.add(forward)
    if forward is not usual and compiler.save_inputs:  # as a checkpoint does, keep the inputs themselves
        shareable |= {x: True for p, x in enumerate(trace.inputs) if p not in signature.mutated}

    tape = lay_out(trace, signature, segments, forward, backward, shareable, owners, held, draws)
    # A value that shows an output must go on showing that one, if `own_outputs` has to copy it.
    count = len(trace.inputs)
    shown = (slot - count if slot >= count else None for slot in tape.origins[count + kept :])
    saved = [output if shareable.get(x) else x for x, output in zip(forward.outputs[kept:], shown)]
    return tape, [None] * len(draws) + saved


def _written_in_place(forward: Trace, mutated: Sequence[int]) -> dict[Value, Value]:
    """The new values that a kernel may write straight into the inputs that they are for."""
    producer = producers(forward.ops)
    bases = Counter(viewed(value, producer) for value in forward.outputs)
    return {value: forward.inputs[p] for value, p in zip(forward.outputs, mutated) if bases[value] == 1}


def _compiled_body(op: Op, body: Body, compiler: Compiler, phase: str) -> Trace:
    passes, carries = Passes(body), carried(op, body)
    passes.run(claim, compiler.executors)
    passes.run(simplify)
    for rewrite in (fuse_sets, find_writes):
        passes.run(rewrite, _new_values(passes.trace, range(carries)), compiler.generates)
    passes.run(own_results, op, carries)
    _execute(passes, compiler, phase, spent=spent_carries(passes.trace, op, carries))
    return passes.trace


def _execute(passes: Passes, compiler: Compiler, phase: str, **options: Any) -> None:
    passes.run(compile_bodies, lambda op, body: _compiled_body(op, body, compiler, phase))
    options["joins_launches"] = not having("executed", compiler.transforms)
    stages = execute(passes.trace, compiler.executors, replace(compiler.options, **options))
    passes.stages += [*stages, *apply_executed(compiler.transforms, stages[-1], phase)]
    passes.trace = passes.stages[-1]


def compile_backward(
    program: Program,
    node: Node,
    strides: tuple[Shape | None, ...] | None = None,
    wanted: tuple[bool, ...] | None = None,
    is_last: bool = True,
) -> Backward:
    """For cotangents with these strides, None where one is absent; by default all, laid out densely.

    `wanted` selects gradients. If it `is_last` to need the saved values, it may write over them.
    """
    strides = tuple(type.strides for type in node.cotangents) if strides is None else strides
    is_last = is_last or not node.private
    key = "backward", strides, wanted, is_last, torch.are_deterministic_algorithms_enabled()
    if key not in node.variants:
        passes, compiler = Passes(node.backward), program.compiler
        with progress("compiling the backward"):
            with compiler.stage("transform"):
                specialized = specialize(node.backward, strides, wanted)
                if node.layouts_matter:
                    arriving = [(y, s) for y, s in zip(node.segment.outputs, strides) if s is not None]
                    specialized = with_eager_layouts(specialized, program.trace, arriving, node.attended)
                passes.add(simplify(specialized))
                passes.run(find_writes, {}, compiler.generates)
                passes.trace = own_outputs(passes.trace, node.gradient_owners, passes.trace.inputs)
            with compiler.stage("generate and compile"):
                passes.trace = replace(passes.trace, boxed=True)
                _execute(passes, compiler, "backward", spent=node.private if is_last else ())
                node.variants[key] = Backward([node.backward, *passes.stages], passes.trace.python_callable())
    node.last_backward = found = node.variants[key]
    return found


def backward_stages(program: Program) -> list[list[Trace]]:
    """For each node in the order of backward, the stages of its last variant, or else of the usual one."""
    nodes = reversed(program.tape.nodes)
    return [(node.last_backward or compile_backward(program, node)).stages for node in nodes]


def compile_unfused(
    program: Program, node: Node, present: tuple[bool, ...], wanted: tuple[bool, ...] | None
) -> tuple[Callable[..., Any], list[bool]]:
    """The backward as plain torch calls, for cotangents of any kind, and which saved values it reads."""
    key = "unfused", present, wanted
    if key not in node.variants:
        with program.compiler.stage("transform"):
            strides = [type.strides if flag else None for type, flag in zip(node.cotangents, present)]
            trace = specialize(node.backward, strides, wanted)
            read = use_counts(trace.ops, trace.outputs)
            node.variants[key] = trace.python_callable(), [x in read for x in trace.inputs[: len(node.saved)]]
    return node.variants[key]


def compile_gradients(
    program: Program,
    node: Node,
    strides: tuple[Shape | None, ...],
    wanted: tuple[bool, ...] | None,
    linked: tuple[bool, ...],
    tracked: tuple[bool, ...],
) -> tuple[Program, list[bool], list[int]]:
    """`gradient_trace` as a program, which gradients it gives, and which of that trace's inputs it takes.

    `linked` selects outputs of `program`, and `tracked` says which cotangents require a gradient.
    """
    tape, source, key = program.tape, program.trace, ("gradients", strides, wanted, linked, tracked)
    if key not in node.variants:
        given = [*(source.inputs[position] for position in tape.held), *tape.draws]
        links = selected(source.outputs, linked)
        with program.compiler.stage("transform"):
            trace, exists = gradient_trace(source, node.segment, strides, wanted, given, links)
            flags = [program.signature.requires_grad[position] for position in tape.held]
            flags += [*[False] * len(tape.draws), *[True] * len(links), *tracked]
            active = descendants(trace.ops, selected(trace.inputs, flags), is_differentiated_whole)
            used = use_counts(trace.ops, trace.outputs)
        read = [position for position, x in enumerate(trace.inputs) if x in used]
        trace = replace(trace, inputs=tuple(trace.inputs[position] for position in read))
        differentiable, kept = [y in active for y in trace.outputs], [True] * len(read)
        signature = Signature([flags[p] for p in read], differentiable, kept + [False] * len(trace.outputs))
        node.variants[key] = compile_program(trace, signature, program.compiler), exists, read
    return node.variants[key]
