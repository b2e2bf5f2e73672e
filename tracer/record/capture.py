"""Runs a function once on fake tensors, and gives a pure trace with all that must happen around it."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.analysis import ancestors
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import may_overlap
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.state import Epilogue, Prologue, Retry, StandIns, Watcher, other_threads_paused
from tracefuse.tracer.state.limits import TooLarge
from tracefuse.tracer.subclasses import has_wrapper
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.torch_private import (
    _foreach_copy_,
    is_one_of_several_views,
    mark_one_of_several_views,
)
from tracefuse.tracer.trace import Builder, Kind, Symbol, Trace, Value, flatten, leaves
from tracefuse.tracer.traits import communicates

from . import patches
from .autograd import with_freed_graph
from .function_mode import Recorder
from .functionalize import Alias, Storage
from .inputs import Input
from .readings import Reading
from .saved import Saver, savers_of
from .subclasses import Result, Subclasses
from .symbolic import NeedsSymbols, Symbols, Varying

_MOST_RETRIES = 8  # with fewer stand-ins each time
# A recording changes the user's objects until it ends.
recording_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit half a recording, or a lock that stays held
    os.register_at_fork(
        before=recording_lock.acquire,
        after_in_parent=recording_lock.release,
        after_in_child=recording_lock.release,
    )


@dataclass
class Capture:
    """A call runs `prologue`, then `trace`, `effects` and `epilogue`.

    `effects` takes the inputs and outputs of `trace`. Under torch's own autograd it writes changed
    inputs back and takes the views that the caller gets, so that these alias as they do in eager.
    """

    trace: Trace
    effects: Trace
    prologue: Prologue
    epilogue: Epilogue
    symbols: Symbols
    inputs: list[Input]  # what the prologue returns; the trace takes the first of them
    differentiable: tuple[bool, ...]  # for each output
    requires_grad: tuple[bool, ...]  # for each input
    mutated: tuple[int, ...]  # positions of the inputs that are written
    savers: tuple[Saver, ...]
    # Outputs that others are computed from, and for which the caller gets this value of `effects`.
    intermediates: dict[int, Value]
    # For the parts of a tensor subclass that eager saves, by position: where among `inputs` that tensor is.
    owners: dict[int, int]
    has_subclasses: bool

    def scalars_function(self) -> Callable[..., tuple[Any, ...] | None]:
        """From the inputs to the trace's scalars, or None if they break what was assumed of their sizes."""
        return self.symbols.scalars_function([(i.fake, i.formulas, i.item_name) for i in self.inputs])


def capture(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    varying: Varying,
    meta_device: str = "meta",
    most_repeats: int | None = None,
) -> Capture:
    """Record `fn(*args, **kwargs)`, leaving every real object as it was.

    Tensors on the meta device are taken to be on `meta_device`.
    Raises `Unsupported` where it cannot follow the program.
    """
    has_symbols, retries = bool(varying), _MOST_RETRIES
    refusal: Unsupported | None = None  # of a run with stand-ins, which may have got further than one without
    while True:
        recorder = Recorder(Symbols(varying=has_symbols), varying, Subclasses, most_repeats)
        recorder.meta_device = torch.device(meta_device)
        stand_ins = StandIns(
            recorder.stand_in, varying.numbers, varying.history, recorder.symbols.derive, retries > 0
        )
        try:
            # In a copy of the context, since nothing else can make a context variable unset again.
            with patches.deep_recursion():
                return contextvars.copy_context().run(_capture, fn, args, kwargs, recorder, stand_ins)
        except NeedsSymbols:
            has_symbols = True
        except Retry:
            retries -= 1
        except (Exception, Unsupported) as error:
            if refusal is not None and type(error) is Unsupported:
                raise refusal from None
            if not stand_ins.tried or type(error) is TooLarge:
                raise
            refusal = error.with_traceback(None) if isinstance(error, Unsupported) else None
            retries = 0  # the stand-ins may have been the cause


