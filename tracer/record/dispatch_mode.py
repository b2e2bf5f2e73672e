"""Listens below autograd, and turns the operators that run on fake tensors into functional ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import indexing, prims, torch_calls
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import ReadsValue, Unsupported, UnsupportedContext
from tracefuse.tracer.expr import Size, same
from tracefuse.tracer.layout import may_overlap, span
from tracefuse.tracer.subclasses import is_wrapper, is_wrapper_class
from tracefuse.tracer.tensors import has_lazy_sign
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    UnsupportedOperatorException,
)
from tracefuse.tracer.trace import Builder, Op, Value, leaves, map_leaves, running
from tracefuse.tracer.traits import COLLECTIVE_NAMESPACES, has_gradient, is_shape_only

from . import collectives, real_layouts
from .fakes import forget_constants
from .functionalize import Alias, ViewStep
from .optimizers import foreach
from .scalar_guards import with_special_values_fixed
from .symbolic import Symbols

_UNRECORDED = {
    torch.ops.prim.device.default,
    torch.ops.profiler._record_function_enter_new.default,
    torch.ops.profiler._record_function_exit._RecordFunction,
}
_READ_ONE_VALUE = (aten._local_scalar_dense.default, aten.allclose.default)
_CPU, _CURRENT_GPU = (
    torch.device("cpu"),
    torch.device("cuda"),
)  # the function may make another one current for a while


class OperatorRecorder(TorchDispatchMode):
    """Knows the value behind each fake tensor, and adds an op to `builder` for each operator."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self.symbols = symbols
        self.builder = Builder()
        self.aliases: dict[int, tuple[Tensor, Alias]] = {}
        self.inputs: dict[int, Value] = {}
        self.active: set[Value] = set()  # values that a gradient can flow through
        self.resolved: set[int] = set()  # copies that resolve a lazy sign below autograd, unknown to it
        self.unlinked: set[Value] = set()  # made in the forward of an `autograd.Function`
        self.follows_autograd = True  # mark where autograd stops gradients
        self.muted = False
        self._borrowed: list[tuple[Tensor, Tensor]] = []  # constants from `from_numpy`, and their copies
        self.on_op: Callable[[Op], None] = lambda op: None
        self.failure: Unsupported | None = None
        self.subclasses: Any = None  # runs the operators that are given tensor subclasses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo never traces a recording, and wrapping every call for it costs time

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(running())
            if self.symbols.env is not None:
                stack.enter_context(private.enable_python_dispatcher())
            stack.enter_context(self.symbols.mode)
            stack.enter_context(self)
            yield
        if self.failure is not None:
            raise self.failure
        self._require_arrays_unchanged()

    @contextmanager
    def muting(self) -> Iterator[None]:
        was, self.muted = self.muted, True
        try:
            yield
        finally:
            self.muted = was

    # Fake tensors and their values

    def add_input(self, fake: Tensor, value: Value) -> Value:
        self.inputs[id(fake)] = value
        self.bind(fake, Alias.fresh(value, is_input=True))
        if fake.requires_grad:
            self.active.add(value)
        if has_lazy_sign(fake):
            storage, resolved = self.alias(fake).storage, Value(value.type.dense())
            storage.value = self.builder.add(torch_calls.resolve, (value,), {}, resolved)
            storage.sealed = "an input that is lazily conjugated or negated is written"
            self.propagate(value, resolved)
        return value

    def bind(self, fake: Tensor, alias: Alias) -> None:
        self.aliases[id(fake)] = fake, alias

    def alias(self, fake: Tensor) -> Alias:
        if id(fake) not in self.aliases:
            if is_wrapper(fake):
                raise UnsupportedContext(f"this use of a {type(fake).__name__} cannot be recorded")
            raise Unsupported("a tensor comes from a place that the recorder cannot see")
        return self.aliases[id(fake)][1]

    def read(self, fake: Tensor, with_gradient: bool = True) -> Value:
        """The current value of `fake`, cut off from gradients wherever autograd cuts it off."""
        alias = self.alias(fake)
        with self.builder:
            value = alias.read()
            if not self.follows_autograd:
                return value
            if alias.storage.value not in self.active:
                if with_gradient and alias.storage.value in self.unlinked and fake.requires_grad:
                    raise Unsupported(
                        "an operator has its gradient from an autograd.Function that runs unseen"
                    )
                return value
            if with_gradient and self._passes_gradients(fake, alias):
                self.active.add(value)
                return value
            return prims.stop_gradient(value)

    def _passes_gradients(self, fake: Tensor, alias: Alias) -> bool:
        if id(fake) in self.resolved or not fake.requires_grad:
            return id(fake) in self.resolved
        if alias.storage.version and fake._is_view():
            return alias.has_history  # `is_leaf` would rebuild its grad_fn, which fails below autograd
        step = alias.base.step
        if alias.base is not alias and step is not None and step.symbol.run is not aten.detach.default:
            return False  # a view of a view that was made under `no_grad`
        return id(fake) in self.inputs or not fake.is_leaf

    def operands(self, tree: Any) -> Any:
        tracking = torch.is_grad_enabled()
        return self.symbols.for_trace(map_leaves(tree, Tensor, lambda fake: self.read(fake, tracking)))

    @property
    def _is_in_a_subclass(self) -> bool:
        """Whether a `__torch_dispatch__` is calling, below autograd."""
        return self.subclasses is not None and self.subclasses.depth > 0

    def _is_unseen(self, alias: Alias) -> bool:
        """Whether autograd does not see a write to `alias`."""
        return not torch.is_grad_enabled() or (alias.storage.value in self.active and not alias.has_history)

    def write(self, fake: Tensor, value: Value) -> None:
        alias = self.alias(fake)
        was_active, unseen = alias.storage.value in self.active, self._is_unseen(alias)
        if unseen and value in self.active and self.follows_autograd:
            raise Unsupported("a detached tensor is given a gradient history of its own by an in-place op")
        with self.builder:
            alias.write(value, keep_gradient=unseen and was_active and self.follows_autograd)
        alias.storage.unnoticed += self._is_in_a_subclass  # a part's version does not count such a write
        if not unseen:
            alias.storage.tracked, alias.storage.last_write_base = True, alias.base
        if was_active or value in self.active:
            self.active.add(alias.storage.value)

    def propagate(self, inputs: Any, outputs: Any) -> None:
        if not self.active.isdisjoint(leaves(inputs, Value)):
            self.active.update(filter(has_gradient, leaves(outputs, Value)))

    def _add(self, symbol: Any, args: Any, kwargs: Any, fakes: Any) -> Any:
        result = self.builder.add(symbol, args, kwargs, map_leaves(fakes, Tensor, self._value_like))
        self.on_op(self.builder.ops[-1])
        if not private._is_fwd_grad_enabled():
            self.unlinked.update(leaves(result, Value))
        if not is_shape_only(self.builder.ops[-1]):
            self.propagate((args, kwargs), result)
        return result

    def _value_like(self, fake: Tensor) -> Value:
        if fake.layout != torch.strided or fake.is_nested or fake.is_quantized:
            raise Unsupported("sparse, nested and quantized tensors are not recorded")
        return Value(self.symbols.type_of(fake))

    def _bind_fresh(self, fakes: Any, values: Any) -> None:
        for fake, value in zip(leaves(fakes, Tensor), leaves(values, Value)):
            self.bind(fake, Alias.fresh(value))

    # Operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.muted or func in _UNRECORDED:
            return func(*args, **kwargs)
        try:
            if self.subclasses is not None:
                self.subclasses.gradients.settle(is_final=False)
                if any(map(is_wrapper_class, types)):
                    return self.subclasses.dispatch(func, args, kwargs)
            return self._dispatch(func, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            refusal = ReadsValue if func in _READ_ONE_VALUE else Unsupported
            self.failure = refusal(f"the program depends on the values in a tensor ({func})")
        except UnsupportedOperatorException:
            self.failure = Unsupported(f"{func} has no fake implementation")
        except Unsupported as failure:
            self.failure = failure
        raise self.failure

    def _dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._constant(args[0])
        if func is aten._conj.default and isinstance(args[0], complex):  # in the backward of `z * 1j`
            with self:
                return aten.full.default([], args[0].conjugate(), dtype=torch.complex128, device=_CPU)
        for tensor in leaves((args, kwargs), Tensor):
            self.alias(tensor)
        if kwargs.get("device") == _CURRENT_GPU and torch.cuda.is_initialized():
            kwargs = kwargs | {"device": torch.device("cuda", torch.cuda.current_device())}
        if func.namespace in COLLECTIVE_NAMESPACES:
            return self._collective(func, args, kwargs)
        if func.namespace == "prims" or torch.is_inference_mode_enabled() or self._is_in_a_subclass:
            # Torch's reference primitives, and the composites that autograd would have taken apart.
            with self:
                result = getattr(func, "impl_aten", func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.__name__.startswith("_foreach_"):
            with self:
                if (result := foreach.unrolled(func, args, kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.inplace_view in func.tags:
            return self._view_in_place(func, args, kwargs)
        if torch_calls.is_view(func):
            return self._view(func, args, kwargs)
        if func is aten.copy_.default and self._is_same_view(*args[:2]):
            return func(*args, **kwargs)  # how `x[i] += y` ends
        if self.symbols.env is not None:
            args, kwargs = with_special_values_fixed(self.symbols, func, args, kwargs)
        operands, options = self.operands((args, kwargs))
        if slots := torch_calls.written_slots(func, args, kwargs):
            return self._mutation(func, args, kwargs, slots, operands, options)
        result = real_layouts.fake_result(func, args, kwargs)
        if func is aten.clone.default and has_lazy_sign(args[0]) and operands[0] in self.active:
            self.resolved.add(id(result))
        if result is None or any(True for _ in leaves(result, Tensor)):
            if any(id(fake) in self.aliases for fake in leaves(result, Tensor)):
                raise Unsupported(f"{func} returns one of its arguments without saying so")
            self._bind_fresh(result, self._add(operator(func), operands, options, result))
        return result

    def _collective(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if self.builder.checkpoint is not None:
            raise Unsupported("a checkpointed call communicates, which eager's backward does a second time")
        forget_constants(args)  # or torch would really communicate, and trust their values after
        operands, options = self.operands((args, kwargs))
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in leaves(args, Tensor))
        if func.namespace == "c10d":
            if has_gradient:
                raise Unsupported(f"{func} has no gradient, and is given a tensor that requires one")
            with self, torch.no_grad():
                return collectives.as_functional(func, args, lambda x, new: self.write(x, self.read(new)))
        collectives.require_recordable(func, has_gradient)
        result = func(*args, **kwargs)
        values = self._add(operator(func), operands, options, result)
        self._bind_fresh(result, values)
        if func.overloadpacket.__name__ == "wait_tensor" and not self.alias(args[0]).storage.is_input:
            self.write(args[0], values)  # it returns its argument, which the program may go on using
        return result

    def _is_same_view(self, a: Tensor, b: Any) -> bool:
        """Whether `a` and `b` are the same elements, and autograd follows both alike."""
        if not isinstance(b, Tensor) or self.alias(a).storage is not self.alias(b).storage:
            return False
        linked = self.alias(a).base is self.alias(b).base
        return _geometry(a) == _geometry(b) and (linked or self.alias(a).storage.value not in self.active)

    def _constant(self, real: Tensor) -> Tensor:
        with private._disable_current_modes():
            data = real.clone()
            fill = data.item() if data.numel() == 1 else None
            is_borrowed = not real.untyped_storage().resizable()
        fake = aten.lift_fresh.default(real)
        if fill is None:
            value = self._add(torch_calls.constant, (data,), {}, fake)
        else:
            value = self._add(prims.full, (tuple(data.shape), fill, data.dtype, data.device), {}, fake)
        self._bind_fresh(fake, value)
        if is_borrowed:
            self.alias(fake).storage.sealed = "a tensor is written that shares a NumPy array's memory"
            self._borrowed.append((real, data))
        return fake

    def _require_arrays_unchanged(self) -> None:
        for real, copy in self._borrowed:
            if real.numpy().tobytes() != copy.numpy().tobytes():
                raise Unsupported("a NumPy array is written whose memory a tensor shares")

    def _mutation(self, func: Any, args: Any, kwargs: Any, slots: Any, operands: Any, options: Any) -> Any:
        targets = tuple(args[slot] if isinstance(slot, int) else kwargs[slot] for slot in slots)
        written = list(leaves(targets, Tensor))
        self.refuse_partial_overlap(written, leaves((args, kwargs), Tensor))
        result = real_layouts.fake_result(func, args, kwargs)
        for fake in written:
            if self.symbols.type_of(fake).shape != self.symbols.settled(self.alias(fake).type.shape):
                raise Unsupported(f"{func} resizes its output")
        pure = torch_calls.out_of_place(func)
        if torch_calls.is_random(func) and not all(self.alias(x).type.is_contiguous for x in written):
            pure = None  # it would fill another layout, in another order
        if pure is None or len(written) != len(slots):
            if len(slots) > 1 and any(fake.shape == (0,) for fake in written):
                raise Unsupported(f"{func} may resize the empty tensor that it writes to")
            fresh = torch_calls.fresh_results(func, result)
            new, others = self._add(
                torch_calls.on_copies(func, slots), operands, options, (self._dense(targets), fresh)
            )
            self._bind_fresh(fresh, others)
        else:
            args, operands = (torch_calls.with_defaults(func, pure, tuple(a)) for a in (args, operands))
            kwargs, options = ({k: v for k, v in d.items() if k not in slots} for d in (kwargs, options))
            new = self._add(operator(pure), operands, options, pure(*args, **kwargs))
            if isinstance(slots[0], str):
                self._refuse_doubtful_out(pure, written, new, leaves((args, kwargs), Tensor))
        for fake, value in zip(written, leaves(new, Value)):
            if not torch.can_cast(value.dtype, fake.dtype):
                raise Unsupported(f"{func} cannot store its result in {fake.dtype}")
            if value.dtype != fake.dtype:
                with self.builder:
                    value, wider = prims.convert(value, fake.dtype), value
                self.propagate(wider, value)
            self.write(fake, value)
            self.alias(fake).storage.unnoticed += func in torch_calls.BATCH_NORMS
        return result

    def _refuse_doubtful_out(
        self, pure: OpOverload, outs: list[Tensor], new: Any, read: Iterator[Tensor]
    ) -> None:
        """Eager raises for many of these, and fake tensors do not say for which."""
        if any(out.dtype != value.dtype for out, value in zip(outs, leaves(new, Value))):
            raise Unsupported(f"`out` has another dtype than the result of {pure}")
        storages = {self.alias(out).storage for out in outs}
        if torch.Tag.pointwise not in pure.tags and any(self.alias(x).storage in storages for x in read):
            raise Unsupported(f"`out` shares memory with an argument of {pure}")

    def _dense(self, fakes: Any) -> Any:
        return map_leaves(
            fakes, Tensor, lambda fake: self.symbols.fake_of(self.symbols.type_of(fake).dense())
        )

    def refuse_partial_overlap(self, written: Sequence[Tensor], arguments: Iterator[Tensor]) -> None:
        """Eager raises, or gives a result that depends on its loop order: leave that to eager."""
        others = list(arguments)
        for fake in written:
            alias = self.alias(fake)
            if any(not t.is_dense and may_overlap(t.shape, t.strides) for t in (alias.type, alias.root.type)):
                raise Unsupported("an in-place op writes to a tensor whose elements share memory")
            for other in others:
                if other is not fake and self.alias(other).storage is alias.storage and _clash(fake, other):
                    raise Unsupported("an in-place op reads memory that it partly overwrites")

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        parent, result = self.alias(args[0]), func(*args, **kwargs)
        if isinstance(result, Tensor):
            if result is not args[0]:
                self.bind(result, self._stepped(parent, func, args, kwargs, result))
            return result
        with self.builder:
            whole = parent.replay()
        values = self._add(operator(func), (whole, *self.symbols.for_trace(args[1:])), kwargs, result)
        dim = _positional(func, args, kwargs)[-1]
        start: Size = 0
        for position, (fake, value) in enumerate(zip(result, values)):
            if func is aten.unbind.int:
                step = ViewStep(operator(aten.select.int), (dim, position), torch.is_grad_enabled())
            else:
                end = start + value.shape[dim]
                step, start = (
                    ViewStep(operator(aten.slice.Tensor), (dim, start, end, 1), torch.is_grad_enabled()),
                    end,
                )
            self.bind(fake, Alias(parent.storage, value.type, parent, step, value, parent.storage.version))
        return result

    def _stepped(self, parent: Alias, func: Any, args: Any, kwargs: Any, result: Tensor) -> Alias:
        type = self._value_like(result).type
        tracked = torch.is_grad_enabled() and func is not aten.detach.default
        arguments = self.symbols.for_trace(_positional(func, args, kwargs)[1:])
        if func is not aten.as_strided.default:
            return parent.view(ViewStep(operator(func), arguments, tracked), type)
        root, offset = parent.root, self.symbols.for_trace(result.storage_offset())
        alias = root.view(ViewStep(indexing.strided, (type.shape, type.strides, offset), tracked), type)
        alias.base = parent.base if tracked else alias
        last = offset + span(type.shape, type.strides) - 1
        known = root.type.is_dense and root.type.dtype == type.dtype and last < root.storage.value.numel
        if not known or (root.storage.is_input and arguments[-1] is not None):
            alias.unreadable = "as_strided may reach memory outside of its argument"
        return alias

    def _view_in_place(self, func: Any, args: Any, kwargs: Any) -> Any:
        pure = torch_calls.out_of_place(func)
        if pure is None or not torch_calls.is_view(pure) or id(args[0]) in self.inputs:
            raise Unsupported(f"{func} changes the shape or storage of a tensor in place")
        parent, result = self.alias(args[0]), func(*args, **kwargs)
        self.bind(args[0], self._stepped(parent, pure, args, kwargs, result))
        return result


def _positional(func: OpOverload, args: Any, kwargs: Any) -> tuple[Any, ...]:
    rest = [a for a in func._schema.arguments[len(args) :] if not a.kwarg_only]
    return (*args, *(kwargs.get(a.name, a.default_value) for a in rest))


def _geometry(fake: Tensor) -> tuple[Any, ...]:
    return tuple(fake.shape), fake.stride(), fake.storage_offset(), fake.dtype, fake.is_conj(), fake.is_neg()


def _clash(a: Any, b: Any) -> bool:
    """Whether two views of one storage share some element without being the same view."""
    if _geometry(a) == _geometry(b) or 0 in a.shape or 0 in b.shape:
        return False
    if a.dtype != b.dtype:
        return True
    # Write the distance between the views in the strides that they use; some dim must keep them apart.
    spans: dict[int, list[Any]] = {}
    for side, tensor in enumerate((a, b)):
        for size, stride in zip(tensor.shape, tensor.stride()):
            if size != 1 and stride != 0:
                spans.setdefault(int(stride), [0, 0])[side] += size - 1
    return _reachable(b.storage_offset() - a.storage_offset(), sorted(spans.items(), reverse=True))


def _reachable(distance: Any, spans: list[tuple[int, list[Any]]]) -> bool:
    """Whether `distance` is a sum of `k * stride` with each `k` between `-below` and `above`."""
    if not spans:
        return same(int(distance), 0)
    (stride, (above, below)), rest = spans[0], spans[1:]
    most, least = (sum(s * span[side] for s, span in rest) for side in (0, 1))
    steps = range(max(-below, -((most - distance) // stride)), min(above, (distance + least) // stride) + 1)
    return len(steps) > 64 or any(_reachable(distance - k * stride, rest) for k in steps)
