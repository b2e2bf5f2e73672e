// Half types and tile reductions for the C++ kernels. Follows quick.h.

namespace tf {

// Half types. Rounding is to nearest, ties to even.

// The bf16 nearest to x, in the high half of a word whose low half is arbitrary.
TF_FN u32 bf16_in_high_half(f32 x) {
  u32 bits = bit_cast<u32>(x);
  return select(x != x, 0x7FC00000u, bits + 0x7FFF + (bits >> 16 & 1));
}
TF_FN f32 from_bf16(u16 x) { return bit_cast<f32>(u32(x) << 16); }
TF_FN u32 to_bf16(f32 x) { return bf16_in_high_half(x) >> 16; }
TF_FN f32 round_bf16(f32 x) { return bit_cast<f32>(bf16_in_high_half(x) & 0xFFFF0000); }

// The same for an x that, if it is NaN, has a low half of zeros: no carry can then reach the exponent.
TF_FN u32 short_bf16_in_high_half(f32 x) { return bit_cast<u32>(x) + 0x7FFF + (bit_cast<u32>(x) >> 16 & 1); }
TF_FN u32 to_short_bf16(f32 x) { return short_bf16_in_high_half(x) >> 16; }
TF_FN f32 round_short_bf16(f32 x) { return bit_cast<f32>(short_bf16_in_high_half(x) & 0xFFFF0000); }

// Two neighbours as one word, so that no lane has to move. The first is the low half.
typedef u32 __attribute__((may_alias, aligned(2))) Pair;
TF_FN f32 first_bf16(const u16& x) { return bit_cast<f32>(*(const Pair*)&x << 16); }
TF_FN f32 second_bf16(const u16& x) { return bit_cast<f32>(*(const Pair*)&x & 0xFFFF0000); }
TF_FN void store_pair(u16& x, u32 first, u32 second) { *(Pair*)&x = first | second << 16; }

TF_FN f32 from_f16(u16 x) {
  i32 wide = i32(u32(x) << 16), magnitude = (wide & 0x7FFFFFFF) >> 3;
  f32 normal = bit_cast<f32>(magnitude + select(magnitude >= 31 << 23, 224 << 23, 112 << 23));
  f32 denormal = bit_cast<f32>(magnitude + (113 << 23)) - 0x1p-14f;
  return copysign(select(magnitude < 1 << 23, denormal, normal), bit_cast<f32>(wide));
}

// The power of two whose last place in f32 is the last place of `a` in f16: adding it rounds `a`.
TF_FN f32 f16_rounder(f32 a) {
  return bit_cast<f32>(maximum(bit_cast<i32>(a) & 0x7F800000, 113 << 23) + (13 << 23));
}

TF_FN u16 to_f16(f32 x) {
  f32 a = at_most(abs(x), 65536), rounder = f16_rounder(a);
  u32 base = bit_cast<u32>(rounder), bits = bit_cast<u32>(a + rounder) - base + (base >> 13) - (126 << 10);
  return u16(select(x != x, 0x7E00u, bits) | (bit_cast<u32>(x) >> 16 & 0x8000));
}

TF_FN f32 round_f16(f32 x) {
  f32 a = at_most(abs(x), 65536), rounder = f16_rounder(a);
  return copysign(select(a >= 65520, inf<f32>(), a + rounder - rounder), x);
}

// n conversions each. `wide` is aligned. A whole strip takes no call and no loop.
constexpr i64 STRIP = 64;

#ifdef __F16C__
typedef f32 Widened __attribute__((vector_size(32), may_alias));
typedef short Narrowed __attribute__((vector_size(16), may_alias, aligned(2)));

TF_FN void read_lanes(f32& wide, const u16& from) {
  __asm__("vcvtph2ps %1, %0" : "=x"((Widened&)wide) : "m"((const Narrowed&)from));
}
TF_FN void write_lanes(u16& to, const f32& wide) {
  __asm__("vcvtps2ph $0, %1, %0" : "=m"((Narrowed&)to) : "x"((const Widened&)wide));
}
TF_FN void round_lanes(f32& to, const f32& wide) {
  __asm__("vcvtps2ph $0, %1, %x0\n\tvcvtph2ps %x0, %0" : "=x"((Widened&)to) : "x"((const Widened&)wide));
}
#define TF_F16_RUN(name, To, From, lanes, one)                                                            \
  template <class = void> static __attribute__((noinline)) void name##_part(To* to, const From* from, i64 n) { \
    i64 k = 0;                                                                                            \
    for (; k + 8 <= n; k += 8) lanes(to[k], from[k]);                                                     \
    for (; k < n; ++k) to[k] = one(from[k]);                                                              \
  }                                                                                                       \
  TF_FN void name(To* to, const From* from, i64 n) {                                                      \
    if (__builtin_expect(n != STRIP, 0)) return name##_part(to, from, n);                                 \
    _Pragma("GCC unroll 8") for (i64 k = 0; k < STRIP; k += 8) lanes(to[k], from[k]);                     \
  }
