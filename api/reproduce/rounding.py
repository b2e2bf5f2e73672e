"""Tells rounding from a fault, by measuring how far eager's own results move when it rounds otherwise.

A program can magnify rounding past any fixed tolerance, by cancellation or by a `relu` or `argmax` that falls
the other way. So eager is run up to eight more times, with each inexact result moved by up to 8 ulps (1 in
half types). A difference passes if it is at most three times what this does to eager's own result.
"""

import random
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import torch_calls
from tracefuse.tracer.torch_private import TorchDispatchMode
from tracefuse.tracer.trace import leaves, map_leaves

from .compare import Facts, by_magnitude, distances
from .snapshot import has_memory

_SAMPLES = 8
_MARGIN = 3  # times what eager moves by
# For each dtype: an integer as wide, the most that a result moves in ulps, and the low bits that a round
# number lacks. Round numbers stay, as they are exact in any order of summing.
_NUDGES = {
    torch.float64: (torch.int64, 8, 2**26 - 1),
    torch.float32: (torch.int32, 8, 2**12 - 1),
    torch.float16: (torch.int16, 1, 2**5 - 1),
    torch.bfloat16: (torch.int16, 1, 2**4 - 1),
}
# Operators that only make, move or choose numbers.
_EXACT = re.compile(
    r"(new_\w+|\w+_like|zeros?|ones|full|fill|scalar_tensor|_local_scalar_dense|lift_fresh\w*|set|"
    r"resize\w*|clone|_?(to_)?copy|cat|stack|repeat\w*|flip|roll|tri[lu]|\w*pad\w*|where|masked_\w+|gather|take|"
    r"index(_select|_copy|_fill|_put)?|embedding|\w*scatter|(select|slice)_backward|neg|abs|sgn|sign|floor|ceil|"
    r"round|trunc|relu|threshold\w*|hardtanh\w*|clamp\w*|(a|cum|arg|f)?(max|min)(imum)?|\w*max_pool\w*|sort|"
    r"topk|kthvalue|\w*median|mode|_?unique\w*|searchsorted|bucketize|nonzero|any|all|equal|nan_to_num)_?"
)
_LEFT_ALONE = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}


class Jitter(TorchDispatchMode):
    """Moves each inexact result by a few ulps. Equal numbers move alike, so ties stay ties."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._factor = random.Random(seed).getrandbits(62) | 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name.removeprefix("new_").startswith("empty"):  # what is never written is open too
            blank = func(*args, **kwargs)
            return blank.fill_(torch.nan if _can_move(blank) else 1) if has_memory(blank) else blank
        is_exact = torch_calls.is_view(func) or _EXACT.fullmatch(name)
        if is_exact or func.namespace != "aten" or not _LEFT_ALONE.isdisjoint(func.tags):
            return func(*args, **kwargs)
        if torch.Tag.pointwise not in func.tags and not torch_calls.written_slots(func, args, kwargs):
            # The error of a sum goes by the size of its terms, which may cancel.
            args = map_leaves(args, Tensor, lambda x: self._nudge(x.clone()) if _can_move(x) else x)
        result = func(*args, **kwargs)
        for tensor in leaves(result, Tensor):
            if _can_move(tensor) and (tensor.numel() == 1 or 0 not in tensor.stride()):
                self._nudge(tensor)
        return result

    def _nudge(self, tensor: Tensor) -> Tensor:
        real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
        integer, ulps, low_bits = _NUDGES[real.dtype]
        bits = real.view(integer)
        steps = (bits.long() * self._factor >> 40) % (2 * ulps + 1) - ulps
        moves = (bits & low_bits != 0) & (real.abs() < torch.finfo(real.dtype).max / 2)
        bits += (steps * moves * (real.abs() > torch.finfo(real.dtype).tiny)).to(integer)
        return tensor


def _can_move(x: Tensor) -> bool:
    return has_memory(x) and x.dtype.to_real() in _NUDGES and not (x.is_conj() or x.is_neg())


def beyond_rounding(names: list[str], got: Facts, want: Facts, jittered: Callable[[int], Facts]) -> list[str]:
    """Those of the facts that are further from eager's than other roundings take eager itself."""

    def extent(name: str, facts: Facts) -> Tensor:
        apart = distances(name, facts, want, by_magnitude)
        return torch.stack([apart.max(), apart.mean()]).double().cpu()

    errors = {name: extent(name, got) for name in names}
    noise = dict.fromkeys(names, torch.zeros(2, dtype=torch.float64))
    for seed in range(_SAMPLES):
        try:
            moved = jittered(seed)
        except Exception:  # such as a probability that has moved past 1
            continue
        noise = {name: torch.maximum(noise[name], extent(name, moved)) for name in names}
        names = [name for name in names if not (errors[name] <= _MARGIN * noise[name]).all()]
        if not names:
            break
    return names
