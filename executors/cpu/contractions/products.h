// The main loops of matrix products. Follows tiles.h.
//
// An element's sum runs in an order that depends on the sizes alone, so any number of threads gives the same bits.

namespace tf {

// One side of a product: for each batch, `lines` that are `depth` long. It lies in memory, or a stage computes it.
struct Factor {
  bool along_depth;  // whether its runs in memory, and the rows of the stage's blocks, are lines
  const void* data;  // null if only the stage has it
  i64 batch_stride, stride;  // the latter from one run to the next
  Stage stage;  // null if `data` is float32
  Stage scales;  // for int8 `data`: what each line is multiplied by
  int group_bits;  // for `Grouped` data, whose `scales` has a scale and a zero point for every 2^group_bits depths
};

// A matrix that the epilogue reads or writes, with strides in bytes. It is fetched while its sums are made.
struct Touched {
  const void* data;
  i64 batch_stride, stride, size;
};

constexpr int MOST_SHARING = 3, MOST_TOUCHED = 4;

// For each of `count` right sides, left[row] . right[column]. The epilogue gets a plane of sums for each.
struct Product {
  const u64* slots;
  i64 batches, rows, columns, depth;
  Stage epilogue;
  Factor left;
  int count;
  Factor right[MOST_SHARING];
  Touched touched[MOST_TOUCHED];
};

struct Runs {
  const f32* data;
  i64 stride;
};

// Some lines between two depths as float32, in the runs that the factor has: where they lie, or else in `buffer`.
TF_ONCE Runs read_runs(const Product& p, const Factor& x, i64 batch, i64 line, i64 lines, i64 k, i64 depth,
                       f32* buffer, int& fault) {
  Block block = x.along_depth ? Block{batch, line, line + lines, k, k + depth, buffer, depth}
                              : Block{batch, k, k + depth, line, line + lines, buffer, lines};
  if (!x.stage) return {(const f32*)x.data + batch * x.batch_stride + block.top * x.stride + block.left, x.stride};
  fault |= x.stage(p.slots, block);
  return {buffer, block.stride};
}

// Many rows. A task packs a block of one side into panels of vectors, and passes the other over it as it lies.

constexpr i64 MOST_DEPTH = 512;  // a strip of this many stays in the first-level cache
constexpr i64 GROUP = 8 * TILE_ROWS;  // lines that are made ready, and finished, together
constexpr i64 MOST_LANES = 256;

struct Blocking {
  const Product& p;
  bool turned;  // the lanes go along the rows, so that the right side needs no packing
  i64 lines, lanes;  // in all
  i64 height, width, depth;  // of a task's block, and of a step through it
  Tasks* shares;  // one for each thread

