// Lets Clang's OpenMP loops run on torch's threads. Clang calls LLVM's runtime (__kmpc_*), and on Linux torch
// has GNU's (GOMP_*), so the calls that Clang makes for the kernels' loops are defined here in terms of GNU's.
// On macOS torch has LLVM's runtime itself.

#if defined(__clang__) && !defined(__APPLE__)

extern "C" {
int omp_get_thread_num();
int omp_get_num_threads();
void GOMP_parallel(void (*run)(void*), void* data, unsigned threads, unsigned flags);
bool GOMP_loop_ordered_static_start(long start, long end, long step, long chunk, long* first, long* past);
bool GOMP_loop_ordered_static_next(long* first, long* past);
void GOMP_loop_end_nowait();
void GOMP_ordered_start();
void GOMP_ordered_end();
}

namespace tf::openmp {

// Clang passes each variable that a region shares as an argument. A kernel's size bounds them well below this.
constexpr int MOST_SHARED = 512, FEW_SHARED = 16;
constexpr int DEFAULT_SCHEDULE = 34;  // LLVM's number for one block of iterations to each thread

struct Region {
  void (*body)();
  void* shared[MOST_SHARED];
};

struct Chunk {
  long first, past;
  bool exists, is_fresh;
};

static __thread int wanted_threads;
static __thread Chunk chunk;

template <int> using Pointer = void*;

// The caller removes a call's arguments, so a body may be given more than it takes.
template <class T, T... position> struct Call {
  static void run(void* data) {
    Region& region = *static_cast<Region*>(data);
    int thread = omp_get_thread_num();
    auto body = reinterpret_cast<void (*)(int*, int*, Pointer<position>...)>(region.body);
    body(&thread, &thread, region.shared[position]...);
  }
};

template <int count> constexpr auto run_with = __make_integer_seq<Call, int, count>::run;

// Clang numbers the iterations of every loop from 0 in steps of 1, and `last` is inclusive.
template <class T> static void share_out(T* first, T* last) {
  T threads = omp_get_num_threads(), thread = omp_get_thread_num();
  T each = (*last + 1) / threads, extra = (*last + 1) % threads;
  *first = thread * each + (thread < extra ? thread : extra);
  *last = *first + each + (thread < extra) - 1;
}

static void start_in_order(long last, long size) {
  chunk.exists = GOMP_loop_ordered_static_start(0, last + 1, 1, size, &chunk.first, &chunk.past);
  chunk.is_fresh = true;
}

template <class T> static bool next_in_order(T* first, T* last) {
  if (!chunk.is_fresh) chunk.exists = GOMP_loop_ordered_static_next(&chunk.first, &chunk.past);
  if (!chunk.exists) GOMP_loop_end_nowait();
  chunk.is_fresh = false;
  *first = chunk.first;
  *last = chunk.past - 1;
  return chunk.exists;
}

}  // namespace tf::openmp

#define TF_KMPC extern "C" __attribute__((visibility("hidden")))

TF_KMPC int __kmpc_global_thread_num(void*) { return 0; }
TF_KMPC void __kmpc_push_num_threads(void*, int, int threads) { tf::openmp::wanted_threads = threads; }

TF_KMPC void __kmpc_fork_call(void*, int count, void (*body)(), ...) {
  using namespace tf::openmp;
  if (count > MOST_SHARED) __builtin_trap();
  Region region;
  region.body = body;
  __builtin_va_list arguments;
  __builtin_va_start(arguments, body);
  for (int k = 0; k < count; ++k) region.shared[k] = __builtin_va_arg(arguments, void*);
  __builtin_va_end(arguments);
  GOMP_parallel(count <= FEW_SHARED ? run_with<FEW_SHARED> : run_with<MOST_SHARED>, &region, wanted_threads, 0);
}

// A region whose `if` clause is false is called directly, outside any team.
TF_KMPC void __kmpc_serialized_parallel(void*, int) {}
TF_KMPC void __kmpc_end_serialized_parallel(void*, int) {}

// 2 has each thread add its share to a reduction atomically.
TF_KMPC int __kmpc_reduce_nowait(void*, int, int, unsigned long, void*, void (*)(void*, void*), void*) { return 2; }
TF_KMPC void __kmpc_end_reduce_nowait(void*, int, void*) {}

TF_KMPC void __kmpc_for_static_fini(void*, int) {}
TF_KMPC void __kmpc_dispatch_deinit(void*, int) {}
TF_KMPC void __kmpc_ordered(void*, int) { GOMP_ordered_start(); }
TF_KMPC void __kmpc_end_ordered(void*, int) { GOMP_ordered_end(); }

// For each type of loop counter: the default schedule, and `ordered schedule(static, size)`.
#define TF_KMPC_LOOPS(suffix, T, Step)                                                                          \
  TF_KMPC void __kmpc_for_static_init_##suffix(void*, int, int kind, int*, T* first, T* last, Step*, Step, Step) { \
    if (kind != tf::openmp::DEFAULT_SCHEDULE) __builtin_trap();                                                 \
    tf::openmp::share_out(first, last);                                                                         \
  }                                                                                                             \
  TF_KMPC void __kmpc_dispatch_init_##suffix(void*, int, int, T, T last, Step, Step size) {                     \
    tf::openmp::start_in_order(last, size);                                                                     \
  }                                                                                                             \
  TF_KMPC int __kmpc_dispatch_next_##suffix(void*, int, int*, T* first, T* last, Step*) {                       \
    return tf::openmp::next_in_order(first, last);                                                              \
  }                                                                                                             \
  TF_KMPC void __kmpc_dispatch_fini_##suffix(void*, int) {}

TF_KMPC_LOOPS(4, i32, i32)
TF_KMPC_LOOPS(4u, u32, i32)
TF_KMPC_LOOPS(8, i64, i64)
TF_KMPC_LOOPS(8u, u64, i64)

#endif
