"""What `DTensor` needs beyond the mechanism for all tensor subclasses."""

import sys
from collections.abc import Callable
from typing import Any

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.state import Watcher


def loaded() -> Any:
    """`torch.distributed.tensor`, if the program has imported it. That takes too long to do for all."""
    return sys.modules.get("torch.distributed.tensor")


def unrecorded(recorder: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """To choose placements, DTensor tries operators out on tensors of the global shapes."""

    def method(*args: Any, **kwargs: Any) -> Any:
        with recorder.operators.muting():
            return original(*args, **kwargs)

    return method


def guard_settings(cls: type, watcher: Watcher) -> None:
    if loaded() is not None and issubclass(cls, loaded().DTensor):
        watcher.setting("DTensor's implicit replication and loss parallelism", _settings)


def require_plain_draws(op: Any, wrappers: list[Any]) -> None:
    """On a GPU, DTensor draws from a generator of its own, which a recording would set up out of step."""
    for x in wrappers if loaded() else ():
        if isinstance(x, loaded().DTensor) and op in private.dtensor_draws(type(x)) and not x.is_cpu:
            raise Unsupported("a DTensor draws random numbers")


def _settings() -> tuple[Any, ...]:
    return private.dtensor_settings(loaded().DTensor)


def has_mask(constant: Any) -> bool:
    """Until it is reduced, the result of a row-wise embedding has a tensor in its placement."""
    return hasattr(constant, "mask_buffer")


def released_afterwards(recorder: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor caches such placements, and a fake that was left in one would spoil later eager calls."""

    def materialize_mask(buffer: Any, mask: Any) -> None:
        recorder.cleanups.callback(vars(buffer).update, dict(vars(buffer)))
        original(buffer, mask)

    return materialize_mask
