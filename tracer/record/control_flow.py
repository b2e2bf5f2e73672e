"""`torch.cond`, `while_loop`, `scan` and `map`: each function is run once, and recorded as a body.

Torch checks the arguments, and then has `torch.compile` run a higher-order operator. `patches.py` skips the
compiler, and puts these functions in the operators' place. What torch may refuse, such as a body that changes
or returns its argument, breaks the graph, so that the error is torch's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import control_flow, ops, prims
from tracefuse.tracer.control_flow import is_alike
from tracefuse.tracer.errors import Unsupported, user_line
from tracefuse.tracer.expr import same
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.torch_private import associative_scans, pytree
from tracefuse.tracer.trace import Body, Op, TensorType, Value, flatten
from tracefuse.tracer.traits import has_gradient, is_collective

from .function_mode import Recorder
from .functionalize import Storage, ViewStep
from .saved import Saved


@dataclass
class _Recorded:
    name: str
    ops: list[Op]
    outputs: list[Value]
    structure: Any  # of its result, as a pytree


class _Call:
    """One call of an operator."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.recorder, self.operators, self.builder = recorder, recorder.operators, recorder.builder
        self.name, self.line, self.tracking = name, user_line(), torch.is_grad_enabled()
        with recorder.quietly():
            self.checkpoint = recorder.checkpoint_number()
        self.parameters: list[Value] = []  # what its bodies are given, beside what they capture
        if recorder.functions_running or not self.operators.follows_autograd:
            raise self.refusal("is used inside an autograd.Function")
        if self.operators.forward_levels:
            raise self.refusal("is used under jvp")

    def refusal(self, reason: str) -> Unsupported:
        self.operators.failure = Unsupported(f"{self.name} {reason}", self.line)
        return self.operators.failure

    @contextmanager
    def building(self) -> Iterator[None]:
        with self.recorder.quietly(), self.builder:
            self.builder.line, self.builder.checkpoint = self.line, self.checkpoint
            yield

    def read(self, tensors: Sequence[Any]) -> tuple[Value, ...]:
        if not all(isinstance(x, Tensor) for x in tensors):
            raise self.refusal("carries a Python number; carry a tensor without dims in its place")
        return tuple(
            self.operators.read(fake, self.tracking) for fake in self.recorder.swapped(list(tensors))
        )

    def parameter(self, type: TensorType, name: str, may_require_grad: bool) -> Tensor:
        value = Value(type, name)
        requires_grad = self.tracking and may_require_grad and has_gradient(value)
        self.parameters.append(value)
        return self.recorder.autograd.tensor(value, requires_grad)

    def carry(self, tensors: Sequence[Any]) -> tuple[tuple[Value, ...], list[Tensor]]:
        """The first carries, and what a body gets for them. Any may come to require a gradient."""
        values = tuple(ops.with_strides(x, x.type.dense().strides) for x in self.read(tensors))
        return values, [self.parameter(x.type, "carry", True) for x in values]

    def record(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> _Recorded:
        aliases = self.operators.aliases
        outer = set(aliases)
        versions = {alias.storage: alias.storage.version for _, alias in aliases.values()}
        with self.builder.nested() as recorded:
            with self._running():
                result = function(*args)
            with self.building():
                flat, structure = pytree.tree_flatten(result)
                if not all(isinstance(x, Tensor) for x in flat):
                    raise self.refusal("is given a function that returns something other than tensors")
                fakes = self.recorder.swapped(flat)
                versions |= {aliases[key][1].storage: 0 for key in self.operators.inputs.keys() - outer}
                self._require_pure(fakes, versions)
                outputs = [self.operators.read(fake, self.tracking) for fake in fakes]
        for op in flatten(recorded):
            if is_collective(op) or op.symbol in (prims.watch, prims.example, prims.pull_back):
                raise self.refusal("is given a function that communicates, or uses torch.func or autograd")
        self._forget(outer, {y for op in flatten(recorded) for y in op.outputs})
        return _Recorded(name, recorded, outputs, structure)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.recorder.quietly():
            caches = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)  # a weight's cast would outlive the body
        self.operators.transforms_running += 1
        try:
            with self.recorder.watcher.sealed(f"a function given to {self.name}"):
                yield
        except Exception as error:
            raise self.refusal(f"is given a function that raises {error!r}") from error
        finally:
            self.operators.transforms_running -= 1
            with self.recorder.quietly():
                torch.set_autocast_cache_enabled(caches)

    def _require_pure(self, results: list[Tensor], versions: dict[Storage, int]) -> None:
        """`versions` are those of all memory that the body did not make."""
        if any(storage.version != version for storage, version in versions.items()):
            raise self.refusal("is given a function that changes a tensor in place which it did not make")
        storages = {self.operators.alias(fake).storage for fake in results}
        if len(storages) < len(results) or not storages.isdisjoint(versions):
            raise self.refusal("is given a function whose results share memory with its inputs or each other")

    def _forget(self, outer: set[int], inner: set[Value]) -> None:
        """The `inner` values of a body do not exist outside it."""
        for key, (fake, alias) in list(self.operators.aliases.items()):
            for view, _, _ in alias.chain():
                if view.value in inner:
                    view.value = None
            if key not in outer and key not in self.operators.inputs:
                gone = alias.view(ViewStep(operator(aten.alias.default)), alias.type)
                gone.unreadable = f"a tensor that was made inside {self.name} is used outside it"
                self.operators.bind(fake, gone)

    def require_like(self, what: str, values: Sequence[Value], expected: Sequence[Value]) -> None:
        def fits(a: TensorType, b: TensorType) -> bool:
            settled = self.recorder.symbols.settled  # comparing the shapes may find two sizes equal
            return is_alike(a, b) and same_layout(*settled((a.shape, a.strides, b.strides)))

        if len(values) != len(expected) or not all(fits(a.type, b.type) for a, b in zip(values, expected)):
            given, wanted = (", ".join(type_text(x.type) for x in xs) for xs in (values, expected))
            raise self.refusal(f"has {what}: {given} and {wanted}")

    def bodies(self, *functions: _Recorded) -> tuple[list[Body], tuple[Value, ...]]:
        """The functions as bodies, and what they capture."""
        read: list[Value] = []
        made = set(self.parameters)
        for function in functions:
            function.ops = inline_escaping(function.ops, function.outputs)
            made.update(y for op in function.ops for y in op.outputs)
            read += [x for op in function.ops for x in op.inputs]
        captured = [x for x in dict.fromkeys(read) if x not in made]
        inputs, scalars = (*self.parameters, *captured), self.recorder.symbols.parameters
        bodies = [Body(f.name, inputs, tuple(f.ops), tuple(f.outputs), scalars) for f in functions]
        active = () if self.tracking else self.operators.active
        return bodies, tuple(prims.stop_gradient(x) if x in active else x for x in captured)

    def results(self, values: Sequence[Value], saved: Sequence[Value]) -> list[Tensor]:
        """For the op that was just added. As in eager, every argument is linked to every result."""
        has_history = not self.operators.active.isdisjoint(self.builder.ops[-1].inputs)
        if has_history:
            known, kept = self.operators.aliases.values(), set(saved)
            found = [(x, alias.storage) for x, alias in known if (alias.value or alias.storage.value) in kept]
            self.recorder.autograd.note_saved(
                values, [Saved(x, s, x._version, s.unnoticed) for x, s in found]
            )
        return [self.recorder.autograd.tensor(y, has_history and has_gradient(y)) for y in values]


