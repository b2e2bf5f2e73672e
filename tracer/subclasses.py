"""Tensor subclasses that wrap other tensors: taking one apart, and putting it together again.

A *wrapper* is a tensor with `__tensor_flatten__` and `__tensor_unflatten__`. Traces hold only the plain
tensors in it. Its gradient may be of another class or have other parts, so that travels along *carriers*:
tensors without data, one for each floating-point part of the gradient.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import TracefuseError
from .layout import dense_strides
from .torch_private import (
    NestedTensor,
    _disabled_torch_dispatch_impl,
    _disabled_torch_function_impl,
    get_tensor_symint,
    native_apply,
    pytree,
)
from .trace import leaves

Geometry = tuple[Any, Any]  # a shape and its strides


def is_wrapper_class(cls: type) -> bool:
    return (
        hasattr(cls, "__tensor_flatten__")
        and hasattr(cls, "__tensor_unflatten__")
        and issubclass(cls, Tensor)
        and cls.__torch_dispatch__ is not _disabled_torch_dispatch_impl
    )


def is_wrapper(x: object) -> bool:
    return is_wrapper_class(type(x))


def is_jagged(x: object) -> bool:
    return type(x) is NestedTensor


def overrides_functions(cls: type) -> bool:
    """A jagged tensor does not count: it answers from its attributes, so it must be a stand-in by then."""
    if cls is NestedTensor:
        return False
    return is_wrapper_class(cls) and cls.__torch_function__ is not _disabled_torch_function_impl  # type: ignore[attr-defined]


def has_wrapper(tree: Any) -> bool:
    return any(map(is_wrapper, leaves(tree, Tensor)))


def take_apart(wrapper: Any) -> tuple[dict[str, Tensor], dict[str, Any], Any]:
    """Its tensors and its other parts, such as a device mesh, by name; and its context."""
    names, context = wrapper.__tensor_flatten__()
    tensors: dict[str, Tensor] = {}
    others: dict[str, Any] = {}
    for name in names:
        part = getattr(wrapper, name)
        (tensors if isinstance(part, Tensor) else others)[name] = part
    return tensors, others, context


def nested(x: Tensor) -> Iterator[Tensor]:
    """`x`, and then all tensors inside it."""
    yield x
    for part in take_apart(x)[0].values() if is_wrapper(x) else ():
        yield from nested(part)


def plain_parts(x: Tensor) -> list[Tensor]:
    return [part for part in nested(x) if not is_wrapper(part)]


def geometries(x: Tensor) -> list[Geometry]:
    """Of each wrapper in `nested(x)`. That of a jagged one follows from its parts."""
    return [
        ((), ()) if is_jagged(part) else (part.shape, part.stride()) for part in nested(x) if is_wrapper(part)
    ]


def ragged_geometry(parts: dict[str, Tensor], context: Any) -> Geometry:
    """All that a jagged tensor's `__tensor_unflatten__` reads: the ragged size that its parts stand for."""
    return [get_tensor_symint(parts.get("_lengths", parts["_offsets"]))] * (context["ragged_idx"] + 1), ()


def can_have_gradient(x: Tensor) -> bool:
    return x.dtype.is_floating_point or x.dtype.is_complex


def is_in_flight(x: Any) -> bool:
    return type(x).__name__ == "AsyncCollectiveTensor"


