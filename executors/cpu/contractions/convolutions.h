// Convolutions over channels-last images, as products whose rows are pointers to windows. Follows tiles.h.
//
// Each sum is added up in an order that depends on the sizes alone, however the work is shared among threads.

extern "C" int omp_get_thread_num(), omp_get_num_threads();

namespace tf::convolution {

#define TF_INLINE __attribute__((always_inline))
#define TF_APART __attribute__((noinline))
#define TF_EACH(i, n) TF_UNROLL for (int i = 0; i < n; ++i)

constexpr i64 BLOCK_FILTERS = 512;      // so that the sums of a tile stay in L1
constexpr i64 STAGE_FLOATS = 1024;      // sums that are worth a call of the epilogue

// One dim of the image and of the windows over it. Around the image lie zeros, and around those the padding.
// Zeros are multiplied by the weights and padding is skipped, which differs only if a weight is not finite.
struct Dim {
  i64 length, step, count;  // of the image, between its pixels in memory, and of the windows
  i64 taps, stride, dilation, padding, zeros_before, zeros_after;

  TF_INLINE i64 start(i64 window) const { return window * stride - padding - zeros_before; }
  TF_INLINE i64 reach() const { return (taps - 1) * dilation; }
  TF_INLINE bool has(i64 at) const { return u64(at) < u64(length); }
  TF_INLINE bool has_windows(i64 first, i64 last) const { return start(first) >= 0 && has(start(last) + reach()); }
  TF_INLINE bool skips(i64 at) const { return at < -zeros_before || at >= length + zeros_after; }
  TF_INLINE bool keeps_pixels() const { return taps == 1 && stride == 1 && count == length; }
};

struct Problem {
  const f32* image;
  i64 batch, image_step;
  Dim down, across;
  const f32* weight;  // dense, with the filters slowest
  bool has_taps_last;
  i64 groups, channels, filters;  // the last two in each group
  Stage epilogue;  // its rows are the pixels of all images, and its columns the filters of all groups
  const u64* slots;
  const f32* tables;
  const void* result;  // the first that the epilogue stores; its lines are fetched while their sums are made
  i64 result_size;     // of an element

  TF_INLINE i64 taps() const { return down.taps * across.taps; }
  TF_INLINE i64 pixels() const { return batch * down.count * across.count; }
  TF_INLINE const char* result_at(i64 pixel, i64 filter) const {
    return (const char*)result + (pixel * groups * filters + filter) * result_size;
  }
  TF_INLINE int finish(f32* sums, i64 step, i64 pixel, i64 pixels, i64 filter, i64 count) const {
    return epilogue(slots, {0, pixel, pixel + pixels, filter, filter + count, sums, step, 0, tables});
  }
};

TF_ONCE bool are_finite(const f32* from, i64 vectors) {
  decltype(Vec{} < Vec{}) strays = {};
  for (const UnalignedVec* x = (const UnalignedVec*)from; vectors--; ++x) strays |= *x - *x != 0;
  int any = 0;
  TF_EACH(lane, LANES) any |= strays[lane];
  return !any;
}

// A thread's memory for one call, with room to start each of a few parts on a cache line.
struct Scratch {
  char *const memory, *next;

  explicit Scratch(i64 floats) : memory((char*)__builtin_malloc(floats * sizeof(f32) + 512)), next(memory) {}
  ~Scratch() { __builtin_free(memory); }

