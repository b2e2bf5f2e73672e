"""The ways in which a call can end up without one recording."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import Unsupported, UnsupportedContext

from .entry import Entry


class LimitReached(UnsupportedContext):
    """The function has been compiled too often."""


class Raised(Unsupported):
    """The run on fake tensors raised. The real one may not."""


class Failure(UnsupportedContext):
    """Our own fault, which has been reported."""


class Split(Unsupported):
    """A call that ran in pieces: why, the recordings that ran, and where one gave way to the next."""

    def __init__(self, refusal: Unsupported) -> None:
        super().__init__(refusal.reason, refusal.at)
        self.entries: list[Entry] = []
        self.breaks: list[Unsupported] = []

    def note(self, last: Entry | Unsupported | None) -> None:
        if isinstance(last, Entry):
            self.entries += [last] if last.capture.trace.ops else []
        elif isinstance(last, Split):
            self.entries += last.entries
            self.breaks += last.breaks
        elif last is not None:
            self.breaks.append(last)


class ErrorListener(TorchFunctionMode):
    """Notes whether a torch call raises, as the program may catch the error."""

    heard = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.heard = True
            raise


def kind_of_call(fn: Any, args: Any, kwargs: Any) -> Hashable:
    """What calls share if one's refusal is likely to be the other's. A wrong guess costs only speed."""

    def kind(item: Any) -> Any:
        if isinstance(item, Tensor):
            return type(item), item.dtype, item.layout, item.ndim
        return (
            item if item is None or isinstance(item, bool) else (type(item), getattr(item, "training", None))
        )

    modes = (
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        private._are_functorch_transforms_active(),
        private._len_torch_dispatch_stack(),
        private._is_tracing(),
        private.forward_ad_level(),
    )
    return (*map(kind, (fn, *args, *kwargs.values())), *kwargs, *modes, private._len_torch_function_stack())
