"""A recording, or a part of one, as a plain PyTorch function with inputs of its own."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors import resolve
from tracefuse.executors.build.samples import example
from tracefuse.function import JitFunction
from tracefuse.settings import Settings
from tracefuse.tracer import control_flow, expr, prims
from tracefuse.tracer.decompositions import decompose
from tracefuse.tracer.errors import CompileError, Unsupported
from tracefuse.tracer.expr import Expr, Variable, hint
from tracefuse.tracer.printing import define
from tracefuse.tracer.record.capture import Capture
from tracefuse.tracer.record.numbers import Number
from tracefuse.tracer.reference import memory_of
from tracefuse.tracer.torch_private import _DisableAutocast, pytree
from tracefuse.tracer.trace import (
    Body,
    Float,
    Kind,
    Op,
    Symbol,
    Trace,
    Value,
    flatten,
    leaves,
    map_leaves,
    with_inner,
)
from tracefuse.transforms.autodiff.expand import expand_markers, has_markers, with_watched_sources

from .bundle import Bundle, BundledPrinter
from .made_up import Fill, default_fill, fills
from .trial import Trial, with_history

# What a printed program may call by a dotted name.
MODULES = ("composites", "indexing", "prims", "torch_calls")


def _keep_gradient(new: Tensor, old: Tensor) -> Tensor:
    """`new`, whose gradient goes to `old`: a write that autograd did not see."""
    result = old.clone()
    with torch.no_grad():
        return result.copy_(new)


def _custom_gradient(outputs: Any, inputs: Any, residuals: Any, backward: Any) -> Any:
    """`outputs`, where `backward(*cotangents, *outputs, *residuals)` gives the gradients of `inputs`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *_: Tensor) -> Any:
            return tuple(x.clone() for x in outputs)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> Any:
            return gradients(*cotangents, *outputs, *residuals)

    gradients = backward
    return Custom.apply(*inputs)


def _write_untracked(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)


def _cond(pred: Tensor, true: Any, false: Any, captured: Any) -> Any:
    return torch.ops.higher_order.cond(pred, true, false, captured)


def _while_loop(test: Any, body: Any, carries: Any, captured: Any) -> Any:
    """Torch's operator does not count the iterations, which only our own backward asks for."""
    return *torch.ops.higher_order.while_loop(lambda *args: test(*args)[0], body, carries, captured), None


def _scan(body: Any, carries: Any, xs: Any, captured: Any, reverse: bool) -> Any:
    assert not reverse, "torch flips the sequences itself"
    if not carries:
        return torch.ops.higher_order.map_impl(body, list(xs), list(captured))
    return torch.ops.higher_order.scan(body, list(carries), list(xs), captured)


def _torch_method(name: str) -> Symbol:
    return Symbol(f"torch.Tensor.{name}", Kind.OPAQUE, getattr(Tensor, name))


_clone, _write = _torch_method("clone"), _torch_method("copy_")
_WRITES = {True: _write, False: Symbol("write_untracked", Kind.OPAQUE, _write_untracked)}
# In a trace the markers change nothing. Under torch's own autograd they have work to do.
_UNDER_AUTOGRAD = {
    prims.watch: _clone,
    prims.stop_tangent: _clone,
    prims.stop_gradient: _torch_method("detach"),
    prims.keep_gradient: Symbol("keep_gradient", Kind.OPAQUE, _keep_gradient),
    prims.custom_gradient: Symbol("custom_gradient", Kind.OPAQUE, _custom_gradient),
}
# Branches and loops as the user wrote them, so that they are recorded again.
_HIGHER_ORDER = {
    control_flow.cond: Symbol("cond", Kind.OPAQUE, _cond),
    control_flow.while_loop: Symbol("while_loop", Kind.OPAQUE, _while_loop),
    control_flow.scan: Symbol("scan", Kind.OPAQUE, _scan),
}


