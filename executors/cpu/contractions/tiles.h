// What the main loops of contractions share: vectors, register tiles, stages and threads. Follows prelude.h.

#define TF_UNROLL _Pragma("GCC unroll 16")
#define TF_ONCE static __attribute__((noinline, unused))  // one copy in a file, and none if no kernel calls it
#ifdef __clang__
#define TF_HOT TF_ONCE
#else  // at -O1, GCC unrolls too late to keep an array of vectors in registers
#define TF_HOT TF_ONCE __attribute__((optimize("O2")))
#endif

namespace tf {

// Machine facts.

constexpr int LANES = VECTOR_BYTES / sizeof(f32);
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

// A register tile is TILE_ROWS x TILE_VECTORS accumulators. The other registers hold a step's operands.
constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, TILE_WIDTH = TILE_VECTORS * LANES;
constexpr i64 BLOCK_FLOATS = 1 << 16;  // of an operand that stays in the second-level cache

TF_FN i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
TF_FN i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// Vectors.

typedef Lanes<f32, LANES>::Type Vec;
typedef f32 UnalignedVec __attribute__((vector_size(VECTOR_BYTES), may_alias, aligned(4)));

TF_FN Vec splat(f32 x) { return x - Vec{}; }
TF_FN Vec load(const f32* from) { return *(const UnalignedVec*)from; }
TF_FN void store(f32* to, Vec x) { *(UnalignedVec*)to = x; }
TF_FN f32 sum_lanes(Vec x) { return fold_lanes<Sum, LANES>(x, (const f32*)nullptr, 0); }

// a * b + c, rounded once where the processor can. Nothing else in a kernel is contracted.
TF_FN Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xFFFF, 4);  // all lanes, and the current rounding
#elif defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// The first `count` elements of each of `lines` lines, written as columns: to[i * to_stride + line].
TF_HOT void transpose_block(const f32* from, i64 stride, i64 lines, i64 count, f32* to, i64 to_stride) {
  i64 line = 0;
#ifdef __AVX__
  typedef f32 Eight __attribute__((vector_size(32), may_alias, aligned(4)));
  typedef f32 Four __attribute__((vector_size(16), may_alias, aligned(4)));
  constexpr int STEP = 8;
#else
  typedef f32 Eight __attribute__((vector_size(16), may_alias, aligned(4)));
  constexpr int STEP = 4;
#endif
  for (; line + STEP <= lines; line += STEP) {
    const f32* in = from + line * stride;
    i64 i = 0;
    for (; i + 4 <= count; i += 4) {
      Eight x[4];
#ifdef __AVX__  // each half of a vector transposes four lines
      TF_UNROLL for (int n = 0; n < 4; ++n) {
        __asm__("vmovups %1, %x0\n\tvinsertf128 $1, %2, %0, %0"
                : "=&x"(x[n])
                : "m"(*(const Four*)&in[n * stride + i]), "m"(*(const Four*)&in[(n + 4) * stride + i]));
      }
#define TF_IN_HALVES(a, b, p, q, r, s) \
  TF_PICK(a, b, p + p / 4 * 4, q + q / 4 * 4, r + r / 4 * 4, s + s / 4 * 4, \
          p + p / 4 * 4 + 4, q + q / 4 * 4 + 4, r + r / 4 * 4 + 4, s + s / 4 * 4 + 4)
#else
      TF_UNROLL for (int n = 0; n < 4; ++n) x[n] = *(const Eight*)&in[n * stride + i];
#define TF_IN_HALVES TF_PICK
#endif
      const Eight e = TF_IN_HALVES(x[0], x[1], 0, 4, 1, 5), f = TF_IN_HALVES(x[0], x[1], 2, 6, 3, 7);
      const Eight g = TF_IN_HALVES(x[2], x[3], 0, 4, 1, 5), h = TF_IN_HALVES(x[2], x[3], 2, 6, 3, 7);
      f32* out = to + i * to_stride + line;
      *(Eight*)out = TF_IN_HALVES(e, g, 0, 1, 4, 5);
      *(Eight*)(out + to_stride) = TF_IN_HALVES(e, g, 2, 3, 6, 7);
      *(Eight*)(out + 2 * to_stride) = TF_IN_HALVES(f, h, 0, 1, 4, 5);
      *(Eight*)(out + 3 * to_stride) = TF_IN_HALVES(f, h, 2, 3, 6, 7);
    }
    for (; i < count; ++i)
      for (int n = 0; n < STEP; ++n) to[i * to_stride + line + n] = in[n * stride + i];
  }
  for (; line < lines; ++line)
    for (i64 i = 0; i < count; ++i) to[i * to_stride + line] = from[line * stride + i];
}

