"""Views and in-place writes, made functional.

Each storage has one current value. A view is the chain of steps that leads to it from there: reading
replays the chain, and writing goes back up it to give the storage a new value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import dense_strides, inverse
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Symbol, TensorType, Value, builder

_SIGN_FLIPS = (aten._conj.default, aten._neg_view.default)  # views that conjugate or negate lazily


@dataclass(eq=False)
class Storage:
    value: Value
    is_input: bool = False
    version: int = 0
    unnoticed: int = 0  # writes through `.data` or by a batch norm, which backward does not check for
    tracked: bool = False  # autograd saw a write
    last_write_base: Alias | None = None  # the base through which it saw the last one
    sealed: str | None = None  # why it may not be written
    is_view_in_eager: bool = False  # and a copy here, so it must not outlive the call


@dataclass(frozen=True)
class ViewStep:
    symbol: Symbol
    args: tuple[Any, ...] = ()
    tracked: bool = True  # autograd links the view to its parent

    def apply(self, parent: Value, type: TensorType) -> Value:
        if self.symbol.run is aten.detach.default:
            return parent
        return builder().add(self.symbol, (parent, *self.args), {}, Value(type))


@dataclass(eq=False)
class Alias:
    """A tensor: a whole storage, or one step from another tensor."""

    storage: Storage
    type: TensorType
    parent: Alias | None = None
    step: ViewStep | None = None
    value: Value | None = None
    version: int = -1  # of the storage, when `value` was made
    unreadable: str | None = None

    def __post_init__(self) -> None:
        # `root` is the whole storage. `base`, as far up as autograd links this tensor, holds its history.
        self.root: Alias = self.parent.root if self.parent else self
        self.base: Alias = self.parent.base if self.parent and self.step and self.step.tracked else self
        self.is_data: bool = self.parent is not None and self.parent.is_data  # reached through `.data`
        # After a write to this view: the storage's version, its value before, and what was written.
        self._written: tuple[int, Value, Value] | None = None

    @property
    def has_history(self) -> bool:
        """Whether the storage's gradients are this tensor's, and not those of a detached twin."""
        return self.base is (self.storage.last_write_base or self.root)

    @staticmethod
    def fresh(value: Value, is_input: bool = False) -> Alias:
        return Alias(Storage(value, is_input), value.type)

    def view(self, step: ViewStep, type: TensorType) -> Alias:
        return Alias(self.storage, type, self, step)

    def chain(self) -> Iterator[tuple[Alias, ViewStep, Alias]]:
        """(view, step, parent) for each step from here up to the storage."""
        alias = self
        while alias.parent is not None and alias.step is not None:
            yield alias, alias.step, alias.parent
            alias = alias.parent

    def read(self) -> Value:
        """The current value. Its strides are the tensor's own, or those of a dense copy."""
        if self._written is not None and self._written[0] == self.storage.version:
            return self._written[2]
        return self.replay()

    def replay(self) -> Value:
        """The current value, as a view of the storage's."""
        value, stale = self.storage.value, []
        for alias, step, _ in self.chain():
            if alias.version == self.storage.version and alias.value is not None:
                value = alias.value
                break
            stale.append((alias, step))
        for alias, step in reversed(stale):
            if alias.unreadable:
                raise Unsupported(alias.unreadable)
            value = alias.value = step.apply(value, alias.type)
            alias.version = self.storage.version
        return value

    def write(self, value: Value, keep_gradient: bool = False) -> None:
        if self.storage.sealed:
            raise Unsupported(self.storage.sealed)
        if self._written is not None and self._written[0] == self.storage.version and not keep_gradient:
            self.storage.value = self._written[1]  # this write hides the last one
            self.storage.version += 1
        links, written = list(self.chain()), value
        # A view that shows an element twice has no one new value: skip it, and all the views below it.
        repeating = [end for end, (view, _, _) in enumerate(links, 1) if _repeats(view)]
        if repeating:
            value, links = _scatter_back(value, links[: repeating[-1]]), links[repeating[-1] :]
        for link in links:
            _, step, parent = link
            write_back = _WRITE_BACK.get(step.symbol.run)
            value = write_back(value, step, parent) if write_back else _scatter_back(value, [link])
        old = self.storage.value
        if old.type.is_dense and (self.parent is not None or value.type != old.type):
            value = prims.copy(value, old.type.strides)
        self.storage.value = prims.keep_gradient(value, old) if keep_gradient else value
        self.storage.version += 1
        self.storage.unnoticed += self.is_data
        if not keep_gradient and any(
            _WRITE_BACK.get(s.symbol.run, _slice_back) is _slice_back for _, s, _ in self.chain()
        ):
            self._written = self.storage.version, old, ops.with_strides(written, self.type.dense().strides)


