"""Draws dropout masks with the bits of torch's CPU generator, in vector loops where torch has a scalar one.

Torch takes two words of its Mersenne Twister for each element. That is checked once in each process, and
where it does not hold, as in builds that draw with MKL, torch draws.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tracefuse.executors.build import toolchain
from tracefuse.tracer import prims, reference
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import same_layout
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, builder

from . import build

_WORTH_A_CALL = 4096  # elements
_STATE_BYTES = 5056
_SOURCE = """
typedef unsigned int u32;
typedef unsigned long long u64;
constexpr int N = 624, M = 397;

// The start of torch's state. `left - 1` words are unused, from `next` on.
struct State { u64 seed; int left, seeded; u64 next, words[N]; };

static inline u32 twisted(u32 word, u32 following, u32 far) {
  return far ^ ((word & 0x80000000u) | (following & 0x7FFFFFFFu)) >> 1 ^ (-(following & 1) & 0x9908B0DFu);
}

// Element i is whether the low 53 bits of words 2i and 2i + 1, the first as the high half, are below `bound`.
extern "C" void draw_mask(State* state, unsigned char* mask, long long n, u64 bound) {
  u32 words[N], drawn[N + 1];
  for (int i = 0; i < N; ++i) words[i] = u32(state->words[i]);
  int unused = state->left - 1, next = int(state->next), held = 0;
  const int high_bound = int(bound >> 32);
  const u32 low_bound = u32(bound);
  while (n > 0) {
    if (unused == 0) {
#pragma omp simd safelen(64)
      for (int i = 0; i < N - M; ++i) words[i] = twisted(words[i], words[i + 1], words[i + M]);
#pragma omp simd safelen(64)
      for (int i = N - M; i < N - 1; ++i) words[i] = twisted(words[i], words[i + 1], words[i + M - N]);
      words[N - 1] = twisted(words[N - 1], words[0], words[M - 1]);
      unused = N, next = 0;
    }
    const int taken = 2 * n - held < unused ? int(2 * n - held) : unused;
    const u32* from = words + next;
    u32* to = drawn + held;
#pragma omp simd
    for (long i = 0; i < taken; ++i) {
      u32 y = from[i];
      y ^= y >> 11;
      y ^= y << 7 & 0x9D2C5680u;
      y ^= y << 15 & 0xEFC60000u;
      to[i] = y ^ y >> 18;
    }
    next += taken, unused -= taken, held += taken;
    const long pairs = held / 2;
#pragma omp simd
    for (long i = 0; i < pairs; ++i) {
      const int high = int(drawn[2 * i] & 0x1FFFFF);
      mask[i] = (high < high_bound) | ((high == high_bound) & (drawn[2 * i + 1] < low_bound));
    }
    drawn[0] = drawn[held - 1];
    mask += pairs, n -= pairs, held %= 2;
  }
  for (int i = 0; i < N; ++i) state->words[i] = words[i];
  state->left = unused + 1, state->next = next;
}
"""
_advancing = threading.Lock()


def _fill(kernel: Callable[..., None], mask: Tensor, p: float, generator: torch.Generator) -> bool:
    """False if another thread has used the generator meanwhile. It is then left as that thread left it."""
    before = generator.get_state()
    after = before.clone()
    kernel(after.data_ptr(), mask.data_ptr(), mask.numel(), math.ceil(p * 2**53))
    with _advancing:
        is_unchanged = torch.equal(generator.get_state(), before)
        if is_unchanged:
            generator.set_state(after)
    return is_unchanged


@functools.cache
def _kernel() -> Callable[..., None] | None:
    """None unless it draws what torch draws here."""
    try:
        (library,) = toolchain.load_libraries([_SOURCE], build.flags())
    except RuntimeError:  # the compiler failed, which the kernels around the mask have reported
        return None
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    kernel = ctypes.CFUNCTYPE(None, pointer, pointer, integer, integer)(("draw_mask", library))
    ours, torchs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    if len(ours.get_state()) != _STATE_BYTES:
        return None
    for p in (0.9, 0.5):
        got, want = (
            torch.empty_strided((101, 51), (1, 101), dtype=torch.bool, device="cpu") for _ in range(2)
        )
        _fill(kernel, got, p, ours)
        want.bernoulli_(p, generator=torchs)
        if not torch.equal(got, want) or not torch.equal(ours.get_state(), torchs.get_state()):
            return None
        for generator in (ours, torchs):  # one word, so that the next pairs straddle the twists
            torch.rand(1, dtype=torch.float32, device="cpu", generator=generator)
    return kernel


def draw_mask(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, p: float
) -> Tensor:
    """`prims.bernoulli`, for dense strides."""
    kernel, mask = _kernel(), torch.empty_strided(shape, strides, dtype=torch.bool, device=device)
    if kernel is not None and _fill(kernel, mask, p, torch.default_generator):
        return mask
    return reference.bernoulli(shape, strides, dtype, device, p)


_draw_mask = Symbol("draw_mask", Kind.OPAQUE, draw_mask, random=True)


def vectorize_masks(trace: Trace) -> Trace:
    return rewrite(trace, "vectorize masks", _vectorized)


def _vectorized(op: Op) -> Value | None:
    if op.symbol is not prims.bernoulli or op.result.device.type != "cpu":
        return None
    if hint(op.result.numel) < _WORTH_A_CALL or not same_layout(
        op.args[0], op.args[1], op.result.type.strides
    ):
        return None
    return builder().add(_draw_mask, op.args, {}, op.result)