  bool is_one_step() const { return depth >= p.depth; }  // then sums are finished at once, and need no place to wait
  i64 stride() const { return round_up(width, TILE_WIDTH); }
  i64 plane() const { return (is_one_step() ? GROUP : round_up(height, GROUP)) * stride(); }
};

// panels[panel][k][TILE_WIDTH], with zeros after the last line.
TF_ONCE void pack_panels(const Product& p, const Factor& x, i64 batch, i64 line, i64 lines, i64 k, i64 depth,
                         f32* panels, f32* buffer, int& fault) {
  if (i64 whole = lines / TILE_WIDTH; whole * TILE_WIDTH < lines)
    __builtin_memset(panels + whole * TILE_WIDTH * depth, 0, TILE_WIDTH * depth * sizeof(f32));
  if (x.along_depth) {
    for (i64 j = 0; j < lines; j += 8) {
      const i64 count = minimum<i64>(8, lines - j), part = minimum<i64>(count, TILE_WIDTH);
      const Runs runs = read_runs(p, x, batch, line + j, count, k, depth, buffer, fault);
      if (!x.stage)
        for (i64 n = 8; n < 16; ++n) prefetch(runs.data + n * runs.stride, 256);
      f32* to = panels + j / TILE_WIDTH * TILE_WIDTH * depth + j % TILE_WIDTH;
      transpose_block(runs.data, runs.stride, part, depth, to, TILE_WIDTH);
    }
    return;
  }
  for (i64 top = 0; top < depth; top += 8) {
    const i64 count = minimum<i64>(8, depth - top);
    const Runs runs = read_runs(p, x, batch, line, lines, k + top, count, buffer, fault);
    for (i64 j = 0; j < lines; j += TILE_WIDTH) {
      const f32* from = runs.data + j;
      f32* to = panels + j * depth + top * TILE_WIDTH;
      for (i64 n = 0; n < count; ++n, from += runs.stride, to += TILE_WIDTH) {
        if (j + TILE_WIDTH <= lines) {
          TF_UNROLL for (int v = 0; v < TILE_VECTORS; ++v) store(to + v * LANES, load(from + v * LANES));
        } else {
          for (i64 rest = 0; j + rest < lines; ++rest) to[rest] = from[rest];
        }
      }
    }
  }
}

// strips[strip][k][TILE_ROWS], of a factor whose runs go across its lines.
TF_ONCE void pack_strips(const Product& p, const Factor& x, i64 batch, i64 line, i64 lines, i64 k, i64 depth,
                         f32* strips, int& fault) {
  alignas(64) f32 buffer[32 * GROUP];
  for (i64 top = 0; top < depth; top += 32) {
    const i64 count = minimum<i64>(32, depth - top);
    const Runs runs = read_runs(p, x, batch, line, lines, k + top, count, buffer, fault);
    for (i64 n = 0; n < count; ++n) {
      const f32* from = runs.data + n * runs.stride;
      f32* to = strips + (top + n) * TILE_ROWS;
      prefetch(from + 16 * runs.stride, (GROUP + 16) * sizeof(f32));
      i64 i = 0;
      for (; i + TILE_ROWS <= lines; i += TILE_ROWS, to += TILE_ROWS * depth)
        __builtin_memcpy(to, from + i, TILE_ROWS * sizeof(f32));
      for (i64 rest = 0; i + rest < lines; ++rest) to[rest] = from[i + rest];
    }
  }
}

// sums[line][lane] (+)= a strip of lines times the panels. Each tile asks for its share of what comes next.
TF_HOT void multiply_strip(Runs strip, i64 step, i64 lines, i64 depth, const f32* panels, i64 lanes, f32* sums,
                           i64 stride, bool adds, Ahead for_strips, Ahead for_panels, const Touched* touched,
                           int touches) {
  const f32* rows[TILE_ROWS];
  TF_UNROLL for (int r = 0; r < TILE_ROWS; ++r) rows[r] = strip.data + minimum<i64>(r, lines - 1) * strip.stride;
  const i64 share = ceil_div(for_strips.runs, ceil_div(lanes, TILE_WIDTH));
  for (i64 j = 0; j < lanes; j += TILE_WIDTH) {
    for (const Touched* x = touched; x < touched + touches; ++x)
      for (i64 r = 0; r < lines; ++r)
        for (i64 at = 0; at < TILE_WIDTH * x->size; at += 64)
          __builtin_prefetch((const char*)x->data + r * x->stride + j * x->size + at, 1);
    narrowest_tile(lanes - j, rows, step, panels + j * depth, TILE_WIDTH, depth, sums + j, stride, adds,
                   for_strips.take(share), for_panels.take(1));
  }
}

struct Scratch {
  static constexpr i64 GROUP_SUMS = MOST_SHARING * GROUP * MOST_LANES;
  alignas(64) f32 panels[BLOCK_FLOATS];
  alignas(64) f32 sums[BLOCK_FLOATS + GROUP_SUMS];  // each plane is rounded up to whole groups
  alignas(64) f32 buffer[GROUP_SUMS > GROUP * MOST_DEPTH ? GROUP_SUMS : GROUP * MOST_DEPTH];
};

// Where a task is: the first of its lanes and how many, and the same for its step through the depth.
struct Step {
  i64 batch, left, lanes, k, depth;
  i64 top, bottom;  // the lines that pass over its panels, in this task and those that follow
};

// While a strip is multiplied, it asks for its share of what the next ones need. Where they lie across the runs, that
// is one of the next group's four cache lines, in half of the runs.
TF_FN Ahead next_strips(const Step& s, const Factor& x, i64 line, i64 strip) {
  if (x.stage) return {};
  const f32* data = (const f32*)x.data + s.batch * x.batch_stride;
  const i64 step = x.along_depth ? (strip + 1) * TILE_ROWS : GROUP;
  const bool ends = line + step >= s.bottom;
  const i64 next = ends ? s.top : line + step, k = ends ? s.k + s.depth : s.k;
  if (x.along_depth) return {data + next * x.stride + k, x.stride, TILE_ROWS, 16};
  return {data + (k + strip / 4 * 8) * x.stride + next + strip % 4 * 16, x.stride, 8, 16 * x.stride};
}

// The last strips of a step also ask for what the next step packs into panels: each tile for one run.
TF_FN Ahead next_panels(const Blocking& b, const Step& s, const Factor& x, i64 line) {
  const bool ends = s.k + s.depth == b.p.depth;
  const i64 k = ends ? 0 : s.k + s.depth, left = ends ? s.left + s.lanes : s.left;
  const i64 runs = x.along_depth ? s.lanes : s.depth, length = x.along_depth ? s.depth : s.lanes;
  const i64 first = (s.bottom - line - 1) / TILE_ROWS * ceil_div(s.lanes, TILE_WIDTH);
  if (x.stage || left >= b.lanes || first >= runs) return {};
  const i64 start = x.along_depth ? (left + first) * x.stride + k : (k + first) * x.stride + left;
  return {(const f32*)x.data + s.batch * x.batch_stride + start, x.stride, runs - first, 16 * length / s.depth};
}

// Passes a group of lines over the panels, and after the last step hands its sums to the epilogue.
TF_ONCE int multiply_group(const Blocking& b, const Step& s, i64 line, i64 lines, f32* sums, Scratch& scratch) {
  const Product& p = b.p;
  const i64 stride = b.stride(), plane = b.plane();
  const bool ends = s.k + s.depth == p.depth, ends_strips = ends && !b.turned;
  int fault = 0;
  for (int side = 0; side < (b.turned ? p.count : 1); ++side) {
    const Factor& x = b.turned ? p.right[side] : p.left;
    if (!x.along_depth) pack_strips(p, x, s.batch, line, lines, s.k, s.depth, scratch.buffer, fault);
    for (i64 i = 0; i < lines; i += TILE_ROWS) {
      const i64 count = minimum<i64>(TILE_ROWS, lines - i), top = line + i;
      const Runs strip = x.along_depth ? read_runs(p, x, s.batch, top, count, s.k, s.depth, scratch.buffer, fault)
                                       : Runs{scratch.buffer + i * s.depth, 1};
      Ahead ahead = next_strips(s, x, line, i / TILE_ROWS);
      Touched touched[MOST_TOUCHED];
      int touches = 0;
      for (; ends_strips && touches < MOST_TOUCHED && p.touched[touches].data; ++touches) {
        Touched& y = touched[touches] = p.touched[touches];
        y.data = (const char*)y.data + s.batch * y.batch_stride + top * y.stride + s.left * y.size;
      }
      f32* const own = ends_strips && s.k == 0 ? sums : sums + i * stride;
      for (int n = 0; n < (b.turned ? 1 : p.count); ++n, ahead.runs = touches = 0)
        multiply_strip(strip, x.along_depth ? 1 : TILE_ROWS, count, s.depth, scratch.panels + n * stride * b.depth,
                       s.lanes, own + (side + n) * plane, stride, s.k > 0, ahead,
                       next_panels(b, s, b.turned ? p.left : p.right[n], top), touched, touches);
      if (ends_strips)
        fault |= p.epilogue(p.slots, {s.batch, top, top + count, s.left, s.left + s.lanes, own, stride, plane});
    }
  }
  if (!ends || ends_strips) return fault;
  for (int n = 0; n < p.count; ++n)
    transpose_block(sums + n * plane, stride, lines, s.lanes, scratch.buffer + n * GROUP * s.lanes, GROUP);
  const Block block = {s.batch, s.left, s.left + s.lanes, line, line + lines, scratch.buffer, GROUP, GROUP * s.lanes};
  return fault | p.epilogue(p.slots, block);
}

// A thread takes the tasks of one share, which are neighbours and can use the same panels. Then it helps the others.
TF_ONCE int multiply_blocks(const Blocking& b, Tasks& tickets) {
  const Product& p = b.p;
  Scratch scratch;
  const i64 down = ceil_div(b.lines, b.height), across = ceil_div(b.lanes, b.width);
  int fault = 0;
  i64 first = 0, packed = -1;
  tickets.next(first);
  for (i64 turn = 0; turn < tickets.count; ++turn) {
    for (i64 task; b.shares[(first + turn) % tickets.count].next(task);) {
      const i64 top = task % down * b.height, bottom = minimum(top + b.height, b.lines);
      Step s = {task / down / across, task / down % across * b.width};
      s.lanes = minimum(b.width, b.lanes - s.left);
      s.top = b.is_one_step() ? 0 : top, s.bottom = b.is_one_step() ? b.lines : bottom;
      for (; s.k < p.depth; s.k += b.depth) {
        s.depth = minimum(b.depth, p.depth - s.k);
        for (int n = 0; n < (b.turned ? 1 : p.count) && !(b.is_one_step() && packed == task / down); ++n)
          pack_panels(p, b.turned ? p.left : p.right[n], s.batch, s.left, s.lanes, s.k, s.depth,
                      scratch.panels + n * b.stride() * b.depth, scratch.buffer, fault);
        packed = task / down;
        for (i64 line = top; line < bottom; line += GROUP) {
          f32* sums = scratch.sums + (b.is_one_step() ? 0 : (line - top) * b.stride());
          fault |= multiply_group(b, s, line, minimum(GROUP, bottom - line), sums, scratch);
        }
      }
    }
  }
  return fault;
}

// The size of the fewest equal parts of `length`, each a multiple of `unit` and at most `most`.
TF_FN i64 even_part(i64 length, i64 most, i64 unit) {
  return round_up(ceil_div(length, ceil_div(length, maximum(most / unit, i64(1)) * unit)), unit);
}

// About the cycles that it takes, on top of the multiplications, to have `lanes` go along this side.
TF_FN f64 overhead(const Product& p, bool turned) {
  const f64 rows = p.rows, columns = p.columns * p.count, depth = p.depth;
  const f64 lines = turned ? columns : rows, lanes = turned ? rows : columns;
  const Factor &packed = turned ? p.left : p.right[0], &passed = turned ? p.right[0] : p.left;
  const f64 padded = f64(round_up(lines, TILE_ROWS)) * round_up(lanes, LANES) * (lanes <= LANES ? 1.3 : 1);
  const f64 passes = ceil_div(lanes, BLOCK_FLOATS / MOST_DEPTH);
  return padded * depth / (2 * LANES) + lanes * depth * (packed.along_depth ? 1 : 0.5) * (turned ? 2 : 1) +
         (passed.along_depth && !passed.stage ? 0 : lines * depth * passes * 0.4) + (turned ? lines * lanes : 0);
}

TF_ONCE int multiply_tiles(const Product& p, i64 threads) {
  const bool turned = overhead(p, true) < overhead(p, false);
  Blocking b = {p, turned, turned ? p.columns : p.rows, turned ? p.rows : p.columns};
  const i64 packs = turned ? 1 : p.count;
  // A side that must be copied for each block of lanes is copied half as often if those are twice as wide.
  const Factor& passed = turned ? p.right[0] : p.left;
  const bool is_copied = (!passed.along_depth || passed.stage) && b.lanes > BLOCK_FLOATS / MOST_DEPTH;
  b.depth = even_part(p.depth, minimum(MOST_DEPTH >> is_copied, BLOCK_FLOATS / (packs * TILE_WIDTH)), 8);
  b.width = even_part(b.lanes, minimum(MOST_LANES, BLOCK_FLOATS / (packs * b.depth)), TILE_WIDTH);
  const i64 most_lines = b.is_one_step() ? b.lines : BLOCK_FLOATS / (b.width * p.count);
  b.height = even_part(b.lines, most_lines, b.lines > most_lines ? GROUP : 1);
  if (f64(p.batches) * p.rows * p.columns * p.count * p.depth < THREADED_PRODUCTS) threads = 1;
  auto count = [&] { return p.batches * ceil_div(b.lines, b.height) * ceil_div(b.lanes, b.width); };
  // Cut further, until the threads can end together. With one step that costs nothing, as the panels are kept.
  while (threads > 1 && count() < 8 * threads && (b.is_one_step() || count() % threads)) {
    if (b.height > (b.is_one_step() ? GROUP : maximum(GROUP, 2 * b.width)))
      b.height = even_part(b.lines, b.height * 2 / 3, b.height > 2 * GROUP ? GROUP : TILE_ROWS);
    else if (b.width > TILE_WIDTH && (count() < threads || !b.is_one_step()))
      b.width = even_part(b.lanes, b.width - TILE_WIDTH, TILE_WIDTH);
    else
      break;
  }
  if (threads > 1 && b.is_one_step() && b.lanes >= 4 * TILE_WIDTH) b.height = minimum(b.height, GROUP);
  threads = minimum(threads, count());
  b.shares = (Tasks*)__builtin_alloca_with_align(threads * sizeof(Tasks), 8 * alignof(Tasks));
  for (i64 n = 0; n < threads; ++n) b.shares[n] = {count() * (n + 1) / threads, count() * n / threads};
  return on_threads(multiply_blocks, b, threads, threads);
}

// Few rows. The right side is streamed from memory once, in the type in which it is stored.

constexpr i64 FEW_ROWS = 8, STREAM_DEPTH = 4096, STREAM_WIDTH = 1024;
constexpr i64 GROUP_STEP = 32, MOST_GROUPS = 4 * STREAM_DEPTH / GROUP_STEP;

struct Bf16 { u16 bits; };
struct F16 { u16 bits; };
// Runs along the depth, which is a multiple of GROUP_STEP. Once dequantised, it is rounded to `Weight`.
template <class Weight> struct Grouped { i8 bits; };

TF_FN f32 widen(f32 x) { return x; }
TF_FN f32 widen(Bf16 x) { return from_bf16(x.bits); }
TF_FN f32 widen(F16 x) { return from_f16(x.bits); }
TF_FN f32 widen(i8 x) { return x; }

#if defined(__AVX2__) && defined(__F16C__)
#define TF_WIDEN(T, instructions)                                                       \
  TF_FN Vec load(const T* from) {                                                       \
    Vec x;                                                                              \
    __asm__(instructions : "=v"(x) : "m"(*(const char(*)[LANES * sizeof(T)])from));     \
    return x;                                                                           \
  }
TF_WIDEN(Bf16, "vpmovzxwd %1, %0\n\tvpslld $16, %0, %0")
TF_WIDEN(F16, "vcvtph2ps %1, %0")
TF_WIDEN(i8, "vpmovsxbd %1, %0\n\tvcvtdq2ps %0, %0")
#else
template <class T> TF_FN Vec load(const T* from) {
  alignas(64) f32 x[LANES];
#pragma omp simd
  for (int lane = 0; lane < LANES; ++lane) x[lane] = widen(from[lane]);
  return load((const f32*)x);
}
#endif

template <class T> constexpr bool is_scaled = __is_same(T, i8);
template <class T> constexpr bool is_grouped = sizeof(T) == 1 && !is_scaled<T>;

TF_FN Vec rounded(Vec x, Grouped<f32>) { return x; }
TF_FN Vec rounded(Vec x, Grouped<Bf16>) {  // as `round_short_bf16`
  const auto bits = bit_cast<Lanes<u32, LANES>::Type>(x);
  return bit_cast<Vec>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

// sums[r][c] = x[r] . lines[c], for four lines.
template <class T, int rows>
TF_HOT void dot_four(const f32* x, i64 x_stride, const T* const* lines, const f32* scales, i64 depth, f32 (*sums)[4]) {
  constexpr int ways = 2 / rows;  // independent sums for each result, to keep the multipliers busy
  constexpr int step = 64 / sizeof(T) > ways * LANES ? 64 / sizeof(T) : ways * LANES;  // at least a cache line
  Vec totals[2][4] = {};
  const T* w[4] = {lines[0], lines[1], lines[2], lines[3]};
  auto take = [&](i64 k, int way) __attribute__((always_inline)) {
    TF_UNROLL for (int c = 0; c < 4; ++c) {
      Vec weight = load(w[c] + k);
      if constexpr (is_scaled<T>) weight *= splat(scales[c]);
      TF_UNROLL for (int r = 0; r < rows; ++r)
        totals[r + way][c] = multiply_add(load(x + r * x_stride + k), weight, totals[r + way][c]);
    }
  };
  i64 k = 0;
  for (; k + step <= depth; k += step) {
    TF_UNROLL for (int c = 0; c < 4; ++c) __builtin_prefetch((const char*)(w[c] + k) + 512);
    TF_UNROLL for (int n = 0; n < step / LANES; ++n) take(k + n * LANES, n % ways);
  }
  for (; k + LANES <= depth; k += LANES) take(k, 0);
  TF_UNROLL for (int r = 0; r < rows; ++r) {
    TF_UNROLL for (int c = 0; c < 4; ++c) sums[r][c] = sum_lanes(rows == 1 ? totals[0][c] + totals[1][c] : totals[r][c]);
  }
  for (; k < depth; ++k)
    for (int r = 0; r < rows; ++r)
      for (int c = 0; c < 4; ++c) sums[r][c] += x[r * x_stride + k] * (widen(w[c][k]) * (is_scaled<T> ? scales[c] : 1));
}

// The same for lines with groups. `scales` has those of each line's groups; MOST_GROUPS on are the zero points.
template <class T, int rows>
TF_HOT void dot_four_grouped(const f32* x, i64 x_stride, const T* const* lines, const f32* const* scales,
                             int group_bits, i64 depth, f32 (*sums)[4]) {
  Vec totals[2][4] = {};
  const i8* w[4] = {&lines[0]->bits, &lines[1]->bits, &lines[2]->bits, &lines[3]->bits};
  for (i64 k = 0; k < depth; k += GROUP_STEP) {
    const i64 group = k >> group_bits;
    TF_UNROLL for (int c = 0; c < 4; ++c) {
      __builtin_prefetch(w[c] + k + 512);
      const Vec scale = splat(scales[c][group]), zero = splat(scales[c][group + MOST_GROUPS]);
      const f32* at = x + k;
      __asm__ volatile("" : "+r"(at));  // read `x` again for each line: there are no registers to keep it in
      TF_UNROLL for (int n = 0; n < GROUP_STEP / LANES; ++n) {
        const Vec weight = rounded((load(w[c] + k + n * LANES) - zero) * scale, T{});
        TF_UNROLL for (int r = 0; r < rows; ++r) {
          Vec& total = totals[rows == 1 ? n % 2 : r][c];
          total = multiply_add(load(at + r * x_stride + n * LANES), weight, total);
        }
      }
    }
  }
  TF_UNROLL for (int r = 0; r < rows; ++r) {
    TF_UNROLL for (int c = 0; c < 4; ++c) sums[r][c] = sum_lanes(rows == 1 ? totals[0][c] + totals[1][c] : totals[r][c]);
  }
}

// sums[r][j] += the sum over four k of x[r][k] * w[k][j], or over fewer at the end.
template <class T, int steps>
TF_HOT void add_runs(const f32* x, i64 x_stride, i64 rows, const T* w, i64 stride, const f32* scales, i64 width,
                      f32* sums) {
  for (i64 j = 0; j < width; j += LANES) {
    Vec weights[steps];
    TF_UNROLL for (int k = 0; k < steps; ++k) {
      __builtin_prefetch(w + (k + 2 * steps) * stride + j);
      if (j + LANES <= width) {
        weights[k] = load(w + k * stride + j);
      } else {
        T rest[LANES] = {};
        __builtin_memcpy(rest, w + k * stride + j, (width - j) * sizeof(T));
        weights[k] = load((const T*)rest);
      }
      if constexpr (is_scaled<T>) weights[k] *= load(scales + j);
    }
    for (i64 r = 0; r < rows; ++r) {
      Vec total = {};
      TF_UNROLL for (int k = 0; k < steps; ++k) total = multiply_add(splat(x[r * x_stride + k]), weights[k], total);
      store(sums + r * STREAM_WIDTH + j, load(sums + r * STREAM_WIDTH + j) + total);
    }
  }
}

struct Streaming {
  const Product& p;
  i64 width;  // of a task
};

// sums[row][column] += x times a block of the right side. A stage makes that block unless T is its stored type.
template <class T, bool along_depth>
TF_FN int stream_block(const Product& p, const Factor& w, Runs x, i64 batch, i64 left, i64 width, i64 k, i64 depth,
                       f32* sums) {
  alignas(64) f32 buffer[4 * STREAM_DEPTH], scales[STREAM_WIDTH + LANES];
  int fault = 0;
  if constexpr (is_scaled<T>) fault |= w.scales(p.slots, {batch, 0, 1, left, left + width, scales});
  const T* const data = (const T*)w.data + batch * w.batch_stride;
  const bool is_stored = sizeof(T) < sizeof(f32) || !w.stage;
  if constexpr (along_depth) {
    // The four lines lie far apart: memory delivers four long streams faster than one.
    const i64 quarter = ceil_div(width, 4);
    // Scales are made for several lines at once, as one line may have too few to fill a vector.
    const i64 groups = p.depth >> w.group_bits, together = is_grouped<T> && depth == p.depth ? MOST_GROUPS / groups : 1;
    for (i64 at = 0, since = 0; at < quarter; ++at, since = since + 1 < together ? since + 1 : 0) {
      const T* lines[4];
      const f32* tables[4];
      f32 factors[4], found[FEW_ROWS][4];
      TF_UNROLL for (int c = 0; c < 4; ++c) {
        const i64 column = minimum(at + c * quarter, width - 1);
        lines[c] = is_stored ? data + (left + column) * w.stride + k
                             : (const T*)read_runs(p, w, batch, left + column, 1, k, depth, buffer + c * depth, fault).data;
        if constexpr (is_scaled<T>) factors[c] = scales[column];
        if constexpr (is_grouped<T>) {
          f32* const table = buffer + 2 * c * MOST_GROUPS;
          const i64 first = minimum(at - since + c * quarter, width - 1);
          tables[c] = table + (column - first) * groups;
          if (since == 0) {
            const i64 from = (left + first) * groups + (k >> w.group_bits);
            const i64 count = minimum(minimum(together, quarter - at), width - first) * (depth >> w.group_bits);
            fault |= w.scales(p.slots, {batch, 0, 1, from, from + count, table, 0, MOST_GROUPS});
          }
        }
      }
      for (i64 r = 0; r < p.rows; r += 2) {
        const f32* const row = x.data + r * x.stride;
        const bool is_last = r + 1 == p.rows;
        if constexpr (is_grouped<T>)
          (is_last ? dot_four_grouped<T, 1> : dot_four_grouped<T, 2>)(row, x.stride, lines, tables, w.group_bits, depth,
                                                                      found + r);
        else
          (is_last ? dot_four<T, 1> : dot_four<T, 2>)(row, x.stride, lines, factors, depth, found + r);
      }
      for (i64 r = 0; r < p.rows; ++r)
        for (i64 c = 0, column = at; column < width; ++c, column += quarter) sums[r * STREAM_WIDTH + column] += found[r][c];
    }
  } else {
    for (i64 at = 0; at < depth; at += 4) {
      const i64 count = minimum<i64>(4, depth - at), stride = is_stored ? w.stride : width;
      const T* run = is_stored ? data + (k + at) * stride + left
                               : (const T*)read_runs(p, w, batch, left, width, k + at, count, buffer, fault).data;
      if (count == 4) add_runs<T, 4>(x.data + at, x.stride, p.rows, run, stride, scales, width, sums);
      for (i64 n = 0; n < count % 4; ++n)
        add_runs<T, 1>(x.data + at + n, x.stride, p.rows, run + n * stride, stride, scales, width, sums);
    }
  }
  return fault;
}

template <class T, bool along_depth> TF_ONCE int stream_blocks(const Streaming& s, Tasks& tasks) {
  const Product& p = s.p;
  constexpr i64 plane = FEW_ROWS * STREAM_WIDTH;
  alignas(64) f32 sums[MOST_SHARING * plane], rows[FEW_ROWS * STREAM_DEPTH];
  const i64 across = ceil_div(p.columns, s.width);
  int fault = 0;
  Runs x = {};
  i64 read = -1;
  for (i64 task; tasks.next(task);) {
    const i64 batch = task / across, left = task % across * s.width, width = minimum(s.width, p.columns - left);
    for (int n = 0; n < p.count; ++n)
      for (i64 r = 0; r < p.rows; ++r)
        __builtin_memset(sums + n * plane + r * STREAM_WIDTH, 0, round_up(width, LANES) * sizeof(f32));
    for (i64 k = 0; k < p.depth; k += STREAM_DEPTH) {
      const i64 depth = minimum(STREAM_DEPTH, p.depth - k);
      if (read != batch || depth < p.depth) x = read_runs(p, p.left, batch, 0, p.rows, k, depth, rows, fault);
      read = batch;
      for (int n = 0; n < p.count; ++n)
        fault |= stream_block<T, along_depth>(p, p.right[n], x, batch, left, width, k, depth, sums + n * plane);
    }
    fault |= p.epilogue(p.slots, {batch, 0, p.rows, left, left + width, sums, STREAM_WIDTH, plane});
  }
  return fault;
}

// For at most FEW_ROWS rows, which run along the depth. All right sides are stored as T, and lie alike.
template <class T, bool along_depth> TF_ONCE int multiply_streaming(const Product& p, i64 threads) {
  const i64 bytes = p.depth * p.count * sizeof(T);  // of a column
  if (f64(p.batches) * p.rows * p.columns * p.count * p.depth < THREADED_PRODUCTS / 2) threads = 1;
  // Short tasks end together; where runs go across the columns, long ones keep the runs long.
  const i64 each = ceil_div(p.columns, ceil_div(threads, p.batches));
  const i64 width = along_depth ? maximum<i64>(each / 4, minimum<i64>(each, (1 << 17) / bytes)) : each;
  const Streaming s = {p, even_part(p.columns, minimum(round_up(width, 16), STREAM_WIDTH), 16)};
  return on_threads(stream_blocks<T, along_depth>, s, p.batches * ceil_div(p.columns, s.width), threads);
}

}  // namespace tf
