"""The frames that `torch.compiler.disable` keeps from being compiled."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tracefuse.tracer.errors import Disabled, user_line
from tracefuse.tracer.torch_private import DISABLING_CODE, SHALLOW_DISABLING_CODE

from .values import Origin, file_origin


def is_disabling(frame: FrameType) -> bool:
    """Whether this is the wrapper of a function that the user has disabled with all that it calls."""
    if frame.f_code is not DISABLING_CODE or not frame.f_locals["self"].wrapping:
        return False
    return not _is_only_for_dynamo(frame.f_locals["fn"], next(iter(frame.f_locals["args"]), None))


def _is_only_for_dynamo(fn: Any, first_argument: Any) -> bool:
    """Torch disables some of its own functions, and tensor subclasses their special methods.

    The first `torch.compile` of a process also does so with the optimizers' methods and fused updates.
    """
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None:
        return False
    owner = first_argument if issubclass(type(first_argument), type) else type(first_argument)
    if code.co_name.startswith("__") and issubclass(owner, Tensor):
        return True
    origin = file_origin(code.co_filename)
    if origin is Origin.LAYERS:
        return issubclass(owner, Optimizer) or code.co_name.startswith("_fused_")
    return origin is not Origin.USER


def shallow_wrapper(frame: FrameType) -> FrameType | None:
    """The wrapper for `recursive=False`, if it is its own function that makes the torch call in `frame`."""
    users = 0
    for caller in callers(frame):
        if caller.f_code is SHALLOW_DISABLING_CODE:
            return caller
        users += _is_function_of_users(caller)
        if users > 1:
            break
    return None


def _is_function_of_users(frame: FrameType) -> bool:
    """A comprehension is part of its function, and a layer of torch's is as much a callee as any."""
    code = frame.f_code
    is_layer = code.co_name == "_call_impl"
    return is_layer or (file_origin(code.co_filename) is Origin.USER and not code.co_name.endswith("comp>"))


def callers(frame: FrameType | None, outermost: int = 0) -> Iterator[FrameType]:
    """`frame` and those that called it, up to the one whose id is `outermost`."""
    while frame is not None and id(frame) != outermost:
        yield frame
        frame = frame.f_back


def refusal(wrapper: FrameType) -> Disabled:
    fn = wrapper.f_locals["fn"]
    owner = getattr(fn, "__self__", None)
    is_call = getattr(fn, "__name__", "").endswith("_call_impl") and owner is not None
    name = type(owner).__name__ if is_call else getattr(fn, "__qualname__", type(fn).__name__)
    return Disabled(f"{name} is under torch.compiler.disable", user_line(wrapper))
