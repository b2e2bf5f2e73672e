"""The IR: a trace is a list of ops over values, and an op may hold the ops that it decomposes into."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from .errors import SourceLine
from .expr import Expr, Size, Variable, hint
from .layout import Shape, dense_strides, memory_order, same_layout


@dataclass(frozen=True)
class TensorType:
    """`strides` say how the tensor lies in memory if it is ever stored."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: Shape

    @property
    def order(self) -> tuple[int, ...]:
        return memory_order(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return same_layout(self.shape, self.strides, dense_strides(self.shape, self.order))

    @property
    def is_contiguous(self) -> bool:
        return same_layout(self.shape, self.strides, dense_strides(self.shape))

    @cached_property
    def nbytes(self) -> int:
        """Bytes of distinct elements, at the recorded sizes."""
        sizes = (size for size, stride in zip(self.shape, self.strides) if stride != 0 or size == 0)
        return math.prod(map(hint, sizes)) * self.dtype.itemsize

    def dense(self, shape: Shape | None = None, dtype: torch.dtype | None = None) -> TensorType:
        """A fresh tensor like this one, with its dims in the same order if the rank is the same."""
        shape = self.shape if shape is None else shape
        order = self.order if len(shape) == len(self.shape) else None
        return TensorType(shape, dtype or self.dtype, self.device, dense_strides(shape, order))


OPERATORS: dict[str, Callable[..., Value]] = {}  # filled by `ops`


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    return lambda *operands: OPERATORS[name](*(operands[::-1] if reflected else operands))


class Value:
    """A tensor in a trace: defined once, never changed. Operators broadcast and do not promote."""

    __slots__ = ("name", "type")

    def __init__(self, type: TensorType, name: str = "") -> None:
        self.type = type
        self.name = name

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def device(self) -> torch.device:
        return self.type.device

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.type.shape)

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.dtype} {list(self.shape)}>"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __neg__, __invert__ = _operator("neg"), _operator("bitwise_not")


@dataclass(frozen=True, eq=False)
class Float:
    """A Python float that is known only at run time. `symfloat` is the recorder's name for it."""

    name: str
    symfloat: Any = None


Scalar: TypeAlias = bool | int | float | complex | Expr | Float
Operand: TypeAlias = Value | Scalar


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()  # shares memory with its first argument
    MOVEMENT = enum.auto()  # makes or rearranges elements, by index arithmetic alone
    REDUCTION = enum.auto()
    SCAN = enum.auto()
    SCATTER = enum.auto()
    CONTRACTION = enum.auto()  # sums of products, in float32; a main loop of its own computes them
    OPAQUE = enum.auto()  # known only by its decomposition, or by calling it


@dataclass(frozen=True, eq=False)
class Symbol:
    """An operation. `name` is how a printed trace calls it, and `run` does it on real tensors.

    Called while a trace is being built, it adds an op: a primitive with the type that `infer` gives,
    a composite with the ops that `decompose` adds. Called at any other time, it runs.
    """

    name: str
    kind: Kind
    run: Callable[..., Any]
    infer: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None
    random: bool = False
    is_group: bool = False  # it only runs its op's children, so those are always printed

    def __call__(self, *args: Any) -> Any:
        builder = _builder.get()
        if builder is None:
            return self.run(*args)
        if self.decompose is not None:
            with builder.nested() as children:
                result = self.decompose(*args)
            return builder.group(self, args, {}, result, children)
        assert self.infer is not None, f"{self.name} has no type rule"
        return builder.add(self, args, {}, map_leaves(self.infer(*args), TensorType, Value))

    def __repr__(self) -> str:
        return self.name


