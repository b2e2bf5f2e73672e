// What generated CUDA kernels may call, beyond scalar.h. It includes nothing, and compiles with NVRTC and,
// behind simulator.h, with a host compiler: inline PTX always has a C++ twin.

namespace tf {

// Mathematics: the accurate library functions, never the fast intrinsics.
#define TF_UNARY(name, c_name) \
  TF_FN f32 name(f32 x) { return ::c_name##f(x); } \
  TF_FN f64 name(f64 x) { return ::c_name(x); }
#define TF_BINARY(name) \
  TF_FN f32 name(f32 x, f32 y) { return ::name##f(x, y); } \
  TF_FN f64 name(f64 x, f64 y) { return ::name(x, y); }
TF_UNARY(exp, exp) TF_UNARY(exp2, exp2) TF_UNARY(expm1, expm1)
TF_UNARY(log, log) TF_UNARY(log2, log2) TF_UNARY(log10, log10) TF_UNARY(log1p, log1p)
TF_UNARY(sqrt, sqrt) TF_UNARY(rsqrt, rsqrt)
TF_UNARY(sin, sin) TF_UNARY(cos, cos) TF_UNARY(tan, tan)
TF_UNARY(asin, asin) TF_UNARY(acos, acos) TF_UNARY(atan, atan)
TF_UNARY(sinh, sinh) TF_UNARY(cosh, cosh) TF_UNARY(tanh, tanh)
TF_UNARY(asinh, asinh) TF_UNARY(acosh, acosh) TF_UNARY(atanh, atanh)
TF_UNARY(erf, erf) TF_UNARY(erfc, erfc) TF_UNARY(lgamma, lgamma)
TF_UNARY(floor, floor) TF_UNARY(ceil, ceil) TF_UNARY(trunc, trunc) TF_UNARY(round, rint)
TF_BINARY(pow) TF_BINARY(atan2) TF_BINARY(hypot) TF_BINARY(nextafter) TF_BINARY(fmod)
#undef TF_UNARY
#undef TF_BINARY

// Half types are stored as u16 and computed as f32. Narrowing rounds to nearest, ties to even.
TF_FN f32 from_bf16(u16 h) { return bit_cast<f32>(u32(h) << 16); }

TF_FN u16 to_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
  u16 h;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
#else
  u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

TF_FN f32 from_f16(u16 h) {
#ifdef __CUDA_ARCH__
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
  return x;
#else
  u32 sign = u32(h & 0x8000) << 16, rest = u32(h & 0x7fff) << 13;
  if (rest >= 0x0f800000) return bit_cast<f32>(sign | 0x7f800000 | rest);
  return bit_cast<f32>(sign | rest) * 0x1p112f;
#endif
}

TF_FN u16 to_f16(f32 x) {
#ifdef __CUDA_ARCH__
  u16 h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
#else
  u32 sign = bit_cast<u32>(x) >> 16 & 0x8000, rest = bit_cast<u32>(x) & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= 0x47800000) return sign | 0x7c00;
  // Floats just above 0.5 are spaced like subnormal halves, so this addition does the rounding.
  if (rest < 0x38800000) return sign | (bit_cast<u32>(bit_cast<f32>(rest) + 0.5f) - 0x3f000000);
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
#endif
}

TF_FN f32 round_bf16(f32 x) { return from_bf16(to_bf16(x)); }
TF_FN f32 round_f16(f32 x) { return from_f16(to_f16(x)); }

// N neighbouring elements, moved in accesses of up to 16 bytes. The address must be aligned like the pack.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T v[N]; };

#ifdef __CUDACC__
// Packs travel as CUDA's own vector types, which the compiler does not split into narrower accesses.
template <int BYTES> struct Word { typedef uint4 type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<4> { typedef u32 type; };
template <> struct Word<2> { typedef u16 type; };
template <> struct Word<1> { typedef u8 type; };
#endif

template <int N, class T> TF_FN Pack<T, N> load(const T* address) {
  static_assert(sizeof(Pack<T, N>) == sizeof(T) * N, "a pack must be a whole number of accesses");
  Pack<T, N> pack;
#ifdef __CUDACC__
  typedef typename Word<alignof(Pack<T, N>)>::type W;
#pragma unroll
  for (int i = 0; i < int(sizeof pack / sizeof(W)); i++) {
    W word = reinterpret_cast<const W*>(address)[i];
    memcpy(reinterpret_cast<char*>(&pack) + i * sizeof word, &word, sizeof word);
  }
#else
  sim::load(&pack, address, sizeof pack);
#endif
  return pack;
}

template <int N, class T> TF_FN void store(T* address, const Pack<T, N>& pack) {
  static_assert(sizeof(Pack<T, N>) == sizeof(T) * N, "a pack must be a whole number of accesses");
#ifdef __CUDACC__
  typedef typename Word<alignof(Pack<T, N>)>::type W;
#pragma unroll
  for (int i = 0; i < int(sizeof pack / sizeof(W)); i++) {
    W word;
    memcpy(&word, reinterpret_cast<const char*>(&pack) + i * sizeof word, sizeof word);
    reinterpret_cast<W*>(address)[i] = word;
  }
#else
  sim::store(address, &pack, sizeof pack);
#endif
}

// Combiners, called as `Sum()(a, b)`. NaN wins in all four.
struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Prod { template <class T> __device__ T operator()(T a, T b) const { return a * b; } };
struct Max { template <class T> __device__ T operator()(T a, T b) const { return a > b || a != a ? a : b; } };
struct Min { template <class T> __device__ T operator()(T a, T b) const { return a < b || a != a ? a : b; } };

// All-reduce over each aligned group of LANES lanes. Partners combine their values in the same order, so
// they agree even on the sign of a zero and on the payload of a NaN.
template <int LANES, class Op, class T> TF_FN T reduce_lanes(T value) {
#pragma unroll
  for (int offset = LANES / 2; offset > 0; offset /= 2) {
    T other = __shfl_xor_sync(0xffffffffu, value, offset);
    bool upper = threadIdx.x & offset;
    value = Op()(upper ? other : value, upper ? value : other);
  }
  return value;
}

// All-reduce over each aligned group of THREADS threads. Every thread of the block must call it.
// `shared` has a slot for each warp of the block and is free again on return; up to 32 threads do not use it.
template <int THREADS, class Op, class T> TF_FN T reduce_row(T value, T* shared) {
  static_assert(THREADS >= 1 && THREADS <= 1024 && (THREADS & (THREADS - 1)) == 0, "not a power of two");
  value = reduce_lanes<(THREADS < 32 ? THREADS : 32), Op>(value);
  if constexpr (THREADS > 32) {
    constexpr int WARPS = THREADS / 32;
    if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
    __syncthreads();
    value = shared[threadIdx.x / THREADS * WARPS + threadIdx.x % WARPS];
    __syncthreads();
    value = reduce_lanes<WARPS, Op>(value);
  }
  return value;
}

template <int BYTES> struct Bits { typedef unsigned type; };
template <> struct Bits<8> { typedef unsigned long long type; };

// Compares bits, not values: NaN never equals itself, and the loop would not end.
template <class Op, class T> TF_FN void atomic_update(Op op, T* address, T value) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "atomics need a 32-bit or 64-bit type");
  typedef typename Bits<sizeof(T)>::type B;
  B* cell = reinterpret_cast<B*>(address);
  B seen = *cell, expected;
  do {
    expected = seen;
    seen = atomicCAS(cell, expected, bit_cast<B>(op(bit_cast<T>(expected), value)));
  } while (seen != expected);
}
TF_FN void atomic_update(Sum, f32* address, f32 value) { atomicAdd(address, value); }
TF_FN void atomic_update(Sum, f64* address, f64 value) { atomicAdd(address, value); }
TF_FN void atomic_update(Sum, i32* address, i32 value) { atomicAdd(address, value); }
TF_FN void atomic_update(Sum, i64* address, i64 value) {
  atomicAdd((Bits<8>::type*)address, Bits<8>::type(value));
}
TF_FN void atomic_update(Max, i32* address, i32 value) { atomicMax(address, value); }
TF_FN void atomic_update(Max, i64* address, i64 value) { atomicMax((long long*)address, (long long)value); }
TF_FN void atomic_update(Min, i32* address, i32 value) { atomicMin(address, value); }
TF_FN void atomic_update(Min, i64* address, i64 value) { atomicMin((long long*)address, (long long)value); }

template <class Op, class T> TF_FN void atomic(T* address, T value) { atomic_update(Op(), address, value); }

// An index was out of range. On a GPU this is a device-side assert, as in eager.
TF_FN void fault() {
#ifdef __CUDACC__
  assert(!"tracefuse: index out of range");
#else
  sim::fault();
#endif
}

}  // namespace tf