def awaited(x: Any) -> Any:
    """The result of one of eager's collectives as a plain tensor. Anything else as it is."""
    return torch.ops._c10d_functional.wait_tensor(x) if is_in_flight(x) else x


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a wrapper but its plain tensors and its sizes. A plain part has the structure None."""

    cls: Any
    parts: dict[str, Structure | None]
    others: dict[str, Any]
    context: Any

    @staticmethod
    def of(x: Tensor) -> Structure | None:
        if not is_wrapper(x):
            return None
        tensors, others, context = take_apart(x)
        parts = {name: Structure.of(part) for name, part in tensors.items()}
        return Structure(type(x), parts, others, _snapshot(context))

    def fits(self, x: Any) -> bool:
        if type(x) is not self.cls:
            return False
        names, context = x.__tensor_flatten__()
        if len(names) != len(self.parts) + len(self.others):
            return False
        for name in names:
            part = getattr(x, name)
            if name in self.parts:
                inner = self.parts[name]
                if not (inner.fits(part) if inner else isinstance(part, Tensor) and not is_wrapper(part)):
                    return False
            elif name not in self.others or not _equal(part, self.others[name]):
                return False
        if hasattr(self.cls, "__metadata_guard__"):
            return bool(self.cls.__metadata_guard__(self.context, context))
        return _equal(context, self.context)

    def build(self, plain: Iterator[Tensor], sizes: Iterator[Geometry]) -> Tensor:
        """Takes what `plain_parts` and `geometries` give."""
        shape, strides = next(sizes)
        parts = {name: part.build(plain, sizes) if part else next(plain) for name, part in self.parts.items()}
        context = _snapshot(self.context)
        if self.cls is NestedTensor:
            shape, strides = ragged_geometry(parts, context)
        return self.cls.__tensor_unflatten__(parts | self.others, context, torch.Size(shape), tuple(strides))

    def constants(self) -> Iterator[Any]:
        """What the contexts hold, at all levels."""
        found = pytree.tree_leaves((self.others, self.context), is_leaf=_repeats_geometry)
        yield from (item for item in found if not _repeats_geometry(item))
        for part in filter(None, self.parts.values()):
            yield from part.constants()

    def __repr__(self) -> str:
        return f"{self.cls.__name__}({', '.join(map(repr, self.constants()))})"


def _repeats_geometry(item: Any) -> bool:
    """A DTensor's context has its sizes once more, and `__tensor_unflatten__` ignores them."""
    return type(item).__name__ == "TensorMeta"


def _snapshot(context: Any) -> Any:
    """A context is often the wrapper's own list or dataclass, which may be changed later."""
    cls = type(context)
    if cls is tuple or cls is list:
        return cls(map(_snapshot, context))
    if cls is dict:
        return {key: _snapshot(item) for key, item in context.items()}
    if cls.__hash__ is None and hasattr(context, "__dict__"):  # it is compared by fields that can be set
        twin = copy.copy(context)
        vars(twin).update(_snapshot(vars(context)))
        return twin
    return copy.copy(context) if cls is set else context


