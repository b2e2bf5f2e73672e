"""Memory for results. Page faults on a fresh large buffer cost more than the kernel that fills it."""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def allocate_large(shape: tuple[int, ...], strides: tuple[int, ...], **options: Any) -> Tensor:
    """`torch.empty_strided`, on huge pages where the system has them: one fault then does the work of 512."""
    tensor = torch.empty_strided(shape, strides, **options)
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if _ADVICE is not None and length > 0:
        _madvise(start, length, _ADVICE)
    return tensor
