"""How tensors are kept from a forward to its backward."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import torch_private
from tracefuse.tracer.layout import may_overlap, span

_WORTH_DEFERRING = 2**16  # bytes; less is copied at once
_lazy_lock = threading.Lock()  # the first lazy copy changes the storage's owner, which is not atomic
# Lets a node exist that has no input with a gradient.
ANCHOR = torch.inference_mode(False)(torch.zeros)((), device="cpu", requires_grad=True)


def snapshot(x: Tensor) -> Tensor:
    """`x` as it is now, with its history, whatever is written to it later.

    A large tensor is copied only if a write comes. A parameter stands for itself: FSDP frees its memory,
    and others keep its address.
    """
    if isinstance(x, torch.nn.Parameter):
        return x
    length = x.numel() if x.is_contiguous() else span(x.shape, x.stride())
    size = length * x.element_size()
    if size >= _WORTH_DEFERRING and not (x.is_inference() or x.is_conj()):
        storage = x.untyped_storage()
        # NumPy and other processes write unseen, and a write anywhere in a storage copies all of it.
        is_private = storage.resizable() and not (x.is_cpu and storage.is_shared())
        if is_private and storage.nbytes() <= 2 * size:
            with _lazy_lock:
                if x.is_complex():  # whose lazy copy has no derivative
                    return torch.view_as_complex(torch.view_as_real(x)._lazy_clone())
                return x._lazy_clone()
    if length != x.numel() and may_overlap(x.shape, x.stride()):
        return x.as_strided((length,), (1,)).clone().as_strided(x.shape, x.stride())
    return x.clone()


def detached_snapshot(x: Tensor) -> Tensor:
    return snapshot(x.detach())


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.new_empty(())


class Packed:
    """Tensors in the care of hooks for saved tensors, as under checkpointing or offloading."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._devices = [x.device for x in tensors]
        self._owner: Any = _Pack.apply(ANCHOR, tensors)
        self._unpacked: tuple[int, list[Tensor]] | None = None

    def unpack(self, again: bool = False) -> list[Tensor]:
        """A checkpoint unpacks only once in a run of autograd, so say if they may be needed `again`."""
        task = torch_private._current_graph_task_id()
        if self._unpacked is not None and self._unpacked[0] == task:
            return list(self._unpacked[1])
        tensors = [x.to(device) for x, device in zip(self._owner.grad_fn.saved_tensors, self._devices)]
        self._unpacked = (task, list(tensors)) if again else None
        return tensors
