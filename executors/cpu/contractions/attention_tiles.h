// What attention does to one tile: products, reading and writing operands, and a running softmax. Follows tiles.h.

namespace tf::attention {

constexpr int VECTORS = LANES == 4 ? 4 : 2;  // of a register tile's row: twelve sums, or 24 in NEON's 32 registers
constexpr int ROWS = 6, WIDTH = VECTORS * LANES;
constexpr int HEIGHT = 72, SPAN = 256;  // the most queries and keys in a tile
constexpr int PITCH = SPAN + 16;        // keeps a column of the tile from competing for one set of the cache
constexpr int FEW = 8, CHUNK = 32;      // so few queries read keys and values as they lie, this many at a time
constexpr int AHEAD = 16;               // rows; the processor does not prefetch those that lie apart

// exp(x) is zero below UNDERFLOW. Among numbers below TAME it is taken as zero below NEGLIGIBLE, since some
// processors are slow on denormals.
constexpr f32 UNDERFLOW = -104, NEGLIGIBLE = -80, TAME = 0x1p40f;
constexpr f32 LOWEST = -0x1.fffffep127f, DOUBTFUL = -1000;  // keys with a ceiling below DOUBTFUL wait until last

enum Type { F32, BF16, F16 };

struct Matrix {
  const void* data;  // null for a result that is not wanted
  Type type;
  i64 row, column;  // strides
};

TF_FN i64 least(i64 a, i64 b) { return a < b ? a : b; }
TF_FN i64 padded(i64 n) { return round_up(n, WIDTH); }
TF_FN Vec& vector(const f32* at) { return *(Vec*)at; }  // in our own memory, which is aligned
TF_FN void clear(f32* at, i64 n) { __builtin_memset(at, 0, n * sizeof(f32)); }
template <class T> TF_FN T larger(T a, T b) { return a > b ? a : b; }

typedef i32 Words __attribute__((vector_size(VECTOR_BYTES), may_alias, aligned(4)));
typedef f32 Four __attribute__((vector_size(16), may_alias, aligned(4)));

template <class T> TF_FN T constant(f32 x) { return x - T{}; }
TF_FN Vec mul_add(Vec a, Vec b, Vec c) { return multiply_add(a, b, c); }
using tf::mul_add;

// exp(x) for x <= 0, and zero below `floor`. The polynomial is scaled by 2^-32, so that one factor reaches denormals.
template <class T, class Bits> TF_FN T exp_above(T x, T floor) {
  constexpr f32 rounder = ROUNDER + 127 + 32, c = 0x1p-32f;
  const T rounded = mul_add(x, constant<T>(LOG2_E), constant<T>(rounder)), n = rounded - rounder;
  const T r = mul_add(n, constant<T>(-0.693147182f), x);  // one word of ln(2) errs by far less than x is rounded
  T y = mul_add(r, constant<T>(c * 0.008290315f), constant<T>(c * 0.04189793f));
  y = mul_add(mul_add(y, r, constant<T>(c * 0.16667636f)), r, constant<T>(c * 0.4999915f));
  y = mul_add(mul_add(y, r, constant<T>(c * 0.9999997f)), r, constant<T>(c));
  y = y * bit_cast<T>(bit_cast<Bits>(rounded) << 23);
  return x < floor ? T{} : y;
}

template <class Op> TF_FN Four to_four(Vec x) {
  union { Vec whole; Four parts[LANES / 4]; } lanes = {x};
  Four four = lanes.parts[0];
  TF_UNROLL for (int k = 1; k < LANES / 4; ++k) four = Op::of(four, lanes.parts[k]);
  return four;
}

struct Larger { template <class T> TF_FN T of(T a, T b) { return larger(a, b); } };

template <class Op> TF_FN f32 across(Vec x) {
  Four four = to_four<Op>(x);
  four = Op::of(four, Four(TF_PICK(four, four, 2, 3, 0, 1)));
  return Op::of(four[0], four[1]);
}

TF_FN void transpose(Four& a, Four& b, Four& c, Four& d) {
  const Four e = TF_PICK(a, b, 0, 4, 1, 5), f = TF_PICK(a, b, 2, 6, 3, 7);
  const Four g = TF_PICK(c, d, 0, 4, 1, 5), h = TF_PICK(c, d, 2, 6, 3, 7);
  a = TF_PICK(e, g, 0, 1, 4, 5), b = TF_PICK(e, g, 2, 3, 6, 7);
  c = TF_PICK(f, h, 0, 1, 4, 5), d = TF_PICK(f, h, 2, 3, 6, 7);
}

// Products

// A matrix of f32. As the right side of a product its columns come in panels of WIDTH, which lie `next` apart.
struct Strided {
  f32* data;
  i64 row, next;
};

template <int rows> TF_FN void multiply_rows(f32* c, i64 c_row, const f32* a, i64 a_row, i64 a_next, const f32* b,
                                             i64 b_row, i64 length, bool adds) {
  Vec sums[rows][VECTORS];
#pragma GCC unroll 32
  for (int k = 0; k < rows * VECTORS; ++k) sums[k / VECTORS][k % VECTORS] = Vec{};
  do {
    Vec right[VECTORS];
    TF_UNROLL for (int v = 0; v < VECTORS; ++v) right[v] = load(b + v * LANES);
    TF_UNROLL for (int r = 0; r < rows; ++r) {
      const Vec left = splat(a[r * a_row]);
      TF_UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = mul_add(left, right[v], sums[r][v]);
    }
    a += a_next, b += b_row;
  } while (--length);
  if (adds) {
#pragma GCC unroll 32
    for (int k = 0; k < rows * VECTORS; ++k)
      sums[k / VECTORS][k % VECTORS] += vector(c + k / VECTORS * c_row + k % VECTORS * LANES);
  }
#pragma GCC unroll 32
  for (int k = 0; k < rows * VECTORS; ++k)
    vector(c + k / VECTORS * c_row + k % VECTORS * LANES) = sums[k / VECTORS][k % VECTORS];
}

// c = a b, or c += a b, where a is `rows` by `length`. Whole panels of c are written.
TF_HOT void multiply(f32* c, i64 c_row, const Strided& a, const Strided& b, i64 rows, i64 columns, i64 length,
                     bool adds) {
  const i64 a_row = a.row, a_next = a.next, b_row = b.row;
  for (const f32* panel = b.data; columns > 0; columns -= WIDTH, panel += b.next, c += WIDTH) {
    f32* to = c;
    const f32* from = a.data;
    for (i64 left = rows, n; left; left -= n, to += n * c_row, from += n * a_row) {
      n = left == 8 ? 4 : left >= ROWS ? ROWS : least(left, 4);
#define TF_ROWS(count) multiply_rows<count>(to, c_row, from, a_row, a_next, panel, b_row, length, adds)
      n == ROWS ? TF_ROWS(ROWS) : n == 4 ? TF_ROWS(4) : n == 3 ? TF_ROWS(3) : n == 2 ? TF_ROWS(2) : TF_ROWS(1);
#undef TF_ROWS
    }
  }
}

// The dot products of one query with `count` keys, and up to three more that mean nothing. What a key's last vector
// has beyond `depth` is ignored.
TF_ONCE void dots(f32* to, const f32* query, const Strided& keys, i64 count, i64 depth) {
  const i64 end = (depth - 1) / LANES * LANES;
  Words mask;
  TF_UNROLL for (int k = 0; k < LANES; ++k) mask[k] = end + k < depth ? -1 : 0;
  auto masked = [&](const f32* key) { return bit_cast<Vec>(bit_cast<Words>(load(key + end)) & mask); };
  for (i64 j = 0; j < count; j += 4) {
    const i64 last = count - 1 - j;
    const f32 *k0 = keys.data + j * keys.row, *k1 = k0 + least(1, last) * keys.row;
    const f32 *k2 = k0 + least(2, last) * keys.row, *k3 = k0 + least(3, last) * keys.row;
    const Vec tail = vector(query + end);
    Vec s0 = tail * masked(k0), s1 = tail * masked(k1), s2 = tail * masked(k2), s3 = tail * masked(k3);
    for (i64 d = 0; d < end; d += LANES) {
      const Vec q = vector(query + d);
      s0 = mul_add(q, load(k0 + d), s0), s1 = mul_add(q, load(k1 + d), s1);
      s2 = mul_add(q, load(k2 + d), s2), s3 = mul_add(q, load(k3 + d), s3);
    }
    Four a = to_four<Sum>(s0), b = to_four<Sum>(s1), c = to_four<Sum>(s2), d = to_four<Sum>(s3);
    transpose(a, b, c, d);
    *(Four*)(to + j) = (a + b) + (c + d);
  }
}

// Operands

// Rows of `x` as f32, each padded with zeros to whole panels.
TF_ONCE void read(f32* to, const Matrix& x, i64 offset, i64 rows, i64 columns) {
  const i64 pitch = padded(columns), step = x.column;
  for (; rows--; offset += x.row, to += pitch) {
    const f32* wide = (const f32*)x.data + offset;
    const u16* half = (const u16*)x.data + offset;
    const i64 size = x.type == F32 ? 4 : 2;
    if (x.row > columns) prefetch((const char*)x.data + (offset + AHEAD * x.row) * size, columns * size);
    i64 k = 0;
    if (step == 1 && x.type == F32) {
      for (; k + LANES <= columns; k += LANES) vector(to + k) = load(wide + k);
    } else if (step == 1 && x.type == BF16) {
      k = columns / 16 * 16;
#pragma omp simd
      for (i64 at = 0; at < k; ++at) to[at] = from_bf16(half[at]);
    } else if (step == 1) {
      read_f16(to, half, k = columns);
    }
    for (i64 spare = round_up(columns, LANES); spare < pitch; spare += LANES) vector(to + opaque(spare)) = Vec{};
    for (; k < round_up(columns, LANES); ++k) {
      const i64 at = opaque(k * step);
      to[k] = k >= columns ? 0 : x.type == F32 ? wide[at] : x.type == BF16 ? from_bf16(half[at]) : from_f16(half[at]);
    }
  }
}

// The inverse of `read`.
TF_ONCE void write(const Matrix& x, i64 offset, const f32* from, i64 rows, i64 columns) {
  for (; x.data && rows--; offset += x.row, from += padded(columns)) {
    u16* half = (u16*)x.data + offset;
    f32* wide = (f32*)x.data + offset;
    i64 k = 0;
    if (x.column == 1 && x.type == F32) {
      for (; k + LANES <= columns; k += LANES) store(wide + k, vector(from + k));
    } else if (x.column == 1 && x.type == BF16) {
      k = columns / 16 * 16;
#pragma omp simd
      for (i64 at = 0; at < k; ++at) half[at] = to_bf16(from[at]);
    } else if (x.column == 1) {
      write_f16(half, from, k = columns);
    }
    for (; k < columns; ++k) {
      const i64 at = opaque(k * x.column);
      if (x.type == F32) wide[at] = from[k];
      else half[at] = x.type == BF16 ? to_bf16(from[k]) : to_f16(from[k]);
    }
  }
}

// The largest magnitude, and infinity if there is a NaN. As integers, magnitudes keep their order.
TF_ONCE f32 magnitude(const f32* x, i64 n) {
  Words top = {};
  for (i64 k = 0; k < n; k += LANES) top = larger(top, *(const Words*)(x + k) & 0x7FFFFFFF);
  const Words infinite = 0x7F800000 - Words{};
  return across<Larger>(bit_cast<Vec>(top < infinite ? top : infinite));
}

// All keys or values of a unit: in panels of columns at `plain`, and in panels of rows, transposed, at `turned`.
// Either may be null. Returns their magnitude.
TF_ONCE f32 pack(f32* plain, f32* turned, f32* spare, const Matrix& x, i64 offset, i64 rows, i64 columns) {
  const i64 pitch = padded(columns);
  f32 top = 0;
  for (i64 first = 0; first < rows; first += WIDTH) {
    const i64 count = least(WIDTH, rows - first);
    read(spare, x, offset + first * x.row, count, columns);
    if (count < WIDTH) clear(spare + count * pitch, (WIDTH - count) * pitch);
    top = larger(top, magnitude(spare, count * pitch));
    for (i64 d = 0; plain && d < pitch; d += WIDTH)
      for (i64 j = 0; j < count; ++j)
        TF_UNROLL for (int v = 0; v < WIDTH; v += LANES)
          vector(plain + d * rows + (first + j) * WIDTH + v) = vector(spare + j * pitch + d + v);
    if (turned) transpose_block(spare, pitch, WIDTH, round_up(columns, 4), turned + first * pitch, WIDTH);
  }
  return top;
}

// Softmax, a tile at a time

struct Rows {
  f32 *peaks, *totals, *sums;  // for each row: a number, a vector of parts, and the weighted values
};

// Turns scores into weights relative to each row's running peak, and rescales what a row has if that rises.
TF_ONCE void weigh(const Rows& state, f32* scores, i64 pitch, i64 rows, i64 count, i64 width, f32 floor) {
  const i64 end = padded(count);
  const Vec floors = splat(floor);
  for (i64 i = 0; i < rows; ++i) {
    f32* row = scores + i * pitch;
    for (i64 j = count; j < end; ++j) row[opaque(j)] = -inf<f32>();
    const f32 old = state.peaks[i];
    Vec a = splat(old), b = a;
    for (i64 j = 0; j < end; j += 2 * LANES) a = larger(vector(row + j), a), b = larger(vector(row + j + LANES), b);
    const f32 peak = state.peaks[i] = across<Larger>(larger(a, b));
    if (old != -inf<f32>()) {
      const Vec factor = exp_above<Vec, Words>(splat(old - peak), floors);
      vector(state.totals + i * LANES) *= factor;
      for (i64 d = 0; d < width; d += LANES) vector(state.sums + i * width + d) *= factor;
    }
  }
  for (i64 i = 0; i < rows; ++i) {
    f32* row = scores + i * pitch;
    const Vec peak = splat(state.peaks[i] == -inf<f32>() ? 0 : state.peaks[i]);
    Vec total = {};
    for (f32* at = row; at < row + end; at += 2 * LANES) {
      const Vec a = exp_above<Vec, Words>(vector(at) - peak, floors);
      const Vec b = exp_above<Vec, Words>(vector(at + LANES) - peak, floors);
      vector(at) = a, vector(at + LANES) = b, total += a + b;
    }
    vector(state.totals + i * LANES) += total;
  }
}

TF_FN void start(const Rows& state, i64 rows, i64 width) {
  for (i64 i = 0; i < rows; ++i) state.peaks[opaque(i)] = -inf<f32>();
  clear(state.totals, rows * LANES), clear(state.sums, rows * width);
}

}  // namespace tf::attention

namespace tf {
TF_FN f32 exp_above(f32 x, f32 floor) { return attention::exp_above<f32, u32>(x, floor); }
}  // namespace tf
