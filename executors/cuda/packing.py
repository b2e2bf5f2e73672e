"""Fewer launches: neighbouring regions become one, and their independent kernels share a grid."""

from collections.abc import Iterator, Sequence

from tracefuse.executors.fusion.loops import Kernel
from tracefuse.executors.fusion.partition import Region
from tracefuse.executors.fusion.writer import bytes_moved
from tracefuse.tracer.analysis import Producers, producers, viewed
from tracefuse.tracer.trace import Kind, Op, Trace, Value

from .codegen.choices import Choices
from .codegen.render import Packed, fit_together, written
from .codegen.vectors import VectorWriter

_SMALL_BYTES = 2**25  # moved in about the time that a launch takes
_DELAYED_BYTES = 2**25  # of buffers that joining keeps alive for longer


def pack(steps: Sequence[Op | Region], trace: Trace, choices: Choices) -> list[Op | Region]:
    result: list[Op | Region] = []
    makers = producers(step for step in steps if isinstance(step, Op))
    for run in _runs(steps, trace):
        regions = [step for step in run if isinstance(step, Region)]
        kernels = [kernel for region in regions for kernel in region.kernels]
        launches = [launch for level in _levels(kernels, makers) for launch in _launches(level, choices)]
        if len(launches) == len(kernels):
            result += run
            continue
        ops = list(dict.fromkeys(op for region in regions for op in region.ops))
        result.append(Region(ops, launches, [value for region in regions for value in region.outputs]))
        result += [step for step in run if isinstance(step, Op)]
    return result


def _runs(steps: Sequence[Op | Region], trace: Trace) -> Iterator[list[Op | Region]]:
    """Stretches of regions that may be joined, with the views between them, which can wait until after."""
    callers = set() if trace.boxed else set(trace.inputs)
    run: list[Op | Region] = []
    views: set[Value] = set()
    made: set[Value] = set()
    delayed: set[Value] = set()
    for step in steps:
        kernels = step.kernels if isinstance(step, Region) else []
        reads = {value for kernel in kernels for value in kernel.reads}
        if not run or isinstance(run[0], Op):
            joins = False
        elif isinstance(step, Op):
            joins = step.symbol.kind is Kind.VIEW
        else:
            joins = (
                step.device == run[0].device
                and views.isdisjoint(reads)
                and made.isdisjoint(value for kernel in kernels for value in _overwritten(kernel))
                and sum(value.type.nbytes for value in delayed) <= _DELAYED_BYTES
            )
        if not joins and run:
            yield run
            run, views, made, delayed = [], set(), set(), set()
        run.append(step)
        (views if isinstance(step, Op) else made).update(step.outputs)
        delayed |= reads - callers
    if run:
        yield run


def _overwritten(kernel: Kernel) -> list[Value]:
    return [store.reuses for store in kernel.stores if store.reuses is not None]


def _levels(kernels: Sequence[Kernel], makers: Producers) -> list[list[Kernel]]:
    """Groups of kernels that need only what earlier groups wrote, and overwrite only what those have read."""
    levels: list[list[Kernel]] = []
    ready: dict[Value, int] = {}
    unread: dict[Value, int] = {}
    safe = 0  # from this level on no index check is left to fail
    for kernel in kernels:
        waits = [ready.get(buffer, 0) for buffer in (*kernel.reads, *kernel.writes)]
        level = max(waits + [max(safe, unread.get(buffer, 0)) for buffer in _overwritten(kernel)])
        ready.update(dict.fromkeys(kernel.writes, level + 1))
        for base in (viewed(buffer, makers) for buffer in kernel.reads):
            unread[base] = max(unread.get(base, 0), level + 1)
        if any(node.op == "check" for node in kernel.nodes):
            safe = max(safe, level + 1)
        if level == len(levels):
            levels.append([])
        levels[level].append(kernel)
    return levels


def _launches(kernels: Sequence[Kernel], choices: Choices) -> list[Kernel]:
    if len(kernels) == 1:
        return list(kernels)
    alone: list[Kernel] = []
    packs: list[dict[Kernel, VectorWriter]] = []
    for kernel in kernels:
        # Parts share the largest register count among them, which could slow a large reduction.
        if kernel.is_scatter or (kernel.family != "pointwise" and bytes_moved(kernel) > _SMALL_BYTES):
            alone.append(kernel)
            continue
        part, *others = written(kernel, choices)
        if others:
            alone.append(kernel)
            continue
        home = next((parts for parts in packs if fit_together([*parts.values(), part])), None)
        if home is None:
            packs.append(home := {})
        home[kernel] = part
    return alone + [Packed.of(list(p.values())) if len(p) > 1 else next(iter(p)) for p in packs]