def leaves(tree: Any, kind: Any) -> Iterator[Any]:
    """The instances of `kind` in nested arguments."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list):
        for item in tree:
            if item.__class__ is not int:
                yield from leaves(item, kind)
    elif isinstance(tree, dict):
        yield from leaves(tuple(tree.values()), kind)
    elif isinstance(tree, slice):
        yield from leaves((tree.start, tree.stop, tree.step), kind)


def map_leaves(tree: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Nested arguments with `function` applied to each instance of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [item if item.__class__ is int else map_leaves(item, kind, function) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(item, kind, function) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves((tree.start, tree.stop, tree.step), kind, function))
    return tree


def substituted(tree: Any, values: Mapping[Value, Any]) -> Any:
    return map_leaves(tree, Value, lambda value: values.get(value, value))


def signature(tree: Any, by_type: bool = True) -> Hashable:
    """A key for nested arguments, with each value's type or else the value itself.

    Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0.
    """
    if isinstance(tree, Value):
        return tree.type if by_type else tree
    if isinstance(tree, tuple | list):
        return tuple(signature(item, by_type) for item in tree)
    if isinstance(tree, dict):
        return signature(list(tree.items()), by_type)
    if isinstance(tree, slice):
        return signature((slice, tree.start, tree.stop, tree.step), by_type)
    return repr(tree) if isinstance(tree, bool | float | complex) else tree


@dataclass(frozen=True, eq=False)
class Op:
    """`result = symbol(*args, **kwargs)`. `children`, if any, compute the same result.

    `checkpoint` numbers the `torch.utils.checkpoint` call in which it ran.
    """

    symbol: Symbol
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    line: SourceLine | None = None
    children: tuple[Op, ...] = ()
    checkpoint: int | None = None

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(leaves((self.args, self.kwargs) if self.kwargs else self.args, Value))

    @cached_property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(leaves(self.result, Value))

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(arg for arg in self.args if type(arg) is Body)

    def reading(self, values: Mapping[Value, Value]) -> Op:
        """This op with some of its inputs replaced by others of the same type."""
        if not any(value in values for value in self.inputs):
            return self
        children = tuple(child.reading(values) for child in self.children)
        args, kwargs = substituted((self.args, self.kwargs), values)
        return Op(self.symbol, args, kwargs, self.result, self.line, children, self.checkpoint)


@dataclass(frozen=True, eq=False)
class Trace:
    """A pure function. `str(trace)` is Python that runs as it stands.

    It is called with its tensor `inputs`, then its `scalars`. If it is `boxed`, the inputs come in one
    list, which it empties so that each can be freed early. `stage` names the pass that made it.
    """

    name: str
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Any, ...]
    scalars: tuple[Variable | Float, ...] = ()
    stage: str = "record"
    boxed: bool = False

    def after(self, stage: str, ops: Iterable[Op], **changes: Any) -> Trace:
        return replace(self, stage=stage, ops=tuple(ops), **changes)

    def python(self, depth: int = 0, standalone: bool = False) -> str:
        """The source text, with decompositions as comments down to `depth` levels.

        If `standalone`, a trace that holds no kernels also runs in another process.
        """
        from .printing import Printer

        return Printer(self, standalone).source(depth)

    def python_callable(self) -> Callable[..., Any]:
        from .printing import Printer

        return Printer(self).function()

    def __repr__(self) -> str:
        return self.python()


class Body(Trace):
    """A trace that an op of another runs, as a branch or a step of a loop. It shares that one's scalars."""


@dataclass
class Builder:
    """Collects the ops that symbols add while it is active."""

    ops: list[Op] = field(default_factory=list)
    line: SourceLine | None = None
    checkpoint: int | None = None
    producers: dict[Value, Op] = field(default_factory=dict)  # the innermost op that defines each value

    def __post_init__(self) -> None:
        self._tokens: list[Any] = []

    def __enter__(self) -> Builder:
        self._tokens.append(_builder.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _builder.reset(self._tokens.pop())

    def follow(self, op: Op) -> None:
        """Give the ops that are added next the source line and the checkpoint of `op`."""
        self.line, self.checkpoint = op.line, op.checkpoint

    def append(self, op: Op) -> Any:
        self.ops.append(op)
        for value in op.outputs:
            self.producers.setdefault(value, op)
        return op.result

    def add(self, symbol: Symbol, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        return self.append(Op(symbol, tuple(args), kwargs, result, self.line, (), self.checkpoint))

    @contextmanager
    def nested(self) -> Iterator[list[Op]]:
        """Collect ops in a list of their own."""
        outer, self.ops = self.ops, []
        try:
            yield self.ops
        finally:
            self.ops = outer

    def group(
        self, symbol: Symbol, args: Sequence[Any], kwargs: dict[str, Any], result: Any, children: list[Op]
    ) -> Any:
        """Add an op made of `children`, or the children alone if the op could not stand for them."""
        op = Op(symbol, tuple(args), kwargs, result, self.line, tuple(children), self.checkpoint)
        defined = {value for child in children for value in child.outputs}
        read = {value for child in children for value in child.inputs}
        defines_outputs = 0 < len(op.outputs) == len(defined.intersection(op.outputs))
        if defines_outputs and read <= defined.union(op.inputs):
            return self.append(op)
        self.ops += children
        return result


_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


def builder() -> Builder:
    active = _builder.get()
    assert active is not None, "no trace is being built"
    return active


@contextmanager
def running() -> Iterator[None]:
    """Let symbols run, although a trace is being built further out."""
    token = _builder.set(None)
    try:
        yield
    finally:
        _builder.reset(token)


def flatten(ops: Iterable[Op], keep: Callable[[Op], bool] = lambda op: False) -> Iterator[Op]:
    """Replace ops by their children, except those that `keep` accepts."""
    for op in ops:
        if op.children and not keep(op):
            yield from flatten(op.children, keep)
        else:
            yield op


def with_inner(ops: Iterable[Op], opened: Callable[[Iterable[Op]], Iterable[Op]] = iter) -> Iterator[Op]:
    """Each op, and after it those of its bodies. Every list of ops is first `opened`, as by `flatten`."""
    for op in opened(ops):
        yield op
        for body in op.bodies:
            yield from with_inner(body.ops, opened)


def inline(trace: Trace, inputs: Sequence[Value]) -> tuple[Any, ...]:
    """Add a copy of `trace`, applied to `inputs`, to the trace being built."""
    fresh = dict(zip(trace.inputs, inputs, strict=True))
    target = builder()

    def copy(op: Op) -> Op:
        children = tuple(map(copy, op.children))
        fresh.update({value: Value(value.type) for value in op.outputs if value not in fresh})
        args, kwargs, result = substituted((op.args, op.kwargs, op.result), fresh)
        return Op(op.symbol, args, kwargs, result, target.line, children, target.checkpoint)

    for op in trace.ops:
        target.append(copy(op))
    return substituted(trace.outputs, fresh)
