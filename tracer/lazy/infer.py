"""What a torch call would return, worked out on fake tensors so that the call itself can be put off."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import may_overlap
from tracefuse.tracer.record import real_kernels, real_layouts
from tracefuse.tracer.record.symbolic import Symbols
from tracefuse.tracer.torch_calls import is_view
from tracefuse.tracer.torch_private import OpOverload, OpOverloadPacket, TorchDispatchMode
from tracefuse.tracer.trace import leaves
from tracefuse.tracer.traits import COLLECTIVE_NAMESPACES, is_library_operator

# A call's form is its arguments with the tensors and numbers taken out: it is hashable.
Form = Any
_CONSTANTS = {type(None), type(...), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_NOT_ARITHMETIC = {
    *("requires_grad_", "detach_", "share_memory_", "apply_", "map_", "map2_", "set_", "resize_"),
    *("resize_as_", "as_strided_", "pin_memory", "__deepcopy__", "__set__", "__delete__", "as_subclass"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),  # as the recorder may refuse them
    *("grad", "backward", "_base", "tensor", "as_tensor", "asarray", "new_tensor", "new"),
}
_RETURNS_NOTHING = ("__setitem__", "_foreach_", "_fused_")
_CHECKED_IF_REAL = {"one_hot", "quantile", "nanquantile"}  # torch leaves the check out for a fake


class NoForm(Exception):
    """An argument is neither a tensor, a number, a constant nor a sequence of these."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NoForm
        if tensor.is_conj() or tensor.is_neg() or tensor.is_meta:
            raise NoForm
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


class Prediction(NamedTuple):
    container: Any  # the type of the result if it is a sequence of tensors
    results: tuple[Layout | int, ...]  # a new tensor, or the position of an argument that is handed back
    changes_requires_grad: bool  # of an argument
    may_fail: bool  # on real tensors, where it did not on fakes
    checks_values: bool  # and is known to, for some values or for these dtypes
    written: tuple[int, ...]  # the positions of the arguments that it changes
    is_view: bool
    is_library_call: bool
    writes_history: bool  # it changes an argument in place, and autograd notes that
    is_custom: bool  # a user's operator, whose Python may read or change any state


def take_apart(item: Any, tensors: list[Tensor], numbers: list[Any]) -> Form:
    cls = type(item)
    if cls is int or cls is float:
        numbers.append(item)
        return cls
    if cls in _CONSTANTS:
        return None, item
    if cls is tuple or cls is list or cls is torch.Size:
        return list if cls is list else tuple, *[take_apart(part, tensors, numbers) for part in item]
    if isinstance(item, Tensor):
        tensors.append(item)
        return Tensor
    if cls is slice:
        return slice, *[take_apart(part, tensors, numbers) for part in (item.start, item.stop, item.step)]
    if cls is dict:
        return dict, *[(key, take_apart(part, tensors, numbers)) for key, part in item.items()]
    if cls is np.float64 or cls is np.int64:
        return take_apart(item.item(), tensors, numbers)
    raise NoForm


def put_together(form: Form, tensors: Iterator[Tensor], numbers: Iterator[Any]) -> Any:
    if type(form) is not tuple:
        return next(tensors if form is Tensor else numbers)
    cls, *parts = form
    if cls is None:
        return parts[0]
    if cls is dict:
        return {key: put_together(part, tensors, numbers) for key, part in parts}
    items = [put_together(part, tensors, numbers) for part in parts]
    return slice(*items) if cls is slice else cls(items)


def name_of(func: Any) -> str:
    """The name of a function that a torch function mode is handed; for a getter, that of its attribute."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def infer(
    func: Any,
    form: Form,
    symbols: Symbols,
    layouts: tuple[Layout, ...],
    numbers: Any,
    example: Sequence[Layout],
) -> Prediction | None:
    """None if the call has to run now. `layouts` may hold symbols, and `example` has their values."""
    name, is_operator = name_of(func), isinstance(func, OpOverload | OpOverloadPacket)
    home = getattr(func, "__module__", None) or "torch"
    if name in _NOT_ARITHMETIC or home.partition(".")[0] != "torch" or home.startswith("torch.distributed"):
        return None
    namespace = str(func).partition(".")[0] if is_operator else "aten"
    if namespace in COLLECTIVE_NAMESPACES:  # other ranks are waiting
        return None
    fakes = [_fake(symbols, layout) for layout in layouts]
    args, kwargs = put_together(form, iter(fakes), iter(numbers))
    try:
        with symbols.active(), symbols.mode, _Observer() as observer:
            result = func(*args, **kwargs)
        positions = {id(fake): position for position, fake in enumerate(fakes)}
        tensors = list(leaves(result, Tensor))
        results = tuple(positions[id(x)] if id(x) in positions else Layout.of(x) for x in tensors)
        after = [Layout.of(fake) for fake in fakes]
    except (Exception, Unsupported):  # the real call will raise the real error, or give what fakes cannot
        return None
    container = type(result) if isinstance(result, tuple | list) else None
    if result is None:
        is_plain = name.startswith(_RETURNS_NOTHING)
    else:
        is_plain = bool(tensors) and all(isinstance(x, Tensor) for x in (result if container else [result]))
        is_plain &= not hasattr(container, "_make")  # a namedtuple
    if not is_plain or any(old[:4] != new[:4] for old, new in zip(layouts, after)):
        return None
    written = [position for position, fake in enumerate(fakes) if fake._version]
    has_integers = any(not (x.dtype.is_floating_point or x.dtype == torch.bool) for x in layouts)
    overlaps = any(may_overlap(tuple(example[p].shape), example[p].strides) for p in written)
    checks_values = observer.checks_values or name in _CHECKED_IF_REAL or overlaps
    return Prediction(
        container,
        results,
        changes_requires_grad=tuple(after) != layouts,
        may_fail=checks_values or has_integers or is_operator or bool(written),
        checks_values=checks_values,
        written=tuple(written),
        is_view=observer.only_views,
        is_library_call=observer.calls_library,
        writes_history=torch.is_grad_enabled() and any(fakes[p].requires_grad for p in written),
        is_custom=namespace != "aten",
    )


class _Observer(TorchDispatchMode):
    """Gives the operators of a call their real layouts, and notes whether one could raise."""

    checks_values = False
    only_views = True
    calls_library = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # autograd would have taken a composite apart
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.namespace == "prim" or is_view(func):
            return func(*args, **kwargs)
        result = real_layouts.fake_result(func, args, kwargs)
        call = real_layouts.real_call(func, args, kwargs, result)
        self.checks_values |= real_kernels.checks_values(call) or real_kernels.refuses(call)
        self.only_views = False
        self.calls_library |= is_library_operator(str(func))
        return result


def _fake(symbols: Symbols, layout: Layout) -> Tensor:
    with torch.inference_mode(False):
        return symbols.fake_input(*layout, is_leaf=not layout.requires_grad)
