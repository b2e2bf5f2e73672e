"""Executors, and how they share out a trace: each op goes to the first that claims it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import SupportsIndex

import torch

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import descendants, producers, selected, viewed
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, flatten
from tracefuse.tracer.traits import is_custom, is_fft, is_library_call, is_torch_call
from tracefuse.transforms.passes.overlap import overlapped


@dataclass(frozen=True)
class Options:
    """`failed(error, trace)` hears of a part that did not compile. If it returns, torch runs that part."""

    failed: Callable[[Exception, Trace], None]
    load: bool = True  # False to generate code without compiling it
    spent: Collection[Value] = ()  # inputs whose memory the trace may reuse for anything
    targets: Mapping[Value, Value] = field(default_factory=dict)  # outputs that belong in these inputs
    written: Mapping[Value, Value] = field(default_factory=dict)  # the same, but only for `prims.write`
    joins_launches: bool = True  # False if something is to come between the kernels
    has_journal: bool = False  # the caller undoes those writes if the trace fails


class Executor:
    name: str
    prelude = ""  # the text that comes before the body of each of its kernels

    def missing(self) -> str | None:
        """What must be installed before this executor can run anything; None if nothing."""
        return None

    def runs_on(self, device: torch.device) -> bool:
        return True

    def testing_device(self) -> str:
        """Where to put the tensors of a test of this executor."""
        return "cpu" if self.runs_on(torch.device("cpu")) else "cuda"

    def unavailable(self) -> str | None:
        """Why this executor cannot run on this machine; None if it can."""
        no_gpu = self.testing_device() == "cuda" and not torch.cuda.is_available()
        return "no GPU is present" if no_gpu else self.missing()

    def head_start(self, trace: Trace) -> AbstractContextManager[object]:
        """Around the passes that `trace` has yet to go through: start to build what it will need."""
        return nullcontext()

    def adopt(self, trace: Trace, claimed: set[Op], active: set[Value], options: Options) -> Trace:
        """Replace `claimed` ops before the trace is differentiated. Gradients flow through `active`."""
        return trace

    def redraw(self, trace: Trace, masks: set[Value]) -> Trace:
        """Replace the draws of dropout `masks` that its kernels will read, before differentiation."""
        return trace

    def optimize(self, trace: Trace, claimed: set[Op]) -> Trace:
        """Rewrite `claimed` ops of the simplified program, before it is split into forward and backward."""
        return trace

    def prepare(self, trace: Trace) -> Trace:
        """Rewrite a forward or backward trace to suit this executor, before its ops are shared out."""
        return trace

    def claims(self, op: Op) -> bool:
        """Whether this executor will run `op` whole. If not, it is asked about the op's children."""
        raise NotImplementedError

    def declines(self, op: Op) -> bool:
        """Whether to leave `op` whole to later executors, although this one could run its parts."""
        return False

    def declines_alone(self, op: Op) -> bool:
        """The same, for an `op` that has nothing to be fused with."""
        return False

    def fuses(self, op: Op) -> bool:
        """Whether a claimed op costs no pass over memory of its own."""
        return False

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        """Replace the `claimed` ops by calls that run them."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if BUILT_IN.get(self.name) is self:
            return _built_in, (self.name,)
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<executor {self.name}>"


BUILT_IN: dict[str, Executor] = {}  # filled by `registry`, which the package imports


def _built_in(name: str) -> Executor:
    """What a pickle calls to get a built-in executor back."""

    return BUILT_IN[name]


def kept_by_custom_ops(ops: Sequence[Op]) -> set[Value]:
    """The memory that a user's operator has seen. It may hold on to it, so nothing may write over it."""
    producer = producers(ops)
    return {viewed(value, producer) for op in filter(is_custom, ops) for value in (*op.inputs, *op.outputs)}


def claimant(op: Op, executors: Sequence[Executor], is_alone: bool = False) -> Executor | None:
    """The first executor to claim `op`; None if an earlier one wants some of its parts instead."""
    for executor in executors:
        if executor.claims(op):
            return executor
        declines = executor.declines(op) or (is_alone and executor.declines_alone(op))
        if not declines and any(map(executor.claims, flatten(op.children, executor.claims))):
            return None
    return None


def claim(trace: Trace, executors: Sequence[Executor], alone: Collection[Op] = ()) -> Trace:
    """Take each op apart until an executor claims the pieces."""
    ops = flatten(trace.ops, keep=lambda op: claimant(op, executors, op in alone) is not None)
    return trace.after("claim", ops)


