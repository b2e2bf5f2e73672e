"""`backward`, `autograd.grad` and `.grad` inside a recording.

Torch's engine never runs. A `prims.pull_back` asks for the gradients, and `expand.py` works them out.

`gradient`, `inputs`, `retain_graph`, `create_graph`, `allow_unused` and `materialize_grads` are recorded. The
following are graph breaks, after which the engine runs the backward:
- A hook on a parameter, on its accumulator node or on an intermediate; `retain_grad`.
- `p.data = ...`, where `p.data.copy_(...)` and `p.data -= ...` are recorded.
- A sparse gradient, or one that would leave the call through an argument with a history.
- `requires_grad_(False)` on a parameter, unless the function undoes it.
- `x.requires_grad_()` on an argument, where `x.detach().requires_grad_()` is recorded.
- A leaf that the function made and that outlives it: it is returned or stored, or is the only leaf behind a
  result.
- A gradient that only a second derivative shows to be None, like the last bias under a gradient penalty.
- `is_grads_batched=True`, and a backward inside a function transform or an `autograd.Function`.

Under anomaly detection the whole function runs eagerly. A hook that C++ code has put on an accumulator node
cannot be seen, and is not called; DDP and FSDP break the graph in their forward, so theirs do run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import ancestors, descendants
from tracefuse.tracer.errors import Unsupported, UnsupportedContext
from tracefuse.tracer.state.stores import Fields
from tracefuse.tracer.subclasses import is_wrapper
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import DelayedError, DisableTorchFunction, _disable_current_modes
from tracefuse.tracer.trace import Kind, Op, Symbol, Value, flatten
from tracefuse.tracer.traits import is_shape_only

from .dispatch_mode import OperatorRecorder
from .flows import Flow, total
from .functionalize import Alias, ViewStep
from .saved import Saved

if TYPE_CHECKING:
    from .function_mode import Recorder

_FREED = (
    "Trying to backward through the graph a second time: a backward inside the compiled function has freed "
    "it. Specify retain_graph=True there."
)


def _with_freed_graph(x: Tensor) -> Tensor:
    with torch.enable_grad():
        return DelayedError(_FREED, 1)(x.detach().requires_grad_())


# As eager leaves a loss: it still requires a gradient, and backward from it is an error.
with_freed_graph = Symbol("with_freed_graph", Kind.OPAQUE, _with_freed_graph)


class _Accumulator(Fields):
    """Whether a leaf's accumulator node has hooks. Only the handle of a further hook shows those.

    That is slow, so an answer of no is kept until some hook is registered anywhere.
    """

    def __init__(self) -> None:
        super().__init__("accumulator_has_hooks")
        self._without: set[int] = set()
        self._as_of = -1

    def read(self, owner: Any) -> dict[str, bool]:
        if self._as_of != RemovableHandle.next_id:
            self._without.clear()
        elif id(owner) in self._without:
            return {"accumulator_has_hooks": False}
        with _disable_current_modes(), DisableTorchFunction():
            node: Any = torch.autograd.graph.get_gradient_edge(owner).node
        with node.register_hook(print) as after, node.register_prehook(print) as before:
            found = len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2
        self._as_of = RemovableHandle.next_id
        self._without.update(() if found else (id(owner),))
        return {"accumulator_has_hooks": found}


_ACCUMULATOR = _Accumulator()


class DifferentiatingRecorder(OperatorRecorder):
    """For a run that takes derivatives itself."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.leaves: dict[int, Value] = {}  # by the id of each fake that the run made to require a gradient
        self.transforms_running = 0  # of `torch.func`
        self.forward_levels = 0  # calls of `jvp` that are running
        self.creates_graph = False  # in the backward of a Function, which runs as for a second derivative

    def _passes_gradients(self, fake: Tensor, alias: Alias) -> bool:
        return (id(fake) in self.leaves and fake.requires_grad) or super()._passes_gradients(fake, alias)

    def _stepped(self, parent: Alias, func: Any, args: Any, kwargs: Any, result: Tensor) -> Alias:
        alias = super()._stepped(parent, func, args, kwargs, result)
        if self.forward_levels and func is aten.detach.default:
            maker = self.builder.producers.get(parent.storage.value)
            # Torch itself detaches the result of a factory, which may be given a tangent later.
            if maker is None or (maker.inputs and not is_shape_only(maker)):
                alias.step = ViewStep(prims.stop_tangent, (), False)
        return alias


