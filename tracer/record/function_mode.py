"""Listens above autograd: sees torch calls as the user wrote them, and swaps real tensors for fakes."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from tracefuse.tracer import prims, recurrence, torch_calls
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import Unsupported, user_line
from tracefuse.tracer.printing import is_printable
from tracefuse.tracer.state import libraries
from tracefuse.tracer.state.bytecode import passing_answer
from tracefuse.tracer.state.limits import CallCount
from tracefuse.tracer.state.proxies import real_type
from tracefuse.tracer.state.stores import Fields
from tracefuse.tracer.state.values import Origin, file_origin
from tracefuse.tracer.subclasses import has_wrapper, is_wrapper, overrides_functions, plain_parts
from tracefuse.tracer.torch_private import HigherOrderOperator
from tracefuse.tracer.trace import Op, Value, leaves, map_leaves, substituted
from tracefuse.tracer.traits import is_fused_attention, may_read_settings

from . import collectives, functionalize, on_device, recurrent
from .autograd import Autograd, DifferentiatingRecorder
from .inputs import Inputs
from .numbers import Number, plain
from .optimizers import counters
from .optimizers.factors import multiplied_out
from .optimizers.fused import unfused
from .readings import READERS, Readings
from .saved import Saved, saved_unseen
from .symbolic import NeedsSymbols, Symbols, Varying

_REFUSED = {
    reason: names.split()
    for reason, names in {
        "reads the values in a tensor": "tolist numpy __array__ __dlpack__ __repr__ __format__ __deepcopy__",
        "looks at a tensor's memory": "data_ptr untyped_storage storage _typed_storage is_set_to "
        "share_memory_ const_data_ptr",
        "changes what autograd does": "register_hook retain_grad register_post_accumulate_grad_hook",
    }.items()
}
_REFUSED_CALLS = {name: reason for reason, names in _REFUSED.items() for name in names}
_NO_HOOKS = ("_backward_hooks", None)
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_RECURRENT = [getattr(torch, name) for name in recurrence.CELLS]
# On fakes these raise where real tensors do, and the same error. Other functions may not.
_RAISES_AS_EAGER = re.compile(
    r"__get__|__(len|iter|getitem)__|size|stride|(view|reshape|expand)(_as)?|(un)?(squeeze|flatten)|permute"
    r"|transpose|t|select|narrow|broadcast_(to|tensors)|split|chunk|unbind"
)
# The fake of an input cannot answer these as the real tensor would, and no guard covers them.
_UNGUARDED = {"is_leaf", "_base", "_is_view", "_version", "storage_offset", "retains_grad"}
_UNGUARDED |= {"is_shared", "is_pinned", "output_nr", "_cdata"}


class _Offset(Fields):
    """A tensor subclass asks for that of the tensor that it wraps."""

    def read(self, owner: Any) -> dict[str, int]:
        return {"storage_offset": owner.storage_offset()}


_OFFSET = _Offset("storage_offset")


class Recorder(Inputs, TorchFunctionMode):
    """Groups operators under the call that ran them."""

    operators: DifferentiatingRecorder

    def __init__(
        self,
        symbols: Symbols,
        varying: Varying,
        subclasses: Callable[["Recorder"], Any],
        most_repeats: int | None = None,
    ) -> None:
        """`subclasses` makes the part that records through tensor subclasses, which is built on this one."""
        super().__init__(symbols, varying, DifferentiatingRecorder(symbols))
        self.builder = self.operators.builder
        self.cleanups = ExitStack()  # for when the recording ends, in whatever way
        self.autograd = Autograd(self)
        self.readings = Readings(self)
        self.subclasses = self.operators.subclasses = subclasses(self)
        self.saved: list[Saved] = []  # what eager would keep for backward
        self.functions_running = 0  # calls of an `autograd.Function`
        self._packed: dict[int, list[Saved]] = {}  # `saved`, by the id of what `pack` returned
        self._calls = CallCount(most_repeats)
        self.checkpoints: list[Any] = []  # something that stands for each checkpointed call
        self.checkpoint: Any = None  # the reentrant one that is running
        self.doubtful_error: Unsupported | None = None  # the break, if the program goes on after one
        self.assumption: Unsupported | None = None  # the break that an `assert` would have been

    @contextmanager
    def listening(self, to_calls: bool = True) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)
        with self.operators.listening(), hooks, self if to_calls else nullcontext():
            self._depth = private._len_torch_dispatch_stack()
            self._began_in_a_function = is_inside_a_function()
            yield

    @contextmanager
    def saving_plainly(self) -> Iterator[None]:
        """Keep what a Function saves from a checkpoint, whose code would run again to record backward."""
        hooks, outer, packed = private.saved_tensor_hooks(True), self.checkpoint, len(self.saved)
        if hooks is None or getattr(hooks[0], "__module__", None) != CheckpointFunction.__module__:
            yield
            return
        self.checkpoint = outer or hooks[0]
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
                yield
        finally:
            self.checkpoint = outer
            del self.saved[packed:]

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """For code of ours that the run calls."""
        self.watcher.pause()
        try:
            with private.DisableTorchFunction():
                yield
        finally:
            self.watcher.resume()

    def check_settings(self, op: Op) -> None:
        """The op will run under the caller's settings and on the caller's stream."""
        device_types = {value.device.type for value in (*op.inputs, *op.outputs)}
        if "cuda" in device_types:
            self.watcher.libraries.require_same_streams()
        if may_read_settings(op):
            self.watcher.libraries.require_unchanged(device_types)
        if is_fused_attention(op) or op.symbol.run is torch_calls.aten._safe_softmax.default:
            for setting in libraries.ATTENTION:
                self.watcher.setting(setting.name, setting.get)

    def pack(self, fake: Tensor) -> Tensor:
        if id(fake) not in self.operators.aliases and not is_wrapper(fake):
            self.saved.append(Saved(fake))
            return fake
        with private.DisableTorchFunction():
            storages = [self.operators.alias(part).storage for part in plain_parts(fake)]
            saved = [Saved(fake, storage, fake._version, storage.unnoticed) for storage in storages]
            packed = fake.detach()
        self.saved += saved
        self._packed[id(packed)] = saved
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        self.subclasses.gradients.note_unpacked(self._packed.get(id(packed), []))
        return packed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private._len_torch_dispatch_stack() < self._depth:  # the operator recorder itself is calling
            return func(*args, **(kwargs or {}))
        if self.subclasses.depth:
            return func(*args, **(kwargs or {}))
        if any(map(overrides_functions, types)) and private._is_torch_function_enabled():
            return NotImplemented  # the subclass goes first, and we hear of the calls that it makes
        self.watcher.pause()
        try:
            recorded = len(self.builder.ops)
            result = self._call(func, args, kwargs or {})
            if len(self.builder.ops) > recorded:
                self._calls.add(sys._getframe(1))
            # As in `self.weight.contiguous() is self.weight`. A Function must not be handed a real tensor.
            is_swapped = args and not self.functions_running
            return args[0] if is_swapped and result is self._swaps.get(id(args[0]), self) else result
        except Unsupported as failure:
            self.operators.failure = failure
            self.watcher.insist(failure)
            raise
        finally:
            self.watcher.resume()

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if private._are_functorch_transforms_active() or private.forward_ad_level() >= 0:
            raise Unsupported("a torch.func transform or forward-mode AD is in use")
        if is_inside_a_function() and not self.functions_running and not self._began_in_a_function:
            raise Unsupported("an autograd.Function is called through an alias of `apply`, unseen")
        if private.is_python_dispatch_off():
            raise Unsupported("the program switches Python dispatch off")
        if name in _REFUSED_CALLS or isinstance(func, HigherOrderOperator):
            raise Unsupported(f"{name} {_REFUSED_CALLS.get(name, 'is a higher-order operator')}")
        args, kwargs = self.swapped((args, kwargs))
        self.builder.line, self.builder.checkpoint = user_line(), self.checkpoint_number()
        if func in _RECURRENT:
            if recurrent.has_rule(self, name, args, kwargs):
                return self._grouped(recurrent.layers, (self, name, *args), {})
            if name == "lstm" or not args[0].is_cpu:
                raise Unsupported(f"{name} keeps a workspace whose size only its library knows")
        if func in (Tensor.backward, torch.autograd.backward):
            return self.autograd.backward(*args, **kwargs)
        if func is torch.autograd.grad:
            return self.autograd.grad(*args, **kwargs)
        if name in ("__set__", "__delete__"):
            return self._set(args[0], func.__self__.__name__, args[1] if len(args) > 1 else None)
        if name == "requires_grad_":
            self._set(
                args[0], "requires_grad", args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            )
            return args[0]
        if name == "__get__" or name in _UNGUARDED:
            attribute = func.__self__.__name__ if name == "__get__" else name
            if attribute in ("grad", "_grad"):
                return self.autograd.grad_of(args[0])
            if attribute == "data":
                return self._data_of(args[0], func)
            if attribute == "is_leaf" and id(args[0]) in self.paths:
                return self.autograd.is_leaf(args[0])
            # Hooks may be put on it, unseen. A checkpoint in torch 2.11 asks for that of an empty token.
            if attribute == "grad_fn" and args[0].shape != (0,) and not self.autograd.is_leaf(args[0]):
                raise Unsupported("the program uses the `grad_fn` of a tensor")
            if attribute == "storage_offset":
                if file_origin(sys._getframe(2).f_code.co_filename) is Origin.TRACING:
                    return func(*args)  # torch looks for symbols in it, which eager does not do
                if id(args[0]) in self.operators.inputs:
                    return self.watcher.field_of(self.paths[id(args[0])], attribute, _OFFSET)
            if attribute in _UNGUARDED and any(alias.storage.is_input for alias in self._aliases(args[0])):
                raise Unsupported(f"the program reads `{attribute}` of an input")
        if name == "detach_" and (args[0].requires_grad or args[0]._is_view() or id(args[0]) in self.paths):
            raise Unsupported("detach_ changes what autograd does")
        if name == "is_inference":
            root = self._aliases(args[0])[0].root
            given = (i for i in self.inputs.values() if id(i.fake) in self.operators.inputs)
            return next((i.is_inference for i in given if self.operators.alias(i.fake) is root), func(*args))
        if name != "detach" and has_wrapper((args, kwargs)):
            return self._on_wrappers(unfused(func), *multiplied_out(name, args, kwargs))
        if name == "detach":
            return self._detached(args[0], func)
        if name in READERS and (value := self._read(name, args, kwargs, sys._getframe(2))) is not None:
            return value
        # Torch checks neither of these for a fake.
        if name in ("quantile", "nanquantile"):
            q = args[1] if len(args) > 1 else kwargs.get("q")
            if isinstance(q, Tensor):
                self.assume(((q >= 0) & (q <= 1)).all(), True)
        if name == "one_hot":
            args, kwargs = self._checked_labels(*args, **kwargs), {}
        args, kwargs = multiplied_out(name, *self.readings.as_tensors(name, args, kwargs))
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            view, rest = on_device.selected(args[0], index)
            if rest is not index:
                args, index = (view, rest, *args[2:]), rest
            at_positions = on_device.has_only_positions(index)
            if name == "__getitem__" and at_positions:
                return self._picked(args[0], index)
            if name == "__setitem__" and _is_plain_assignment(args[0], index, args[2], at_positions):
                return self._setitem(args[0], index, args[2])
        if name in _FROM_DATA and args:
            *owner, data = args
            if not kwargs.get("requires_grad") and on_device.has_few_varying_numbers(data):
                return on_device.spelled_out(lambda zeros: func(*owner, zeros, **kwargs), data)
        if name in _FROM_DATA and any(real_type(x) is not float for x in leaves((args, kwargs), Number)):
            args, kwargs = map_leaves((args, kwargs), Number, plain)  # NumPy's floats decide the dtype
        if func in (torch.nn.functional.dropout, torch.dropout) and _drops_nothing(*args, **kwargs):
            with private.no_python_dispatcher():  # its version copies the input, which eager returns itself
                return self._grouped(func, args, kwargs)
        result = self._grouped(unfused(func), args, kwargs)
        # A checkpoint makes an empty token in this way.
        if kwargs.get("requires_grad") is True and isinstance(result, Tensor) and result.shape != (0,):
            self.autograd.add_leaf(result)
        return result

    def _aliases(self, x: Tensor) -> list[functionalize.Alias]:
        return [self.operators.alias(part) for part in plain_parts(x)]

    def _on_wrappers(self, func: Any, args: Any, kwargs: Any) -> Any:
        """No op stands for such a call, as its arguments are not in the trace."""
        storages = [alias.storage for x in leaves(args, Tensor) for alias in self._aliases(x)]
        versions = [(storage, storage.version) for storage in storages]
        with self._noting_errors(func), self.saving_plainly():
            packed = len(self.saved)
            result = func(*args, **kwargs)
            self.subclasses.gradients.note_statistics(self.saved[packed:])
        self.subclasses.gradients.settle()
        self._check_call(versions, has_ops=True)
        return result

    def _read(self, name: str, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """The answer to `item()` or its kin, if the recording can go on without the tensor's value."""
        earlier = self.readings.next_at(caller)
        if name == "allclose":
            return self.readings.allclose(args, kwargs, earlier)
        fake = args[0]
        if name == "item" and (count := self._count(fake)) is not None:
            return count
        if name == "__bool__" or (name == "item" and fake.dtype is torch.bool):
            answer = passing_answer(caller.f_code, caller.f_lasti)  # with the other, the program would raise
            if answer is not None and self.assume(fake, answer):
                return answer
        if type(earlier) is float and self.symbols.env is None:
            raise NeedsSymbols("a float is read")
        return None if earlier is None else self.readings.read(fake, name, earlier)

    def can_assume(self, condition: Any) -> bool:
        is_nested = self.functions_running or self.operators.transforms_running
        if is_nested or not self.operators.follows_autograd or condition.numel() != 1:
            return False
        return condition.constant is None and not condition.is_meta

    def assume(self, condition: Any, answer: bool) -> bool:
        """Have the trace check that `condition` is `answer`, if it can."""
        if not self.can_assume(condition):
            return False
        value = self.operators.read(condition, with_gradient=False)
        self.builder.add(torch_calls.require, (value, answer), {}, None)
        self.assumption = Unsupported("the program depends on the values in a tensor")
        return True

    def _checked_labels(self, input: Tensor, num_classes: int = -1) -> tuple[Tensor, int]:
        """The arguments of `one_hot`, with a fault for a label that is no class."""
        if num_classes < 0 or input.dtype != torch.int64 or input.is_meta or input.numel() == 0:
            return input, num_classes
        return self.checked(input, (input >= 0) & (input < num_classes)), num_classes

    def checked(self, x: Tensor, valid: Tensor) -> Tensor:
        """`x`, which has no gradient, and a fault unless it is `valid` everywhere."""
        operands = [self.operators.read(fake) for fake in (x, valid)]
        with self.builder:
            return self.autograd.tensor(prims.check(*operands), False)

    def _picked(self, source: Tensor, index: tuple[Any, ...]) -> Tensor:
        result = on_device.picked(source, index)
        whole, part = (self.operators.alias(fake).storage for fake in (source, result))
        whole.sealed = part.sealed = "memory is written that a view at a position that is a tensor shows"
        part.is_view_in_eager = True
        return result

    def _set(self, fake: Tensor, attribute: str, value: Any) -> None:
        if attribute in ("grad", "_grad"):
            self.autograd.set_grad(fake, value)
        elif attribute == "requires_grad":
            if value != fake.requires_grad:
                self.autograd.set_requires_grad(fake, value)
        # A needless `Module.to` and `x.data -= y` assign the same data, and `mark_dirty` assigns no hooks.
        elif not (self._is_data_of(fake, value) if attribute == "data" else (attribute, value) == _NO_HOOKS):
            raise Unsupported(f"the program sets `{attribute}` of a tensor")

    def _data_of(self, fake: Tensor, getter: Any) -> Tensor:
        if self.operators.transforms_running > 1 and fake.requires_grad:
            raise Unsupported("`data` stops only the innermost derivative; use `detach()`")
        data = self._detached(fake, getter)
        for alias in self._aliases(data):
            alias.is_data |= alias.parent is not None
        return data

    def _detached(self, fake: Tensor, func: Any) -> Tensor:
        """A custom backward is recorded without autograd, but a second derivative must stop here."""
        if is_wrapper(fake):
            return func(fake)
        result = self._grouped(func, (fake,), {})
        if not self.operators.follows_autograd:
            alias = self.operators.alias(result)
            alias.step, alias.version = functionalize.ViewStep(prims.stop_gradient, (), False), -1
        return result

    def _is_data_of(self, fake: Tensor, data: Tensor) -> bool:
        def is_same(new: functionalize.Alias, old: functionalize.Alias) -> bool:
            is_detached = new.step is not None and new.step.symbol.run is torch_calls.aten.detach.default
            return new is old or (is_detached and new.parent is old)

        return type(data) is type(fake) and all(map(is_same, self._aliases(data), self._aliases(fake)))

    def checkpoint_number(self) -> int | None:
        """Which checkpointed call is running, if any."""
        checkpoint = self.checkpoint
        hooks = private.saved_tensor_hooks(True)
        if hooks is not None and hooks[0] != self.pack:
            if getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
                raise Unsupported("the program sets hooks for saved tensors")
            checkpoint = checkpoint or hooks[0]
        if checkpoint is None:
            return None
        if checkpoint not in self.checkpoints:
            self.checkpoints.append(checkpoint)
        return self.checkpoints.index(checkpoint)

    def _count(self, fake: Tensor) -> Number | None:
        alias = self.operators.alias(fake)
        found = None if alias.parent else counters.increments(alias.storage.value, self.builder.producers)
        if found is None:
            return None
        values = self.operators.inputs
        item = next((i for i in self.inputs.values() if values.get(id(i.fake)) is found[0]), None)
        if item is None or item.is_argument or item.fake.requires_grad:
            return None
        if self.symbols.env is None:
            raise NeedsSymbols(f"{item.path} is read")
        item.item_name = f"item{list(self.inputs).index(item.path)}"
        with private._disable_current_modes():
            count = Number(self.symbols, item.item_name, self.watcher.value_at(item.path).item())
        for amount in found[1]:
            count = self.symbols.derive(counters.add_rounded, count, amount, fake.dtype)
        return count

    def _grouped(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Make the call, and record it as one op over the operators that it ran."""
        current = lambda fake: self.operators.alias(fake).read()  # noqa: E731
        with self.builder:
            operands, options = self.symbols.for_trace(map_leaves((args, kwargs), Tensor, current))
        versions = [(a.storage, a.storage.version) for a in map(self.operators.alias, leaves(args, Tensor))]
        children: list[Any] = []
        packed = len(self.saved)
        try:
            with self._noting_errors(func), self.builder.nested() as children:
                result = func(*args, **kwargs)
                with self.builder:
                    values = map_leaves(result, Tensor, lambda x: None if is_wrapper(x) else current(x))
        except Exception:
            self.builder.ops += children
            raise
        saved = self.saved[packed:] or (saved_unseen(result) if children else [])
        self.autograd.note_saved(leaves(values, Value), saved)
        self._check_call(versions, bool(children))
        symbol = torch_calls.function(func) if children and not has_wrapper(result) else None
        pure = all(storage.version == version for storage, version in versions) and "out" not in kwargs
        if symbol and pure and private._is_any_autocast_enabled():
            operands, options, pure = self._after_autocast(operands, options, values, children)
        if symbol and pure and is_printable((operands, [*options.values()])):
            self.builder.group(symbol, operands, options, values, children)
        else:
            self.builder.ops += children
        return result

    @contextmanager
    def _noting_errors(self, func: Any) -> Iterator[None]:
        """The user's code may catch one and go on."""
        try:
            yield
        except Exception:
            if not _RAISES_AS_EAGER.fullmatch(getattr(func, "__name__", "")):
                self.doubtful_error = Unsupported("the program catches an error that a fake tensor raised")
                self.watcher.insist(self.doubtful_error)
            raise

    def _check_call(self, versions: list[tuple[functionalize.Storage, int]], has_ops: bool) -> None:
        """`versions` are those of the arguments before it."""
        if self.builder.checkpoint is not None and any(s.is_input and s.version != v for s, v in versions):
            raise Unsupported("a checkpointed call changes state, which eager's backward does a second time")
        if has_ops and collectives.would_catch_an_error():
            self.assumption = Unsupported("the program communicates, and catches the errors of torch calls")

    def _after_autocast(self, operands: Any, options: Any, values: Any, children: list[Any]) -> Any:
        """Take the casts of the arguments out of a call, and say whether it then needs no autocast."""
        origins = {value: value for value in leaves((operands, options), Value)}
        casts = (prims.stop_gradient.run, torch_calls.aten._to_copy.default)
        while children and children[0].symbol.run in casts and children[0].inputs[0] in origins:
            origins[children[0].result] = origins[children[0].inputs[0]]
            self.builder.ops.append(children.pop(0))
        operands, options = substituted((operands, options), {old: new for new, old in origins.items()})
        given = {value.dtype for value in leaves((operands, options), Value)}
        is_plain = all(y.dtype in given for y in leaves(values, Value) if y.dtype.is_floating_point)
        return operands, options, is_plain and all(op.symbol.run is not casts[1] for op in children)

    def _setitem(self, target: Tensor, index: Any, value: Any) -> None:
        if (
            isinstance(value, Tensor)
            and self.operators.alias(value).storage is self.operators.alias(target).storage
        ):
            return self._grouped(Tensor.__setitem__, (target, index, value), {})
        self.operators.refuse_partial_overlap([target], leaves(index, Tensor))
        operands = self.operators.operands((target, index, value))
        packed = len(self.saved)
        plain_index = tuple(0 if on_device.is_position(item) else item for item in index)
        with self.operators.muting():
            target[plain_index] = value
        with self.builder:
            new = functionalize.assign(*operands)
        self.autograd.note_saved([new], self.saved[packed:] or saved_unseen(target))
        self.operators.propagate(operands, new)
        self.operators.write(target, new)


def is_inside_a_function() -> bool:
    """Torch switches forward gradients off while the `forward` of an `autograd.Function` runs."""
    return not private._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _drops_nothing(input: Any = None, p: Any = None, train: Any = True, **options: Any) -> bool:
    return not options.get("training", train) or (not isinstance(p, Tensor) and p == 0)


def _is_plain_assignment(target: Tensor, index: tuple[Any, ...], value: Any, at_positions: bool) -> bool:
    """Whether `copy_with_setitem` can take this as written. Torch takes the other forms apart first."""

    def is_plain(item: Any) -> bool:
        if isinstance(item, Tensor):
            return (item.ndim > 0 or at_positions) and item.device == target.device
        return on_device.is_basic(item)

    plain_value = (
        value.device == target.device if isinstance(value, Tensor) else type(value) in (bool, int, float)
    )
    return plain_value and all(map(is_plain, index))
