"""Follows a tensor through its views and updates by their strides, to see what each does to its memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import producers
from tracefuse.tracer.expr import Size, hint
from tracefuse.tracer.layout import Shape, same_layout, view_strides
from tracefuse.tracer.trace import Op, Trace, Value

Fuses = Callable[[Op], bool]


@dataclass(eq=False)
class Version:
    """What the memory of `base` holds after some writes. The last is `op`, made through `window`."""

    base: Value
    before: Version | None = None
    op: Op | None = None
    window: Window | None = None
    shown: list[Value] = field(default_factory=list)  # the values that have most of its elements


@dataclass(frozen=True)
class Window:
    """Where a value lies in a version, and the views that lead there."""

    version: Version
    shape: Shape
    strides: Shape
    offset: Size = 0
    views: tuple[Op, ...] = ()

    @staticmethod
    def whole(version: Version) -> Window:
        return Window(version, version.base.shape, version.base.type.strides)

    def has_place_of(self, other: Window) -> bool:
        is_alike = (self.shape, self.offset) == (other.shape, other.offset)
        return is_alike and same_layout(self.shape, self.strides, other.strides)

    def through(self, view: Op) -> Window | None:
        offset, args = self.offset, view.args[1:]
        if view.symbol is prims.reshape:
            strides = view_strides(self.shape, self.strides, view.result.shape)
        else:
            assert view.symbol.infer is not None
            type = replace(view.result.type, shape=self.shape, strides=self.strides)
            strides = view.symbol.infer(Value(type), *args).strides
            offset = offset + (args[1] * self.strides[args[0]] if view.symbol is prims.narrow else 0)
        if strides is None:
            return None
        found = Window(self.version, view.result.shape, strides, offset, (*self.views, view))
        whole = Window.whole(self.version)
        return whole if found.has_place_of(whole) else found


class Versions:
    """Follows each tensor through its views and updates."""

    def __init__(self, trace: Trace, fuses: Fuses) -> None:
        self.windows: dict[Value, Window] = {}
        self.writes: dict[Value, Version] = {}  # by the result of the op that is the write
        self.producer, self.fuses = producers(trace.ops), fuses
        for op in filter(fuses, trace.ops):
            window = self._follow(op)
            if window is not None:
                self.windows[op.result] = window
                if 2 * hint(op.result.numel) > hint(window.version.base.numel):
                    window.version.shown.append(op.result)

    def of(self, x: Value) -> Window:
        if x not in self.windows:
            self.windows[x] = Window.whole(Version(x))
        return self.windows[x]

    def _follow(self, op: Op) -> Window | None:
        if op.symbol in (prims.permute, prims.narrow, prims.reshape):
            return self.of(op.args[0]).through(op)
        if op.symbol is prims.copy:
            window = self.of(op.args[0])
            return window if window.version.before else None
        if op.symbol is prims.put:
            return self._written(op, op, self.of(op.args[0]))
        if op.symbol is prims.convert and (found := self._widened_put(op)) and self.fuses(found[0]):
            return self._written(op, found[0], self.of(found[1]))
        if op.symbol is prims.overlay:
            x, patch, dim, start, step = op.args
            result = Value(patch.type)
            part = self.of(x).through(Op(prims.narrow, (x, dim, start, patch.shape[dim], step), {}, result))
            assert part is not None
            is_made = self._is_written_part(self.of(patch), part)
            return replace(
                self.of(x), version=(self.of(patch) if is_made else self._written(op, op, part)).version
            )
        return None

    def _written(self, op: Op, update: Op, window: Window) -> Window:
        version = self.writes[op.result] = Version(window.version.base, window.version, update, window)
        return replace(window, version=version)

    def _widened_put(self, cast: Op) -> tuple[Op, Value] | None:
        """For a narrow dtype, the `put` between two casts, and the tensor that it updates."""
        put = self.producer.get(cast.args[0])
        first = self.producer.get(put.args[0]) if put and put.symbol is prims.put else None
        if put is None or first is None or first.symbol is not prims.convert or put.args[3] == "set":
            return None
        x = first.args[0]
        is_widened = x.dtype == cast.result.dtype and x.dtype.itemsize < 4 and put.result.dtype.itemsize == 4
        is_exact = x.dtype.is_floating_point == put.result.dtype.is_floating_point
        return (put, x) if is_widened and is_exact else None

    @staticmethod
    def _is_written_part(patch: Window, part: Window) -> bool:
        """Whether `patch` is `part` after writes that changed nothing outside of it."""
        version = patch.version
        if version is part.version or not patch.has_place_of(part):
            return False
        while version is not part.version:
            if version.before is None or version.window is None or not _is_inside(version.window, part):
                return False
            version = version.before
        return True


def _is_inside(window: Window, part: Window) -> bool:
    """Whether `window` is reached by way of the very elements of `part`."""
    step: Window | None = Window.whole(part.version)
    for view in window.views:
        assert step is not None
        if step.has_place_of(part):
            return True
        step = step.through(view)
    return step is not None and step.has_place_of(part)
