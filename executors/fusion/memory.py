"""Saves memory: buffers die as early as they can, and kernels store their results over dead ones."""

import math
from dataclasses import replace

from tracefuse.executors.base import Options, kept_by_custom_ops
from tracefuse.tracer.analysis import Producers, producers, viewed
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Kind, Op, Trace, Value, leaves
from tracefuse.tracer.traits import has_effect, is_library_call

from .in_place import (
    IN_PLACE,
    assigned_by,
    fails_before_writing,
    into_inputs,
    saving,
    take_over,
    written_by,
)
from .loops import Kernel, Store, axes_of, ordered
from .partition import Region


def order_library_calls(steps: list[Op | Region], trace: Trace, options: Options) -> None:
    """Swap two neighbours where that lowers the peak: a weight's gradient frees room for the input's."""
    views = producers(step for step in steps if isinstance(step, Op))
    last_use = _last_uses(steps, trace, views)
    last_use.update((value, math.inf) for value in trace.inputs if value not in options.spent)

    def peak(first: Op | Region, second: Op | Region, end: int) -> int:
        only_first = {viewed(x, views) for x in _reads(first)} - {viewed(x, views) for x in _reads(second)}
        freed = sum(x.type.nbytes for x in only_first if last_use[x] <= end)
        early, late = (sum(x.type.nbytes for x in step.outputs) for step in (first, second))
        return early + max(0, late - freed)

    waiting: tuple[int, Op | Region] | None = None  # the last call, if only views of other values came since
    for position, step in enumerate(list(steps)):
        if waiting and not set(waiting[1].outputs).isdisjoint(_reads(step)):
            waiting = None
        if isinstance(step, Op) and step.symbol.kind is Kind.VIEW:
            continue
        if not _is_contraction(step):
            waiting = None
        elif waiting and peak(step, waiting[1], position) < peak(waiting[1], step, position):
            steps.insert(position, steps.pop(waiting[0]))
            waiting = position, waiting[1]
        else:
            waiting = position, step


def _is_contraction(step: Op | Region) -> bool:
    if isinstance(step, Op):
        return is_library_call(step) and not has_effect(step)
    return any(op.symbol.kind is Kind.CONTRACTION for op in step.ops) and not _may_fail(step)


def reuse_buffers(steps: list[Op | Region], trace: Trace, options: Options) -> None:
    """Set `Store.reuses` in the regions' kernels, and let `addmm` accumulate in place."""
    views = producers(step for step in steps if isinstance(step, Op))
    last_use = _last_uses(steps, trace, views)
    # An input changes only when nothing can fail any more, so that a failed call has changed nothing.
    last_risk = max((position for position, step in enumerate(steps) if _may_fail(step)), default=-1)
    last_use.update(dict.fromkeys(kept_by_custom_ops(trace.ops), math.inf))
    owned = set(options.spent)
    kept = {value for value, position in last_use.items() if position == math.inf}
    callers, saves = into_inputs(steps, options.written, views, kept), {}

    for position, step in enumerate(steps):
        reads = _reads(step)
        bases = [viewed(value, views) for value in reads]
        alone = [value for value in reads if bases.count(value) == 1]  # neither a view nor read through one
        dying = [value for value in alone if value in owned and last_use[value] == position]
        if isinstance(step, Op):
            is_addmm = step.symbol.run is aten.addmm.default
            if is_addmm and step.args[0] in dying and step.args[0].type == step.result.type:
                steps[position] = replace(step, symbol=operator(aten.addmm_.default))
            if (base := assigned_by(step)) in alone and last_use[base] == position:
                is_final = options.targets.get(step.result) is base and position >= last_risk
                if base in owned or (is_final and fails_before_writing(step)):
                    steps[position] = replace(step, symbol=IN_PLACE[step.symbol], children=())
                    owned.update(step.outputs if base in owned else ())
            if step.symbol.kind is not Kind.VIEW and step.symbol.name.startswith(("aten.", "prims.")):
                owned.update(step.outputs)
            continue
        if (base := written_by(step)) in alone and last_use[base] == position:
            is_safe = base in owned or (base in callers and (options.has_journal or position > last_risk))
            if is_safe and take_over(step, base):
                if base in owned:
                    owned.update(step.outputs)
                elif position <= last_risk:
                    saves[position] = saving(step, base)
                continue
        free_targets = {
            output: target
            for output in (step.outputs if position > last_risk else ())
            if (target := options.targets.get(output)) is not None
            if last_use.get(target, -1) <= position and (target in alone or target not in bases)
        }
        for number, kernel in enumerate(step.kernels):
            later = {value for other in step.kernels[number + 1 :] for value in other.reads}
            begun = {value for other in step.kernels[:number] for value in other.writes}
            stores = [store for store in kernel.stores if store.buffer in begun]
            for store in () if stores else kernel.stores:
                target = free_targets.get(store.buffer)
                choices = [target] if target is not None and target.type == store.buffer.type else dying
                donor = next(
                    (x for x in choices if x not in later and _can_overwrite(kernel, store, x)), None
                )
                dying = [value for value in dying if value is not donor]
                stores.append(replace(store, reuses=donor))
            step.kernels[number] = replace(kernel, stores=tuple(stores))
        owned.update(step.outputs)
    for position in reversed(saves):
        steps[position:position] = saves[position]


def _last_uses(steps: list[Op | Region], trace: Trace, views: Producers) -> dict[Value, float]:
    """For each value that owns memory, the position of the last step to read it."""
    last_use: dict[Value, float] = {}
    for position, step in enumerate(steps):
        last_use.update((viewed(value, views), position) for value in _reads(step))
    return last_use | {viewed(value, views): math.inf for value in leaves(trace.outputs, Value)}


def _reads(step: Op | Region) -> list[Value]:
    if isinstance(step, Op):
        return list(step.inputs)
    return list(dict.fromkeys(value for kernel in step.kernels for value in kernel.reads))


def _may_fail(step: Op | Region) -> bool:
    if isinstance(step, Op):
        return step.symbol.kind is not Kind.VIEW and not is_library_call(step)
    return any(node.op == "check" for kernel in step.kernels for node in kernel.nodes)


def _can_overwrite(kernel: Kernel, store: Store, donor: Value) -> bool:
    """Whether each element of `donor` is last read at the very point that stores over it."""
    buffer = store.buffer
    is_as_large = (donor.dtype, donor.device, donor.numel) == (buffer.dtype, buffer.device, buffer.numel)
    alike = donor.type == buffer.type or (is_as_large and donor.type.is_dense and buffer.type.is_dense)
    loads = [node for node in kernel.nodes if node.op == "load" and node.attr is donor]
    if store.combine or not alike or not loads:
        return alike and not store.combine
    if store in kernel.reduction_epilogue:  # all tasks have ended by then
        values = (last.value for last in kernel.reduction_epilogue)
        return set(loads).isdisjoint(ordered(values, kernel.spanning))
    if len(loads) > 1 or loads[0].index != store.offset or axes_of(store.offset) != set(kernel.axes):
        return False
    # A thread then loads the element before it stores, in its last pass over the row.
    in_last_pass = not kernel.rows or store in kernel.passes()[-1][1]
    return in_last_pass and loads[0] in ordered([store.value], [*kernel.rows, *kernel.columns])