  TF_APART f32* take(i64 floats) {
    f32* part = (f32*)(next + -u64(next) % 64);
    next = (char*)(part + floats);
    return part;
  }
};

// Has each thread make a `Share` and run its part of the tasks. Returns the fault flag, which a lack of memory sets too.
template <class Share> static int share_out(const Problem& p, i64 threads) {
  const bool is_small = p.pixels() * p.groups * p.filters * (p.channels * p.taps() + 8) < 2 * THREADED_PRODUCTS;
  int fault = 0;
#pragma omp parallel num_threads(is_small ? 1 : threads) reduction(| : fault)
  {
    const i64 thread = omp_get_thread_num(), team = omp_get_num_threads();
    Share share{p, team};
    fault = !share.has_memory();
    const i64 start = share.tasks * thread / team, stop = share.tasks * (thread + 1) / team;
    if (!fault && start < stop) fault = share.run(start, stop);
  }
  return fault;
}

// The filters that one register tile takes, all from one group, and the first channel of that group.
struct Panel {
  i32 filter, filters, vectors, channel;
};

TF_FN i64 count_panels(const Problem& p) { return p.groups * ceil_div(p.filters, TILE_WIDTH); }

TF_ONCE Panel panel_at(const Problem& p, i64 index) {
  const i32 each = ceil_div(p.filters, TILE_WIDTH), group = index / each, first = index % each * TILE_WIDTH;
  const i32 filters = minimum<i32>(TILE_WIDTH, p.filters - first);
  return {i32(group * p.filters + first), filters, i32(ceil_div(filters, LANES)), i32(group * p.channels)};
}

// Copies a panel's weights in the order [tap][channel][filter].
TF_ONCE void pack(const Problem& p, const Panel& panel, f32* to) {
  typedef f32 Four __attribute__((vector_size(16), may_alias, aligned(4)));
  const i64 depth = p.taps() * p.channels, width = panel.vectors * LANES, filters = panel.filters;
  const i64 step = p.has_taps_last ? p.channels : 1;
  const f32* from = p.weight + panel.filter * depth;
  i64 place = 0, k = 0;
  const auto next_line = [&]() TF_INLINE {
    f32* line = to + place * width;
    place += step;
    place -= select<i64>(place >= depth, depth - 1, 0);
    return line;
  };
  if (filters < width) __builtin_memset(to, 0, depth * width * sizeof(f32));
  if (step == 1 || step == depth) return transpose_block(from, depth, filters, depth, to, width);
  for (; filters % 4 == 0 && k + 4 <= depth; k += 4) {
    f32 *first = next_line(), *second = next_line(), *third = next_line(), *fourth = next_line();
    for (i64 j = 0; j < filters; j += 4) {
      const f32* at = from + j * depth + k;
      const Four a = (Four&)at[0], b = (Four&)at[depth], c = (Four&)at[2 * depth], d = (Four&)at[3 * depth];
      const Four e = TF_PICK(a, b, 0, 4, 1, 5), f = TF_PICK(a, b, 2, 6, 3, 7);
      const Four g = TF_PICK(c, d, 0, 4, 1, 5), h = TF_PICK(c, d, 2, 6, 3, 7);
      (Four&)first[j] = TF_PICK(e, g, 0, 1, 4, 5), (Four&)second[j] = TF_PICK(e, g, 2, 3, 6, 7);
      (Four&)third[j] = TF_PICK(f, h, 0, 1, 4, 5), (Four&)fourth[j] = TF_PICK(f, h, 2, 3, 6, 7);
    }
  }
  for (; k < depth; ++k) {
    f32* line = next_line();
    for (i64 j = 0; j < filters; ++j) line[j] = from[j * depth + k];
  }
}

// The weights that will be packed next. Tiles fetch them while they multiply, a few bytes with each step.
struct Ahead {
  const char* next = nullptr;
  i64 bytes = 0;

  // Spreads the panels from `first` to `end` over so many steps.
  TF_APART void aim(const Problem& p, i64 first, i64 end, i64 steps) {
    const i64 depth = p.taps() * p.channels;
    next = (const char*)(p.weight + (first < end ? panel_at(p, first).filter * depth : 0));
    bytes = minimum<i64>(ceil_div((end - first) * minimum<i64>(TILE_WIDTH, p.filters) * depth * sizeof(f32), steps), 64);
  }
};

// For each of `runs`, `rows` has a pointer for each pixel, and `length` channels lie `offset` beyond it.
typedef void Tile(const f32* const* rows, i64 runs, i64 length, i64 offset, const f32* weights, Ahead& ahead, f32* sums,
                  i64 step);

template <int vectors>
TF_HOT void tile(const f32* const* rows, i64 runs, i64 length, i64 offset, const f32* weights, Ahead& ahead, f32* sums,
                 i64 step) {
  auto [next, bytes] = ahead;
  Vec total[TILE_ROWS][vectors], w[vectors];
  TF_EACH(i, TILE_ROWS) TF_EACH(j, vectors) total[i][j] = Vec{};
  do {
    const f32* row[TILE_ROWS];
    TF_EACH(i, TILE_ROWS) row[i] = opaque(rows[i]);  // or GCC copies them as vectors, through the stack
    i64 k = offset;
    do {
      TF_EACH(j, vectors) w[j] = ((const UnalignedVec*)weights)[j];
      TF_EACH(i, TILE_ROWS) TF_EACH(j, vectors) total[i][j] = multiply_add(splat(row[i][k]), w[j], total[i][j]);
      weights += vectors * LANES;
      if (vectors > 1) __builtin_prefetch(next += bytes, 0, 2);
    } while (++k < offset + length);
    rows += TILE_ROWS;
  } while (--runs);
  ahead.next = next;
  TF_EACH(i, TILE_ROWS) TF_EACH(j, vectors) ((UnalignedVec*)(sums + i * step))[j] = total[i][j];
}

template <int most = TILE_VECTORS> TF_FN Tile* tile_of(int vectors) {
  if constexpr (most == 1) return tile<1>;
  else return vectors == most ? tile<most> : tile_of<most - 1>(vectors);
}

// Some packed panels, and their product with any run of pixels.
struct Panels {
  static constexpr i64 SUMS = TILE_ROWS * (BLOCK_FILTERS + LANES);