def _capture(fn: Any, args: Any, kwargs: Any, recorder: Recorder, stand_ins: StandIns) -> Capture:
    symbols = recorder.symbols
    # Torch's own backward threads would be paused too.
    in_this_thread = torch.autograd.set_multithreading_enabled
    with recording_lock, other_threads_paused(), in_this_thread(False), symbols.active():
        watcher = recorder.watcher = Watcher(fn, args, kwargs, stand_ins)
        recorder.operators.on_op = recorder.check_settings
        if symbols.env:
            watcher.expect_symbols()
        on_top = patches.READINGS if recorder.readings.has_floats else []
        numbers = patches.patched(patches.NUMBERS + on_top if symbols.env else [], symbols)
        for_calls = patches.RECORDING + patches.for_dtensor()
        functions, subclasses = patches.patched(for_calls, recorder), recorder.subclasses
        try:
            with numbers, functions, contextlib.ExitStack() as later, recorder.listening(), watcher:
                disguise = patches.patched(patches.FAKE_CLASS)
                watcher.before_class_reads(functools.cache(lambda: later.enter_context(disguise)))
                result = fn(*watcher.args, **watcher.kwargs)
            symbols.pins_attention = watcher.libraries.pins_attention
            results, epilogue = watcher.finish(result, recorder.is_traced, subclasses.written_inputs())
            wrappers = {}
            if subclasses.are_met or has_wrapper(results):
                with (
                    patches.patched(for_calls, recorder),
                    recorder.listening(to_calls=False),
                    watcher.again(),
                ):
                    wrappers = subclasses.results(results)
            return _Ending(recorder, wrappers).capture(
                getattr(fn, "__name__", type(fn).__name__), results, epilogue
            )
        finally:
            recorder.cleanups.close()
            watcher.release()
            # The fakes' autograd nodes hold the recorder, in a cycle that the collector cannot see.
            recorder.operators.aliases, recorder.operators.failure = {}, None


def _update_together(targets: Any, values: Any, counted: Any) -> None:
    written, places, news = [], [], []
    for x, y, flag in zip(targets, values, counted):
        if x is not y and x.data_ptr() != y.data_ptr():
            places.append(x if flag else x.data)
            news.append(y)
        elif flag:  # a kernel has written there already
            written.append(x)
    torch.autograd.graph.increment_version(written)
    if places:
        with torch.no_grad():
            _foreach_copy_(places, news)


# `torch_calls.update` for several inputs, none of them tracked.
update_together = Symbol("update_together", Kind.OPAQUE, _update_together)
# Autograd refuses a write to such a view, as `chunk` and `unbind` make them.
_one_of_several = Symbol("mark_one_of_several_views", Kind.OPAQUE, mark_one_of_several_views)
_item = Symbol("item", Kind.OPAQUE, Tensor.item)


