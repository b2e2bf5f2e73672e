"""`explain`: the kernels that a function compiled to, and what was left to torch."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tracefuse.executors import BUILT_IN, Options, resolve
from tracefuse.executors.base import is_library_call
from tracefuse.executors.cpu.products import allocation
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.executors.fusion.region import Fusion
from tracefuse.executors.torch_executor import free
from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.capture import capture, update_together
from tracefuse.tracer.errors import SourceLine, Unsupported
from tracefuse.tracer.symbolic import Varying
from tracefuse.tracer.trace import Kind, Op, Trace, Value, leaves

from .compile import function_of, last_entries
from .entry import Entry
from .function import Settings, Split, recording
from .program import Compiler


@dataclass(frozen=True)
class Kernel:
    name: str
    executor: str
    phase: str  # "forward" or "backward"
    source: str = field(repr=False)  # a whole translation unit
    bytes: int  # distinct bytes read plus written; a second pass over memory counts again
    body: str = field(repr=False)  # the end of `source`, without the helpers that all kernels share
    lines: tuple[SourceLine, ...] = field(repr=False)


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    line: SourceLine | None
    phase: str = "forward"


@dataclass
class Report:
    graphs: int = 0
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # compile time by stage

    def __str__(self) -> str:
        lines = [
            f"{self.graphs} graph(s), {len(self.kernels)} kernel(s), {len(self.fallbacks)} left to torch"
        ]
        for k in self.kernels:
            where = ", ".join(map(str, k.lines[-3:]))
            lines.append(f"  {k.phase:8} {k.executor:8} {k.name:48} {k.bytes:>14,} B  {where}")
        for f, times in Counter(self.fallbacks).items():
            what = f.op if times == 1 else f"{f.op} ({times} times)"
            lines.append(f"  {f.phase:8} {'torch':8} {what:48} {f.reason}  {f.line or ''}")
        return "\n".join(lines)


def explain(fn: Any, /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Report on the last call of a compiled function.

    Given arguments, it compiles `fn` for them instead and runs nothing; with `target`, such as
    "sm_90", for that GPU on any machine. The arguments may then be CPU, meta or fake tensors.
    """
    function = function_of(fn)
    if function is not None and not args and not kwargs and target is None:
        entries, refusal = last_entries(fn), function.last
    else:
        settings = function.settings if function else Settings(resolve(None))
        try:
            entries, refusal = [_compile_only(_original(fn), args, kwargs, settings, target)], None
        except Unsupported as error:
            entries, refusal = [], error
    report = Report(graphs=len(entries))
    if isinstance(refusal, Split):
        breaks = {item.at: item for item in (*refusal.breaks, refusal)}
        report.fallbacks += [Fallback("graph break", item.reason, at) for at, item in breaks.items()]
    elif isinstance(refusal, Unsupported):
        report.fallbacks.append(Fallback("the function", refusal.reason, refusal.at))
    for entry in entries:
        program = entry.program
        _add(report, program.stages[-1], "forward")
        if program.trains:
            _add(report, (program.last_backward or program.backward()).stages[-1], "backward")
        report.fallbacks += _updates(entry)
        for stage, seconds in entry.compiler.seconds.items():
            report.seconds[stage] = report.seconds.get(stage, 0.0) + seconds
    return report


class _Planned(CudaExecutor):
    """Generates CUDA for tensors wherever they are."""

    def runs_on(self, device: torch.device) -> bool:
        return True


def _original(fn: Any) -> Any:
    function = function_of(fn)
    if function is None:
        return fn
    return function.__wrapped__.__get__(fn.__self__) if hasattr(fn, "__func__") else function.__wrapped__


def _compile_only(fn: Any, args: Any, kwargs: Any, settings: Settings, target: str | None) -> Entry:
    if target is not None and not re.fullmatch(r"sm_(8\d|9\d|1\d\d)[af]?", target):
        raise ValueError(
            f'target must name a GPU architecture from "sm_80" on, such as "sm_90", not {target!r}'
        )

    def fail(error: Exception, trace: Trace) -> None:
        raise error

    with recording():
        recorded = capture(fn, args, kwargs, Varying(all_arguments=bool(settings.dynamic)), meta_device="cpu")
    executors = (_Planned(), BUILT_IN["torch"]) if target else settings.executors
    return Entry(
        recorded,
        Compiler(executors, Options(fail, load=False), recorded.symbols, settings.save_inputs),
        settings.transforms,
    )


def _add(report: Report, trace: Trace, phase: str) -> None:
    for op in trace.ops:
        symbol = op.symbol
        if isinstance(symbol, Fusion):
            executor, lines = (
                symbol.executor,
                tuple(dict.fromkeys(child.line for child in op.children if child.line)),
            )
            report.kernels += [
                Kernel(k.name, executor.name, phase, executor.prelude + k.body, k.bytes, k.body, lines)
                for k in symbol.kernels
            ]
        elif symbol.kind is not Kind.VIEW and symbol not in (free, allocation, torch_calls.constant):
            report.fallbacks.append(Fallback(symbol.name, _why(op), op.line, phase))


def _updates(entry: Entry) -> Iterator[Fallback]:
    for op in entry.capture.effects.ops:
        if op.symbol in (torch_calls.update, update_together):
            names = [
                x.name for x in leaves(op.args[0], Value) if x.name not in entry.program.written_in_place
            ]
            yield from (
                Fallback("aten.copy_", f"writes the new value of {name} back", op.line) for name in names
            )


def _why(op: Op) -> str:
    if is_library_call(op):
        return "a library call"
    if op.symbol.random and not op.children:
        return (
            "seeds the kernels' random numbers" if op.symbol is prims.seed else "draws from torch's generator"
        )
    if any(0 in value.shape for value in (*op.inputs, *op.outputs)):
        return "a tensor is empty"
    return (
        "no generating executor claims it" if op.children or op.symbol.infer else "no decomposition applies"
    )
