"""Torch calls that are put off, and the pieces that they are then compiled in."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracefuse.tracer.errors import SourceLine, TracefuseError, replayed_line, user_line
from tracefuse.tracer.torch_private import (
    DisableTorchFunctionSubclass,
    _set_throw_on_mutable_data_ptr,
    _swap_tensor_impl,
)
from tracefuse.tracer.trace import leaves

from .infer import Form, Layout, Prediction, put_together

_DETACH = torch.ops.aten.detach.default
_LONGEST_WAIT = 30.0  # seconds that another thread waits for a queue to start running
_set_class = vars(object)["__class__"].__set__


class Pending(Tensor):
    """The result of a call that has not run. Once it has, this very object turns into the real tensor."""

    _promise: Promise

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Another thread has found one in the program's state, and waits for its value."""
        wait_for((args, kwargs))
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Native code got hold of one unnoticed, as the constructors `Tensor(x)` and `Variable(x)` do."""
        for pending in leaves((args, kwargs), Pending):
            queue = pending._promise.queue if "_promise" in vars(pending) else None
            if queue is not None and queue.error is not None:
                raise queue.error
            # Autograd has already linked the result to the placeholder, which leads nowhere.
            is_tracked = pending.requires_grad and torch.is_grad_enabled() and func is not _DETACH
            if queue is None or is_tracked:
                raise TracefuseError(
                    f"native code gave {func} a tensor that a compiled function has not computed yet; "
                    "if that is a constructor such as `torch.Tensor(x)`, write `x` or `x.as_subclass(...)`"
                )
            with torch.overrides.enable_reentrant_dispatch():
                queue.demand()
        return func(*args, **(kwargs or {}))


def wait_for(arguments: Any) -> None:
    """Wait until the pending tensors among these that belong to other threads are real."""
    for pending in leaves(arguments, Pending):
        promise = vars(pending).get("_promise")
        if promise is not None:
            promise.queue.wait_if_in_another_thread()


class Promise(NamedTuple):
    queue: Queue
    slot: int
    layout: Layout


class QueuedCall(NamedTuple):
    """One call. Tensors are named by slots; a result that is an argument handed back has none."""

    func: Any
    form: Form
    grad_enabled: bool
    reads: tuple[int, ...]
    makes: tuple[int | None, ...]


class Piece(NamedTuple):
    """Steps whose slots count from 0 in the order in which they first appear."""

    steps: tuple[QueuedCall, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def function(self, name: str, lines: Sequence[SourceLine | None]) -> Callable[..., list[Tensor]]:
        """It takes the tensors, then the numbers. To `jit` it is a function like any other."""

        def piece(*given: Any) -> list[Tensor]:
            values, numbers = dict(zip(self.inputs, given)), iter(given[len(self.inputs) :])
            last_use = {slot: step for step in self.steps for slot in step.reads if slot not in self.outputs}
            grad_enabled, token = torch.is_grad_enabled(), replayed_line.set(None)
            try:
                for step, line in zip(self.steps, lines):
                    replayed_line.set(line)
                    _run_step(step, values, numbers)
                    for slot in {slot for slot in step.reads if last_use.get(slot) is step}:
                        del values[slot]
            except Exception as error:
                vars(error)["_tracefuse_values"] = values
                raise
            finally:
                replayed_line.reset(token)
                torch.set_grad_enabled(grad_enabled)
            return [values[slot] for slot in self.outputs]

        piece.__name__ = piece.__qualname__ = name
        return piece


def _run_step(step: QueuedCall, values: dict[int, Tensor], numbers: Iterator[Any]) -> None:
    args, kwargs = put_together(step.form, map(values.__getitem__, step.reads), numbers)
    if step.grad_enabled != torch.is_grad_enabled():
        torch.set_grad_enabled(step.grad_enabled)
    results = leaves(step.func(*args, **kwargs), Tensor)
    values.update((slot, tensor) for slot, tensor in zip(step.makes, results) if slot is not None)


# It is also told of the tensors that eager would store and a fused kernel need not.
Runner = Callable[[Piece, Sequence[SourceLine | None], list[Any], list[Layout]], list[Tensor]]


class Queue:
    """The calls since the last break."""

    def __init__(self, demand: Callable[[], None]) -> None:
        self.demand = demand  # has it run
        self.steps: list[QueuedCall] = []
        self.error: BaseException | None = None
        self.may_fail = False
        self._thread, self._has_started = threading.get_ident(), False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._views: dict[int, Hashable] = {}  # the memory that each pending view shows, by its slot
        self._last_written: int | None = None  # a slot, if the last call wrote to one
        self._numbers: list[list[Any]] = []
        self._lines: list[SourceLine | None] = []
        self._values: dict[int, Tensor] = {}  # by slot
        self._inputs: dict[int, int] = {}  # the slot of each real tensor, by its id
        self._storages: set[int] = set()
        self._pending: dict[int, weakref.ref[Pending]] = {}
        self._stores: list[tuple[int, Layout]] = []  # the slots that the calls fill or write to

    def wait_if_in_another_thread(self) -> None:
        if threading.get_ident() == self._thread:
            return
        while not self._unfinished.acquire(timeout=_LONGEST_WAIT):
            if not self._has_started:
                raise TracefuseError("the thread that is to compute this tensor stands still")
        self._unfinished.release()

    def touches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the queued calls make, read or write any of these."""
        return any(type(x) is Pending or x.untyped_storage()._cdata in self._storages for x in tensors)

    def may_refuse_write(self, tensors: Sequence[Tensor], call: Prediction) -> bool:
        """Whether autograd or a kernel could object to a write for reasons that no `Layout` shows."""
        for target in (tensors[position] for position in call.written):
            is_pending = type(target) is Pending
            if not is_pending and target.is_inference() and not torch.is_inference_mode_enabled():
                return True
            is_view = self._slot(target) in self._views if is_pending else target._is_view()
            if call.writes_history and (is_view or (not is_pending and target.is_leaf)):
                return True
        if not call.written:
            return False
        # Two views of one memory may partly overlap, but not the two at the end of `x[i] += y`.
        targets = {self._slot(tensors[position]): tensors[position] for position in call.written}
        sources = (x for x in tensors if self._slot(x) not in targets and self._slot(x) != self._last_written)
        return not set(map(self._memory, targets.values())).isdisjoint(map(self._memory, sources))

    def _memory(self, tensor: Tensor) -> Hashable:
        if type(tensor) is not Pending:
            return tensor.untyped_storage()._cdata
        return self._views.get(tensor._promise.slot, ("pending", tensor._promise.slot))

    def add(
        self,
        func: Any,
        form: Form,
        tensors: list[Tensor],
        layouts: Sequence[Layout],
        numbers: list[Any],
        result: Prediction,
    ) -> Any:
        """Queue a call, and return what stands for its result."""
        reads = tuple(map(self._slot, tensors))
        results = [tensors[item] if type(item) is int else self._promise(item) for item in result.results]  # type: ignore[arg-type]
        makes = tuple([None if type(i) is int else self._slot(x) for i, x in zip(result.results, results)])
        self.may_fail |= result.may_fail
        if result.is_view and tensors:
            self._views.update((slot, self._memory(tensors[0])) for slot in makes if slot is not None)
        elif not result.is_library_call:
            self._stores += [item for item in zip(makes, result.results) if item[0] is not None]  # type: ignore[misc]
            self._stores += [(reads[position], layouts[position]) for position in result.written]
        self._last_written = reads[result.written[0]] if result.written else None
        self.steps.append(QueuedCall(func, form, torch.is_grad_enabled(), reads, makes))
        self._numbers.append(numbers)
        self._lines.append(user_line())
        return result.container(results) if result.container else results[0] if results else None

    def _slot(self, tensor: Tensor) -> int:
        if type(tensor) is Pending:
            return tensor._promise.slot
        if id(tensor) not in self._inputs:
            slot = self._inputs[id(tensor)] = ~len(self._inputs)
            self._values[slot] = tensor
            self._storages.add(tensor.untyped_storage()._cdata)
        return self._inputs[id(tensor)]

    def _promise(self, layout: Layout) -> Pending:
        shape, strides, dtype, device, requires_grad = layout
        pending = Tensor._make_wrapper_subclass(
            Pending, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
        )
        _set_throw_on_mutable_data_ptr(pending)  # it has no memory, and native code must not crash on that
        pending._promise = Promise(self, len(self._pending), layout)
        self._pending[len(self._pending)] = weakref.ref(pending)
        return pending

    def run(self, runner: Runner) -> None:
        """Compute the results that the program still holds."""
        self._has_started = True
        made = ((slot, ref()) for slot, ref in self._pending.items())
        held = {slot: tensor for slot, tensor in made if tensor is not None}
        try:
            try:
                self._run_piece(runner, held)
            finally:
                self._deliver(held)
        except BaseException as error:
            self.error = error
            raise
        finally:
            self._values.clear()
            self._unfinished.release()

    def _deliver(self, held: dict[int, Pending]) -> None:
        copies = Counter(map(id, self._values.values()))
        for slot in held.keys() & self._values.keys():
            if copies[id(self._values[slot])] > 1:  # the call handed back its argument after all
                with torch.enable_grad():
                    self._values[slot] = self._values[slot].view_as(self._values[slot])
            _become(held.pop(slot), self._values, slot)

    def _run_piece(self, runner: Runner, needed: Container[int]) -> None:
        local: dict[int, int] = {}
        steps = []
        for func, form, grad_enabled, reads, makes in self.steps:
            reads = tuple([local.setdefault(slot, len(local)) for slot in reads])
            makes = tuple([None if slot is None else local.setdefault(slot, len(local)) for slot in makes])
            steps.append(QueuedCall(func, form, grad_enabled, reads, makes))
        inputs = [slot for slot in local if slot in self._values]
        outputs = [slot for slot in local if slot in needed and slot not in self._values]
        piece = Piece(tuple(steps), tuple([local[s] for s in inputs]), tuple([local[s] for s in outputs]))
        arguments = [self._values[slot] for slot in inputs]
        arguments += [number for numbers in self._numbers for number in numbers]
        last = {slot: position for position, (slot, _) in enumerate(self._stores)}
        kept = {position for slot, position in last.items() if slot in needed or slot in self._values}
        temporaries = [layout for position, (_, layout) in enumerate(self._stores) if position not in kept]
        try:
            self._values.update(zip(outputs, runner(piece, self._lines, arguments, temporaries)))
        except Exception as error:  # what came before the failing call is still good, as in eager
            made = vars(error).pop("_tracefuse_values", {})
            self._values.update((slot, made[local[slot]]) for slot in outputs if local[slot] in made)
            raise


def _become(pending: Pending, values: dict[int, Tensor], slot: int) -> None:
    """Turn `pending` into `values[slot]`, by exchanging the tensors behind the two Python objects."""
    real, values[slot] = values[slot], pending
    _swap_tensor_impl(pending, real)
    _set_class(pending, Tensor)
    _set_class(real, Pending)
    del pending._promise
    survivor = weakref.ref(real)
    del real
    kept = survivor()
    if kept is not None:  # a hook for saved tensors holds it, and needs its values
        spare = pending.detach()
        _swap_tensor_impl(kept, spare)
        _set_class(kept, Tensor)
        _set_class(spare, Pending)