def _cond(recorder: Recorder, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    if not isinstance(pred, Tensor):  # it depends on sizes, and is a bool in eager
        return (true_fn if pred else false_fn)(*operands)
    call = _Call(recorder, "torch.cond")
    with call.building():
        flag = recorder.operators.read(recorder.swapped(pred), with_gradient=False)
        fakes = {id(x): x for x in recorder.swapped(pytree.tree_leaves(operands)) if isinstance(x, Tensor)}
        if call.tracking and len({recorder.operators.alias(x).storage for x in fakes.values()}) < len(fakes):
            raise call.refusal("is given operands that share memory")
    true, false = call.record("if_true", true_fn, operands), call.record("if_false", false_fn, operands)
    with call.building():
        if true.structure != false.structure:
            raise call.refusal("has branches whose results differ in structure")
        call.require_like("branches whose results differ", true.outputs, false.outputs)
        if not all(y.type.is_dense for y in true.outputs):
            raise call.refusal("has a result with gaps or repeated elements")
        bodies, captured = call.bodies(true, false)
        results = call.results(control_flow.cond(flag, *bodies, captured), captured)
        return pytree.tree_unflatten(results, true.structure)


def _while_loop(recorder: Recorder, cond_fn: Any, body_fn: Any, initial: Any, operands: Any) -> Any:
    call = _Call(recorder, "torch.while_loop")
    with call.building():
        carries, fakes = call.carry(initial)
    if not carries:
        raise call.refusal("carries nothing")

    def goes_on(*args: Any) -> Any:
        answer = cond_fn(*args)
        if isinstance(answer, bool | torch.SymBool):
            return torch.full((), bool(answer), device=carries[0].device)
        return answer.clone()  # it may be a carry

    test = call.record("test", goes_on, (*fakes, *operands))
    body = call.record("body", body_fn, (*fakes, *operands))
    with call.building():
        if [(y.shape, y.dtype) for y in test.outputs] != [((), torch.bool)]:
            raise call.refusal("has a condition that is not one bool")
        call.require_like("a body that changes the carries' types", body.outputs, carries)
        bodies, captured = call.bodies(test, body)
        results = call.results(control_flow.while_loop(*bodies, carries, captured), captured)
        return pytree.tree_unflatten(results[:-1], body.structure)


def _scan(
    recorder: Recorder, function: Any, initial: Any, xs: Any, additional_inputs: Any, name: str = "scan"
) -> Any:
    call = _Call(recorder, name)
    with call.building():
        (carries, fakes), stacks = call.carry(initial), call.read(xs)
        if not all(same(x.shape[0], stacks[0].shape[0]) for x in stacks):
            raise call.refusal("is given sequences of several lengths")
        fakes += [call.parameter(control_flow.row_type(x), "row", x in call.operators.active) for x in stacks]
    body = call.record("step", function, (*fakes, *additional_inputs))
    with call.building():
        expected = getattr(function, "keywords", {}).get("spec_init")  # torch's wrapper has it
        if expected is not None and body.structure.children()[:-1] != [expected]:
            raise call.refusal("is given a function that does not return a carry like `init`, and a result")
        call.require_like("a body that changes the carries' types", body.outputs[: len(carries)], carries)
        bodies, captured = call.bodies(body)
        if stacks[0].shape[0] != 0:
            results = call.results(
                control_flow.scan(*bodies, carries, stacks, captured, False), (*stacks, *captured)
            )
        else:
            nothing = [ops.full((0, *y.shape), 0, y.dtype, y.device) for y in body.outputs[len(carries) :]]
            results = [*initial, *map(recorder.autograd.tensor, nothing)]
        return pytree.tree_unflatten(results, body.structure)


def _map(recorder: Recorder, function: Any, xs: Any, operands: Any) -> Any:
    return _scan(recorder, function, (), xs, operands, "map")


def _associative_scan(recorder: Recorder, function: Any, xs: Any, additional_inputs: Any) -> Any:
    """As in eager, it is a tree of plain calls. The function is pointwise, so it takes many rows at once."""
    results = associative_scans.generic_associative_scan(function, xs, additional_inputs=additional_inputs)
    structure = getattr(function, "keywords", {}).get("spec")  # torch's wrapper has it
    return results if structure is None else pytree.tree_unflatten(results, structure)


def skipping_empty_rows(original: Any, function: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's `generic_associative_scan`, which may `vmap` over no rows, and then ignores the result."""

    def combine(*rows: Tensor) -> Any:
        return function(*rows) if rows[0].shape[0] else rows[: len(xs)]

    return original(combine, xs, *args, **kwargs)


RECORDERS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
}