// Register tiles.

// Memory for a tile to ask for as it goes: in every 16 steps a cache line of each run, `pace` after the one before.
struct Ahead {
  const f32* data;
  i64 stride, runs, pace;

  __attribute__((always_inline)) void ask() {
    for (i64 run = 0; run < runs; ++run) __builtin_prefetch(data + run * stride);
    data += pace;
  }
  // Gives away up to `most` of the runs.
  __attribute__((always_inline)) Ahead take(i64 most) {
    const Ahead part = {data, stride, minimum(most, runs), pace};
    runs -= part.runs, data += part.runs * stride;
    return part;
  }
};

// out[r][j] (+)= the sum over k < depth of rows[r][k * step] * panel[k * panel_stride + j], in the order of k,
// for all TILE_ROWS rows and `vectors` vectors of columns.
template <int vectors>
TF_FN void register_tile(const f32* const* rows, i64 step, const f32* panel, i64 panel_stride, i64 depth,
                         f32* out, i64 out_stride, bool adds, Ahead for_rows, Ahead for_panels) {
  Vec sums[TILE_ROWS][vectors];
  const f32* row[TILE_ROWS];
  TF_UNROLL for (int r = 0; r < TILE_ROWS; ++r) {
    row[r] = rows[r];
    TF_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = Vec{};
  }
  i64 at = 0;
  auto take = [&]() __attribute__((always_inline)) {
    Vec columns[vectors];
    TF_UNROLL for (int v = 0; v < vectors; ++v) columns[v] = load(panel + v * LANES);
    TF_UNROLL for (int r = 0; r < TILE_ROWS; ++r) {
      const Vec x = splat(row[r][at]);
      TF_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(x, columns[v], sums[r][v]);
    }
    at += step, panel += panel_stride;
  };
  for (; depth >= 16; depth -= 16) {
    for_rows.ask(), for_panels.ask();
#pragma GCC unroll 4
    for (int k = 0; k < 16; ++k) take();
  }
  for (; depth > 0; --depth) take();
  TF_UNROLL for (int r = 0; r < TILE_ROWS; ++r) {
    TF_UNROLL for (int v = 0; v < vectors; ++v) {
      f32* to = out + r * out_stride + v * LANES;
      store(to, adds ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

// The narrowest register tile that has `width` columns, which are at most TILE_WIDTH.
template <class... Arguments> TF_FN void narrowest_tile(i64 width, Arguments... arguments) {
  if (TILE_VECTORS > 2 && width > 2 * LANES) register_tile<TILE_VECTORS>(arguments...);
  else if (width > LANES) register_tile<2>(arguments...);
  else register_tile<1>(arguments...);
}

// Stages: the generated parts of a kernel. A stage reads or fills a block of float32, and returns the fault flag.

struct Block {
  i64 batch, top, bottom, left, right;
  f32* data;  // the element at `top`, `left`
  i64 stride;  // from row to row
  i64 plane;  // from one array to the next, where a stage takes several
  const f32* tables;  // what an epilogue needs that depends on the column alone
};

typedef int (*Stage)(const u64* slots, const Block& block);

// Main loops. Where a kernel marks one, linking.py may put a `Linked` in its place.

#define TF_MAIN_LOOP(...) __VA_ARGS__

template <class Problem, class... Rest> void* address_of(int (*loop)(const Problem&, Rest...)) { return (void*)loop; }

struct Linked {
  void* address;
  template <class Problem, class... Rest> int operator()(const Problem& problem, Rest... rest) const {
    return ((int (*)(const Problem&, Rest...))address)(problem, rest...);
  }
};

// Threads.

// Hands out the numbers of the tasks. Which thread gets which must not change a result.
struct Tasks {
  i64 count;
  alignas(64) i64 taken = 0;
  __attribute__((always_inline)) bool next(i64& task) {
    return (task = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < count;
  }
};

constexpr i64 THREADED_PRODUCTS = 1 << 17;  // multiplications; fewer are done before a second thread has started

// Runs `work` on each of `threads` threads, and joins their fault flags.
template <class Problem>
TF_FN int on_threads(int (*work)(const Problem&, Tasks&), const Problem& problem, i64 count, i64 threads) {
  Tasks tasks{count};
  if (threads == 1 || count == 1) return work(problem, tasks);
  int fault = 0;
#pragma omp parallel for num_threads(threads) reduction(| : fault)
  for (i64 thread = 0; thread < threads; ++thread) fault |= work(problem, tasks);
  return fault;
}

}  // namespace tf
