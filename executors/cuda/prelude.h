// What generated CUDA kernels may call, beyond scalar.h. It includes nothing, and compiles with NVRTC and,
// behind simulator.h, with a host compiler: inline PTX always has a C++ twin.

namespace tf {

// Mathematics: the accurate library functions.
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

// The hardware's 2^x and 1/x, within 2 ulp and 1 ulp. They take a subnormal argument or result for zero.
TF_FN f32 flushed(f32 x) { return abs(x) < 0x1p-126f ? x * 0.0f : x; }
TF_FN f32 hardware_exp2(f32 x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return flushed(exp2(x));
#endif
}
TF_FN f32 hardware_reciprocal(f32 x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return flushed(1.0f / flushed(x));
#endif
}

// For results that are rounded to a half type; docs/cuda.md has their error bounds. All keep subnormals.
TF_FN f32 approx_exp(f32 x) {
  f32 root = hardware_exp2(x * 0.72134752f);
  return root * root;
}
TF_FN f32 approx_reciprocal(f32 x) { return 0.25f * hardware_reciprocal(0.25f * x); }  // for x >= 1
// The scale keeps the reciprocal a normal number. All but two products are shared by quotients with one divisor.
TF_FN f32 approx_div(f32 x, f32 y) {
  const f32 size = abs(y), scale = size > 0x1p126f ? 0.25f : size < 0x1p-126f ? 0x1p24f : 1.0f;
  return x * scale * hardware_reciprocal(y * scale);
}
// The difference would cancel near zero, where three terms of the series are enough.
TF_FN f32 approx_tanh(f32 x) {
  f32 far = ::fmaf(-2.0f, hardware_reciprocal(hardware_exp2(x * 2.88539008f) + 1.0f), 1.0f), square = x * x;
  f32 near = x * ::fmaf(::fmaf(square, 0.13333333f, -0.33333333f), square, 1.0f);
  return square < 0.03f ? near : far;
}

// Half types are stored as u16 and computed as f32. Narrowing rounds to nearest, ties to even.
TF_FN f32 from_bf16(u16 h) {
#ifdef __CUDA_ARCH__
  f32 x;
  asm("mov.b32 %0, {0, %1};" : "=f"(x) : "h"(h));
  return x;
#else
  return bit_cast<f32>(u32(h) << 16);
#endif
}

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

// The pair (x, 0) is already the float that we want, and converting a pair avoids the slow special-function unit.
TF_FN f32 round_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return bit_cast<f32>(pair);
#else
  return from_bf16(to_bf16(x));
#endif
}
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

TF_FN bool in_lanes(int lane, i64 from, i64 to) { return lane >= from && lane < to; }
TF_FN bool in_lanes(int lane, i32 from, i32 to) { return u32(lane - from) < u32(to - from); }

// The same for the lanes from `from` to `to` only. They may lie beyond the pack's on either side.
template <int N, class T, class I> TF_FN void store(T* address, const Pack<T, N>& pack, I from, I to) {
  if (from <= 0 && to >= N) return store<N>(address, pack);
#pragma unroll
  for (int lane = 0; lane < N; lane++)
    if (in_lanes(lane, from, to)) address[lane] = pack.v[lane];
}

// Combiners, called as `Sum()(a, b)`. NaN wins in all four.
struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Prod { template <class T> __device__ T operator()(T a, T b) const { return a * b; } };
struct Max {
  template <class T> __device__ T operator()(T a, T b) const { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
  __device__ f32 operator()(f32 a, f32 b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};
struct Min { template <class T> __device__ T operator()(T a, T b) const { return a < b || a != a ? a : b; } };

template <class T, int N, class U> TF_FN void fill(T (&values)[N], U value) {
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = value;
}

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
  constexpr bool POWER_OF_TWO = (THREADS & (THREADS - 1)) == 0;
  static_assert(POWER_OF_TWO || THREADS % 32 == 0, "neither a power of two nor whole warps");
  value = reduce_lanes<(THREADS < 32 ? THREADS : 32), Op>(value);
  if constexpr (THREADS > 32) {
    constexpr int WARPS = THREADS / 32;
    if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
    __syncthreads();
    shared += threadIdx.x / THREADS * WARPS;
    if constexpr (POWER_OF_TWO) {
      value = reduce_lanes<WARPS, Op>(shared[threadIdx.x % WARPS]);
    } else {
      value = shared[0];
#pragma unroll
      for (int warp = 1; warp < WARPS; warp++) value = Op()(value, shared[warp]);
    }
    __syncthreads();
  }
  return value;
}

// The same where a row has RUN neighbouring threads in each warp of the block. `shared` has a slot for each run.
template <int RUN, int THREADS, class Op, class T> TF_FN T reduce_runs(T value, T* shared) {
  value = reduce_lanes<RUN, Op>(value);
  if (threadIdx.x % RUN == 0) shared[threadIdx.x / RUN] = value;
  __syncthreads();
  shared += threadIdx.x % 32 / RUN;
  value = shared[0];
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; warp++) value = Op()(value, shared[warp * (32 / RUN)]);
  __syncthreads();
  return value;
}

