// Depthwise convolutions: a vector holds channels, and a tile slides along a row. Follows convolutions.h.

namespace tf::convolution {

constexpr int SLIDE = 8;  // pixels of a tile

// Some taps that lie side by side, and the pixels that they meet in a tile.
struct Line {
  const f32 *pixels, *weights;
  u64 inside;  // a bit for each pixel that is in the image
};

struct Window {
  const Line *lines, *end;
  i64 pixel_step, tap_step, row_step;
  const f32 *next_pixels, *next_result;  // in the last row of the next tile's windows, and for a later task
};

// Unlike a pragma's, this unrolling comes early enough for GCC to keep arrays in registers across branches.
template <int n, class Body> TF_FN void unrolled(Body body) {
  if constexpr (n > 0) unrolled<n - 1>(body), body(n - 1);
}

// One tile, for the channels from `first` to `past`. The last vector overlaps the one before it.
template <int taps, int stride> static void slide(const Window& given, i64 first, i64 past, f32* sums, i64 step) {
  const Window window = given;
  for (i64 next = first; next < past; next += LANES) {
    const i64 at = minimum(next, past - LANES);
    Vec total[SLIDE], w[taps];
    unrolled<SLIDE>([&](int i) TF_INLINE { total[i] = Vec{}; });
    // A tile strides through memory, where the processor cannot guess what comes next. These fetch it in order.
    unrolled<SLIDE * LANES / 16>([&](int i) TF_INLINE {
      __builtin_prefetch(window.next_result + at * SLIDE + i * 16, 1);
      unrolled<stride * stride>([&](int j) TF_INLINE {
        const f32* row = window.next_pixels - j / stride * window.row_step;
        __builtin_prefetch(row + (at * SLIDE + i * 16) * stride + j % stride * 16, 0, 2);
      });
    });
    for (const Line* line = window.lines; line < window.end; ++line) {
      unrolled<taps>([&](int tap) TF_INLINE { w[tap] = (UnalignedVec&)line->weights[tap * window.tap_step + at]; });
      const f32* pixel = line->pixels + at;
      const u64 inside = line->inside;
      unrolled<(SLIDE - 1) * stride + taps>([&](int j) TF_INLINE {
        if (__builtin_expect(inside >> j & 1, 1)) {
          const Vec x = *(const volatile UnalignedVec*)pixel;  // or GCC loads it again for each tap
          unrolled<taps>([&](int tap) TF_INLINE {
            const int i = (j - tap) / stride;
            if (j >= tap && (j - tap) % stride == 0 && i < SLIDE) total[i] = multiply_add(x, w[tap], total[i]);
          });
        }
        pixel = opaque(pixel + window.pixel_step);
      });
    }
    unrolled<SLIDE>([&](int i) TF_INLINE { (UnalignedVec&)sums[i * step + at - first] = total[i]; });
  }
}

// One thread's share. A task is a piece of a row.
template <int taps, int stride> struct Depthwise {
  const Problem& p;
  const i64 threads, channels = p.groups, blocks = ceil_div(channels, BLOCK_FILTERS);
  const i64 step = round_up(channels / blocks + 1, LANES) + LANES;
  const i64 most = maximum<i64>(STAGE_FLOATS / SLIDE / step, 1) * SLIDE, pieces = ceil_div(p.across.count, most);
  const i64 tasks = p.batch * p.down.count * pieces, spacing = p.across.stride / stride;
  const i64 line_floats = sizeof(Line) / sizeof(f32) * p.taps();
  Scratch scratch{p.taps() * channels + most * step + line_floats};
  f32 *const weights = scratch.take(p.taps() * channels), *const sums = scratch.take(most * step);
  Line* const lines = (Line*)scratch.take(line_floats);

  TF_INLINE bool has_memory() const { return scratch.memory; }

  TF_INLINE Window window_at(const f32* image, i64 top, i64 left, i64 pixel) const {
    constexpr int PIXELS = (SLIDE - 1) * stride + taps;
    const Dim &down = p.down, &across = p.across;
    Line* line = lines;
    for (i64 j = 0; j < across.taps; j += taps) {
      const i64 x = left + j * across.dilation;
      u64 inside = x >= 0 && across.has(x + (PIXELS - 1) * spacing) ? -1 : 0;
      for (i64 i = 0; ~inside && i < PIXELS; ++i) inside |= u64(across.has(x + i * spacing)) << i;
      for (i64 i = 0, y = top; i < down.taps; ++i, y += down.dilation) {
        const f32* pixels = image + y * down.step + x * across.step;
        if (down.has(y)) *line++ = {pixels, weights + (i * across.taps + j) * channels, inside};
      }
    }
    const f32* next = image + (top + down.reach()) * down.step + (left + PIXELS) * across.step;
    return {lines, line, spacing * across.step, channels, down.step, next, (const f32*)p.result_at(pixel + most, 0)};
  }

  // Adds what the tiles leave out for one pixel: the zeros around the image, times weights that are not finite.
  TF_APART void add_zeros(i64 top, i64 left, i64 first, i64 past, f32* to) const {
    const Dim &down = p.down, &across = p.across;
    for (i64 tap = 0; tap < p.taps(); ++tap) {
      const i64 y = top + tap / across.taps * down.dilation, x = left + tap % across.taps * across.dilation;
      if (down.skips(y) || across.skips(x) || (down.has(y) && across.has(x))) continue;
      for (i64 at = first; at < past; ++at) to[at - first] += 0 * weights[tap * channels + at];
    }
  }

  int run(i64 start, i64 stop) const {
    int fault = 0;
    const i64 depth = p.taps(), size = depth * channels;
    for (i64 tap = 0; tap < depth; ++tap)
      for (i64 at = 0; at < channels; ++at) weights[tap * channels + at] = p.weight[at * depth + tap];
    const bool is_finite = are_finite(weights, size / LANES) && are_finite(weights + size - LANES, 1);
    for (i64 task = start; task < stop; ++task) {
      const i64 row = task / pieces, x = task % pieces * most, pixels = minimum(most, p.across.count - x);
      const i64 top = p.down.start(row % p.down.count), pixel = row * p.across.count + x;
      const f32* image = p.image + row / p.down.count * p.image_step;
      for (i64 block = 1, first = 0, past; block <= blocks; ++block, first = past) {
        past = block == blocks ? channels : channels * block / blocks / LANES * LANES;
        for (i64 i = 0; i < pixels; i += SLIDE) {
          const Window window = window_at(image, top, p.across.start(x + i), pixel + i);
          slide<taps, stride>(window, first, past, sums + i * step, step);
        }
        for (i64 i = 0; !is_finite && i < pixels; ++i)
          add_zeros(top, p.across.start(x + i), first, past, sums + i * step);
        fault |= p.finish(sums, step, pixel, pixels, first, past - first);
      }
    }
    return fault;
  }
};

// A line has `taps` taps, and its tile moves by `stride`. Both are those of the windows, or else both are 1.
template <int taps, int stride> static int depthwise(const Problem& p, i64 threads) {
  return p.groups >= LANES ? share_out<Depthwise<taps, stride>>(p, threads) : direct(p, threads);
}

}  // namespace tf::convolution
