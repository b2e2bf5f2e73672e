"""Reads a compiled recording: its kernels, what it leaves to torch and why, and what it saves."""

from collections.abc import Iterator, Sequence

from tracefuse.executors import Executor
from tracefuse.executors.cpu.passes import allocation
from tracefuse.executors.cuda.codegen.render import CudaKernel, Packed
from tracefuse.executors.fusion.executor import Fusion, FusionExecutor, is_region, overwritten
from tracefuse.executors.fusion.in_place import IN_PLACE, note_for_undo
from tracefuse.executors.fusion.loops import count
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.executors.torch_executor import free
from tracefuse.pipeline import backward_stages
from tracefuse.runtime.entry import Entry
from tracefuse.subjects import without_graphs
from tracefuse.tracer import control_flow, prims, torch_calls
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.decompositions.table import COMPUTED_DTYPES
from tracefuse.tracer.errors import SourceLine
from tracefuse.tracer.expr import Variable
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.record.capture import update_together
from tracefuse.tracer.trace import Kind, Op, Trace, Value, flatten, leaves, with_inner
from tracefuse.tracer.traits import draws, is_collective, is_library_call

from .findings import Fallback, KernelReport, Report, Saved
from .stopwatch import Stopwatch

_FAMILIES = {"row": "row reduction", "column": "column reduction", "row_column": "row and column reductions"}


def add_entry(report: Report, entry: Entry, executors: Sequence[Executor], watch: Stopwatch | None) -> None:
    program = entry.program
    forward, backwards = program.stages[-1], backward_stages(program)
    if program.trains:
        report.saved += _saved(entry)
    for phase, trace in [("forward", forward), *(("backward", stages[-1]) for stages in backwards)]:
        for op in with_inner(trace.ops, without_graphs):
            if op.bodies:
                report.notes.append("What a branch or a loop runs is counted once, however often it runs.")
            elif isinstance(op.symbol, Fusion):
                report.kernels += _kernels(op, op.symbol, phase, watch)
            elif op.symbol.kind is not Kind.VIEW and op.symbol not in (
                allocation,
                free,
                control_flow.placeholders,
                torch_calls.constant,
                note_for_undo,
            ):
                seconds = watch.operator(op) if watch else None
                report.fallbacks.append(Fallback(op.symbol.name, why(op, executors), op.line, phase, seconds))
    report.fallbacks += _updates(entry)
    for stage, spent in entry.program.compiler.seconds.items():
        report.seconds[stage] = report.seconds.get(stage, 0.0) + spent
    if sizes := [f"{s.name} = {s.hint}" for s in forward.scalars if isinstance(s, Variable)]:
        report.notes.append(f"Sizes vary; the figures are for those it was compiled at: {', '.join(sizes)}.")


def steps(trace: Trace) -> Iterator[Op]:
    """The regions and other calls that a trace makes, also from within a CUDA graph."""
    return (op for op in without_graphs(trace.ops) if op.symbol is not free)


# Kernels


def _kernels(op: Op, region: Fusion, phase: str, watch: Stopwatch | None) -> Iterator[KernelReport]:
    executor, producer = region.executor, producers(op.children)
    for k in region.kernels:
        own = _ops_of(k, op.children, producer) if len(region.kernels) > 1 and isinstance(k, Rendered) else ()
        lines = lines_of(own or op.children or [op])
        measured = watch.kernel(op, k) if watch else (None, None, None)
        source, ir = executor.prelude + k.body, str(k.kernel) if isinstance(k, Rendered) else ""
        yield KernelReport(
            k.name, executor.name, phase, source, k.bytes, k.body, lines, _schedule(k), *measured, ir
        )


def lines_of(ops: Sequence[Op]) -> tuple[SourceLine, ...]:
    """The user's lines of `ops`, without those of views and constants, which other lines may share."""
    working = [op for op in ops if op.symbol.kind is not Kind.VIEW and op.inputs]
    return tuple(dict.fromkeys(op.line for op in working or ops if op.line))


def _ops_of(k: Rendered, ops: Sequence[Op], producer: dict[Value, Op]) -> list[Op]:
    """Those ops of a region that lie between what the kernel reads and what it writes."""
    reads, todo, reached = set(k.kernel.reads), list(k.kernel.writes), set()
    while todo:
        op = producer.get(todo.pop())
        if op is not None and op not in reached:
            reached.add(op)
            todo += [value for value in op.inputs if value not in reads]
    return [op for op in ops if op in reached]


