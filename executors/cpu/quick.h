// Functions whose rare arguments need a slow path. Follows doubles.h.
//
// `quick_f` is straight-line code, which gives NaN for what it cannot do. A kernel takes a strip through it, and
// then through `f` only if it finds a NaN; `strips.py` has the list. The comments give the largest measured errors.

namespace tf {

template <class T> static __attribute__((noinline)) bool has_nan(const T* strip, i64 n) {
  T found = 0;
#pragma omp simd reduction(+ : found)
  for (i64 k = 0; k < n; ++k) found += select(strip[k] != strip[k], T(1), T(0));
  return found;
}

template <class T> TF_FN T only_if(bool condition, T y) { return select(condition, y, nan<T>()); }

// Sine, cosine and tangent

template <class T> struct Circle;

template <> struct Circle<f32> {
  typedef u32 Bits;
  static constexpr f32 WHOLE = ROUNDER;
  static constexpr f32 PI[] = {0x1.921fb6p1f, -0x1.777a5cp-24f, -0x1.ee59dap-49f}, LIMIT = 0x1p15f;
  TF_FN f32 sin_series(f32 s) { return polynomial(s, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880); }
  TF_FN f32 cos_series(f32 s) { return polynomial(s, -0.5f, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800); }
  TF_FN f32 tan_series(f32 s) {
    return polynomial(s, 0.33333334f, 0.133332f, 0.05400106f, 0.021570172f, 0.010137514f, 0.00091035396f,
                      0.004003293f);
  }
};

template <> struct Circle<f64> {
  typedef u64 Bits;
  static constexpr f64 WHOLE = ROUNDER_64;
  static constexpr f64 PI[] = {0x1.921fb54442d18p1, 0x1.1a62633145c07p-53, -0x1.f1976b7ed8fbcp-109}, LIMIT = 0x1p36;
  TF_FN f64 sin_series(f64 s) {
    return polynomial(s, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                      -1. / 1307674368000, 1. / 355687428096000);
  }
  TF_FN f64 cos_series(f64 s) {
    return polynomial(s, -0.5, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600, -1. / 87178291200,
                      1. / 20922789888000);
  }
  TF_FN f64 tan_series(f64 s) {
    return polynomial(s, 0.3333333333333333, 0.13333333333332992, 0.05396825396866708, 0.021869488516558924,
                      0.008863236015367508, 0.003592120817132629, 0.0014559041902735999, 0.0005895668869442138,
                      0.00024126275474583146, 8.987843293214715e-05, 5.5807070730360435e-05, -1.1322049695514645e-05,
                      3.6799409136971445e-05, -1.8468216863701405e-05, 8.52012651695929e-06);
  }
};

// x is `quarters` right angles, of which only the low bits are kept, and `rest`. With FMA the first step is exact.
template <class T> struct Angle {
  typename Circle<T>::Bits quarters;
  T rest;
};

template <class T> TF_FN Angle<T> reduced(T x) {
  typedef Circle<T> C;
  T rounded = mul_add(x, 2 / C::PI[0], C::WHOLE), n = rounded - C::WHOLE;
  T rest = mul_add(n, -C::PI[2] / 2, mul_add(n, -C::PI[1] / 2, mul_add(n, -C::PI[0] / 2, x)));
  return {bit_cast<typename C::Bits>(rounded), only_if(HAS_FMA & (abs(x) < C::LIMIT), rest)};
}

template <class T> TF_FN T sine(typename Circle<T>::Bits quarters, T r) {
  T s = r * r, y = select((quarters & 1) == 0, mul_add(r * s, Circle<T>::sin_series(s), r),
                          mul_add(s, Circle<T>::cos_series(s), T(1)));
  return bit_cast<T>(bit_cast<decltype(quarters)>(y) ^ (quarters & 2) << (8 * sizeof(T) - 2));
}

template <class T> TF_FN T quick_sin(T x) {  // 1.5 ulp
  Angle<T> a = reduced(x);
  return select(x == 0, x, sine(a.quarters, a.rest));
}

template <class T> TF_FN T quick_cos(T x) {  // 1.5 ulp
  Angle<T> a = reduced(x);
  return sine(a.quarters + 1, a.rest);
}

template <class T> TF_FN T quick_tan(T x) {  // 3 ulp
  Angle<T> a = reduced(x);
  T s = a.rest * a.rest, y = mul_add(a.rest * s, Circle<T>::tan_series(s), a.rest);
  return select(x == 0, x, select((a.quarters & 1) == 0, y, -1 / y));
}

// Remainders, which are exact. The rounded quotient may be one too large.

template <class T> TF_FN T quick_fmod(T x, T y) {
  T whole = floor(abs(x / y)), rest = mul_add(-whole, abs(y), abs(x));
  rest = copysign(select(rest < 0, rest + abs(y), rest), x);
  return only_if(HAS_FMA & (whole < T(sizeof(T) == 4 ? 0x1p23 : 0x1p52)), rest);
}

template <class T> TF_FN T quick_remainder(T x, T y) { return floored_rest(quick_fmod(x, y), y); }
template <class T> TF_FN T quick_floor_div(T x, T y) { return floored_quotient(x, y, quick_fmod(x, y)); }

// Others of f64

TF_FN f64 quick_sinh(f64 x) {  // 2.5 ulp
  f64 grown = expm1(abs(x));
  return only_if(abs(x) < 700, copysign(0.5 * (grown + grown / (grown + 1)), x));
}

TF_FN f64 quick_cosh(f64 x) {  // 1.5 ulp
  f64 grown = exp(abs(x));
  return only_if(abs(x) < 700, 0.5 * grown + 0.5 / grown);
}

TF_FN f64 quick_asinh(f64 x) {  // 2 ulp
  f64 a = abs(x);
  return only_if(a < 0x1p500, copysign(log1p(a + a * a / (1 + sqrt(mul_add(a, a, 1.)))), x));
}

TF_FN f64 quick_acosh(f64 x) {  // 2.5 ulp
  f64 t = x - 1;
  return only_if((t >= 0) & (t < 0x1p500), log1p(t + sqrt(mul_add(t, t, t + t))));
}

TF_FN f64 quick_hypot(f64 x, f64 y) {  // 1.5 ulp
  f64 square = mul_add(x, x, y * y);
  return only_if(((square > 0x1p-900) & (square < 0x1p1000)) | (abs(x) + abs(y) == 0), sqrt(square));
}

TF_FN f64 quick_atan2(f64 y, f64 x) {  // 2.5 ulp
  f64 angle = acute_angle(abs(y), abs(x)), sum = abs(x) + abs(y);
  angle = select(signbit(x), 2 * HALF_PI<f64> - (angle - 2 * HALF_PI_LOW<f64>), angle);
  return only_if((sum > 0x1p-900) & (sum < 0x1p1000), copysign(angle, y));
}

#define TF_WITH_SLOW_PATH(T, name, slow) \
  TF_FN T name(T x) { T y = quick_##name(x); return y == y ? y : slow(x); }
#define TF_WITH_SLOW_PATH_2(T, name, slow) \
  TF_FN T name(T a, T b) { T y = quick_##name(a, b); return y == y ? y : slow(a, b); }

TF_WITH_SLOW_PATH(f32, sin, wide_sin) TF_WITH_SLOW_PATH(f64, sin, __builtin_sin)
TF_WITH_SLOW_PATH(f32, cos, wide_cos) TF_WITH_SLOW_PATH(f64, cos, __builtin_cos)
TF_WITH_SLOW_PATH(f32, tan, wide_tan) TF_WITH_SLOW_PATH(f64, tan, __builtin_tan)
TF_WITH_SLOW_PATH(f64, sinh, __builtin_sinh) TF_WITH_SLOW_PATH(f64, asinh, __builtin_asinh)
TF_WITH_SLOW_PATH(f64, cosh, __builtin_cosh) TF_WITH_SLOW_PATH(f64, acosh, __builtin_acosh)
TF_WITH_SLOW_PATH_2(f32, fmod, __builtin_fmodf) TF_WITH_SLOW_PATH_2(f64, fmod, __builtin_fmod)
TF_WITH_SLOW_PATH_2(f64, hypot, __builtin_hypot) TF_WITH_SLOW_PATH_2(f64, atan2, __builtin_atan2)

}  // namespace tf
