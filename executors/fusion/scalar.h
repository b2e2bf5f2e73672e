// Scalar operations with eager's semantics, for the C++ and the CUDA kernels alike. None traps or is
// undefined for any input. The target's prelude follows this text and adds the floating-point functions.

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define TF_DEVICE 1
#define TF_FN static __device__ __forceinline__
#define TF_BUILTIN(name) ::name
#else
#define TF_FN static inline __attribute__((always_inline))
#define TF_BUILTIN(name) __builtin_##name
#endif

typedef unsigned char u8;    // also stores bool and float8
typedef unsigned short u16;  // stores bf16 and f16, which are computed as f32
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

namespace tf {

TF_FN f32 floor(f32);
TF_FN f64 floor(f64);
TF_FN f32 fmod(f32, f32);
TF_FN f64 fmod(f64, f64);

template <class T> struct Traits {
  typedef u32 Wrapping;  // holds a T, and neither overflows nor is promoted to int
  static constexpr bool is_bool = T(2) == T(1);
  static constexpr bool is_float = !is_bool && T(0.5) != T(0);
  static constexpr bool is_signed = T(-1) < T(0);
};
template <> struct Traits<i64> {
  typedef u64 Wrapping;
  static constexpr bool is_bool = false, is_float = false, is_signed = true;
};
template <> struct Traits<u64> {
  typedef u64 Wrapping;
  static constexpr bool is_bool = false, is_float = false, is_signed = false;
};
template <class T> using Wrapping = typename Traits<T>::Wrapping;

template <class To, class From> TF_FN To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  union { From from; To to; } both = {x};
  return both.to;
}

template <class T> TF_FN T inf() { return T(bit_cast<f32>(0x7F800000u)); }
template <class T> TF_FN T nan() { return T(bit_cast<f32>(0x7FC00000u)); }

// GCC vectorises a choice between two bools only when it is written as logic.
template <class T> TF_FN T select(bool condition, T a, T b) {
  if constexpr (Traits<T>::is_bool) return (condition & a) | (!condition & b);
  else return condition ? a : b;
}

// NaN wins on either side.
template <class T> TF_FN T maximum(T a, T b) {
  if constexpr (Traits<T>::is_bool) return a | b;
  else return select(a != a, a, select(a > b, a, b));
}
template <class T> TF_FN T minimum(T a, T b) {
  if constexpr (Traits<T>::is_bool) return a & b;
  else return select(a != a, a, select(a < b, a, b));
}

template <class T> TF_FN T wrapping_negate(T x) { return T(0 - Wrapping<T>(x)); }

template <class T> TF_FN bool signbit(T x) { return Traits<T>::is_signed && x < T(0); }
TF_FN bool signbit(f32 x) { return bit_cast<i32>(x) < 0; }
TF_FN bool signbit(f64 x) { return bit_cast<i64>(x) < 0; }

template <class T> TF_FN T abs(T x) { return select(signbit(x), wrapping_negate(x), x); }
TF_FN f32 abs(f32 x) { return TF_BUILTIN(fabsf)(x); }
TF_FN f64 abs(f64 x) { return TF_BUILTIN(fabs)(x); }

TF_FN f32 copysign(f32 x, f32 sign) { return TF_BUILTIN(copysignf)(x, sign); }
TF_FN f64 copysign(f64 x, f64 sign) { return TF_BUILTIN(copysign)(x, sign); }

// Integer division by 0 gives 0, and the least integer divided by -1 wraps to itself.
template <class T> TF_FN bool is_minus_one(T x) { return Traits<T>::is_signed && x == T(-1); }
template <class T> TF_FN T trunc_div(T a, T b) {
  return b == T(0) ? T(0) : is_minus_one(b) ? wrapping_negate(a) : T(a / b);
}
template <class T> TF_FN T fmod(T a, T b) { return b == T(0) || is_minus_one(b) ? T(0) : T(a % b); }

// Whether a truncated quotient with this rest lies above the floored one.
template <class T> TF_FN bool rounded_up(T rest, T divisor) {
  return Traits<T>::is_signed & (rest != T(0)) & ((rest < T(0)) != (divisor < T(0)));
}

// These two start from the `rest` that fmod gives.
template <class T> TF_FN T floored_rest(T rest, T b) { return select(rounded_up(rest, b), T(rest + b), rest); }

template <class T> TF_FN T floored_quotient(T a, T b, T rest) {
  if constexpr (Traits<T>::is_float) {
    // As in Python: floor(a / b) is wrong where the division rounds up to an integer.
    T quotient = (a - rest) / b - select(rounded_up(rest, b), T(1), T(0));
    T whole = floor(quotient);
    whole += select(quotient - whole > T(0.5), T(1), T(0));
    return select(b == T(0), a / b, select(quotient == T(0), copysign(T(0), a / b), whole));
  } else {
    return T(trunc_div(a, b) - T(rounded_up(rest, b)));
  }
}

template <class T> TF_FN T remainder(T a, T b) { return floored_rest(fmod(a, b), b); }
template <class T> TF_FN T floor_div(T a, T b) { return floored_quotient(a, b, fmod(a, b)); }

