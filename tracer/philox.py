"""Eager's dropout masks on CUDA as a function of a seed, so that kernels can compute them.

Eager runs a fixed number of `threads`, which take `width` elements at a time in turn. Each draws from its own
Philox-4x32-10 stream, with one call for four elements. That is checked against the first mask of each kind.

A seed is four int64: the key, the first counter, the bound below which a word keeps its element, and a mark.
Where torch has to draw, the bound is 0, the mark is `APPENDED`, and the mask's bytes follow them.
"""

import bisect
import functools
import math
import threading
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from . import reference
from .tensors import READ_ONLY_POINTER

LENGTH = 4
APPENDED = 0x6D61736B  # not a number that made-up data for timing would hold
_WORD = 2**32 - 1
_CHECKED = 2**14  # elements of a mask

_advancing = threading.Lock()
_is_as_modelled: dict[tuple[object, ...], bool] = {}


def words(key: Tensor, counter: Tensor, stream: Tensor) -> list[Tensor]:
    """The four words that Philox gives. Products wrap, and so keep their 64 bits."""
    a, b, c, d = counter & _WORD, counter >> 32 & _WORD, stream & _WORD, stream >> 32 & _WORD
    low, high = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32 & _WORD) ^ b ^ low, q & _WORD, (p >> 32 & _WORD) ^ d ^ high, p & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def _keeps(seed: Tensor, places: Tensor, width: int, threads: int) -> Tensor:
    vector = places // width
    counter = seed[1] + vector // threads * (width // 4) + places % width // 4
    drawn = torch.stack(words(seed[0], counter, vector % threads))
    return drawn.gather(0, (places % 4)[None])[0] < seed[2]


def has_mask(seed: Tensor) -> bool:
    return seed.dtype == torch.int64 and seed.stride() == (1,) and len(seed) > LENGTH


def mask(seed: Tensor, shape: Sequence[int], strides: Sequence[int], width: int, threads: int) -> Tensor:
    count = math.prod(shape)
    if has_mask(seed):
        kept = seed[LENGTH:].view(torch.uint8)[:count].bool()
    else:
        kept = _keeps(seed, torch.arange(count, device=seed.device), width, threads)
    return kept.as_strided(shape, strides)


@functools.lru_cache(256)
def _bound(p: float) -> int:
    """Eager keeps an element if its word, as a float32 in (0, 1], is below 1 - p."""

    def uniform(word: int) -> numpy.float32:
        return numpy.float32(word) * numpy.float32(2**-32) + numpy.float32(2**-33)

    return bisect.bisect_left(range(2**32), numpy.float32(1 - p), key=uniform)


def generator_of(device: torch.device) -> torch.Generator | None:
    """The generator, if its state is a seed and an offset that the host can read: not during a capture."""
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        is_readable = generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return generator if is_readable else None


def draw_seed(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    p: float,
    x: Tensor | None,
    width: int,
    threads: int,
) -> Tensor:
    """Takes the place of `reference.dropout_mask`, and leaves the generator as that does."""
    count, generator = math.prod(shape), generator_of(device)
    kind = device, dtype, width, threads, count > threads * width
    is_aligned = x is None or getattr(x, READ_ONLY_POINTER)() % 16 == 0
    if generator is None or not is_aligned or _is_as_modelled.get(kind) is False:
        return _with_mask(reference.dropout_mask(shape, strides, dtype, device, p, x))
    with _advancing:
        key, offset = generator.initial_seed(), generator.get_offset()
        end = offset + -(-count // (4 * threads)) * 4
        numbers = [key - 2**64 * (key >= 2**63), offset // 4, _bound(p), 0]
        seed = torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
        if kind in _is_as_modelled:
            generator.set_offset(end)
            return seed
        drawn = reference.dropout_mask(shape, strides, dtype, device, p, x)
        places = torch.arange(_CHECKED, device=device) * (count - 1) // (_CHECKED - 1)
        is_equal = torch.equal(reference.memory_of(drawn)[places], _keeps(seed, places, width, threads))
        _is_as_modelled[kind] = is_equal and generator.get_offset() == end
    return seed if _is_as_modelled[kind] else _with_mask(drawn)


def _with_mask(drawn: Tensor) -> Tensor:
    seed = torch.zeros(LENGTH + -(-drawn.numel() // 8), dtype=torch.int64, device=drawn.device)
    seed[LENGTH - 1 : LENGTH].fill_(APPENDED)
    seed[LENGTH:].view(torch.uint8)[: drawn.numel()].copy_(reference.memory_of(drawn))
    return seed
