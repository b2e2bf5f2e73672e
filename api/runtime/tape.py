"""Decides, once for a program, which tensors each of its nodes keeps and checks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from tracefuse.executors.base import kept_by_custom_ops
from tracefuse.tracer.analysis import producers, selected, viewed
from tracefuse.tracer.trace import Trace, Value, flatten
from tracefuse.transforms.autodiff.eager_layouts import after_attention, maybe_attended
from tracefuse.transforms.autodiff.min_cut import Signature
from tracefuse.transforms.autodiff.segments import Segment, backwards_of

from .keeping import detached_snapshot, snapshot
from .program import Node, Tape


def gradient_owners(trace: Trace, joint: Trace) -> list[int | None]:
    """A gradient may share memory with a cotangent, or with another, only where it does in eager."""
    cotangents, producer = set(joint.inputs[len(trace.inputs) :]), producers(flatten(joint.ops))
    gradients = joint.outputs[len(trace.outputs) :]
    return [None if g is None or viewed(g, producer) in cotangents else id(g) for g in gradients]


class _Slots:
    """Hands out the slots in which backward finds a call's inputs and outputs."""

    def __init__(self, forward: Trace, outputs: int) -> None:
        self.inputs = len(forward.inputs)
        producer = producers(forward.ops)
        ends = (*forward.inputs, *(viewed(y, producer) for y in forward.outputs[:outputs]))
        shown = {value: slot for slot, value in reversed(list(enumerate(ends)))}
        self.origins = [*range(len(ends)), *(shown.get(y, -1) for y in forward.outputs[outputs:])]
        self.copies: dict[tuple[Callable[[Tensor], Tensor], int], int] = {}

    def kept(self, slot: int, as_in_eager: bool) -> int:
        """Eager refuses a write to what it saves. Of anything else, backward gets a snapshot."""
        origin = self.origins[slot]
        if origin < self.inputs and as_in_eager:
            return origin
        # An output is detached, or it would keep its own graph alive.
        detach: Callable[[Tensor], Tensor] = Tensor.detach if as_in_eager else detached_snapshot
        key = (snapshot, origin) if origin < self.inputs else (detach, slot)
        if key not in self.copies:
            self.copies[key] = len(self.origins)
            self.origins.append(origin)
        return self.copies[key]


def lay_out(
    trace: Trace,
    signature: Signature,
    segments: Sequence[Segment],
    forward: Trace,
    backward: Trace,
    shareable: Mapping[Value, bool],
    owners: Sequence[int | None],
    held: Sequence[int],
    draws: tuple[Value, ...],
) -> Tape:
    """`forward` returns the outputs, `draws` and the saved values. The `shareable` ones are not copies."""
    slots, remaining = _Slots(forward, len(trace.outputs)), iter(owners)
    first_draw = slots.inputs + len(trace.outputs)
    first_saved = first_draw + len(draws)
    returned = forward.outputs[first_saved - slots.inputs :]
    results = {x: slot for slot, x in enumerate(backward.inputs[: len(returned)], first_saved)}
    shared = {x for x, y in zip(results, returned) if shareable.get(y)}
    # The call's own writes reach the caller's tensors later, and would look like the caller's.
    written = {*signature.mutated, *range(slots.inputs, slots.inputs + len(signature.mutated))}
    by_eager = {p for p, flag in enumerate(signature.saved_by_eager) if flag} - written
    second_order = [*(slots.kept(p, p in by_eager) for p in held), *range(first_draw, first_saved)]

    backwards = backwards_of(backward, segments)
    readers = Counter(x for part in backwards for x in part.inputs)
    kept_elsewhere = {*shared, *draws, *kept_by_custom_ops(forward.ops)}
    has_history = [flag and p not in signature.leaves for p, flag in enumerate(signature.requires_grad)]
    nodes, followed = [], after_attention(trace).union(maybe_attended(selected(trace.inputs, has_history)))
    for segment, part in zip(segments, backwards):
        savers = [saver for saver in signature.savers if saver.outputs == segment.reach]
        checked = {p for saver in savers for p in saver.tensors} - written
        values = part.inputs[: -len(segment.outputs)]
        saved = [
            slots.kept(results[x], slots.origins[results[x]] in checked) if x in shared else results[x]
            for x in values
        ]
        watched = {slots.origins[slot]: slot for x, slot in zip(values, saved) if x in shared}
        watched |= {p: slots.kept(p, True) for p in sorted(checked.difference(watched))}
        node = Node(
            segment=segment,
            backward=part,
            cotangents=[x.type for x in part.inputs[len(values) :]],
            gradient_owners=[next(remaining) for _ in segment.inputs],
            private=[x for x in values if x not in kept_elsewhere and readers[x] == 1],
            inputs=[],
            outputs=[],
            hidden=[],
            saved=saved,
            exposed=[p for p, x in enumerate(values) if x in shared or not x.type.is_dense],
            watched=[*watched.values()],
            savers=savers,
            is_overwritten=any(saver.is_overwritten for saver in savers),
            attended={position: x for position, x in enumerate(segment.inputs) if x in followed},
            layouts_matter=not followed.isdisjoint((*segment.inputs, *segment.outputs)),
        )
        nodes.append(node)
    _connect(nodes, trace, signature, len(slots.origins))
    return Tape(nodes, [*slots.copies], slots.origins, held, draws, second_order)


def _connect(nodes: Sequence[Node], trace: Trace, signature: Signature, free: int) -> None:
    """Fill in the nodes' inputs and outputs. Hidden outputs take the slots from `free` on."""
    slot_of = {x: slot for slot, x in enumerate(trace.inputs)}
    outputs = enumerate(zip(trace.outputs, signature.differentiable), len(trace.inputs))
    slot_of |= {y: slot for slot, (y, flag) in outputs if flag}
    for node in nodes:
        node.inputs += [slot_of[x] for x in node.segment.inputs]
        for y in node.segment.outputs:
            if y not in slot_of:
                slot_of[y], free = free, free + 1
                node.hidden.append(y.type)
            node.outputs.append(slot_of[y])
