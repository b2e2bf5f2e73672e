"""Groups a trace's roots into regions, each one loop nest, and orders them among the ops left to torch."""

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.expr import hint
from tracefuse.tracer.trace import Kind, Op, Trace, Value, leaves
from tracefuse.transforms.passes.attention.operators import ATTENTIONS

from .anchors import AnchoredNest
from .attention import lower_attention
from .loops import Kernel, Store
from .lowering import offset
from .machine import Machine
from .nest import LoopNest
from .realize import Roots, choose_roots
from .scatters import schedule_scatter
from .schedule import schedule, schedule_scan

_MAX_BUFFERS = 40
_MAX_UNRELATED_BUFFERS = 12  # roots that share no data are joined only to save a launch
_SMALL = 1 << 16  # elements; for more, a saved launch is not worth shorter loops
_NEARBY = 16  # steps; a root moves no further to share a read, or it would hold memory for long
_MAY_FAULT = (prims.take, prims.put, prims.check)


@dataclass(eq=False)
class Region:
    """`ops` are the primitives that `kernels` compute, `outputs` the values that they leave in memory."""

    ops: list[Op]
    kernels: list[Kernel]
    outputs: list[Value]

    @property
    def device(self) -> torch.device:
        return self.outputs[0].device


@dataclass(eq=False)
class _Group:
    position: int
    ops: list[Op]
    fused: bool
    nest: LoopNest | None = None
    reads: dict[Value, None] = field(default_factory=dict)
    consumed: bool = False


def partition(trace: Trace, claimed: Container[Op], machine: Machine) -> list[Op | Region]:
    outputs = list(leaves(trace.outputs, Value))
    roots = choose_roots(trace.ops, outputs, claimed, machine.short_axis)
    order = {op: position for position, op in enumerate(trace.ops)}
    needed = set(outputs)
    result: list[Op | Region] = []
    for step in sorted(_group(trace.ops, claimed, roots, machine), key=lambda step: -step.position):
        if not step.fused:
            result.append(step.ops[0])
            needed.update(step.ops[0].inputs)
        elif made := [y for op in step.ops for y in op.outputs if y in needed]:
            if step.ops[0].symbol in ATTENTIONS:
                kernels = lower_attention(step.ops[0], made, roots.inlined, machine)
            elif step.ops[0].symbol.kind is Kind.SCATTER:
                kernels = schedule_scatter(step.ops[0], roots.inlined, machine)
            elif step.nest is None:
                kernels = schedule_scan(step.ops[0], roots.inlined)
            elif isinstance(step.nest, AnchoredNest):
                kernels = [step.nest.kernel(made)]
            else:
                stores = [Store(v, offset(v, step.nest.roots[v][0]), step.nest.roots[v][1]) for v in made]
                kernels = schedule(step.nest.axes, stores, machine)
            result.append(Region(sorted(_covered(step.ops, roots), key=order.__getitem__), kernels, made))
            needed.update(step.reads)
    return result[::-1]


def _covered(ops: list[Op], roots: Roots) -> set[Op]:
    found, pending = set(), list(ops)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [roots.inlined[value] for value in op.inputs if value in roots.inlined]
    return found


def _group(ops: Sequence[Op], claimed: Container[Op], roots: Roots, machine: Machine) -> list[_Group]:
    """Each root joins a nest that it can move up to, or that can move down to it, so no cycle forms."""
    steps: list[_Group] = []
    maker: dict[Value, _Group] = {}
    reader: dict[Value, _Group] = {}
    positions = itertools.count()
    latest, last_check = 0, -1

    def candidates(reads: dict[Value, None]) -> Iterator[_Group]:
        yield from sorted({maker[v] for v in reads if v in maker}, key=lambda step: -step.position)
        by_size = sorted((v for v in reads if v in reader), key=lambda v: -v.type.nbytes)
        yield from (reader[v] for v in by_size[:3] if latest - reader[v].position < _NEARBY)
        for step in steps[:-_NEARBY:-1]:
            kind = step.ops[0].symbol.kind
            if kind is Kind.CONTRACTION or not (step.fused or kind is Kind.VIEW):
                break
            if len(step.reads) + len(reads) <= _MAX_UNRELATED_BUFFERS:
                yield step

    for op in ops:
        is_view = op.symbol.kind is Kind.VIEW
        if op in claimed and op.result in roots.inlined and not (is_view and op.result in roots.stored):
            continue
        fused = op in claimed and not is_view
        reads = roots.reads[op] if fused else dict.fromkeys(op.inputs)
        joinable = fused and op.symbol.kind not in (Kind.SCAN, Kind.SCATTER) and op.symbol not in ATTENTIONS
        # A check on the host may be all that keeps an index in range.
        waits = last_check >= 0 and fused and any(o.symbol in _MAY_FAULT for o in _covered([op], roots))
        home = None
        for step in dict.fromkeys(candidates(reads) if joinable else ()):
            in_time = all(maker[v].position <= step.position for v in reads if v in maker)
            in_time &= not waits or step.position > last_check
            fits = len(step.reads.keys() | reads) <= _MAX_BUFFERS and step.nest is not None
            if fits and (in_time or not step.consumed) and step.ops[0].result.device == op.result.device:
                assert step.nest is not None
                is_related = any(v in step.reads or maker.get(v) is step for v in reads)
                if step.nest.add(op, may_cut=is_related or hint(op.result.numel) <= _SMALL):
                    home = step
                    home.ops.append(op)
                    if not in_time:
                        latest = home.position = next(positions)
                    break
        if home is None:
            latest = next(positions)
            nest = AnchoredNest if op.symbol.kind is Kind.CONTRACTION else LoopNest
            home = _Group(latest, [op], fused, nest(op, roots.inlined, machine) if joinable else None)
            steps.append(home)
            last_check = latest if op.symbol is torch_calls.require else last_check
        for value in reads:
            if maker.get(value) is not home:
                home.reads[value] = None
                if fused:
                    reader[value] = home
                if value in maker:
                    maker[value].consumed = True
        maker.update(dict.fromkeys(op.outputs, home))
    return steps