@dataclass(frozen=True)
class Case:
    """`ops` end with the writes to inputs. `data` has real tensors, `chosen` fills to make up others with."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    grads: Collection[Value]  # what requires a gradient
    data: dict[Value, Tensor] = field(default_factory=dict)
    chosen: dict[Value, Fill] = field(default_factory=dict)

    @staticmethod
    def of(capture: Capture, tensors: Sequence[Tensor] = ()) -> "Case":
        trace, trains = capture.trace, any(capture.differentiable)
        if has_markers(trace):
            try:
                with capture.symbols.active():
                    trace = expand_markers(decompose(with_watched_sources(trace)))
            except (Exception, Unsupported):  # this is the fault to reproduce
                return Case.before_derivatives(capture, tensors)
        inputs, before, after = list(trace.inputs), [], []
        for position, new, tracked in zip(capture.mutated, trace.outputs, capture.differentiable):
            if trains:  # autograd may save the old value
                old, inputs[position] = inputs[position], Value(inputs[position].type, inputs[position].name)
                before.append(Op(_clone, (inputs[position],), {}, old))
            after.append(Op(_WRITES[tracked], (inputs[position], new), {}, None))
        grads = {value for value, flag in zip(inputs, capture.requires_grad) if flag and trains}
        data = {value: copied(tensor) for value, tensor in zip(inputs, tensors)}
        return Case(
            tuple(inputs), (*before, *_opened(trace.ops), *after), trace.outputs[len(after) :], grads, data
        )

    @staticmethod
    def before_derivatives(capture: Capture, tensors: Sequence[Tensor]) -> "Case":
        """What a program computes before it first asks for a derivative itself, left to torch's autograd.

        In `Case.of` that derivative is already ours, so eager could not contradict it.
        """
        asking = (prims.pull_back, prims.push_forward, prims.example)
        everything = tuple(_opened(capture.trace.ops))
        ops = list(takewhile(lambda op: op.symbol not in asking, everything))
        whole = Case(capture.trace.inputs, everything, (), ()).part(ops)
        data = {x: copied(tensor) for x, tensor in zip(capture.trace.inputs, tensors)}
        watched = {op.args[0] for op in ops if op.symbol is prims.watch}
        grads = {x for x, flag in zip(capture.trace.inputs, capture.requires_grad) if flag or x in watched}
        return replace(whole, grads=grads, data=data)

    @property
    def is_generic(self) -> bool:
        return any(isinstance(size, Expr) for value in self.inputs for size in value.shape)

    @property
    def may_not_end(self) -> bool:
        """Whether it might run for ever on other numbers than its own."""
        return any(op.symbol is control_flow.while_loop for op in with_inner(self.ops))

    def part(self, ops: Sequence[Op]) -> "Case":
        """These ops alone. What they read from the others is an input, what they give them an output."""
        chosen = set(ops)
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        read = dict.fromkeys(value for op in ops for value in op.inputs)
        wanted = {*self.outputs, *(value for op in self.ops if op not in chosen for value in op.inputs)}
        inputs = tuple(value for value in read if value not in made)
        outputs = tuple(value for value in made if value in wanted or value not in read)
        return replace(self, inputs=inputs, ops=tuple(ops), outputs=outputs)

    def resized(self, old: int, new: int, settings: Settings) -> "Case | None":
        """This case recorded again, with `new` wherever the size `old` stands. None if its ops change."""

        def cut(x: Tensor) -> Tensor:
            x = x[tuple(slice(new if size == old else None) for size in x.shape)]
            are_indices = x.dtype in (torch.int32, torch.int64) and bool(((x >= 0) & (x < old)).all())
            return x % new if are_indices else x.clone()

        def resized(arguments: Any) -> Any:
            return pytree.tree_map(lambda x: new if type(x) is int and x == old else x, arguments)

        ops = tuple(replace(op, args=resized(op.args), kwargs=resized(op.kwargs)) for op in self.ops)
        data = {x: cut(self.data[x]) if old in self.data[x].shape else self.data[x] for x in self.inputs}
        draft = replace(self, ops=ops, data=data)
        with torch.enable_grad(), _DisableAutocast():
            cases = recorded_cases(Trial(draft.function(), draft.arguments(), {}), settings)
        if [[op.symbol.name for op in case.ops] for case in cases] != [[op.symbol.name for op in ops]]:
            return None
        ops = tuple(replace(op, line=own.line) for op, own in zip(cases[0].ops, ops))
        chosen = {x: self.chosen[own] for x, own in zip(cases[0].inputs, self.inputs) if own in self.chosen}
        return replace(cases[0], ops=ops, chosen=chosen)

    def with_all_values(self) -> "Case":
        """This case, with every value of a run in eager, and which of them require a gradient."""
        ops = tuple(op for op in self.ops if op.symbol not in _WRITES.values())
        made = tuple(value for op in ops for value in op.outputs)
        with torch.enable_grad():
            results = replace(self, ops=ops, outputs=made).function()(*self.arguments())
        grads = {*self.grads, *(value for value, x in zip(made, results) if x.requires_grad)}
        data = self.data | {value: x.detach() for value, x in zip(made, results)}
        return replace(self, grads=grads, data=data)

    def _specs(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """For each input, the arguments of `example`."""
        wanted = fills(self.ops)
        for value in self.inputs:
            real = self.data.get(value)
            keywords: Fill = {"grad": True} if value in self.grads else {}
            shape, strides = (tuple(map(hint, sizes)) for sizes in (value.shape, value.type.strides))
            if real is not None:
                strides = real.stride()
                keywords |= {"offset": offset} if (offset := _misalignment(real)) else {}
            keywords |= self.chosen.get(value) or default_fill(value, wanted)
            yield (shape, strides, value.dtype, str(value.device)), keywords

    def example_arguments(self, bundle: Bundle) -> list[str]:
        return [bundle.arguments(*spec) for spec in self._specs()]

    def arguments(self, made_up: bool = False) -> list[Tensor]:
        if made_up:
            torch.manual_seed(0)
            return self.writable([example(*args, **keywords) for args, keywords in self._specs()])
        return self.writable([copied(self.data[x]).requires_grad_(x in self.grads) for x in self.inputs])

    @property
    def tracked(self) -> list[int]:
        """The positions of the inputs that autograd sees written. They cannot be leaves."""
        targets = {op.args[0] for op in self.ops if op.symbol is _write}
        return [position for position, x in enumerate(self.inputs) if x in targets and x in self.grads]

    def writable(self, tensors: list[Tensor]) -> list[Tensor]:
        tracked = self.tracked
        return [with_history(x) if position in tracked else x for position, x in enumerate(tensors)]

    def definitions(self, name: str, bundle: Bundle) -> list[str]:
        """The text of the function, after that of each custom backward."""
        texts: list[str] = []

        def backward(trace: Trace) -> Trace:
            trace = replace(trace, name=bundle.name("backward"))
            texts.append(_printed(trace, bundle, backward))
            return trace

        main = _printed(Trace(name, self.inputs, self.ops, self.outputs), bundle, backward)
        return [*texts, main]

    def function(self) -> Callable[..., Any]:
        """The case as a function, made from the text that a script would hold."""
        bundle = Bundle("program", *MODULES)
        definitions = self.definitions("program", bundle)
        header = [
            *bundle.import_lines(),
            f"from tracefuse.tracer import {', '.join(MODULES)}",
            "aten = torch.ops.aten",
        ]
        return define("\n".join([*header, *bundle.definitions, *definitions, ""]), "program", {})


def recorded_cases(trial: Trial, settings: Settings, with_forwards: bool = False) -> list[Case]:
    """The graphs of a call in the order in which they run, each with its real inputs."""
    cases = []

    def note(capture: Capture, args: Any, kwargs: Any) -> None:
        found = capture.prologue.check(args, kwargs) if capture.trace.ops else None
        if found is not None:
            if with_forwards and has_markers(capture.trace):
                cases.append(Case.before_derivatives(capture, found[0]))
            cases.append(Case.of(capture, found[0]))

    plain = replace(settings, executors=resolve(["torch"]), on_error="raise", fullgraph=False, on_record=note)
    with suppress(CompileError):
        trial.call(JitFunction(trial.fn, plain))
    return cases


def _opened(ops: Sequence[Op]) -> Iterator[Op]:
    """Take apart fused attention, and each call that has an autograd marker among its children."""

    def is_kept(op: Op) -> bool:
        is_marked = any(x.symbol in _UNDER_AUTOGRAD for x in flatten(op.children))
        return not is_marked and op.symbol.kind is not Kind.CONTRACTION

    return flatten(ops, keep=is_kept)


def _is_as_written(trace: Trace) -> bool:
    """Whether its loops are the user's. Those that a derivative has been taken of are beyond torch's."""
    bodies = (body for op in with_inner(trace.ops) for body in op.bodies)
    return all(body.stage == "record" for body in bodies)


def _printed(trace: Trace, bundle: Bundle, backward: Callable[[Trace], Trace]) -> str:
    """A size that varies is read from an input that has it. Other numbers are fixed as they were recorded."""
    places = {
        size: (x, dim) for x in trace.inputs for dim, size in enumerate(x.shape) if isinstance(size, Expr)
    }

    def settled(item: Expr | Float | Trace | torch.Generator) -> Any:
        if isinstance(item, Expr):
            return expr.evaluate(item, lambda v: v.expr if v.expr in places else v.hint)
        if isinstance(item, Float):
            return number_of(item.symfloat)
        if isinstance(item, Body):
            return replace(item, ops=tuple(map(plain, _opened(item.ops))))
        return backward(item) if isinstance(item, Trace) else None  # torch's generator takes the user's place

    def plain(op: Op) -> Op:
        args, kwargs = map_leaves((op.args, op.kwargs), Expr | Float | Trace | torch.Generator, settled)
        return Op(symbols.get(op.symbol, op.symbol), args, kwargs, op.result, op.line)

    symbols = _UNDER_AUTOGRAD | (_HIGHER_ORDER if _is_as_written(trace) else {})
    ops = list(map(plain, trace.ops))
    sizes = leaves([(op.args, op.kwargs) for op in with_inner(ops)], Expr)
    used: list[Variable] = list(dict.fromkeys(v for size in sizes for v in expr.variables(size)))
    bundle.taken |= {variable.name for variable in used}
    printer = BundledPrinter(replace(trace, ops=tuple(ops), scalars=()), bundle, ("torch", "aten", *MODULES))
    head, _, body = "\n".join(printer.definition()).partition("):\n")
    reads = [f"    {v.name} = {printer.text(places[v.expr][0])}.shape[{places[v.expr][1]}]\n" for v in used]
    return f"{head}):\n{''.join(reads)}{body}"


def number_of(symbolic: Any) -> Any:
    """What a number that varies was in the recorded call."""
    return symbolic.recorded if isinstance(symbolic, Number) else symbolic.node.pytype(symbolic.node.hint)


def _misalignment(x: Tensor) -> int:
    return int(x.storage_offset()) % (64 // x.element_size()) if x.numel() else 0


def copied(x: Tensor) -> Tensor:
    """A copy with the same strides and alignment, without the rest of the storage that `x` lies in."""
    x, offset = x.detach().resolve_conj().resolve_neg(), _misalignment(x)
    memory = torch.cat([x.new_zeros(offset), memory_of(x)])
    return memory.as_strided(x.shape, x.stride(), offset).data
