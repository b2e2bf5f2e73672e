"""The gradients of operators on tensor subclasses.

They are not those of the plain operators inside: the gradient of a sharded product may be a partial sum, and
that of a quantising one passes straight through. So we run torch's own backward nodes on wrappers around
fakes, and put each into the trace as a `custom_gradient`. Plain operators keep our own rules.

What a gradient is made of depends on all that follows, so the nodes are run last to first, once the
results are known. Carriers (see `tracer/subclasses.py`) then join each node to those before it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import ops, prims
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import SourceLine, UnsupportedContext, user_line
from tracefuse.tracer.expr import hint
from tracefuse.tracer.subclasses import (
    Structure,
    can_have_gradient,
    carriers_for,
    geometries,
    is_wrapper,
    plain_parts,
    usual_gradient,
)
from tracefuse.tracer.trace import Op, TensorType, Trace, Value, flatten, leaves
from tracefuse.tracer.traits import draws

from . import custom_functions
from .flows import Flow, total
from .function_mode import Recorder
from .inputs import Input
from .saved import Saved
from .splicing import Node, splice

_BACKWARD = "subclass_backward"  # the name of each node's trace
Edge = tuple[Any, int]  # a node of autograd's graph, and which of its gradients


@dataclass(frozen=True)
class _Exit:
    """A plain result of a node. Until that is recorded, `marker` stands where its `custom_gradient` will."""

    marker: Op
    position: int


def is_subclass_node(op: Op) -> bool:
    """Its backward cannot be differentiated again: that would give the gradients of the plain operators."""
    return op.symbol is prims.custom_gradient and op.args[3].name == _BACKWARD


def _edge(x: Tensor) -> Edge:
    """A leaf's accumulator is made anew when none is held, so the leaf itself stands for that."""
    return (id(x), 0) if x.grad_fn is None else (x.grad_fn, x.output_nr)


