"""Torch's global settings, and the tensors that can be guarded."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import UnsupportedContext
from tracefuse.tracer.subclasses import is_jagged, is_wrapper
from tracefuse.tracer.torch_private import FakeTensor


@dataclass(frozen=True)
class Setting:
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any] | None = None


def _autocast(device: str) -> list[Setting]:
    enabled = partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)
    dtype = partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
    return [Setting(f"autocast on {device}", *enabled), Setting(f"autocast dtype on {device}", *dtype)]


def default_devices() -> tuple[Any, ...]:
    """For each torch function mode, the default device that it sets; None for any other kind of mode."""
    modes = map(private._get_function_stack_at, range(private._len_torch_function_stack()))
    return tuple(mode.device if type(mode).__name__ == "DeviceContext" else None for mode in modes)


def _current_device() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


# `GlobalStateGuard` checks these in one call.
BASIC = [
    Setting("grad mode", torch.is_grad_enabled, private._set_grad_enabled),
    Setting("default dtype", torch.get_default_dtype, torch.set_default_dtype),
    Setting("deterministic algorithms", private._get_deterministic_algorithms),
    Setting("number of threads", torch.get_num_threads),
]
AUTOCAST = [*_autocast("cpu"), *_autocast("cuda")]
OTHER = [
    Setting("inference mode", torch.is_inference_mode_enabled),
    Setting("autocast", private._is_any_autocast_enabled),
    Setting("flash attention", private._get_flash_sdp_enabled, private._set_sdp_use_flash),
    Setting(
        "efficient attention", private._get_mem_efficient_sdp_enabled, private._set_sdp_use_mem_efficient
    ),
    Setting("math attention", private._get_math_sdp_enabled, private._set_sdp_use_math),
    Setting("cuDNN attention", private._get_cudnn_sdp_enabled, private._set_sdp_use_cudnn),
]
MODES = [
    Setting("number of torch function modes", private._len_torch_function_stack),
    Setting("number of dispatch modes", private._len_torch_dispatch_stack),
    Setting("torch.func transform", private._are_functorch_transforms_active),
    Setting("torch.jit.trace", private._is_tracing),
    Setting("forward AD level", private.forward_ad_level),
]
DEFAULT_DEVICE = Setting("default device", default_devices)
CURRENT_DEVICE = Setting("current CUDA device", _current_device, torch.cuda.set_device)


def default_group() -> weakref.ref | None:
    """The default process group. A guard must not keep it, and so its sockets, alive."""
    group = dist.group.WORLD if dist.is_available() else None
    return None if group is None else weakref.ref(group)


def read_settings() -> dict[Setting, Any]:
    return {setting: setting.get() for setting in (*BASIC, *AUTOCAST, *OTHER, CURRENT_DEVICE)}


def restore_settings(saved: dict[Setting, Any]) -> list[str]:
    """Put the settings back, and name those that had changed."""
    changed = [setting for setting, value in saved.items() if setting.get() != value]
    for setting in changed:
        if setting.set is not None and setting.get() != saved[setting]:  # or it follows an earlier one
            setting.set(saved[setting])
    return [setting.name for setting in changed]


def require_no_modes() -> None:
    if None in default_devices() or private._len_torch_dispatch_stack():
        raise UnsupportedContext("a torch function mode or dispatch mode is active")
    if private._is_tracing():
        raise UnsupportedContext("torch.jit.trace is recording")
    if private._are_functorch_transforms_active() or private.forward_ad_level() >= 0:
        raise UnsupportedContext("a torch.func transform or forward-mode AD is active")


def require_traceable(tensor: torch.Tensor, path: str) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter, FakeTensor) and not is_wrapper(tensor):
        raise UnsupportedContext(
            f"{path} is a {type(tensor).__name__}, a subclass of Tensor without `__tensor_flatten__` "
            "or `__torch_dispatch__`"
        )
    if is_jagged(tensor):
        return
    with private.DisableTorchFunction():
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UnsupportedContext(f"{path} is a sparse, nested or quantized tensor")


def metadata(tensor: torch.Tensor) -> dict[str, Any]:
    """What `TensorGuards` compares, in the order in which a difference is best reported."""
    facts = {"type": type(tensor), "dtype": tensor.dtype, "device": tensor.device, "layout": tensor.layout}
    facts |= {"requires_grad": tensor.requires_grad, "is_inference()": tensor.is_inference()}
    facts |= {"is_conj()": tensor.is_conj(), "is_neg()": tensor.is_neg(), "is_nested": tensor.is_nested}
    if tensor.layout is torch.strided and not tensor.is_nested:
        facts |= {"ndim": tensor.ndim, "shape": tuple(tensor.shape), "stride()": tensor.stride()}
    return facts