def _with_gaps(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == tuple(strides) else x.new_empty_strided(x.shape, strides).copy_(x)


# Kernels write no gaps, so a result of `empty_strided` that has them gets them back.
with_gaps = Symbol("with_gaps", Kind.OPAQUE, _with_gaps)


class _Ending:
    """Decides what the trace returns, and how the caller's tensors are made from that."""

    def __init__(self, recorder: Recorder, wrappers: dict[int, Result]) -> None:
        self.recorder, self.operators, self.wrappers = recorder, recorder.operators, wrappers
        self.effects = Builder()
        self.outputs: list[tuple[Value, Value, bool, Storage]] = []  # in the trace, in the effects, ...
        self.real: dict[Alias, Value] = {}
        self.spent = recorder.autograd.spent()

    @functools.cached_property
    def live(self) -> set[Value]:
        has_leaves = any(op.symbol is prims.watch for op in self.recorder.builder.ops)
        return self.recorder.autograd.live(own_leaves=False) if has_leaves else self.operators.active

    def _is_spent(self, fake: Tensor) -> bool:
        storage = self.operators.alias(fake).storage
        return fake.requires_grad and not storage.is_input and storage.value in self.spent

    def _output(self, value: Value, differentiable: bool, storage: Storage) -> Value:
        self.outputs.append((value, Value(value.type, "output"), differentiable, storage))
        return self.outputs[-1][1]

    def _has_history(self, fake: Tensor) -> bool:
        if self._is_spent(fake):
            return False
        if fake.requires_grad and id(fake) not in self.operators.inputs:
            if fake.is_leaf or self.operators.alias(fake).storage.value not in self.live:
                raise Unsupported("the result requires a gradient of a tensor that the function made itself")
            return True
        return fake.requires_grad

    def _write_back(self, items: list[Input]) -> None:
        """One call takes all the writes that autograd did not see."""
        together = []
        for item in items:
            storage = self.operators.alias(item.fake).storage
            tracked = storage.tracked and item.fake.requires_grad
            new = self._output(storage.value, tracked and storage.value in self.operators.active, storage)
            counted = item.fake.is_inference() or item.fake._version > 0
            target = self.operators.inputs[id(item.fake)]
            if not tracked and len(items) > 1:
                together.append((target, new, counted))
            else:
                self.effects.add(torch_calls.update, (target, new, tracked, counted), {}, None)
        if together:
            self.effects.add(update_together, tuple(zip(*together)), {}, None)

    def _result(self, fake: Tensor, siblings: list[Tensor]) -> Value:
        if self.recorder.autograd.has_grad(fake):
            raise Unsupported("a tensor that the function made outlives it with a `grad`")
        if self.operators.alias(fake).storage.is_view_in_eager:
            raise Unsupported("a view at a position that is a tensor outlives the call")
        value = self._tensor(fake, siblings)
        return (
            self.effects.add(with_freed_graph, (value,), {}, Value(value.type))
            if self._is_spent(fake)
            else value
        )

    def _wrapper(self, result: Result, siblings: dict[Storage, list[Tensor]]) -> Value:
        parts = [self._result(x, siblings[self.operators.alias(x).storage]) for x in result.parts]
        carriers = [self._output(value, True, Storage(value)) for value in result.carriers]
        return self.effects.add(result.wrap, (parts, result.sizes, carriers), {}, Value(parts[0].type))

    def _returned(self, leaf: Any, siblings: dict[Storage, list[Tensor]]) -> Any:
        if id(leaf) in self.wrappers:
            return self._wrapper(self.wrappers[id(leaf)], siblings)
        if isinstance(leaf, Tensor):
            return self._result(leaf, siblings[self.operators.alias(leaf).storage])
        return self._number(leaf)

    def _number(self, number: Any) -> Any:
        if type(number) is not Reading:
            return self.recorder.symbols.for_trace(number)
        value = self._tensor(number.held, [number.held])
        return self.effects.add(_item, (value,), {}, Value(value.type))

    def _tensor(self, fake: Tensor, siblings: list[Tensor]) -> Value:
        alias = self.operators.alias(fake)
        storage, root = alias.storage, alias.root
        is_one_of_several = fake.requires_grad and is_one_of_several_views(fake)
        if not storage.is_input and len(siblings) == 1 and alias.type.is_dense and not is_one_of_several:
            return self._output(self.operators.read(fake), self._has_history(fake), storage)
        if root not in self.real:
            self.real[root] = self._output(storage.value, any(map(self._has_history, siblings)), storage)
            if not root.type.is_dense and not may_overlap(root.type.shape, root.type.strides):
                given = self.real[root], root.type.strides
                self.real[root] = self.effects.add(with_gaps, given, {}, Value(root.type))
        for view, step, parent in reversed(list(alias.chain())):
            if view.unreadable:
                raise Unsupported(view.unreadable)
            is_linked = step.symbol.run is aten.detach.default and fake.requires_grad
            if fake.requires_grad and torch.is_grad_enabled() and not (step.tracked or is_linked):
                raise Unsupported("a view that was made under `no_grad` outlives the call")
            if view not in self.real:
                symbol = operator(aten.alias.default) if is_linked else step.symbol
                self.real[view] = self.effects.add(
                    symbol, (self.real[parent], *step.args), {}, Value(view.type)
                )
        if storage.value in self.operators.active and not fake.requires_grad:
            return self.effects.add(operator(aten.detach.default), (self.real[alias],), {}, Value(alias.type))
        if is_one_of_several:
            self.effects.add(_one_of_several, (self.real[alias],), {}, None)
        return self.real[alias]

    def _intermediates(self, results: list[Tensor]) -> dict[int, Value]:
        """Changed inputs and returned views that feed an output, whose gradient must pass through them."""
        updates = [op for op in self.effects.ops if op.symbol is torch_calls.update and op.args[2]]
        aliases = dict.fromkeys(self.operators.alias(fake) for fake in results if fake.requires_grad)
        views = [alias for alias in aliases if alias.parent and alias in self.real]
        if not (updates or views):
            return {}
        ops, found = self.recorder.builder.ops, {}
        roots = [value for value, _, differentiable, _ in self.outputs if differentiable]
        reached = ancestors(ops, roots, through_none=True)
        for view in sorted(views, key=lambda alias: len([*alias.chain()])):
            storage, is_current = view.storage, view.version == view.storage.version
            is_written_unseen = storage.is_input and storage.version and not storage.tracked
            is_own_value = view.value not in (storage.value, *roots)
            if is_current and is_own_value and view.value in reached and not is_written_unseen:
                found[len(self.outputs)] = self.real[view]
                self._output(view.value, True, storage)
                roots.append(view.value)
        read = {x for op in flatten(ops) if not reached.isdisjoint(op.outputs) for x in op.inputs}
        targets = {op.args[1]: op.args[0] for op in updates}
        changed = enumerate(self.outputs)
        return {
            p: targets[new] for p, (y, new, flag, _) in changed if flag and new in targets and y in read
        } | found

    def capture(self, name: str, results: list[Any], epilogue: Epilogue) -> Capture:
        recorder, operators = self.recorder, self.operators
        if recorder.doubtful_error is not None:
            raise recorder.doubtful_error
        for refusal in recorder.autograd.frozen.values():
            raise refusal
        if recorder.assumption is not None and communicates(Trace(name, (), tuple(recorder.builder.ops), ())):
            raise recorder.assumption  # if it failed, one rank alone could not run the call again
        tensors = {
            operators.inputs[id(i.fake)]: i
            for i in recorder.inputs.values()
            if id(i.fake) in operators.inputs
        }
        storages = {value: operators.alias(item.fake).storage for value, item in tensors.items()}
        saved = {item.storage for item in recorder.saved}
        for value, item in tensors.items():
            is_held = storages[value].version or storages[value] in saved
            if item.is_inference and is_held and not torch.is_inference_mode_enabled():  # unlike its fake
                raise Unsupported(f"{item.path} is an inference tensor, and is written or saved")
            self.real[operators.alias(item.fake)] = value
        self._write_back([item for value, item in tensors.items() if storages[value].version])
        siblings: dict[Storage, list[Tensor]] = {}
        plain = [
            *leaves([self.wrappers[id(x)].parts if id(x) in self.wrappers else x for x in results], Tensor)
        ]
        for fake in plain:
            siblings.setdefault(operators.alias(fake).storage, []).append(fake)
        returned = tuple(self._returned(leaf, siblings) for leaf in results)
        intermediates = self._intermediates(plain)
        outputs, received, differentiable, stored = zip(*self.outputs) if self.outputs else ((), (), (), ())
        recorder.autograd.require_saved_intact(y for y, flag in zip(outputs, differentiable) if flag)
        recorder.autograd.require_checkpoints_apart()
        ops = inline_escaping(recorder.builder.ops, outputs)
        used = {
            *leaves((outputs, returned), Value),
            *(v for op in (*ops, *self.effects.ops) for v in op.inputs),
        }
        inputs = tuple(value for value in tensors if value in used)
        taken = [tensors[value] for value in inputs]
        subclasses = recorder.subclasses
        owning = {key: given for key, given in subclasses.given.items() if subclasses.is_saved(given.fake)}
        others = (i for i in recorder.inputs.values() if i.formulas or i.item_name or id(i.fake) in owning)
        known = set(map(id, taken))
        taken += [item for item in others if id(item) not in known]
        place = {id(item.fake): position for position, item in enumerate(taken)}
        owners = {
            place[id(x)]: place[key]
            for key, given in owning.items()
            for x in given.parts
            if place.get(id(x), len(inputs)) < len(inputs)
        }
        dynamic = {item.path for item in taken if item.formulas}
        scalars = recorder.symbols.parameters
        trace = Trace(name, inputs, tuple(ops), outputs, scalars)
        requires_grad = tuple(value in operators.active for value in inputs)
        reachable = [*(storages[value] for value in inputs), *stored]
        carriers = subclasses.gradients.fetchers(is_tracked=any(differentiable))
        return Capture(
            trace=trace,
            effects=Trace("effects", (*inputs, *received), tuple(self.effects.ops), returned, scalars),
            prologue=recorder.watcher.prologue([item.path for item in taken], dynamic, carriers),
            epilogue=epilogue,
            symbols=recorder.symbols,
            inputs=taken,
            differentiable=differentiable,
            requires_grad=requires_grad,
            mutated=tuple(position for position, value in enumerate(inputs) if storages[value].version),
            intermediates=intermediates,
            owners=owners,
            has_subclasses=bool(self.wrappers or carriers or subclasses.given),
            savers=savers_of(trace, requires_grad, differentiable, reachable, recorder.autograd.saving_calls),
        )
