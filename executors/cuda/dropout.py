"""Has kernels compute dropout masks from a seed, so that none is written, read or saved for backward.

This is done from 65536 elements on. The first mask of each kind in a process is also drawn by torch and
compared, which waits for the device once. Torch draws and stores the mask if that fails, during the capture
of a CUDA graph, for float64, for `p` outside 0.01 to 0.99, and for a tensor that has gaps, is misaligned, or
whose size is not known to be a multiple of four. Without a GPU this is tested against a model of torch's
kernel.
"""

from collections.abc import Container

import torch

from tracefuse.tracer import prims
from tracefuse.tracer.expr import exact_quotient, hint
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Op, Trace, Value

_THREADS_OF_AN_H100 = 132 * 2048


def masks_from_seeds(trace: Trace, masks: Container[Value], least_elements: int) -> Trace:
    def rule(op: Op) -> Value | None:
        if op.symbol is not prims.dropout_mask or op.result not in masks:
            return None
        shape, strides, dtype, device, p, _ = op.args
        count, width = op.result.numel, 16 // dtype.itemsize
        if isinstance(count, int) and count % width:
            width //= 2
        # Eager draws in another order for odd sizes, gaps and float64; and rare outcomes are hard to check.
        is_usual = width >= 4 and exact_quotient(count, width) is not None and 0.01 <= p <= 0.99
        if (
            not is_usual
            or hint(count) < least_elements
            or not same_layout(shape, strides, op.result.type.strides)
        ):
            return None
        launch = width, _resident_threads(device)
        return prims.seeded_mask(
            prims.dropout_seed(*op.args, *launch), shape, op.result.type.strides, *launch
        )

    return rewrite(trace, "seed dropout", rule, descend=True)


def _resident_threads(device: torch.device) -> int:
    """Eager launches as many blocks of 256 as the card holds. A wrong number only makes torch draw."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return _THREADS_OF_AN_H100
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count * (card.max_threads_per_multi_processor // 256 * 256)
