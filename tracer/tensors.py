"""What compiled code asks of the real tensors that it is handed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .torch_private import is_functorch_wrapped_tensor, is_legacy_batchedtensor

# `data_ptr` copies a tensor that shares its memory with a snapshot. Torch 2.11 has no other way to ask.
READ_ONLY_POINTER = "const_data_ptr" if hasattr(Tensor, "const_data_ptr") else "data_ptr"


def versions_of(tensors: Iterable[Tensor | None]) -> list[int]:
    """Counts that change when a tensor is written to. Inference tensors keep none."""
    return [0 if x is None or x.is_inference() else x._version for x in tensors]


def is_wrapped(x: Tensor | None) -> bool:
    """Whether it is a tensor subclass or batched, so that no kernel can read its memory."""
    return x is not None and (
        type(x) not in (Tensor, torch.nn.Parameter)
        or is_functorch_wrapped_tensor(x)
        or is_legacy_batchedtensor(x)
    )


def has_lazy_sign(x: Tensor) -> bool:
    """Whether `x` is the conjugate or the negative of what its memory holds."""
    return x.is_conj() or x.is_neg()