  struct Place {
    i64 image, y, x;
  };

  const Problem& p;
  const i64 most_panels, depth = p.taps() * p.channels, pixel_floats = p.groups * p.channels;
  Scratch scratch{most_panels * depth * TILE_WIDTH + pixel_floats + SUMS + 2 * p.taps() * TILE_ROWS};
  f32 *const weights = scratch.take(most_panels * depth * TILE_WIDTH), *const sums = scratch.take(SUMS);
  f32* const zeros = scratch.take(pixel_floats);
  const f32** const rows = (const f32**)scratch.take(2 * p.taps() * TILE_ROWS);
  i64 runs = 0, length = 0;
  Ahead ahead;
  const f32* origin = nullptr;  // of the tile that `rows` is for, if that lies in one row and inside the image
  i64 count = 0;                // of the panels
  bool is_finite = true;        // their weights, so that zeros can stand for the padding
  Panel panels[BLOCK_FILTERS / TILE_WIDTH];

  Panels(const Problem& p, i64 most_panels) : p(p), most_panels(most_panels) {
    if (scratch.memory) __builtin_memset(zeros, 0, pixel_floats * sizeof(f32));
  }

  TF_APART void take(i64 first, i64 end) {
    is_finite = true;
    for (count = 0; first + count < end; ++count) {
      const Panel& panel = panels[count] = panel_at(p, first + count);
      f32* packed = weights + count * depth * TILE_WIDTH;
      pack(p, panel, packed);
      if (p.down.padding || p.across.padding) is_finite &= are_finite(packed, depth * panel.vectors);
    }
  }

  TF_INLINE Place place_of(i64 pixel) const {
    const i64 row = pixel / p.across.count;
    return {row / p.down.count, row % p.down.count, pixel % p.across.count};
  }

  TF_INLINE void advance(Place& at, i64 pixels) const {
    if ((at.x += pixels) < p.across.count) return;
    at.x = 0;
    if (++at.y == p.down.count) at.y = 0, ++at.image;
  }

  TF_INLINE const f32* corner_of(const Place& at) const {
    const f32* image = p.image + at.image * p.image_step;
    return image + p.down.start(at.y) * p.down.step + p.across.start(at.x) * p.across.step;
  }

  // Points `rows` at the windows of the next `pixels`, and moves past them. Returns the offset to add.
  TF_INLINE i64 point(Place& at, i64 pixels) {
    const Dim &down = p.down, &across = p.across;
    const bool is_inside = pixels == TILE_ROWS && at.x + TILE_ROWS <= across.count &&
                           across.has_windows(at.x, at.x + TILE_ROWS - 1) && down.has_windows(at.y, at.y);
    const f32* corner = corner_of(at);
    if (is_inside && origin) return advance(at, TILE_ROWS), corner - origin;
    origin = is_inside ? corner : nullptr;
    const i64 dilation = across.dilation, step = dilation * across.step;
    // Where the pixels in a row of the window lie side by side, they are one run.
    const bool is_merged = is_inside && p.groups == 1 && step == p.channels;
    const i64 runs_across = is_merged ? 1 : across.taps;
    runs = down.taps * runs_across, length = is_merged ? across.taps * p.channels : p.channels;
    for (i64 i = 0; i < TILE_ROWS; ++i, advance(at, 1)) {
      const i64 top = down.start(at.y), left = across.start(at.x);
      const f32** row = rows + i;
      for (i64 y = 0; y <= down.reach(); y += down.dilation) {
        const u64 width = i < pixels && down.has(top + y) ? across.length : 0;
        const f32 *pixel = corner_of(at) + y * down.step, *const outside = zeros;
        for (i64 x = left; x < left + runs_across * dilation; x += dilation, pixel += step, row += TILE_ROWS)
          *row = u64(x) < width ? pixel : outside;
      }
    }
    return 0;
  }

  // Adds up one pixel again without the taps that fall on padding, where a tile makes NaN of infinity times zero.
  TF_APART void skip_padding(const Place& at, f32* to) const {
    const Dim &down = p.down, &across = p.across;
    if (down.has_windows(at.y, at.y) && across.has_windows(at.x, at.x)) return;
    const i64 top = down.start(at.y), left = across.start(at.x);
    for (i64 j = 0; j < count; ++j)
      for (i64 lane = 0, width = panels[j].vectors * LANES; lane < width; lane += LANES) {
        Vec total = {};
        for (i64 tap = 0; tap < p.taps(); ++tap) {
          const i64 y = tap / across.taps * down.dilation, x = tap % across.taps * across.dilation;
          if (down.skips(top + y) || across.skips(left + x)) continue;
          const bool is_inside = down.has(top + y) && across.has(left + x);
          const f32* pixel = is_inside ? corner_of(at) + y * down.step + x * across.step : zeros;
          const f32* w = weights + j * depth * TILE_WIDTH + tap * p.channels * width + lane;
          for (i64 k = 0; k < p.channels; ++k)
            total = multiply_add(splat(pixel[panels[j].channel + k]), (UnalignedVec&)w[k * width], total);
        }
        (UnalignedVec&)to[panels[j].filter + lane] = total;
      }
  }

