// Floating-point functions, half types and tile reductions for the C++ kernels. Follows scalar.h.
//
// The common f32 functions are straight-line code, so that a loop which calls them vectorises. Their
// polynomials are minimax fits, and the comment on each function gives its largest measured error with FMA.

namespace tf {

#define TF_LIBM_F64(name, builtin) \
  TF_FN f64 name(f64 x) { return __builtin_##builtin(x); }
#define TF_LIBM(name, builtin) \
  TF_LIBM_F64(name, builtin) TF_FN f32 name(f32 x) { return __builtin_##builtin##f(x); }
#define TF_LIBM_BINARY(name)                                      \
  TF_FN f64 name(f64 x, f64 y) { return __builtin_##name(x, y); } \
  TF_FN f32 name(f32 x, f32 y) { return __builtin_##name##f(x, y); }

// These five are single instructions.
TF_LIBM(sqrt, sqrt) TF_LIBM(floor, floor) TF_LIBM(ceil, ceil) TF_LIBM(trunc, trunc) TF_LIBM(round, rint)

TF_LIBM(tan, tan) TF_LIBM(asin, asin) TF_LIBM(acos, acos) TF_LIBM(atan, atan)
TF_LIBM(sinh, sinh) TF_LIBM(cosh, cosh) TF_LIBM(asinh, asinh) TF_LIBM(acosh, acosh) TF_LIBM(atanh, atanh)
TF_LIBM(erfc, erfc) TF_LIBM(lgamma, lgamma)
TF_LIBM_BINARY(pow) TF_LIBM_BINARY(atan2) TF_LIBM_BINARY(hypot) TF_LIBM_BINARY(nextafter) TF_LIBM_BINARY(fmod)

TF_LIBM_F64(exp, exp) TF_LIBM_F64(exp2, exp2) TF_LIBM_F64(expm1, expm1) TF_LIBM_F64(tanh, tanh)
TF_LIBM_F64(log, log) TF_LIBM_F64(log2, log2) TF_LIBM_F64(log10, log10) TF_LIBM_F64(log1p, log1p)
TF_LIBM_F64(erf, erf) TF_LIBM_F64(sin, sin) TF_LIBM_F64(cos, cos)

TF_FN f32 rsqrt(f32 x) { return 1 / sqrt(x); }
TF_FN f64 rsqrt(f64 x) { return 1 / sqrt(x); }

#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
TF_FN f32 mul_add(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
TF_FN f64 mul_add(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
#else
template <class T> TF_FN T mul_add(T a, T b, T c) { return a * b + c; }
#endif

// c0 + c1 x + c2 x^2 + ...
template <class T, class... Rest> TF_FN T polynomial(T x, T c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return c0;
  else return mul_add(polynomial(x, rest...), x, c0);
}

TF_FN f32 at_most(f32 x, f32 limit) { return select(limit < x, limit, x); }  // Keeps NaN.

// For low < 0 < high. NaN becomes one of them. Comparing bits takes a quarter of the latency.
TF_FN f32 clamp_bits(f32 x, f32 low, f32 high) {
  i32 below = minimum(bit_cast<i32>(x), bit_cast<i32>(high));
  return bit_cast<f32>(minimum(u32(below), bit_cast<u32>(low)));
}

// Exponentials

constexpr f32 LOG2_E = 1.44269502f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
// Adding this rounds to an integer, and leaves that integer in the low bits.
constexpr f32 ROUNDER = 0x1.8p23f;

TF_FN f32 from_exponent(u32 biased) { return bit_cast<f32>(biased << 23); }
TF_FN f32 minus_ln2_times(f32 x, f32 n) { return mul_add(n, -LN2_LOW, mul_add(n, -LN2_HIGH, x)); }

// x 2^n, given ROUNDER + 254 + n. Two factors reach the denormals and infinity. At n = -254 they are
// zero, which spares a masked softmax the slow path that some processors take on underflow.
TF_FN f32 scale(f32 x, f32 rounded) {
  u32 both = bit_cast<u32>(rounded), half = both >> 1;
  return x * from_exponent(half) * from_exponent(both - half);
}

// 2^r for |r| <= 1/2.
TF_FN f32 exp2_near_0(f32 r) {
  return polynomial(r, 1.f, 0.6931472f, 0.24022648f, 0.055503596f, 0.009618499f, 0.001339097f, 0.0001532931f);
}

// e^r - 1 for |r| <= ln(2) / 2.
TF_FN f32 expm1_near_0(f32 r) {
  f32 r2 = r * r, high = mul_add(r2, 0.0013870696f, mul_add(r, 0.008366272f, 0.041667435f));
  return mul_add(r2, mul_add(r2, high, mul_add(r, 0.16666546f, 0.49999997f)), r);
}

TF_FN f32 exp(f32 x) {  // 1.1 ulp
  f32 clamped = clamp_bits(x, -176, 89), rounded = mul_add(clamped, LOG2_E, ROUNDER + 254);
  f32 r = minus_ln2_times(clamped, rounded - (ROUNDER + 254)), r2 = r * r;
  f32 high = mul_add(r2, 0.0013819824f, mul_add(r, 0.008368687f, 0.041668277f));
  f32 y = mul_add(r2, mul_add(r2, high, mul_add(r, 0.16666521f, 0.49999994f)), r) + 1;
  return select(x != x, x, scale(y, rounded));
}

TF_FN f32 exp2(f32 x) {  // 1 ulp
  f32 clamped = clamp_bits(x, -254, 129), rounded = clamped + (ROUNDER + 254);
  return select(x != x, x, scale(exp2_near_0(clamped - (rounded - (ROUNDER + 254))), rounded));
}

TF_FN f32 expm1(f32 x) {  // 1.6 ulp
  f32 clamped = clamp_bits(x, -20, 89), rounded = mul_add(clamped, LOG2_E, ROUNDER + 126);
  f32 rest = expm1_near_0(minus_ln2_times(clamped, rounded - (ROUNDER + 126)));
  f32 half_power = from_exponent(bit_cast<u32>(rounded));  // The whole power would overflow at 2^128.
  return select(abs(x) >= 0x1p-25f, 2 * mul_add(half_power, rest, half_power - 0.5f), x);
}

TF_FN f32 tanh(f32 x) {  // 2.5 ulp
  f32 twice = abs(x + x), rounded = mul_add(twice, LOG2_E, ROUNDER + 127);
  // One word of ln(2) is enough: where its error has grown, tanh is flat.
  f32 rest = expm1_near_0(mul_add(rounded - (ROUNDER + 127), -0.693147182f, twice));
  f32 power = from_exponent(bit_cast<u32>(rounded)), grown = mul_add(power, rest, power - 1);
  return copysign(select(twice > 20, 1.f, grown / (grown + 2)), x);
}

TF_FN f32 erf(f32 x) {  // 1 ulp
  f32 a = at_most(abs(x), 4);
  f32 ratio = polynomial(a * a, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f, 0.005187162f,
                         -0.0007997853f, 7.806903e-05f);
  f32 log2_erfc = polynomial(a - 1, -2.6684167f, -3.8072214f, -1.2164017f, -0.059698768f, 0.0139460135f,
                             -0.0023766863f, 0.0001954663f);
  f32 rounded = log2_erfc + (ROUNDER + 127), rest = exp2_near_0(log2_erfc - (rounded - (ROUNDER + 127)));
  f32 far = mul_add(-rest, from_exponent(bit_cast<u32>(rounded)), 1.f);
  return copysign(select(a < 1, mul_add(a, ratio, a), far), x);
}

// Logarithms

// x = 2^exponent (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)), and ln(1 + f) = f + tail.
struct LogParts { f32 exponent, f, tail; };

TF_FN LogParts log_parts(f32 x) {
  constexpr u32 sqrt_half = 0x3F3504F3;
  bool denormal = x < 0x1p-126f;
  u32 bits = bit_cast<u32>(select(denormal, x * 0x1p23f, x)) - sqrt_half;
  f32 f = bit_cast<f32>((bits & 0x7FFFFF) + sqrt_half) - 1;
  f32 series = polynomial(f, -0.5f, 0.3333333f, -0.2500082f, 0.20001243f, -0.1662341f, 0.1420154f,
                          -0.1315955f, 0.12762485f, -0.076369405f);
  return {f32(i32(bits) >> 23) - select(denormal, 23.f, 0.f), f, f * f * series};
}

// y if x is positive and finite, else the logarithm of x in any base.
TF_FN f32 log_or_edge(f32 x, f32 y) {
  y = select(x < inf<f32>(), y, x);
  return select(x == 0, -inf<f32>(), select(x < 0, nan<f32>(), y));
}

TF_FN f32 natural_log(LogParts p) {
  return mul_add(p.exponent, LN2_HIGH, p.f + mul_add(p.exponent, LN2_LOW, p.tail));
}

TF_FN f32 log(f32 x) { return log_or_edge(x, natural_log(log_parts(x))); }  // 1 ulp

TF_FN f32 log2(f32 x) {  // 1.1 ulp
  LogParts p = log_parts(x);
  return log_or_edge(x, p.exponent + mul_add(p.f, LOG2_E, mul_add(p.tail, LOG2_E, p.f * 1.92596303e-8f)));
}

TF_FN f32 log10(f32 x) {  // 1 ulp
  constexpr f32 log10_e = 0.434294492f;
  LogParts p = log_parts(x);
  f32 low = mul_add(p.tail, log10_e, mul_add(p.f, -1.01030502e-8f, p.exponent * 4.60503898e-6f));
  return log_or_edge(x, mul_add(p.exponent, 0.301025391f, mul_add(p.f, log10_e, low)));
}

TF_FN f32 log1p(f32 x) {  // 1 ulp
  f32 sum = 1 + x;
  LogParts p = log_parts(sum);
  p.tail += (x - (sum - 1)) / sum;  // What rounding the sum took from its logarithm.
  return select(x == 0, x, log_or_edge(sum, natural_log(p)));
}

// Sine and cosine

// x / 2 pi, less a whole number, for any finite x. Each 28-bit piece of 1 / 2 pi times a 24-bit x is
// exact in f64, so whole turns drop out without error however large x is.
TF_FN f64 drop_whole(f64 turns) { return turns - round(turns); }
TF_FN f64 part_turn(f64 x) {
  f64 turns = drop_whole(x * 0x1.45f306cp-3);
  turns = drop_whole(mul_add(x, 0x1.c9c8828p-31, turns));
  turns = drop_whole(mul_add(x, 0x1.29fc274p-58, turns));
  turns = drop_whole(mul_add(x, 0x1.7d1f534p-86, turns));
  turns = drop_whole(mul_add(x, 0x1.bb81b6cp-115, turns));
  return mul_add(x, 0x1.4acc9e21c821p-145, turns);
}

// sin(2 pi turns) for |turns| <= 1/4.
TF_FN f32 sin_of_turns(f64 turns) {
  f64 r = turns * 6.283185307179586;
  return f32(r * polynomial(r * r, 1., -0.1666665971, 0.008333069, -0.00019809768, 2.6060538e-06));
}

TF_FN f32 sin(f32 x) {  // 1 ulp
  f64 turns = part_turn(x), mirrored = copysign(0.5, turns) - turns;
  return select(x == 0, x, sin_of_turns(select(abs(turns) < 0.25, turns, mirrored)));
}

TF_FN f32 cos(f32 x) { return sin_of_turns(0.25 - abs(part_turn(x))); }  // 1 ulp

// Half types. Rounding is to nearest, ties to even.

// The bf16 nearest to x, in the high half of a word whose low half is arbitrary.
TF_FN u32 bf16_in_high_half(f32 x) {
  u32 bits = bit_cast<u32>(x);
  return select(x != x, 0x7FC00000u, bits + 0x7FFF + (bits >> 16 & 1));
}
TF_FN f32 from_bf16(u16 x) { return bit_cast<f32>(u32(x) << 16); }
TF_FN u16 to_bf16(f32 x) { return u16(bf16_in_high_half(x) >> 16); }
TF_FN f32 round_bf16(f32 x) { return bit_cast<f32>(bf16_in_high_half(x) & 0xFFFF0000); }

// The same for an x that, if it is NaN, has a low half of zeros: no carry can then reach the exponent.
TF_FN u32 short_bf16_in_high_half(f32 x) { return bit_cast<u32>(x) + 0x7FFF + (bit_cast<u32>(x) >> 16 & 1); }
TF_FN u16 to_short_bf16(f32 x) { return u16(short_bf16_in_high_half(x) >> 16); }
TF_FN f32 round_short_bf16(f32 x) { return bit_cast<f32>(short_bf16_in_high_half(x) & 0xFFFF0000); }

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

// A hint only: the address need not be valid.
TF_FN void prefetch(const void* start, i64 bytes) {
  for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)start + at, 0, 2);
}

// The nearest i32. It compares with any smaller number as `x` does.
TF_FN i32 saturate(i64 x) { return i32(maximum<i64>(minimum<i64>(x, 0x7FFFFFFF), -0x7FFFFFFF)); }

// `condition` as a number that the compiler cannot trace back to a bool.
TF_FN i32 opaque(bool condition) {
  i32 flag = condition;
  __asm__("" : "+r"(flag));
  return flag;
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