def _schedule(k: Rendered) -> str:
    """Such as "row reduction in 2 passes; loops: 64 parallel, 512 inner; threads, SIMD"."""
    if not isinstance(k, Rendered):  # a user's function
        return ""
    kernel = k.kernel
    if isinstance(kernel, Packed):
        parts = [f"{len(kernel.parts)} independent kernels in one launch"]
    elif kernel.multiplications:
        return f"{kernel.family} in register tiles, {kernel.multiplications} multiplications; threads, SIMD"
    else:
        passes = len(kernel.passes()) if kernel.rows else 1
        groups = {"parallel": kernel.outer, "serial": kernel.serial, "inner": kernel.inner}
        loops = ", ".join(f"{count(axes)} {name}" for name, axes in groups.items() if axes)
        family = _FAMILIES.get(kernel.family, kernel.family) + (f" in {passes} passes" if passes > 1 else "")
        parts = [family, f"loops: {loops or 'none'}"]
    if isinstance(k, CudaKernel):
        means = [f"grid {k.blocks} x {k.threads} threads", *sorted(k.features)]
    else:
        means = [name for name, mark in (("threads", "omp parallel"), ("SIMD", "simd")) if mark in k.body]
    return "; ".join(filter(None, [*parts, ", ".join(means)]))


# What is left to torch


def _updates(entry: Entry) -> Iterator[Fallback]:
    final = entry.stages[-1]
    reused = overwritten(final.ops)
    in_place = {x.name for x in final.inputs if x in reused}
    for op in entry.capture.effects.ops:
        if op.symbol in (torch_calls.update, update_together):
            names = [x.name for x in leaves(op.args[0], Value) if x.name not in in_place]
            yield from (
                Fallback("aten.copy_", f"writes the new value of {name} back", op.line) for name in names
            )


def why(op: Op, executors: Sequence[Executor]) -> str:
    """Why no kernel does the work of `op`."""
    tensors = (*op.inputs, *op.outputs)
    if op.bodies:
        return "a branch or a loop, whose bodies have kernels of their own"
    if is_library_call(op):
        return "a library call"
    if any(isinstance(e, FusionExecutor) and (e.declines(op) or e.declines_alone(op)) for e in executors):
        return "a library call: torch's own kernel is faster"
    if op.symbol in IN_PLACE.values():
        return "a library call that assigns in place"
    if is_collective(op):
        return "a library call that communicates"
    if draws(op) and not op.children:
        return "a library call that draws from torch's generator"
    if any(0 in value.shape for value in tensors):
        return "a tensor is empty"
    if op.symbol is prims.conform:
        return "gives a result of torch's the expected strides, with a copy only if it has others"
    reason = (
        "no generating executor claims it" if op.children or op.symbol.infer else "no decomposition applies"
    )
    fusing = [
        e for e in executors if isinstance(e, FusionExecutor) and any(e.runs_on(x.device) for x in tensors)
    ]
    if tensors and not fusing:
        return f"{reason}: none of the chosen executors makes kernels for {tensors[0].device.type} tensors"
    if fusing and all(executor.missing() for executor in fusing):
        return f"{reason}: {fusing[0].missing()}"
    if dtype := next((x.dtype for x in tensors if x.dtype not in COMPUTED_DTYPES), None):
        return f"{reason}: kernels do not compute in {dtype}"
    if any(executor.claims(op) for executor in fusing):
        return "its kernel failed to compile"
    return reason


# What is saved


def _saved(entry: Entry) -> Iterator[Saved]:
    """Views of one tensor count once, as all of it."""
    program, forward = entry.program, entry.program.stages[-1]
    producer = producers(flatten(steps(forward), keep=lambda op: not is_region(op) or not op.children))
    owners = producers(steps(forward))
    as_written = producers(entry.recorded[-1].ops)
    kinds = {viewed(value, owners): "output" for value in forward.outputs[: program.outputs]}
    kinds |= dict.fromkeys(forward.inputs, "input")
    kept = (
        *forward.outputs[program.outputs :],
        *(forward.inputs[p] for p in program.tape.held),
    )
    for value in dict.fromkeys(viewed(value, owners) for value in kept):
        op, kind = as_written.get(value) or producer.get(value), kinds.get(value, "intermediate")
        while op is not None and op.symbol is prims.conform and op.inputs[0] in producer:
            op = as_written.get(op.inputs[0]) or producer[op.inputs[0]]
        name = short_name(op) if op else value.name
        if op is not None and op.symbol is prims.copy and op.inputs[0].name:
            name = f"copy of {op.inputs[0].name}"
        yield Saved(name, type_text(value.type), value.type.nbytes, kind, op.line if op else None)


def short_name(op: Op) -> str:
    """Such as `linear` for `torch.nn.functional.linear`, and `mm` for `aten.mm.default`."""
    parts = op.symbol.name.removeprefix("torch.ops.").split(".")
    is_overload = len(parts) == 3 and hasattr(op.symbol.run, "overloadpacket")
    return parts[1 if is_overload or parts[0] == "aten" else -1].strip("_")