  TF_APART int multiply(i64 pixel, i64 end) {
    int fault = 0;
    const i64 first = panels[0].filter, filters = panels[count - 1].filter + panels[count - 1].filters - first;
    const i64 step = round_up(filters, LANES) + LANES;  // a panel's idle lanes spill into what follows it
    const i64 most = maximum<i64>(STAGE_FLOATS / TILE_ROWS / step, 1) * TILE_ROWS;
    const i64 result_step = p.result_at(1, 0) - p.result_at(0, 0);
    for (Place at = place_of(pixel); pixel < end; pixel += most) {
      const i64 pixels = minimum(most, end - pixel);
      for (i64 i = 0; i < pixels; i += TILE_ROWS) {
        const i64 offset = point(at, minimum<i64>(TILE_ROWS, pixels - i));
        for (i64 j = 0; j < count; ++j) {
          const char* later = p.result_at(pixel + most + i, panels[j].filter);
          TF_EACH(row, TILE_ROWS) TF_EACH(n, TILE_WIDTH / 16) __builtin_prefetch(later + row * result_step + n * 64, 1);
          tile_of(panels[j].vectors)(rows, runs, length, offset + panels[j].channel, weights + j * depth * TILE_WIDTH,
                                     ahead, sums + i * step + panels[j].filter - first, step);
        }
      }
      for (i64 i = 0; !is_finite && i < pixels; ++i) skip_padding(place_of(pixel + i), sums + i * step - first);
      fault |= p.finish(sums, step, pixel, pixels, first, filters);
    }
    return fault;
  }
};

// One thread's share. The panels are cut into blocks, and a task is a tile of pixels for one panel.
struct Direct {
  const Problem& p;
  const i64 threads, panels = count_panels(p), tiles = ceil_div(p.pixels(), TILE_ROWS), tasks = panels * tiles;
  // An image that stays in the cache can be read often. Then small blocks leave few weights that no tile fetches.
  const i64 room = p.pixels() * p.groups * p.channels <= BLOCK_FLOATS ? BLOCK_FLOATS / 8 : BLOCK_FLOATS;
  const i64 fitting = maximum<i64>(minimum(room / (p.taps() * p.channels), BLOCK_FILTERS) / TILE_WIDTH, 1);
  // With enough pixels, each thread keeps its own from layer to layer and packs all blocks. Else they share the blocks.
  const bool keeps_pixels = tiles >= 16 * threads;
  const i64 multiple = !keeps_pixels && p.pixels() < p.filters * p.taps() ? threads : 1;
  const i64 blocks = minimum(ceil_div(panels, fitting * multiple) * multiple, panels);
  Panels block{p, ceil_div(panels, blocks)};

  TF_INLINE bool has_memory() const { return block.scratch.memory; }

  int run(i64 start, i64 stop) {
    int fault = 0;
    for (i64 index = 0; index < blocks; ++index) {
      const i64 first = panels * index / blocks, count = panels * (index + 1) / blocks - first;
      const i64 from = keeps_pixels ? start / panels : maximum<i64>(start - first * tiles, 0) / count;
      const i64 to = keeps_pixels ? stop / panels : minimum(maximum<i64>(stop - first * tiles, 0) / count, tiles);
      if (from >= to) continue;
      block.take(first, first + count);
      const bool goes_on = keeps_pixels ? index + 1 < blocks : stop > (first + count) * tiles;
      const i64 end = goes_on ? panels * (index + 2) / blocks : first + count;
      block.ahead.aim(p, first + count, end, (to - from) * count * block.depth);
      fault |= block.multiply(from * TILE_ROWS, minimum(to * TILE_ROWS, p.pixels()));
    }
    return fault;
  }
};

TF_ONCE int direct(const Problem& given, i64 threads) {
  Problem p = given;
  const Dim &down = p.down, &across = p.across;
  if (across.length == 1) p.across.step = down.length == 1 ? p.image_step : down.step;
  const i64 row_floats = across.length * across.step;
  const bool is_even = (down.length == 1 || down.step == row_floats) &&
                       (p.batch == 1 || p.image_step == down.length * row_floats);
  if (down.keeps_pixels() && across.keeps_pixels() && is_even) {  // all pixels make one row
    p.across.length = p.across.count = p.pixels();
    p.batch = p.down.length = p.down.count = 1;
  }
  return share_out<Direct>(p, threads);
}

}  // namespace tf::convolution