// A block of THREADS threads is layers of WIDTH. Leaves each column's total in the first layer.
// `scratch` has N slots for each column of each warp or layer, whichever is wider, and is free again on return.
template <int WIDTH, int THREADS, class Op, class T, int N>
TF_FN void reduce_layers(T (&values)[N], void* scratch) {
  constexpr int SPAN = WIDTH < 32 ? 32 : WIDTH;
  T* shared = (T*)scratch;
#pragma unroll
  for (int i = 0; i < N; i++) {
#pragma unroll
    for (int offset = 16; offset >= WIDTH; offset /= 2)
      values[i] = Op()(values[i], __shfl_down_sync(0xffffffffu, values[i], offset));
    if (threadIdx.x % SPAN < WIDTH) shared[(threadIdx.x / SPAN * N + i) * WIDTH + threadIdx.x % SPAN] = values[i];
  }
  __syncthreads();
  if (threadIdx.x < WIDTH) {
    for (int other = 1; other < THREADS / SPAN; other++) {
#pragma unroll
      for (int i = 0; i < N; i++) values[i] = Op()(values[i], shared[(other * N + i) * WIDTH + threadIdx.x]);
    }
  }
  __syncthreads();
}

// Inclusive scan over the values of each aligned group of THREADS threads, after `carry`, which becomes the
// total. Every thread of the block must call it. `shared` has a slot for each warp of the block.
template <int THREADS, class Op, class T, int N> TF_FN void scan_row(T (&values)[N], T& carry, T* shared) {
  constexpr int LANES = THREADS < 32 ? THREADS : 32;
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int i = 1; i < N; i++) values[i] = Op()(values[i - 1], values[i]);
  T through = values[N - 1], before = carry;
#pragma unroll
  for (int offset = 1; offset < LANES; offset *= 2) {
    T earlier = __shfl_up_sync(0xffffffffu, through, offset, LANES);
    if (lane >= offset) through = Op()(earlier, through);
  }
  if constexpr (THREADS > 32) {
    if (lane == 31) shared[threadIdx.x / 32] = through;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; warp++) {
      if (warp == threadIdx.x % THREADS / 32) before = carry;
      carry = Op()(carry, shared[threadIdx.x / THREADS * (THREADS / 32) + warp]);
    }
    __syncthreads();
  } else {
    carry = Op()(carry, __shfl_sync(0xffffffffu, through, LANES - 1, LANES));
  }
  T previous = __shfl_up_sync(0xffffffffu, through, 1, LANES);
  if (lane > 0) before = Op()(before, previous);
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = Op()(before, values[i]);
}

// Online softmax. `sum` adds up exp(x - peak) for the largest x so far, or exp(x) while that is infinite.
// Its largest term is 1, so the hardware's 2^x, which loses accuracy only where terms are tiny, is enough.
TF_FN f64 exp_term(f64 x) { return exp(x); }
TF_FN f32 exp_term(f32 x) { return hardware_exp2(x * 1.44269504f); }
template <class T> TF_FN T finite_or_zero(T x) { return x == inf<T>() || x == -inf<T>() ? T(0) : x; }

// An unchanged peak must scale by exactly 1, or the error would grow with the row's length.
template <class T> TF_FN T rescaled(T sum, T old_peak, T peak) {
  return old_peak == peak ? sum : sum * exp_term(old_peak - finite_or_zero(peak));
}

template <class T, int N> TF_FN void add_exponentials(T& peak, T& sum, const T (&x)[N]) {
  T old_peak = peak, part = 0;
#pragma unroll
  for (int i = 0; i < N; i++) peak = Max()(peak, x[i]);
#pragma unroll
  for (int i = 0; i < N; i++) part += exp_term(x[i] - finite_or_zero(peak));
  sum = rescaled(sum, old_peak, peak) + part;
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
// Adding -0 changes nothing. It is left out, so that masked updates which all name one place do not queue there.
TF_FN bool adds_anything(f32 value) { return bit_cast<u32>(value) != 0x80000000u; }
TF_FN void atomic_update(Sum, f32* address, f32 value) {
  if (adds_anything(value)) atomicAdd(address, value);
}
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

template <int N> TF_FN void add_to(f32* address, const Pack<f32, N>& pack) {
  bool adds = false;
#pragma unroll
  for (int i = 0; i < N; i++) adds |= adds_anything(pack.v[i]);
  if (!adds) return;
#if __CUDA_ARCH__ >= 900
  if constexpr (N % 4 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const f32* v = pack.v + i;
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address + i)),
                   "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
    }
    return;
  }
#elif !defined(__CUDACC__)
  load<N>(address);  // has the simulator check the alignment
#endif
#pragma unroll
  for (int i = 0; i < N; i++) atomicAdd(address + i, pack.v[i]);
}

// Whether dropout keeps the element that is `place` of eight: by its word of Philox-4x32-10, or by its byte of
// `appended`. The compiler shares the rounds among the four elements that differ only in `place`.
TF_FN bool keeps(u64 key, u64 counter, u64 stream, u32 bound, u64 appended, int place) {
  u32 a = counter, b = counter >> 32, c = stream, d = stream >> 32, low = key, high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; round++, low += 0x9E3779B9u, high += 0xBB67AE85u) {
    u64 p = u64(a) * 0xD2511F53u, q = u64(c) * 0xCD9E8D57u;
    a = u32(q >> 32) ^ b ^ low, b = q, c = u32(p >> 32) ^ d ^ high, d = p;
  }
  u32 word = place & 2 ? (place & 1 ? d : c) : (place & 1 ? b : a);
  return (word < bound) | bool(u32(appended >> (place & 4) * 8) & 1u << (place & 3) * 8);
}

// An index was out of range. On a GPU this is a device-side assert, as in eager.
TF_FN void fault() {
#ifdef __CUDACC__
  assert(!"tracefuse: index out of range");
#else
  sim::fault();
#endif
}

}  // namespace tf
