"""Asks eager's CPU kernels what fake tensors get wrong: which calls raise, and how results lie in memory.

A kernel is run on stand-in data. Large tensors are replaced by miniatures with the same order of strides.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.layout import dense_strides, span
from tracefuse.tracer.trace import leaves, map_leaves

_MAX_ELEMENTS = 2**14  # of a tensor that is tried at its own size
_MAX_FOR_LAYOUT = 2**22  # the same, where the layout is wanted of an operator that reads each element once
_MAX_SIZE = 4  # of a dim that a miniature leaves as it is
_SIZES = (5, 7, 11, 13, 17, 19, 23, 29)  # primes, so that no shift or step divides one by chance
# These trust their integer operands, or the sizes that they are told, so stand-ins could crash them.
_TRUSTING = re.compile(r"(?<![a-z])lu_|ldl_|embedding_bag|segment|ctc|grouped|sparse|nested|jagged|rnn")
# A miniature would take another path through these, or not fit the sizes that they are told.
_SIZE_DEPENDENT = re.compile(r"convolution|_fft_|backward")
_COSTLY = re.compile(r"convolution|mm\.|attention|linalg|cdist|backward|_to_copy")
# Pointwise operators that torch does not tag as such.
_UNTAGGED = re.compile(
    r"aten\.(_prelu_kernel|complex|polar|floor_divide|hardswish"
    r"|(g?elu|hard(sigmoid|swish|tanh)|leaky_relu|log_sigmoid|mish|softplus)_backward)\."
)


@functools.lru_cache(maxsize=1024)
def is_pointwise(function: Callable[..., Any]) -> bool:
    return torch.Tag.pointwise in getattr(function, "tags", ()) or bool(_UNTAGGED.match(str(function)))


@dataclass(frozen=True)
class Operand:
    """A tensor's type, in plain ints."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool = True

    @property
    def extent(self) -> int:
        return max(span(self.shape, self.strides), math.prod(self.shape), 0)

    @property
    def order(self) -> list[int]:
        """The dims of more than one element, from slowest to fastest."""
        dims = [dim for dim, size in enumerate(self.shape) if size > 1]
        return sorted(dims, key=lambda dim: -self.strides[dim])

    @property
    def is_dense(self) -> bool:
        return self.extent == span(self.shape, self.strides) == math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense and self.order == sorted(self.order)

    @property
    def is_row_major(self) -> bool:
        """Contiguous, with the usual strides in the dims of size 1 too."""
        return self.strides == dense_strides(self.shape)

    def resized(self, sizes: dict[int, int]) -> "Operand":
        """With other sizes. The order of the strides, their zeros and their gaps are kept."""
        shape = tuple(sizes.get(size, size) for size in self.shape)
        strides, old_step, step = list(self.strides), 1, 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], self.shape[dim])):
            if self.strides[dim]:
                strides[dim] = step if self.strides[dim] <= old_step else step + 1
                old_step, step = self.strides[dim] * self.shape[dim], strides[dim] * shape[dim]
        return replace(self, shape=shape, strides=tuple(strides))