def _equal(a: Any, b: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0, and compares tensors by identity."""
    if a is b:
        return True
    cls = type(a)
    if cls is not type(b) or isinstance(a, Tensor):
        return False
    if cls is tuple or cls is list:
        return len(a) == len(b) and all(map(_equal, a, b))
    if cls is dict:
        return a.keys() == b.keys() and all(_equal(item, b[key]) for key, item in a.items())
    return a.dtype == b.dtype if _repeats_geometry(a) else bool(a == b)


def rebuilt(structure: Structure, plain: Iterable[Tensor], sizes: Iterable[Geometry], grad: bool) -> Tensor:
    wrapper = structure.build(iter(plain), iter(sizes))
    return wrapper if wrapper.requires_grad == grad else wrapper.requires_grad_(grad)


def usual_gradient(x: Tensor) -> Tensor:
    """A wrapper like the gradient that `x` is likely to get. That of a partial sum is replicated."""
    like = x.detach().contiguous()
    return like.__coerce_tangent_metadata__() if hasattr(like, "__coerce_tangent_metadata__") else like


@dataclass(frozen=True, eq=False)
class GradientForm:
    """What the gradient of an input or a result is made of. It is contiguous, and has that tensor's shape."""

    structure: Structure | None
    # For each plain part: None if a carrier brings it, or else its position among the tensor's own parts.
    shared: tuple[int | None, ...]
    inner: tuple[Geometry, ...]  # of the wrappers inside the gradient

    def put_together(self, carried: Iterable[Tensor], own: dict[int, Tensor], shape: Any) -> Tensor:
        given = iter(carried)
        parts = [next(given) if at is None else own[at] for at in self.shared]
        if self.structure is None:
            return parts[0]
        strides = () if self.structure.cls is NestedTensor else dense_strides(tuple(shape))
        return rebuilt(self.structure, parts, [(shape, strides), *self.inner], False)

    def own_parts(self, x: Tensor) -> dict[int, Tensor]:
        """Those that the gradient shares with `x`, such as the offsets of a jagged tensor."""
        return {at: plain_parts(x)[at] for at in self.shared if at is not None}


# A carrier's shape, or the position of the input's part whose shape it has; its dtype and its device.
Blank = tuple[tuple[int, ...] | int, torch.dtype, torch.device]


def carriers_for(form: GradientForm, blanks: list[Blank], is_tracked: bool, x: Tensor) -> tuple[Tensor, ...]:
    """Those of an input."""
    if not is_tracked:
        return tuple([_carrier(x, *blank) for blank in blanks])
    with torch.enable_grad():
        return _unwrap(x, form, blanks)


def _carrier(x: Tensor, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = plain_parts(x)[shape].shape if type(shape) is int else shape
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def _zeros(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


class Unwrap(torch.autograd.Function):
    """From an input to its carriers. Their gradients are put together into the input's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, form: GradientForm, blanks: list[Blank]) -> tuple[Tensor, ...]:
        ctx.form, ctx.own, ctx.shape = form, form.own_parts(x), x.shape
        ctx.set_materialize_grads(False)
        carriers = tuple([_carrier(x, *blank) for blank in blanks])
        ctx.blanks = [(y.shape, y.dtype, y.device) for y in carriers]
        return carriers

    @staticmethod
    def backward(ctx: Any, *carried: Any) -> tuple[Tensor | None, None, None]:
        if all(part is None for part in carried):
            return None, None, None
        if has_wrapper(carried):
            raise TracefuseError(
                "a plain result of a compiled function got a gradient that is a tensor subclass, "
                "and the function has an input whose own gradient is one"
            )
        parts = [_zeros(*blank) if part is None else part for part, blank in zip(carried, ctx.blanks)]
        return ctx.form.put_together(parts, ctx.own, ctx.shape), None, None


_unwrap = native_apply(Unwrap)


class Wrap(torch.autograd.Function):
    """Gives a result the history of its carriers, which get the parts of its gradient.

    A write to a wrapper counts up only its own version. So if eager saves the result, it is saved here too.
    """

    @staticmethod
    def forward(ctx: Any, box: list[Tensor], form: GradientForm, is_saved: bool, *carriers: Tensor) -> Tensor:
        ctx.save_for_backward(box[0] if is_saved else None)
        ctx.form, ctx.own = form, form.own_parts(box[0])
        ctx.blanks = [(x.shape, x.dtype, x.device) for x in carriers]
        ctx.set_materialize_grads(False)
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (3 + len(ctx.blanks))
        ctx.saved_tensors  # noqa: B018
        parts = _coerced(awaited(gradient), ctx)
        return None, None, None, *(part for part, at in zip(parts, ctx.form.shared) if at is None)


def _coerced(gradient: Any, ctx: Any) -> list[Tensor]:
    """The plain parts of `gradient`, once it has the structure that the backward was recorded for."""
    wanted, given = ctx.form.structure, gradient
    if not wanted.fits(gradient := _settled(gradient)):
        if hasattr(gradient, "__coerce_same_metadata_as_tangent__"):
            other_class = None if type(gradient) is wanted.cls else wanted.cls
            gradient = gradient.__coerce_same_metadata_as_tangent__(wanted.context, other_class)
        else:
            zeros = [_zeros(*blank) for blank in ctx.blanks]
            gradient = ctx.form.put_together(zeros, ctx.own, gradient.shape) + gradient
    if not wanted.fits(gradient := _settled(gradient)):
        raise TracefuseError(
            f"a result of a compiled function needs a gradient like {wanted}, "
            f"and got {Structure.of(given) or 'a plain tensor'}"
        )
    return plain_parts(gradient)


def _settled(x: Any) -> Any:
    """`x` without a collective in flight inside it, and without a history."""
    if not is_wrapper(x):
        return x
    tensors, others, context = take_apart(x.detach() if x.requires_grad else x)
    parts = {name: awaited(part) for name, part in tensors.items()}
    if not x.requires_grad and all(parts[name] is part for name, part in tensors.items()):
        return x
    return type(x).__tensor_unflatten__(parts | others, context, x.shape, x.stride())