def _accumulates(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _next_edges(node: Any) -> list[Edge | None]:
    return [
        None if to is None else (id(to.variable), 0) if _accumulates(to) else (to, position)
        for to, position in node.next_functions
    ]


class Gradients:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.operators, self.builder = recorder, recorder.operators, recorder.builder
        self.arrived: defaultdict[int, list[Flow]] = defaultdict(list)  # at the inputs, by their ids
        self._unpacked: list[Saved] | None = None  # by the node that is running
        self._inputs: dict[Edge, Tensor] = {}
        self._entries: dict[Edge, Value] = {}  # plain arguments, from which our own rules go on
        self._exits: defaultdict[Any, list[_Exit]] = defaultdict(list)
        self._unsettled: list[tuple[Tensor, Op]] = []  # results that autograd has yet to give a node
        self._lines: dict[int, SourceLine | None] = {}  # by the numbers of autograd's nodes
        self._bypassed: set[Edge] = set()  # a gradient came here that the plain value does not get
        self._numbers = itertools.cycle(range(256))
        self._statistics: dict[int, Saved] = {}
        self._freed: set[Any] = set()
        self.has_nodes = False  # whether any has been recorded

    # During the run

    def add_input(self, fake: Tensor) -> None:
        if fake.requires_grad:
            self._inputs[_edge(fake)] = fake

    def has_own_history(self, fake: Tensor) -> bool:
        return self._inputs.get(_edge(fake)) is fake

    def note_arguments(self, arguments: Any, has_node: bool) -> bool:
        """Of a call on wrappers, for which autograd may have made a node. Returns whether it follows it."""
        if not (torch.is_grad_enabled() and self.operators.follows_autograd):
            return False
        with private.DisableTorchFunction():
            tracked = [x for x in leaves(arguments, Tensor) if x.requires_grad]
            for x in tracked:
                if not is_wrapper(x) and (value := self.operators.read(x)) in self.operators.active:
                    self._entries.setdefault(_edge(x), value)
        self._lines.setdefault(private._get_sequence_nr() - has_node, user_line())
        return bool(tracked)

    def note_results(self, results: Iterable[Tensor], arguments: Any) -> None:
        for x in results:
            if is_wrapper(x) or not can_have_gradient(x):
                continue
            if any(x is given for given in leaves(arguments, Tensor)) or id(x) in self.operators.inputs:
                raise UnsupportedContext("a tensor subclass gives a history to a tensor that had one")
            raw = self.operators.read(x, with_gradient=False)
            linked = self.builder.add(prims.stop_gradient, (raw,), {}, Value(raw.type))
            self._unsettled.append((x, self.builder.ops[-1]))
            custom_functions.rebind(self.recorder, x, linked)

    def note_statistics(self, saved: list[Saved]) -> None:
        """A batch norm saves the statistics that it updates, and its backward does not read them."""
        self._statistics.update((id(x), x) for x in saved if x.is_changed_unnoticed and not x.is_overwritten)

    def note_unpacked(self, saved: list[Saved]) -> None:
        if self._unpacked is not None:
            saved = [item for item in saved if id(item) not in self._statistics]
            if any(item.is_overwritten or item.is_changed_unnoticed for item in saved):
                raise UnsupportedContext("a tensor that backward needs has been changed in place")
            self._unpacked += saved

    def settle(self, is_final: bool = True) -> None:
        """Note the nodes of plain results, before an operator in place can give them others."""
        if not self._unsettled:
            return
        results, self._unsettled = self._unsettled, []
        with private.DisableTorchFunction():
            for x, marker in results:
                if x.grad_fn is not None:
                    self._exits[x.grad_fn].append(_Exit(marker, x.output_nr))
                    self._entries[_edge(x)] = marker.result
                elif not is_final:
                    self._unsettled.append((x, marker))

    # At the end, or when the program asks for gradients

    @property
    def has_exits(self) -> bool:
        return bool(self._exits)

    def is_spent(self, x: Tensor) -> bool:
        return is_wrapper(x) and x.requires_grad and x.grad_fn in self._freed

    def of_results(self, results: list[Tensor]) -> dict[int, Flow]:
        """The gradient that each wrapper among `results` is taken to get, by its id."""
        flows = {}
        for x in filter(is_wrapper, results):
            with self.builder.nested(), custom_functions.ahead_of_time(self.recorder, False):
                like = usual_gradient(x)
                flows[id(x)] = self._flow(like, {id(part) for part in plain_parts(x)}, expanded=True)[0]
        self.record([(x, flows.get(id(x))) for x in results], keep_graph=True)
        if not self._bypassed.isdisjoint(map(_edge, results)):  # a hook on it would miss that gradient
            raise UnsupportedContext(
                "a result's gradient is a tensor subclass, and other results depend on it"
            )
        return flows

    def of_roots(
        self, roots: Sequence[tuple[Tensor, Tensor]], create_graph: bool, keep_graph: bool
    ) -> tuple[list[Value], list[Value]]:
        """The values that stand for these outputs and for their cotangents."""
        values, cotangents, flows = [], [], []
        for y, g in roots:
            if is_wrapper(y) or is_wrapper(g):
                flow, carried = self._flow(g, self.operators.aliases.keys())
                values += flow.carriers
                cotangents += carried
            else:
                flow = None
                values.append(self.operators.read(y))
                cotangents.append(self.operators.read(g, create_graph))
            flows.append((y, flow))
        self.record(flows, keep_graph)
        if create_graph and self.has_nodes:
            raise UnsupportedContext("create_graph=True meets a tensor subclass")
        return values, cotangents

    def require_own_value(self, fake: Tensor) -> None:
        """The program asks for the gradient of `fake`."""
        if _edge(fake) not in self._inputs and (is_wrapper(fake) or _edge(fake) in self._bypassed):
            raise UnsupportedContext("the gradient of an intermediate is asked for, and is a tensor subclass")

    def record(self, roots: list[tuple[Tensor, Flow | None]], keep_graph: bool) -> None:
        """Record the nodes that lead to `roots`. A plain root with a plain gradient has no flow."""
        self.settle()
        if not self._exits and not any(flow for _, flow in roots):
            return
        pending: defaultdict[Any, list[tuple[int, Flow]]] = defaultdict(list)
        for x, flow in roots:
            if flow is not None:
                if _edge(x) in self._inputs or x.grad_fn is None:
                    raise UnsupportedContext("a tensor subclass is returned that is a leaf")
                pending[x.grad_fn].append((x.output_nr, flow))
        existing, recorded = set(self.operators.aliases), []
        line = self.builder.line
        with custom_functions.ahead_of_time(self.recorder, False):
            for node in self._reached(x.grad_fn for x, _ in roots):
                if node not in pending and node not in self._exits:
                    continue
                if node in self._freed:
                    raise UnsupportedContext("backward meets a graph that has been freed")
                recorded.append(self._node(node, pending, existing))
                self._freed.update(() if keep_graph else [node])
        self.builder.line = line
        self.has_nodes |= bool(recorded)
        splice(self.builder, recorded, self.operators.inputs.values())

    def _reached(self, starts: Iterable[Any]) -> list[Any]:
        """In the order in which torch's engine runs them."""
        own = {node for node, _ in self._inputs}
        found, todo = {}, list(starts)
        while todo:
            node = todo.pop()
            if node is not None and node not in found and node not in own and not _accumulates(node):
                found[node] = node._sequence_nr()
                todo += [to for to, _ in node.next_functions]
        return sorted(found, key=found.__getitem__, reverse=True)

    def _node(self, node: Any, pending: Any, existing: set[int]) -> Node:
        exits, order = self._exits.pop(node, []), node._sequence_nr()
        arriving = [(e.position, Flow(None, [e.marker.result])) for e in exits] + pending.pop(node, [])
        outputs = tuple(carrier for _, flow in arriving for carrier in flow.carriers)
        cotangents = tuple(Value(y.type.dense(), "cotangent") for y in outputs)
        self.builder.line = self._lines.get(order, self.builder.line)
        targets: list[Value] = []
        returned: list[Value] = []
        saved: list[Saved] = []
        self._unpacked = saved
        with self.builder.nested() as body:
            fakes = {y: self.recorder.autograd.tensor(g) for y, g in zip(outputs, cotangents)}
            for edge, gradient in zip(_next_edges(node), self._run(node, arriving, fakes)):
                if edge is not None and gradient is not None:
                    carriers, carried = self._send(gradient, edge, pending, existing)
                    targets += carriers
                    returned += carried
        self._unpacked = None
        if any(map(draws, flatten(body))):
            raise UnsupportedContext("the backward of a tensor subclass draws random numbers")
        self.recorder.autograd.note_saved(outputs, saved)
        with self.builder.nested() as made, self.builder:
            raw = (*(e.marker.args[0] for e in exits), *(self._blank(y.type) for y in outputs[len(exits) :]))
            trace = Trace(_BACKWARD, (*cotangents, *outputs), tuple(flatten(body)), tuple(returned))
            self.builder.add(prims.custom_gradient, (raw, tuple(targets), (), trace), {}, outputs)
        self.operators.active.update(outputs)
        return Node(order, made, [e.marker for e in exits])

    def _blank(self, type: TensorType) -> Value:
        """Each has a number of its own, or equal ones would be merged and then copied apart in full."""
        return ops.expand(ops.full((), next(self._numbers), type.dtype, type.device), type.shape)

    def _run(self, node: Any, arriving: list[tuple[int, Flow]], fakes: dict[Value, Tensor]) -> list[Any]:
        """What the engine does for a node."""
        given: list[Any] = [None] * len(node._input_metadata)
        for position in dict.fromkeys(position for position, _ in arriving):
            given[position] = total((flow for at, flow in arriving if at == position), fakes)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            custom_functions.require_fixed_backward(self.recorder, node)
            if any(g is None for g in given):
                raise UnsupportedContext("a result of an autograd.Function on tensor subclasses is unused")
            with self.recorder:  # only here is there Python of the program's
                found = node.apply(*given)
            found = found if isinstance(found, tuple) else (found,)
            needed = (g for g, flag in zip(found, node.needs_input_grad) if flag)
            found = [to and next(needed) for to, _ in node.next_functions]
        else:
            found = node(*given)
        found = self.recorder.swapped(list(found) if isinstance(found, tuple | list) else [found])
        for at, ((to, position), gradient) in enumerate(zip(node.next_functions, found)):
            if to is not None and gradient is not None:
                wanted = to._input_metadata[position]
                if tuple(gradient.shape) != tuple(wanted.shape):
                    gradient = gradient.sum_to_size(tuple(wanted.shape))
                found[at] = gradient if gradient.dtype == wanted.dtype else gradient.to(wanted.dtype)
        return found

    def _send(
        self, gradient: Tensor, edge: Edge, pending: Any, existing: set[int]
    ) -> tuple[list[Value], list[Value]]:
        """The values that are to get the parts of `gradient`, and those parts."""
        if edge in self._entries and not is_wrapper(gradient):
            return [self._entries[edge]], [self.operators.read(gradient)]
        if edge in self._inputs:
            flow, carried = self._flow(gradient.contiguous(), existing, expanded=True)
            self._add_carriers(self._inputs[edge], flow)
        elif type(edge[0]) is int:
            raise UnsupportedContext(
                "a gradient that is a tensor subclass reaches a leaf that the function made"
            )
        else:
            flow, carried = self._flow(gradient, existing)
            pending[edge[0]].append((edge[1], flow))
            self._bypassed.add(edge)
        return flow.carriers, carried

    def _flow(self, gradient: Tensor, existing: Any, expanded: bool = False) -> tuple[Flow, list[Value]]:
        """Carriers that enter or leave the trace are `expanded`, so that they take no memory."""
        parts: list[Value | Tensor] = []
        carried = []
        for part in plain_parts(gradient):
            is_token = part is not gradient and id(part) in existing and 0 in part.shape
            if can_have_gradient(part) and not is_token:
                carried.append(self.operators.read(part, with_gradient=False))
                type = carried[-1].type
                parts.append(Value(replace(type, strides=(0,) * part.ndim) if expanded else type.dense()))
            elif id(part) in existing:
                parts.append(part)
            else:
                raise UnsupportedContext(f"a gradient is a {gradient.__class__.__name__} with integer parts")
        return Flow(Structure.of(gradient), parts, geometries(gradient)), carried

    def _add_carriers(self, owner: Tensor, flow: Flow) -> None:
        """Make them inputs of the trace."""
        self.arrived[id(owner)].append(flow)
        inputs, own = self.recorder.inputs, self.recorder.paths[id(owner)]
        for carrier in flow.carriers:
            path, carrier.name = f"{own}.grad#{len(inputs)}", f"{own.removeprefix('self.')}.carrier"
            fake = self.recorder.autograd.tensor(carrier, requires_grad=True)
            self.operators.add_input(fake, carrier)
            inputs[path] = Input(path, fake, tuple(map(hint, carrier.shape)), False, [], is_argument=False)
            flow.paths.append(path)

    def fetchers(self, is_tracked: bool) -> list[tuple[str, list[str], Any]]:
        """For the prologue: the path of an input, those of its carriers, and what makes them from it."""
        found = []
        for owner in self._inputs.values():
            for flow in self.arrived.get(id(owner), ()):
                blanks = [(self._shape_of(x, owner), x.dtype, x.device) for x in flow.carriers]
                make = functools.partial(carriers_for, flow.form(owner), blanks, is_tracked)
                found.append((self.recorder.paths[id(owner)], flow.paths, make))
        return found

    def _shape_of(self, carrier: Value, owner: Tensor) -> Any:
        """Sizes that vary are read from a part of the input, or else fixed."""
        symbols = self.recorder.symbols
        shape = symbols.settled(carrier.shape)
        shapes = [symbols.type_of(part).shape for part in plain_parts(owner)]
        if shape in shapes and not all(type(size) is int for size in shape):
            return shapes.index(shape)
        return tuple(map(int, symbols.for_torch(shape)))
