// Floating-point functions for the C++ kernels. Follows scalar.h.
//
// Most are straight-line code, so that a loop which calls them vectorises. The f32 polynomials are minimax
// fits, and the comment on each function gives its largest measured error with FMA.

namespace tf {

#define TF_F64(name, builtin) \
  TF_FN f64 name(f64 x) { return __builtin_##builtin(x); }
#define TF_BOTH(name, builtin) \
  TF_F64(name, builtin) TF_FN f32 name(f32 x) { return __builtin_##builtin##f(x); }
#define TF_BINARY(T, name, builtin) \
  TF_FN T name(T x, T y) { return __builtin_##builtin(x, y); }

// These five are single instructions.
TF_BOTH(sqrt, sqrt) TF_BOTH(floor, floor) TF_BOTH(ceil, ceil) TF_BOTH(trunc, trunc) TF_BOTH(round, rint)

// These call the C library, one element at a time. `strips.py` has the same list.
TF_BOTH(lgamma, lgamma) TF_F64(erfc, erfc) TF_BINARY(f64, pow, pow)
TF_BINARY(f64, nextafter, nextafter) TF_BINARY(f32, nextafter, nextafterf)

TF_FN f32 rsqrt(f32 x) { return 1 / sqrt(x); }
TF_FN f64 rsqrt(f64 x) { return 1 / sqrt(x); }

#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
constexpr bool HAS_FMA = true;
TF_FN f32 mul_add(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
TF_FN f64 mul_add(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
#else
constexpr bool HAS_FMA = false;
template <class T> TF_FN T mul_add(T a, T b, T c) { return a * b + c; }
#endif

// c0 + c1 x + c2 x^2 + ...
template <class T, class... Rest> TF_FN T polynomial(T x, T c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return c0;
  else return mul_add(polynomial(x, rest...), x, c0);
}

// These keep NaN.
TF_FN f32 at_most(f32 x, f32 limit) { return select(limit < x, limit, x); }
TF_FN f64 within(f64 x, f64 low, f64 high) { return select(x < low, low, select(x > high, high, x)); }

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
template <class T> TF_FN T log_or_edge(T x, T y) {
  y = select(x < inf<T>(), y, x);
  return select(x == 0, -inf<T>(), select(x < 0, nan<T>(), y));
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

TF_FN f32 atanh(f32 x) { return copysign(0.5f * log1p(2 * abs(x) / (1 - abs(x))), x); }  // 2.5 ulp

// Sine and cosine of any size, the slow path of quick.h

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

TF_FN f32 wide_sin(f32 x) {  // 1 ulp
  f64 turns = part_turn(x), mirrored = copysign(0.5, turns) - turns;
  return select(x == 0, x, sin_of_turns(select(abs(turns) < 0.25, turns, mirrored)));
}

TF_FN f32 wide_cos(f32 x) { return sin_of_turns(0.25 - abs(part_turn(x))); }  // 1 ulp

TF_FN f32 wide_tan(f32 x) { return wide_sin(x) / wide_cos(x); }  // 2.5 ulp

// Their inverses

// The nearest number to pi / 2, and what that leaves.
template <class T> constexpr T HALF_PI = T(0x1.921fb54442d18p0);
template <class T> constexpr T HALF_PI_LOW = T(0x1.921fb54442d18p0 - HALF_PI<T> + 0x1.1a62633145c07p-54);

// The angle whose tangent is rise / run, for two numbers that are not negative.
TF_FN f32 acute_angle(f32 rise, f32 run) {
  bool steep = rise > run;
  f32 t = select(steep, run, rise) / select(steep, rise, run);
  t = select(rise == run, select(rise == 0, 0.f, 1.f), t);
  f32 series = polynomial(t * t, -0.33333167f, 0.19994137f, -0.14214209f, 0.106789395f, -0.07580576f,
                          0.043553516f, -0.016581168f, 0.0029745866f);
  f32 angle = mul_add(t * t * t, series, t);
  return select(steep, HALF_PI<f32> - (angle - HALF_PI_LOW<f32>), angle);
}

TF_FN f32 atan(f32 x) { return copysign(acute_angle(abs(x), 1.f), x); }  // 1.5 ulp

TF_FN f32 atan2(f32 y, f32 x) {  // 2 ulp
  f32 angle = acute_angle(abs(y), abs(x));
  return copysign(select(signbit(x), 2 * HALF_PI<f32> - (angle - 2 * HALF_PI_LOW<f32>), angle), y);
}

// asin(a) = a + a^3 * arc_series(a^2), up to a = 1/2.
TF_FN f32 arc_series(f32 square) {
  return polynomial(square, 0.16666754f, 0.074952416f, 0.0454771f, 0.024147602f, 0.042218566f);
}
TF_FN f64 arc_series(f64 square);

// asin(a) up to a = 1/2, and acos(a) / 2 beyond.
template <class T> TF_FN T small_arc(T a) {
  T square = select(a > T(0.5), (1 - a) * T(0.5), a * a), root = select(a > T(0.5), sqrt(square), a);
  return mul_add(root * square, arc_series(square), root);
}

template <class T> TF_FN T asin(T x) {  // 2.5 ulp
  T arc = small_arc(abs(x));
  return copysign(select(abs(x) > T(0.5), HALF_PI<T> - 2 * arc + HALF_PI_LOW<T>, arc), x);
}

template <class T> TF_FN T acos(T x) {  // 1.5 ulp
  T arc = small_arc(abs(x)), far = select(x < 0, 2 * (HALF_PI<T> - (arc - HALF_PI_LOW<T>)), 2 * arc);
  return select(abs(x) > T(0.5), far, HALF_PI<T> - (copysign(arc, x) - HALF_PI_LOW<T>));
}

// Double precision, by Taylor series

constexpr f64 LN2_HIGH_64 = 0x1.62e42fee00000p-1, LN2_LOW_64 = 0x1.a39ef35793c76p-33, ROUNDER_64 = 0x1.8p52;
constexpr f64 LOG2_E_64 = 0x1.71547652b82fep0;

TF_FN f64 whole_power(f64 n) { return bit_cast<f64>(bit_cast<u64>(n + (ROUNDER_64 + 1023)) << 52); }

// e^x = 2^n (1 + rest).
struct ExpParts { f64 n, rest; };

// e^r - 1 for |r| <= ln(2) / 2.
TF_FN f64 expm1_near_0(f64 r) {
  f64 even = polynomial(r * r, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
  f64 odd = polynomial(r * r, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
  return mul_add(r * r, mul_add(r, odd, even), r);
}

TF_FN ExpParts exp_parts(f64 x) {
  f64 n = round(x * LOG2_E_64);
  return {n, expm1_near_0(mul_add(n, -LN2_LOW_64, mul_add(n, -LN2_HIGH_64, x)))};
}

TF_FN f64 exp(f64 x) {  // 1 ulp
  ExpParts p = exp_parts(within(x, -1400, 710));
  f64 half = floor(p.n * 0.5);
  return (1 + p.rest) * whole_power(half) * whole_power(p.n - half);
}

TF_FN f64 expm1(f64 x) {  // 2 ulp
  ExpParts p = exp_parts(within(x, -40, 710));
  f64 half_power = whole_power(p.n - 1);
  return select(abs(x) >= 0x1p-54, 2 * mul_add(half_power, p.rest, half_power - 0.5), x);
}

TF_FN f64 tanh(f64 x) {  // 3 ulp
  f64 grown = expm1(within(abs(x + x), 0, 40));
  return copysign(grown / (grown + 2), x);
}

// For a positive, finite x: x = 2^exponent (1 + f), and ln(1 + f) = f - square + tail.
struct WideLogParts { f64 exponent, f, square, tail; };

TF_FN WideLogParts log_parts(f64 x) {
  constexpr u64 sqrt_half = 0x3FE6A09E667F3BCD;
  bool denormal = x < 0x1p-1022;
  u64 bits = bit_cast<u64>(select(denormal, x * 0x1p52, x)) + (bit_cast<u64>(1.) - sqrt_half);
  f64 n = bit_cast<f64>(bits >> 52 | bit_cast<u64>(0x1p52)) - select(denormal, 0x1p52 + 1075, 0x1p52 + 1023);
  f64 f = bit_cast<f64>((bits & 0xFFFFFFFFFFFFF) + sqrt_half) - 1, s = f / (2 + f), s2 = s * s, s4 = s2 * s2;
  f64 series = mul_add(s2, polynomial(s4, 2. / 5, 2. / 9, 2. / 13, 2. / 17, 2. / 21),
                       polynomial(s4, 2. / 3, 2. / 7, 2. / 11, 2. / 15, 2. / 19));
  return {n, f, 0.5 * f * f, s * mul_add(s2, series, 0.5 * f * f)};
}

// ln(x) + small.
TF_FN f64 log_plus(f64 x, f64 small) {
  WideLogParts p = log_parts(x);
  return mul_add(p.exponent, LN2_HIGH_64, p.f - (p.square - (p.tail + mul_add(p.exponent, LN2_LOW_64, small))));
}

TF_FN f64 log(f64 x) { return log_or_edge(x, log_plus(x, 0)); }  // 1 ulp

TF_FN f64 log1p(f64 x) {  // 1 ulp
  f64 sum = 1 + x;
  return select(x == 0, x, log_or_edge(sum, log_plus(sum, (x - (sum - 1)) / sum)));
}

// Functions of f32 that are worked out in f64, where nothing overflows or cancels. All are within 1 ulp.

// 2^t to ten digits.
TF_FN f64 rough_exp2(f64 t) {
  t = within(t, -300, 300);
  f64 n = round(t);
  return whole_power(n) * polynomial(t - n, 1., 0.693147180542, 0.240226510758, 0.0555041096258,
                                     0.00961803691155, 0.00133334307779, 0.000154671101547, 1.53149490344e-05);
}

TF_FN f32 pow(f32 x, f32 y) {
  LogParts p = log_parts(abs(x));
  f64 s = p.f / (2 + f64(p.f)), series = polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11);
  f64 log2_x = mul_add(s * series, LOG2_E_64, f64(log_or_edge(abs(x), p.exponent)));
  f32 size = select((y == 0) | (x == 1), 1.f, f32(rough_exp2(y * log2_x)));
  size = select((x == -1) & (abs(y) == inf<f32>()), 1.f, size);
  f32 of_negative = select(trunc(y) == y, select(trunc(y * 0.5f) * 2 == y, size, -size),
                           select((x == 0) | (x == -inf<f32>()), size, nan<f32>()));
  return select(signbit(x), of_negative, size);
}

TF_FN f32 cosh(f32 x) {
  f64 grown = rough_exp2(x * LOG2_E_64);
  return f32(0.5 * (grown + 1 / grown));
}

TF_FN f32 sinh(f32 x) {
  f64 grown = rough_exp2(x * LOG2_E_64);
  f32 near_0 = mul_add(x * x * x, polynomial(x * x, 1.f / 6, 1.f / 120, 1.f / 5040), x);
  return select(abs(x) < 0.25f, near_0, f32(0.5 * (grown - 1 / grown)));
}

TF_FN f32 asinh(f32 x) {
  f64 a = abs(x), y = log1p(a + a * a / (1 + sqrt(1 + a * a)));
  return select(abs(x) < inf<f32>(), copysign(f32(y), x), x);
}

TF_FN f32 acosh(f32 x) {
  f64 t = f64(x) - 1;
  return select(x < 1, nan<f32>(), f32(log1p(t + sqrt(t * (t + 2)))));
}

TF_FN f32 erfc(f32 x) {
  f64 a = at_most(abs(x), 11), t = 2 / (2 + a);
  f64 y = t * rough_exp2(a * a * -LOG2_E_64) *
          polynomial(t, 0.282065204742, 0.282842232301, 0.238776232476, 0.224892935253, -0.0963474758302,
                     0.417449472801, -0.665259586556, 0.425248498131, -0.121649242773, 0.0119817093378);
  return select(x < 0, f32(2 - y), f32(y));
}

TF_FN f32 hypot(f32 x, f32 y) {
  f32 length = f32(sqrt(f64(x) * x + f64(y) * y));
  return select((abs(x) == inf<f32>()) | (abs(y) == inf<f32>()), inf<f32>(), length);
}

}  // namespace tf