class Autograd:
    """What torch's autograd would know and do, had the run called its engine."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.operators, self.builder = recorder, recorder.operators, recorder.builder
        self._saving: dict[Value, list[Saved]] = {}  # by the results of the calls that save for backward
        self.saving_calls: list[tuple[tuple[Value, ...], list[Saved]]] = []
        self._reentrant: dict[Value, frozenset[Op]] = {}  # the ops of a checkpoint, by captured weight
        self.frozen: dict[Value, Unsupported] = {}  # inputs, and what to raise if they stay so
        self._freed: set[Value] = set()  # those of `_saving` that a backward has been through
        self._grads: dict[int, Tensor | None] = {}  # by the id of a fake, where the run has set `.grad`

    # Tensors that enter and leave

    def tensor(self, value: Value, requires_grad: bool = False) -> Tensor:
        """A fake for `value`, with memory of its own."""
        symbols, type = self.recorder.symbols, value.type
        with _disable_current_modes(), DisableTorchFunction(), torch.inference_mode(False):
            shape, strides = symbols.for_torch((type.shape, type.strides))
            fake = symbols.fake_input(
                shape, strides, type.dtype, type.device, requires_grad, not requires_grad
            )
        self.operators.bind(fake, Alias.fresh(value))
        if requires_grad:
            self.operators.active.add(value)
        return fake

    def results(self, values: Sequence[Value], tracking: bool) -> list[Tensor]:
        """Fakes that require a gradient if `tracking` and one can flow to a leaf."""
        live = self.live() if tracking else set()
        with self.builder:
            values = [value if value in live else prims.stop_gradient(value) for value in values]
        return [self.tensor(value, value in live) for value in values]

    def live(self, own_leaves: bool = True) -> set[Value]:
        """The values whose gradients reach an input, or a leaf that the run made."""
        inputs = self.operators.active.intersection(self.operators.inputs.values())
        return descendants(
            self.builder.ops, [*inputs, *(self.operators.leaves.values() if own_leaves else ())]
        )

    def note_saved(self, results: Iterable[Value], saved: list[Saved]) -> None:
        # A batch norm saves the statistics that it updates, and its backward does not read them.
        saved = [item for item in saved if not item.is_changed_unnoticed]
        if saved:
            self.saving_calls.append((tuple(results), saved))
            self._saving.update(dict.fromkeys(self.saving_calls[-1][0], saved))

    def note_reentrant_checkpoint(self, ops: list[Op], arguments: Iterable[Value]) -> None:
        read = self.operators.active.intersection(x for op in ops for x in op.inputs)
        unpassed = read.difference(arguments, *(op.outputs for op in ops))
        self._reentrant = dict.fromkeys(unpassed, frozenset(ops)) | self._reentrant

    def require_checkpoints_apart(self) -> None:
        """A reentrant checkpoint runs a backward of its own, which calls a shared weight's hooks again."""
        for op in self.builder.ops if self._reentrant else ():
            is_marker = op.symbol in (prims.pull_back, prims.keep_gradient)
            passes_gradient = not (is_marker or self.operators.active.isdisjoint(op.outputs))
            if passes_gradient and any(op not in self._reentrant.get(x, [op]) for x in op.inputs):
                raise Unsupported("a weight is used both in a reentrant checkpoint and outside it", op.line)

    def require_saved_intact(self, roots: Iterable[Value]) -> None:
        """Eager's backward reads what `.data` has put into a saved tensor. Ours would read the old values."""
        changed = [y for y, saved in self._saving.items() if any(item.is_changed_unnoticed for item in saved)]
        if changed and not ancestors(self.builder.ops, roots).isdisjoint(changed):
            # In pieces, the write and the call that saves might be compiled apart.
            raise UnsupportedContext("a tensor that backward needs is changed where autograd does not notice")

    def spent(self) -> set[Value]:
        """The values from which backward would meet a graph that has been freed."""
        return descendants(self.builder.ops, self._freed)

    def require_main_line(self, what: str) -> None:
        if self.recorder.functions_running or not self.operators.follows_autograd:
            raise Unsupported(f"{what} is used inside an autograd.Function")
        if torch.is_inference_mode_enabled() and what != "vmap":
            raise Unsupported(f"{what} is used in inference mode")

    def _require_no_transform(self, what: str) -> None:
        self.require_main_line(what)
        if self.operators.transforms_running:
            raise Unsupported(f"{what} is used inside a function transform")

    def set_requires_grad(self, fake: Tensor, wanted: bool) -> None:
        """An input may be frozen for a while, as one of two adversaries is."""
        self._require_no_transform("requires_grad_")
        if is_wrapper(fake):
            raise UnsupportedContext(f"the program sets `requires_grad` of a {type(fake).__name__}")
        given = self.operators.inputs.get(id(fake))
        if given is not None and not (given in self.operators.active and self.is_leaf(fake)):
            raise Unsupported("the program sets `requires_grad` of an input")
        fake.requires_grad_(wanted)
        if given is None and wanted:
            self.add_leaf(fake)
        elif given is not None and wanted:
            del self.frozen[given]
        elif given is not None:
            self.frozen[given] = Unsupported("the program leaves `requires_grad` of an input off")

    def add_leaf(self, fake: Tensor) -> None:
        alias, value = self.operators.alias(fake), self.operators.read(fake, with_gradient=False)
        with self.builder:
            value = prims.watch(value)
        fresh = Alias.fresh(value)
        if alias.parent is None:
            alias.storage.value = value
            alias.storage.version += 1
        else:
            fresh.storage.sealed = alias.storage.sealed = "a view that was made a leaf is changed later"
            self.operators.bind(fake, fresh)
        self.operators.leaves[id(fake)] = value
        self.operators.active.add(value)

    # `.grad`

    def grad_of(self, fake: Tensor) -> Tensor | None:
        if id(fake) in self._grads:
            return self._grads[id(fake)]
        path = self.recorder.paths.get(id(fake))
        if path is None:
            if fake.requires_grad and fake.is_leaf and id(fake) not in self.operators.leaves:
                raise Unsupported(
                    "the program reads `grad` of a leaf that it made out of the recorder's sight"
                )
            return None
        real, path = self.recorder.watcher.grad_of(path)
        return None if real is None else self.recorder.stand_in(real, path, is_argument=False)

    def set_grad(self, fake: Tensor, grad: Any) -> None:
        self.require_main_line("an assignment to `grad`")
        if grad is not None and (grad.shape, grad.dtype, grad.device) != (
            fake.shape,
            fake.dtype,
            fake.device,
        ):
            raise Unsupported("the program assigns a `grad` of another type than its tensor's")
        self._grads[id(fake)] = grad
        if (path := self.recorder.paths.get(id(fake))) is not None:
            self.recorder.watcher.set_grad(path, grad)

    def has_grad(self, fake: Tensor) -> bool:
        """Whether the run has given a `.grad` to a tensor that it made."""
        return self._grads.get(id(fake)) is not None and id(fake) not in self.recorder.paths

    # The engine's two entries

    def backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        gradient: Any = None,  # as the method calls `grad_tensors`
    ) -> None:
        self._require_no_transform("backward")
        keep = create_graph if retain_graph is None else retain_graph
        given = grad_tensors if gradient is None else gradient
        roots, cotangents = self._roots(tensors, given, create_graph, keep)
        reached = ancestors(self.builder.ops, roots)
        leaves = {
            id(i.fake): i.fake for i in self.recorder.inputs.values() if id(i.fake) in self.recorder.paths
        }
        leaves |= {key: self.operators.aliases[key][0] for key in self.operators.leaves}
        if inputs is None:
            fakes = [fake for fake in leaves.values() if isinstance(fake, Tensor) and fake.requires_grad]
        else:
            fakes = list({id(fake): fake for fake in _tensors(inputs)}.values())
            if not fakes or any(id(fake) not in leaves or not fake.requires_grad for fake in fakes):
                raise Unsupported("the `inputs` of backward are not leaves that require a gradient")
            self._require_no_way_round(fakes, reached)
        own = {**self.operators.inputs, **self.operators.leaves}
        flows = {id(fake): self._flows(fake, own.get(id(fake)), reached) for fake in fakes}
        fakes = [fake for fake in fakes if flows[id(fake)]]
        for fake in fakes:
            if not self._field(fake, "is_leaf", True):
                raise Unsupported(
                    f"backward goes on through {self._path(fake)}, whose graph is outside the call"
                )
            if self._field(fake, "grad_dtype", fake.dtype) != fake.dtype:
                raise Unsupported(f"{self._path(fake)} has a `grad_dtype` of its own")
            self._require_no_hooks(fake, "_backward_hooks", "_post_accumulate_grad_hooks")
            if self._field(fake, "accumulator_has_hooks", access=_ACCUMULATOR):
                raise Unsupported(f"{self._path(fake)} has a hook on its gradient's accumulator")
        olds = [self.grad_of(fake) for fake in fakes]
        required = {x: old is None for fake, old in zip(fakes, olds) for x in _carriers(flows[id(fake)])}
        found = self._gradients(roots, [*required], cotangents, [*required.values()], reached, keep)
        gradients = dict(zip(required, self.results(found, create_graph)))
        with torch.set_grad_enabled(create_graph):
            for fake, old in zip(fakes, olds):
                new = total(flows[id(fake)], gradients)
                if old is None:
                    is_dense = is_wrapper(fake) or self.operators.alias(fake).type.is_dense
                    self.set_grad(fake, new if is_dense else new.contiguous())
                elif create_graph:
                    self.set_grad(fake, old + new)
                else:
                    old.add_(new)

    def grad(
        self,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        only_inputs: bool = True,
        allow_unused: bool | None = None,
        is_grads_batched: bool = False,
        materialize_grads: bool = False,
    ) -> tuple[Tensor | None, ...]:
        self._require_no_transform("autograd.grad")
        if is_grads_batched or not only_inputs or (materialize_grads and create_graph):
            raise Unsupported("autograd.grad is given an option that only torch's engine has")
        keep = create_graph if retain_graph is None else retain_graph
        roots, cotangents = self._roots(outputs, grad_outputs, create_graph, keep)
        fakes = _tensors(inputs)
        sources = [self._source(fake) for fake in fakes]
        reached = ancestors(self.builder.ops, roots)
        self._require_no_way_round(fakes, reached)
        flows = [self._flows(fake, value, reached) for fake, value in zip(fakes, sources)]
        if materialize_grads:
            flows = [own or [Flow(None, [self.operators.read(x)])] for own, x in zip(flows, fakes)]
        if not sources or not (all(flows) or allow_unused):
            raise RuntimeError("one of the differentiated tensors has not been used in the graph")
        wanted = [x for own in flows for x in _carriers(own)]
        found = self._gradients(
            roots, wanted, cotangents, [not materialize_grads] * len(wanted), reached, keep
        )
        gradients = dict(zip(wanted, self.results(found, create_graph)))
        return tuple(total(own, gradients) if own else None for own in flows)

    def _flows(self, fake: Tensor, value: Value | None, reached: set[Value]) -> list[Flow]:
        """The gradients that come to `fake`: that of its own `value`, and any that are subclasses."""
        flows = [] if value is None else [Flow(None, [value])]
        flows += self.recorder.subclasses.gradients.arrived.get(id(fake), ())
        return [flow for flow in flows if not reached.isdisjoint(flow.carriers)]

    def _roots(
        self, outputs: Any, given: Any, create_graph: bool, keep_graph: bool
    ) -> tuple[list[Value], list[Value]]:
        """The outputs and their cotangents. For a mistake, eager is run next and raises its own error."""
        outputs = _tensors(outputs)
        given = [None] * len(outputs) if given is None else [given] if isinstance(given, Tensor) else given
        pairs = []
        for y, g in zip(outputs, given, strict=True):
            fits = y.numel() == 1 and y.is_floating_point() if g is None else g.shape == y.shape
            if not (y.requires_grad and fits and (g is None or g.is_complex() == y.is_complex())):
                raise RuntimeError("an output requires no gradient, or its gradient does not fit it")
            pairs.append((y, torch.ones_like(y) if g is None else g.to(y.device, y.dtype)))
        return self.recorder.subclasses.gradients.of_roots(pairs, create_graph, keep_graph)

    def _source(self, fake: Tensor) -> Value | None:
        """The value whose gradient is that of `fake`."""
        if not fake.requires_grad:
            raise RuntimeError("one of the differentiated tensors does not require a gradient")
        self._require_no_hooks(fake, "_backward_hooks", "retains_grad")
        self.recorder.subclasses.gradients.require_own_value(fake)
        if is_wrapper(fake):
            return None
        alias = self.operators.alias(fake)
        leaf = self.operators.leaves.get(id(fake)) or self.operators.inputs.get(id(fake))
        if leaf is not None and not alias.storage.tracked:
            return leaf
        value = self.operators.read(fake)
        maker = self.builder.producers.get(value)
        is_twin = alias.step is not None and alias.step.symbol.run is aten.alias.default
        is_unseen = fake.is_leaf or (maker is not None and maker.symbol is prims.keep_gradient)
        if is_twin or is_unseen or (alias.parent is not None and alias.storage.version):
            raise Unsupported(
                "the gradient of a tensor is asked for that has no value of its own in the trace"
            )
        return value

    def _gradients(
        self,
        roots: list[Value],
        sources: list[Value],
        cotangents: list[Value],
        required: list[bool],
        reached: set[Value],
        keep_graph: bool,
    ) -> Sequence[Value]:
        if self.recorder.watcher.setting("anomaly detection", torch.is_anomaly_enabled):
            raise UnsupportedContext("anomaly detection needs torch's engine")
        self.require_saved_intact(roots)
        passed = reached & descendants(self.builder.ops, sources)
        makers = [op for op in flatten(self.builder.ops) if not passed.isdisjoint(op.outputs)]
        makers = [op for op in makers if not passed.isdisjoint(op.inputs)]
        saving = {value for op in makers for value in op.outputs if value in self._saving}
        if not self._freed.isdisjoint(saving):
            raise RuntimeError(_FREED)
        if any(item.is_overwritten for value in saving for item in self._saving[value]):
            raise UnsupportedContext("a tensor that backward needs has been changed in place")
        if not keep_graph:
            self._freed |= saving
        self.recorder.watcher.libraries.require_unchanged()
        with self.builder:
            return prims.pull_back(tuple(roots), tuple(sources), tuple(cotangents), tuple(required))

    # What lies outside the call. Each look at it is guarded.

    def is_leaf(self, fake: Tensor) -> bool:
        return fake.is_leaf and self._field(fake, "is_leaf", True)

    def _path(self, fake: Tensor) -> str:
        return self.recorder.paths[id(fake)]

    def _field(self, fake: Tensor, name: str, otherwise: Any = None, access: Fields | None = None) -> Any:
        if id(fake) not in self.recorder.paths:
            return otherwise
        return self.recorder.watcher.field_of(self._path(fake), name, access)

    def _require_no_hooks(self, fake: Tensor, *names: str) -> None:
        if any(self._field(fake, name) for name in names):
            raise Unsupported(f"{self._path(fake)} has a hook for its gradient")

    def _require_no_way_round(self, wanted: Iterable[Tensor], reached: set[Value]) -> None:
        """The graph behind one input may lead to another."""
        inputs = {id(fake) for fake in wanted if id(fake) in self.recorder.paths}
        for fake in (self.recorder.inputs[path].fake for path in list(self.recorder.paths.values())):
            if (
                self._flows(fake, self.operators.inputs.get(id(fake)), reached)
                and fake.requires_grad
                and inputs - {id(fake)}
                and not self._field(fake, "is_leaf")
            ):
                raise Unsupported(
                    f"a gradient may go on through {self._path(fake)}, whose graph is outside the call"
                )


def _carriers(flows: list[Flow]) -> list[Value]:
    return [carrier for flow in flows for carrier in flow.carriers]


def _tensors(given: Any) -> list[Tensor]:
    found = [given] if isinstance(given, Tensor) else given
    if not isinstance(found, tuple | list) or not all(isinstance(x, Tensor) for x in found):
        raise Unsupported("autograd is given something other than a sequence of tensors")
    return list(found)