@dataclass(frozen=True)
class Call:
    """A call with an `Operand` for each tensor and no symbols. Calls that print alike are equal."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]] = field(compare=False)
    results: Sequence[Operand] = field(compare=False)  # as fake tensors have them
    text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.arguments))

    @property
    def operands(self) -> list[Operand]:
        return list(leaves(self.arguments, Operand))

    @property
    def is_pointwise(self) -> bool:
        return is_pointwise(self.function)

    @property
    def extent(self) -> int:
        return max((x.extent for x in (*self.operands, *self.results)), default=0)

    @property
    def is_safe(self) -> bool:
        """Whether running it on stand-ins has no effect: it is torch's own, and draws and trusts nothing."""
        operator: Any = getattr(self.function, "operator", self.function)
        if getattr(operator, "namespace", None) != "aten" or _TRUSTING.search(operator.__name__):
            return False
        is_elsewhere = any(device.type != "cpu" for device in leaves(self.arguments, torch.device))
        return not is_elsewhere and torch.Tag.nondeterministic_seeded not in operator.tags

    @property
    def has_miniature(self) -> bool:
        return self.is_pointwise or not _SIZE_DEPENDENT.search(str(self.function))

    def changed(self, change: Callable[[Operand], Operand]) -> "Call":
        return replace(self, arguments=map_leaves(self.arguments, Operand, change))

    def miniature(self) -> "Call":
        """Each large size is replaced by a small one of its own, in shapes and among the arguments."""
        large = sorted({n for x in (*self.operands, *self.results) for n in x.shape if n > _MAX_SIZE})
        sizes = {size: min(size, small) for size, small in zip(large, _SIZES)}

        def shrunk(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return [*map(shrunk, item)]
            if isinstance(item, Operand):
                return item.resized(sizes)
            return sizes.get(item, item) if type(item) is int and not self.is_pointwise else item

        args, kwargs = self.arguments
        return replace(self, arguments=(shrunk(args), {key: shrunk(item) for key, item in kwargs.items()}))


@functools.lru_cache(maxsize=1 << 14)
def _run(call: Call) -> list[Operand] | None:
    """The results, or None if the kernel raises. Zeros are valid indices, and ones can be divided by."""
    fill = 1 if call.is_pointwise else 0

    def stand_in(x: Operand) -> Tensor:
        return torch.full([x.extent], fill, dtype=x.dtype, device="cpu").as_strided(x.shape, x.strides)

    with (
        private._disable_current_modes(),
        private.no_python_dispatcher(),
        private.DisableTorchFunction(),
        private._DisableAutocast(),
    ):
        try:
            args, kwargs = map_leaves(call.arguments, Operand, stand_in)
            results = leaves(call.function(*args, **kwargs), Tensor)
            return [Operand(tuple(y.shape), y.stride(), y.dtype) for y in results]
        except Exception:
            return None


def refuses(call: Call) -> bool:
    """Whether the kernel raises for operands of these types. If they are large, only their dtypes count."""
    if not call.is_safe:
        return False
    if call.is_pointwise:
        return _run(call.changed(lambda x: x.resized({n: 1 for n in x.shape if n}))) is None
    operands = call.operands
    if call.extent <= _MAX_ELEMENTS and all(x.is_cpu for x in (*operands, *call.results)):
        return _run(call) is None
    unusual = {x.dtype for x in operands if x is operands[0] or x.dtype.is_floating_point} - {torch.float32}
    if not unusual or not call.has_miniature:
        return False
    small = call.miniature()
    usual = small.changed(lambda x: replace(x, dtype=torch.float32) if x.dtype in unusual else x)
    return _run(small) is None and _run(usual) is not None


def orders(call: Call) -> list[list[int] | None]:
    """For each result, the `order` that the kernel gives it, or None if that is not known."""
    unknown: list[list[int] | None] = [None] * len(call.results)
    is_cheap = not call.is_pointwise and not _COSTLY.search(str(call.function))
    is_small = call.extent <= (_MAX_FOR_LAYOUT if is_cheap else _MAX_ELEMENTS)
    if not call.is_safe or not (is_small or call.has_miniature):
        return unknown
    found = _run(call if is_small else call.miniature())
    if found is None or len(found) != len(call.results):
        return unknown
    return [
        real.order if real.is_dense and fake.is_dense and set(real.order) == set(fake.order) else None
        for real, fake in zip(found, call.results)
    ]


def pointwise_layout(call: Call) -> tuple[int, ...] | int | None:
    """The result's dims from slowest to fastest, or else which operand's strides it has, if that is known."""
    small = call.miniature()
    found = _run(small) if call.is_safe else None
    if found is None:
        return None
    shape, strides = found[0].shape, found[0].strides
    order = tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)))
    if dense_strides(shape, order) == strides:
        return order
    return next((at for at, x in enumerate(small.operands) if (x.shape, x.strides) == (shape, strides)), None)


_CHECKS_FLOATS = re.compile(
    r"_?(linalg_(?!vector_norm|cross)|cholesky|lu_|multinomial|poisson|assert|hist|binary_cross_entropy\.)"
    r"|bernoulli_?\.(default|Tensor)|normal\.\w*_Tensor"
)
_DIVISIONS = re.compile(r"(div_?\.\w+_mode|floor_divide|remainder|fmod)")
_TAKES_NO_INDICES = re.compile(r"(cat|stack|copy_?|isin|searchsorted|bucketize|\w*mm|_foreach_\w+)\.")


def checks_values(call: Call) -> bool:
    """Whether the kernel may raise for some values in its tensors. CUDA reports a bad index late anyway."""
    name, operands = getattr(call.function, "__name__", ""), call.operands
    if _CHECKS_FLOATS.match(name):
        return True
    later = operands if name == "repeat_interleave.Tensor" or ".Scalar_Tensor" in name else operands[1:]
    if not any(x.is_cpu and not (x.dtype.is_floating_point or x.dtype.is_complex) for x in later):
        return False
    if _DIVISIONS.match(name):
        return not any(y.dtype.is_floating_point for y in call.results)
    has_indices = any(x.dtype in (torch.int32, torch.int64) for x in later) or "masked_scatter" in name
    return has_indices and not call.is_pointwise and not _TAKES_NO_INDICES.match(name)