def lone_operators(trace: Trace) -> set[Op]:
    """Those that read only inputs of the trace, and share no tensor with another operator.

    No kernel takes in an FFT, so it counts as outside the trace.
    """
    found = list(flatten(trace.ops, keep=lambda op: not is_torch_call(op)))
    operators = [op for op in found if not is_fft(op)]
    readers = Counter(x for op in operators for x in set(op.inputs))
    given = (*trace.inputs, *(y for op in filter(is_fft, found) for y in op.outputs))
    own = {x for x in given if readers[x] == 1}
    return {op for op in operators if own.issuperset(op.inputs) and not any(readers[y] for y in op.outputs)}


def adopts(executor: Executor) -> bool:
    return type(getattr(executor, "supervised", executor)).adopt is not Executor.adopt


def adopt(
    trace: Trace, requires_grad: Sequence[bool], executors: Sequence[Executor], options: Options
) -> Trace:
    """Let executors take calls as they were written, before any pass has taken them apart."""
    for executor in filter(adopts, executors):
        claimed = {op for op in claim(trace, executors).ops if claimant(op, executors) is executor}
        watched = [op.result for op in flatten(trace.ops) if op.symbol is prims.watch]
        active = descendants(trace.ops, [*selected(trace.inputs, requires_grad), *watched])
        trace = executor.adopt(trace, claimed, active, options) if claimed else trace
    return trace


def redraw_masks(trace: Trace, executors: Sequence[Executor]) -> Trace:
    """Offer each dropout mask to the first executor that makes kernels for its device."""
    masks = {op.result: op for op in flatten(trace.ops) if op.symbol is prims.dropout_mask}
    for executor in executors:
        if own := {
            mask for mask, op in masks.items() if executor.runs_on(mask.device) and executor.fuses(op)
        }:
            trace = executor.redraw(trace, own)
            masks = {mask: op for mask, op in masks.items() if mask not in own}
    return trace


def optimize_claimed(trace: Trace, executors: Sequence[Executor]) -> Trace:
    for executor in executors:
        if type(getattr(executor, "supervised", executor)).optimize is not Executor.optimize:
            claimed = {op for op in trace.ops if claimant(op, executors) is executor}
            trace = executor.optimize(trace, claimed) if claimed else trace
    return trace


def _prepared(trace: Trace, executor: Executor, earlier: Sequence[Executor]) -> Trace:
    """`executor.prepare`, from which the library calls that an `earlier` executor claims are hidden."""
    taken = {op for op in trace.ops if is_library_call(op) and any(other.claims(op) for other in earlier)}
    if not taken:
        return executor.prepare(trace)
    masks = {op.symbol: Symbol("claimed", Kind.OPAQUE, lambda *_: None) for op in taken}
    masked = replace(
        trace, ops=tuple(replace(op, symbol=masks[op.symbol]) if op in taken else op for op in trace.ops)
    )
    if (prepared := executor.prepare(masked)) is masked:
        return trace
    symbols = {mask: symbol for symbol, mask in masks.items()}
    ops = (replace(op, symbol=symbols[op.symbol]) if op.symbol in symbols else op for op in prepared.ops)
    return replace(prepared, ops=tuple(ops))


@contextmanager
def head_start(trace: Trace, executors: Sequence[Executor], options: Options) -> Iterator[None]:
    with ExitStack() as stack:
        for executor in executors if options.load else ():
            stack.enter_context(executor.head_start(trace))
        yield


def execute(trace: Trace, executors: Sequence[Executor], options: Options) -> list[Trace]:
    """The trace after each executor that claimed some of it. The last one is what runs."""
    stages = [trace]
    for position, executor in enumerate(executors):
        if (prepared := _prepared(stages[-1], executor, executors[:position])) is not stages[-1]:
            stages.append(prepared)
    renamed = dict(zip(trace.outputs, stages[-1].outputs))
    targets, written = (
        {renamed[y]: x for y, x in pairs.items()} for pairs in (options.targets, options.written)
    )
    options = replace(options, targets=targets, written=written)
    owners = {op: claimant(op, executors) for op in stages[-1].ops}
    with head_start(stages[-1], executors, options):
        for executor in executors:
            claimed = {op for op, owner in owners.items() if owner is executor}
            if executor is executors[-1]:
                stages.append(executor.compile(overlapped(stages[-1]), claimed, options))
            elif claimed:
                stages.append(executor.compile(stages[-1], claimed, options))
    return stages[1:]