// For integers. A negative exponent gives 0 unless the base is 1 or -1.
template <class T> TF_FN T pow(T base, T exponent) {
  if (signbit(exponent) && base != T(1) && !is_minus_one(base)) return T(0);
  Wrapping<T> result = 1, square = base;
  for (Wrapping<T> bits = signbit(exponent) ? exponent & 1 : exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) result *= square;
  return T(result);
}

// A count that is negative or too large shifts every bit out.
template <class T> TF_FN T shift_left(T x, T count) {
  constexpr Wrapping<T> width = 8 * sizeof(T);
  return select(Wrapping<T>(count) < width, T(Wrapping<T>(x) << (count & (width - 1))), T(0));
}
template <class T> TF_FN T shift_right(T x, T count) {
  constexpr Wrapping<T> width = 8 * sizeof(T);
  return select(Wrapping<T>(count) < width, T(x >> (count & (width - 1))), T(signbit(x) ? -1 : 0));
}

// Truncate as eager does, which out of range is whatever the machine's instruction does: x86 gives the
// least integer and the others saturate. Narrow types wrap from i32, except that u8 wraps from i64.
template <class T, class F> TF_FN T to_int(F x) {
  if constexpr (Traits<T>::is_bool) {
    return x != F(0);
  } else if constexpr (sizeof(T) == 1 && !Traits<T>::is_signed) {
#if defined(__x86_64__) && !defined(TF_DEVICE)
    if constexpr (sizeof(F) == 4) return T(to_int<i32>(x));  // The same low byte, and it vectorises.
#endif
    return T(to_int<i64>(x));
  } else {
#ifdef TF_DEVICE
    return T(x);
#else
    if constexpr (sizeof(T) < 4) {
      return T(to_int<i32>(x));
    } else {
      constexpr F limit = F(1ull << (8 * sizeof(T) - 1));
      T whole = T(select(abs(x) < limit, x, -limit));
#ifndef __x86_64__
      whole = select(x != x, T(0), select(x >= limit, T(~whole), whole));
#endif
      return whole;
    }
#endif
  }
}

// Float8 with M bits of mantissa. Rounding is to nearest, ties to even, and what is too large gets the code TOP:
// the largest number (0x7E), infinity (0x7C), or the only NaN (0x80), which takes the place of -0.
template <int M, int BIAS, int TOP> struct Float8 {
  static constexpr int SHIFT = 23 - M, REBIAS = (127 - BIAS) << 23, LEAST_NORMAL = REBIAS + (1 << 23);

  TF_FN f32 decode(u8 x) {
    const i32 code = x & 0x7F, bits = code << SHIFT;
    const f32 subnormal = bit_cast<f32>(bits + LEAST_NORMAL) - bit_cast<f32>(LEAST_NORMAL);
    i32 magnitude = select(bits < 1 << 23, bit_cast<i32>(subnormal), bits + REBIAS);
    if constexpr (TOP == 0x7E) magnitude |= select(bits > TOP << SHIFT, 0x7F800000, 0);
    if constexpr (TOP == 0x7C) magnitude |= select(bits >= TOP << SHIFT, 0x7F800000, 0);
    const u32 all = magnitude | (u32(x) << 24 & 0x80000000u);
    return bit_cast<f32>(TOP == 0x80 ? select(all == 0x80000000u, 0x7FC00000u, all) : all);
  }

  TF_FN u8 encode(f32 x) {
    const i32 magnitude = bit_cast<i32>(x) & 0x7FFFFFFF, sign = bit_cast<u32>(x) >> 24 & 0x80;
    const i32 bounded = minimum(magnitude, (TOP << SHIFT) + REBIAS);
    // Adding this power of two rounds: its last place in f32 is that of `bounded` in float8.
    const i32 exponent = maximum(bounded & 0x7F800000, LEAST_NORMAL), rounder = exponent + (SHIFT << 23);
    const i32 steps = bit_cast<i32>(bit_cast<f32>(bounded) + bit_cast<f32>(rounder)) - rounder;
    const i32 code = steps + ((exponent - LEAST_NORMAL) >> SHIFT);
    if constexpr (TOP == 0x80) return u8(select(code == 0, 0, code | sign));
    else return u8(select(magnitude > 0x7F800000, 0x7F, code) | sign);
  }
};
typedef Float8<3, 7, 0x7E> E4M3FN;
typedef Float8<2, 15, 0x7C> E5M2;
typedef Float8<3, 8, 0x80> E4M3FNUZ;
typedef Float8<2, 16, 0x80> E5M2FNUZ;

// Only an exponent: from 2^-127 to 2^127, and NaN. Ties round up, except from 2^-127.
struct E8M0FNU {
  TF_FN f32 decode(u8 x) {
    const i32 bits = i32(x) << 23;
    return bit_cast<f32>(bits | select((bits == 0) | (bits == 0x7F800000), 0x400000, 0));
  }
  TF_FN u8 encode(f32 x) {
    const i32 bounded = minimum(bit_cast<i32>(x) & 0x7FFFFFFF, 0x7F800000);
    return u8(select(bounded == 0x400000, 0, (bounded + 0x400000) >> 23));
  }
};

}  // namespace tf