#else
#define TF_F16_RUN(name, To, From, lanes, one)                                                     \
  template <class = void> static __attribute__((noinline)) void name(To* to, const From* from, i64 n) { \
    _Pragma("omp simd") for (i64 k = 0; k < n; ++k) to[k] = one(from[k]);                          \
  }
#endif

TF_F16_RUN(read_f16, f32, u16, read_lanes, from_f16)
TF_F16_RUN(write_f16, u16, f32, write_lanes, to_f16)
TF_F16_RUN(round_f16, f32, f32, round_lanes, round_f16)

// A hint only: the address need not be valid.
TF_FN void prefetch(const void* start, i64 bytes) {
#pragma GCC unroll 4
  for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)start + at, 0, 2);
}

// Copies whole lines past the cache, which then need not read them first. The locked instruction in the barrier
// at the end of a parallel loop makes them visible to the other threads.
template <class T> TF_FN void write_uncached(T* to, const T* from, i64 n) {
  const i64 bytes = n * sizeof(T);
#ifdef __AVX__
  typedef f32 Half __attribute__((vector_size(32), may_alias));
  if (__builtin_expect((u64(to) | bytes) % 64 == 0, 1)) {
#pragma GCC unroll 8
    for (i64 k = 0; k < bytes / 32; ++k)
      __asm__("vmovntps %1, %0" : "=m"(((Half*)to)[k]) : "x"(((Half*)from)[k]));
    return;
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

// The nearest i32. It compares with any smaller number as `x` does.
TF_FN i32 saturate(i64 x) { return i32(maximum<i64>(minimum<i64>(x, 0x7FFFFFFF), -0x7FFFFFFF)); }

// A product that stays rounded. GCC 12 fuses it into alternating sums and differences, whatever the flags say.
template <class T> TF_FN T unfused(T product) {
#if __GNUC__ == 12
  return __builtin_assoc_barrier(product);
#else
  return product;
#endif
}

// A load under a mask that skips elements, kept scalar. In a vector, GCC before 14 may read its neighbours instead.
template <class T> TF_FN T masked_strided(const T& element) {
#if __GNUC__ < 14 && !defined(__clang__)
  return static_cast<const volatile T&>(element);
#else
  return element;
#endif
}

// `x`, of which the compiler then knows nothing.
template <class T> TF_FN T opaque(T x) {
  __asm__("" : "+r"(x));
  return x;
}

#ifdef __clang__
#define TF_PICK __builtin_shufflevector
#else
#define TF_PICK(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

// Writes the lines, each `length` long, as the columns of `panel` from `left` on. It goes four rows at a time, so
// it may move a few elements more.
template <class T, int count, int height, int width>
static __attribute__((noinline)) void transpose(
    T (&lines)[count][height], i64 length, T (&panel)[height][width], i64 left) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), may_alias));
  for (i64 i = 0; i < length; i += 4) {
#pragma GCC unroll 4
    for (i64 j = 0; j < count; j += 4) {
      Four a = (Four&)lines[j][i], b = (Four&)lines[j + 1][i];
      Four c = (Four&)lines[j + 2][i], d = (Four&)lines[j + 3][i];
      Four e = TF_PICK(a, b, 0, 4, 1, 5), f = TF_PICK(a, b, 2, 6, 3, 7);
      Four g = TF_PICK(c, d, 0, 4, 1, 5), h = TF_PICK(c, d, 2, 6, 3, 7);
      (Four&)panel[i][left + j] = TF_PICK(e, g, 0, 1, 4, 5);
      (Four&)panel[i + 1][left + j] = TF_PICK(e, g, 2, 3, 6, 7);
      (Four&)panel[i + 2][left + j] = TF_PICK(f, h, 0, 1, 4, 5);
      (Four&)panel[i + 3][left + j] = TF_PICK(f, h, 2, 3, 6, 7);
    }
  }
}