# How a view's new value becomes its parent's new value.


def _call(op: Any, value: Value, args: tuple[Any, ...], type: TensorType) -> Value:
    return ViewStep(operator(op), args).apply(value, type)


def _reshape_back(value: Value, step: ViewStep, parent: Alias) -> Value:
    return _call(aten.reshape.default, value, (parent.type.shape,), parent.type)


def _undone_by(op: Any, args: Callable[[ViewStep, TensorType], tuple[Any, ...]]) -> Callable[..., Value]:
    def write_back(value: Value, step: ViewStep, parent: Alias) -> Value:
        if op in (aten.view.dtype, aten.view_as_complex.default):  # these read memory as it lies
            value = prims.copy(value, dense_strides(value.shape))
        return _call(op, value, args(step, parent.type), parent.type)

    return write_back


def assign(target: Value, index: tuple[Any, ...], value: Any) -> Value:
    return builder().add(indexing.copy_with_setitem, (target, index, value), {}, Value(target.type.dense()))


def _slice_back(value: Value, step: ViewStep, parent: Alias) -> Value:
    dim, *where = step.args
    item = slice(*where) if step.symbol.run is aten.slice.Tensor else where[0]
    return assign(parent.replay(), (*[slice(None)] * (dim % len(parent.type.shape)), item), value)


def _repeats(view: Alias) -> bool:
    """Whether the last step to `view` may show one element of its parent in several places."""
    assert view.step is not None and view.parent is not None
    symbol, args = view.step.symbol, view.step.args
    if symbol.run is aten.unfold.default:
        return args[1] > args[2]
    stretches = symbol.run is aten.expand.default and view.type.shape != view.parent.type.shape
    return stretches or symbol is indexing.strided


def _scatter_back(value: Value, links: list[tuple[Alias, ViewStep, Alias]]) -> Value:
    """Any views: apply them to the elements' own numbers to learn where they point."""
    _, step, parent = links[-1]
    old = parent.replay()
    places = prims.copy(ops.numbered(old.shape, old.device), old.type.dense().strides)
    for view, way, _ in reversed(links):
        if view.type.dtype != old.dtype or way.symbol.run in _SIGN_FLIPS:
            raise Unsupported("an in-place op writes through a view that changes the dtype or a sign")
        places = way.apply(places, replace(view.type, dtype=torch.int64))
    flat = _call(
        aten.reshape.default, old, ((old.numel,),), replace(old.type, shape=(old.numel,), strides=(1,))
    )
    return _reshape_back(assign(flat, (places,), value), step, parent)


def _undetached(value: Value, step: ViewStep, parent: Alias) -> Value:
    if step.symbol is prims.stop_tangent:
        raise Unsupported("a detached tensor is changed in place under jvp")
    return prims.keep_gradient(value, parent.replay())


_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_WRITE_BACK: dict[Any, Callable[[Value, ViewStep, Alias], Value]] = {
    **dict.fromkeys((*_RESHAPES, *_SQUEEZES), _reshape_back),
    **dict.fromkeys((aten.detach.default, aten.alias.default), lambda value, step, parent: value),
    **dict.fromkeys((aten.slice.Tensor, aten.select.int), _slice_back),
    **{
        op: _undone_by(op, lambda step, type: step.args)
        for op in (aten.t.default, aten.transpose.int, *_SIGN_FLIPS)
    },
    **dict.fromkeys((prims.stop_tangent.run, prims.stop_gradient.run), _undetached),
    aten.permute.default: _undone_by(
        aten.permute.default, lambda step, type: (inverse([dim % len(type.shape) for dim in step.args[0]]),)
    ),
    aten.view.dtype: _undone_by(aten.view.dtype, lambda step, type: (type.dtype,)),
    aten.view_as_real.default: _undone_by(aten.view_as_complex.default, lambda step, type: ()),
    aten.view_as_complex.default: _undone_by(aten.view_as_real.default, lambda step, type: ()),
}