// Tile reductions. The order of the operations depends on nothing but n and the vector width.

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

template <class T, int count> struct Lanes {
  typedef T Type __attribute__((vector_size(count * sizeof(T))));
};
template <class T> struct Lanes<T, 1> { typedef T Type; };

struct Sum { template <class V> TF_FN V of(V a, V b) { return a + b; } };
struct Prod { template <class V> TF_FN V of(V a, V b) { return a * b; } };
struct Max { template <class V> TF_FN V of(V a, V b) { return ((a != a) | (a > b)) ? a : b; } };
struct Min { template <class V> TF_FN V of(V a, V b) { return ((a != a) | (a < b)) ? a : b; } };

template <class Op, class V> TF_FN V take_in(V total, const void* from) {
  V values;
  __builtin_memcpy(&values, from, sizeof(V));
  return Op::of(total, values);
}

// Halve `total` down to one lane. The last n % count values join in as the width comes to fit them.
template <class Op, int count, class T>
TF_FN T fold_lanes(typename Lanes<T, count>::Type total, const T* rest, i64 n) {
  if constexpr (count == 1) {
    return total;
  } else {
    union { decltype(total) whole; typename Lanes<T, count / 2>::Type halves[2]; } parts = {total};
    auto half = Op::of(parts.halves[0], parts.halves[1]);
    if (__builtin_expect(n & count / 2, 0)) half = take_in<Op>(half, rest), rest += count / 2;
    return fold_lanes<Op, count / 2>(half, rest, n);
  }
}

// Not inlined, so that the kernels of one file share one copy.
template <class Op, class T> static __attribute__((noinline)) T reduce_tile(const T* tile, i64 n, T neutral) {
  constexpr int count = VECTOR_BYTES / sizeof(T);
  typedef typename Lanes<T, count>::Type V;
  V a = neutral - V{};
  if (n >= 4 * count) {
    V b = a, c = a, d = a;
    do {
      a = take_in<Op>(a, tile), b = take_in<Op>(b, tile + count);
      c = take_in<Op>(c, tile + 2 * count), d = take_in<Op>(d, tile + 3 * count);
      tile += 4 * count, n -= 4 * count;
    } while (n >= 4 * count);
    a = Op::of(Op::of(a, b), Op::of(c, d));
  }
  for (; n >= count; tile += count, n -= count) a = take_in<Op>(a, tile);
  return fold_lanes<Op, count>(a, tile, n);
}

template <class T> TF_FN T tile_sum(const T* tile, i64 n) { return reduce_tile<Sum>(tile, n, T(0)); }
template <class T> TF_FN T tile_prod(const T* tile, i64 n) { return reduce_tile<Prod>(tile, n, T(1)); }
template <class T> TF_FN T tile_max(const T* tile, i64 n) { return reduce_tile<Max>(tile, n, tile[0]); }
template <class T> TF_FN T tile_min(const T* tile, i64 n) { return reduce_tile<Min>(tile, n, tile[0]); }

}  // namespace tf
