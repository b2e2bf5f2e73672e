// CUDA for a host compiler. Kernels are built behind the first part of this file. The second part is the
// runtime that they link against, built once with TF_SIM_RUNTIME defined.

namespace sim {
typedef unsigned long long word;
struct Index { unsigned x, y, z; };
enum Shuffle { INDEX, UP, DOWN, XOR };

// A `site` tells one place in the source from another.
void barrier(int site);
word shuffle(int site, Shuffle kind, unsigned mask, word value, int operand, int width = 32);
void* static_shared(int site, word bytes, word alignment);
void* dynamic_shared();
void load(void* pack, const void* address, word bytes);
void store(void* address, const void* pack, word bytes);
[[noreturn]] void fault();
}  // namespace sim

#ifndef TF_SIM_RUNTIME

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __syncthreads() sim::barrier(__COUNTER__)
#define __syncwarp(...) sim::sync_warp(__VA_ARGS__)
#define __shfl_sync(...) sim::exchange(__COUNTER__, sim::INDEX, __VA_ARGS__)
#define __shfl_up_sync(...) sim::exchange(__COUNTER__, sim::UP, __VA_ARGS__)
#define __shfl_down_sync(...) sim::exchange(__COUNTER__, sim::DOWN, __VA_ARGS__)
#define __shfl_xor_sync(...) sim::exchange(__COUNTER__, sim::XOR, __VA_ARGS__)

// Each thread sees constants, though the runtime rewrites them at every switch.
extern const sim::Index threadIdx, blockIdx, blockDim, gridDim;

#define TF_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define TF_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
TF_UNARY(exp) TF_UNARY(exp2) TF_UNARY(expm1) TF_UNARY(log) TF_UNARY(log2) TF_UNARY(log10) TF_UNARY(log1p)
TF_UNARY(sqrt) TF_UNARY(sin) TF_UNARY(cos) TF_UNARY(tan) TF_UNARY(asin) TF_UNARY(acos) TF_UNARY(atan)
TF_UNARY(sinh) TF_UNARY(cosh) TF_UNARY(tanh) TF_UNARY(asinh) TF_UNARY(acosh) TF_UNARY(atanh)
TF_UNARY(erf) TF_UNARY(erfc) TF_UNARY(lgamma) TF_UNARY(floor) TF_UNARY(ceil) TF_UNARY(trunc) TF_UNARY(rint)
TF_BINARY(pow) TF_BINARY(atan2) TF_BINARY(hypot) TF_BINARY(nextafter) TF_BINARY(fmod)
#undef TF_UNARY
#undef TF_BINARY
extern "C" float fmaf(float, float, float);
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

// Threads only give way at barriers and shuffles, so a plain update is atomic.
template <class T> T atomicAdd(T* p, T value) { T old = *p; *p = old + value; return old; }
template <class T> T atomicMax(T* p, T value) { T old = *p; *p = old > value ? old : value; return old; }
template <class T> T atomicMin(T* p, T value) { T old = *p; *p = old < value ? old : value; return old; }
template <class T> T atomicCAS(T* p, T seen, T value) {
  T old = *p; *p = old == seen ? value : old; return old;
}

namespace sim {
inline void sync_warp(unsigned mask = ~0u) { shuffle(-1, XOR, mask, 0, 0); }

template <class T> T exchange(int site, Shuffle kind, unsigned mask, T value, int operand, int width = 32) {
  union { word bits; T value; } cell = {0};
  cell.value = value;
  cell.bits = shuffle(site, kind, mask, cell.bits, operand, width);
  return cell.value;
}

// A kernel's real signature, one letter for each parameter, and a call to it from 8-byte arguments.
template <class T> constexpr char letter = '?';
template <class T> constexpr char letter<T*> = 'P';
template <> inline constexpr char letter<long long> = 'q';
template <> inline constexpr char letter<double> = 'd';
template <int... I> struct Indices {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> : Indices<I...> {};
template <class F> struct Entry;
template <class... A> struct Entry<void(A...)> {
  static constexpr char signature[] = {letter<A>..., 0};
  template <int... I> __attribute__((no_sanitize("thread", "alignment")))
  static void apply(void (*kernel)(A...), const word* args, Indices<I...>) {
    kernel(*(const A*)(args + I)...);
  }
  static void call(void (*kernel)(A...), const word* args) { apply(kernel, args, Count<sizeof...(A)>()); }
};
struct Kernel { void *function, *call; const char* signature; word max_threads; };
constexpr word first(word max_threads = 1024, word = 0) { return max_threads; }
}  // namespace sim

#define TF_SIM_EXPORT(name, ...) \
  extern "C" const sim::Kernel name##_sim = {(void*)name, (void*)sim::Entry<decltype(name)>::call, \
                                             sim::Entry<decltype(name)>::signature, sim::first(__VA_ARGS__)};

#else  // TF_SIM_RUNTIME
// Blocks run in turn, each thread on a fiber. A warp runs all the way to its next barrier before another
// starts: that skew, tried in both directions, is what exposes races.

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#if !defined(__x86_64__) || !defined(__ELF__) || defined(TF_SIM_PORTABLE)
#define TF_SIM_PORTABLE 1
#include <ucontext.h>
#endif

sim::Index threadIdx, blockIdx, blockDim = {1, 1, 1}, gridDim = {1, 1, 1};

namespace sim {
struct Range { word start, bytes; };
struct Launch {  // mirrored by _Launch in simulator.py
  void* function;
  void (*call)(void*, const word*);
  const word* args;
  const Range *readable, *writable;
  word readable_count, writable_count, blocks, threads, shared_bytes, shared_limit, any_order, count_sectors;
  word traffic[6];
  char error[256];
};
enum Status { OK, REFUSED, FAULT };
enum Counter { BYTES = 0, DISTINCT = 2, SECTORS = 4, SECTOR_BYTES = 5 };  // add 1 to the first two for writes

namespace {
constexpr word STACK = 256 * 1024 + 320;  // not a power of two, so that stacks use different cache sets
constexpr word STATIC_SHARED = 48 * 1024, SLOT = 256 * 1024, SLOTS = 64;
alignas(64) char stacks[1024][STACK];
// Each shared array has a slot to itself, so that an overrun does not land in another array.
alignas(1024) char slots[SLOTS][SLOT];

#ifndef TF_SIM_PORTABLE
struct Context { void* stack_pointer; };
extern "C" void tf_switch(Context* from, Context* to);
asm(".pushsection .text; .globl tf_switch; .hidden tf_switch; tf_switch:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov (%rsi), %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret; .popsection");
void prepare(Context& context, char* stack, void (*entry)()) {
  void** top = (void**)(stack + STACK);
  top[-2] = (void*)entry;
  context.stack_pointer = top - 8;
}
#else
typedef ucontext_t Context;
void tf_switch(Context* from, Context* to) { swapcontext(from, to); }
void prepare(Context& context, char* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK;
  makecontext(&context, entry, 0);
}
#endif

enum State { NEW, READY, AT_SHUFFLE, AT_BARRIER, DONE };
const char* const DOING[] = {"has not started", "is elsewhere", "is at another shuffle", "is at a barrier",
    "has exited"};
struct Thread { State state; int site, stack; unsigned mask, source; word value, received; };
struct SharedArray { int site; Range range; };
struct Access { word site, warp, thread, turn, address, bytes; };

Launch* launch;
Status status;
Context host, contexts[1024];
Thread threads[1024];
int free_stacks[1024], free_count;
word own_stack, block_turn, warp_turn, lane_turn;
SharedArray arrays[SLOTS];
word array_count, static_bytes;
bool reverse, counting;
unsigned char** touched;  // for each byte of each readable range: bit 0 if read, bit 1 if written
word watched;             // an address whose last writer is wanted
Index writer;             // that writer's block and thread
Access* accesses;
word access_count, access_capacity;

bool holds(const Range& range, word address, word bytes) {
  return address - range.start < range.bytes && bytes <= range.bytes - (address - range.start);
}
word in_order(word turn, word count) { return reverse ? count - 1 - turn : turn; }

[[noreturn]] void finish(Status result) {
  static Context abandoned;
  status = result;
  tf_switch(&abandoned, &host);
  __builtin_unreachable();
}

[[noreturn]] void refuse(unsigned thread, const char* format, ...) {
  int used = snprintf(launch->error, sizeof launch->error, "block %u, thread %u: ", blockIdx.x, thread);
  va_list args;
  va_start(args, format);
  vsnprintf(launch->error + used, sizeof launch->error - used, format, args);
  va_end(args);
  finish(REFUSED);
}

// ---- Memory

template <word Access::*... FIELDS> int compare(const void* left, const void* right) {
  const Access &a = *(const Access*)left, &b = *(const Access*)right;
  int order = 0;
  ((order = order ? order : (a.*FIELDS > b.*FIELDS) - (a.*FIELDS < b.*FIELDS)), ...);
  return order;
}

// A warp's request is made of each of its lanes' n-th access from one instruction.
void count_sectors() {
  if (!access_count) return;
  Access *begin = accesses, *end = accesses + access_count;
  qsort(begin, access_count, sizeof(Access), compare<&Access::site, &Access::thread, &Access::turn>);
  for (Access* a = begin; a < end; a++)
    a->turn = a > begin && !compare<&Access::site, &Access::thread>(a, a - 1) ? a[-1].turn + 1 : 0;
  qsort(begin, access_count, sizeof(Access), compare<&Access::site, &Access::warp, &Access::turn,
      &Access::address>);
  for (Access* a = begin; a < end; a++) {
    bool joins = a > begin && !compare<&Access::site, &Access::warp, &Access::turn>(a, a - 1);
    launch->traffic[SECTORS] += !joins || a->address / 32 != a[-1].address / 32;
    if (!joins || a->address != a[-1].address) launch->traffic[SECTOR_BYTES] += a->bytes;
  }
  access_count = 0;
}

void count(unsigned char* marks, word address, word bytes, bool write, word site) {
  word fresh = 0;
  for (word i = 0; i < bytes; i++) fresh += !(marks[i] >> write & 1), marks[i] |= 1 << write;
  launch->traffic[BYTES + write] += bytes;
  launch->traffic[DISTINCT + write] += fresh;
  if (!launch->count_sectors) return;
  if (access_count == access_capacity)
    accesses = (Access*)realloc(accesses, (access_capacity = 2 * access_capacity + 4096) * sizeof(Access));
  accesses[access_count] = {site, threadIdx.x / 32, threadIdx.x, access_count, address, bytes};
  access_count++;
}

[[noreturn]] void out_of_bounds(const char* space, const Range* nearest, word address, word bytes,
    bool write) {
  Range range = nearest ? *nearest : Range{0, 0};
  refuse(threadIdx.x, "out-of-bounds %s of %llu bytes in %s memory, at offset %lld of a %llu-byte range",
         write ? "write" : "read", bytes, space, address - range.start, range.bytes);
}

void check_beyond_stack(word address, word bytes, word alignment, bool write, word site) {
  if (address & (alignment - 1))
    refuse(threadIdx.x, "misaligned %s of %llu bytes at %#llx", write ? "write" : "read", bytes, address);
  if (word slot = (address - word(slots)) / SLOT; slot < array_count) {
    if (!holds(arrays[slot].range, address, bytes))
      out_of_bounds("shared", &arrays[slot].range, address, bytes, write);
    return;
  }
  const Range *begin = launch->readable, *end = begin + launch->readable_count, *range = begin;
  while (range < end && !holds(*range, address, bytes)) range++;
  if (range == end) {
    const Index* const constants[] = {&threadIdx, &blockIdx, &blockDim, &gridDim};  // Clang reports their reads
    for (const Index* constant : constants)
      if (!write && holds({word(constant), sizeof(Index)}, address, bytes)) return;
    auto distance = [=](const Range* r) {
      return address < r->start ? r->start - address : llabs(address - r->start - r->bytes);
    };
    const Range* nearest = nullptr;
    for (range = begin; range < end; range++)
      if (!nearest || distance(range) < distance(nearest)) nearest = range;
    out_of_bounds("global", nearest, address, bytes, write);
  }
  if (write) {
    word i = 0;
    while (i < launch->writable_count && !holds(launch->writable[i], address, bytes)) i++;
    if (i == launch->writable_count)
      refuse(threadIdx.x, "write to a read-only range, at offset %llu of %llu bytes",
          address - range->start, range->bytes);
    if (watched - address < bytes) writer = {blockIdx.x, threadIdx.x, 0};
  }
  if (counting) count(touched[range - begin] + (address - range->start), address, bytes, write, site);
}

inline void check(const void* address, word bytes, word alignment, bool write, const void* site) {
  if (word(address) - own_stack >= STACK)
    check_beyond_stack(word(address), bytes, alignment, write, word(site));
}

void check_pack(const void* address, word bytes, bool write, const void* site) {
  word width = bytes < 16 ? bytes : 16;
  for (word at = 0; at < bytes; at += width)
    check((const char*)address + at, width, width, write, (const char*)site + (at << 48));
}

// Fresh shared memory reads as NaN or -1. An array is given the alignment that it asked for and no more.
void* add_shared(int site, word bytes, word alignment) {
  char* start = slots[array_count] + 4096 + alignment;
  arrays[array_count++] = {site, {word(start), bytes}};
  return memset(start, 0xff, bytes);
}

// ---- Scheduling

void start_block() {
  blockIdx.x = in_order(block_turn, launch->blocks);
  for (word i = 0; i < launch->threads; i++) threads[i].state = NEW;
  array_count = static_bytes = 0;
  add_shared(-1, launch->shared_bytes, 16);
}

// Completes the shuffles of one warp whose lanes have all arrived. Lanes past the block's end need not.
bool release_shuffles(unsigned first) {
  Thread* warp = threads + first;
  unsigned lanes = launch->threads - first < 32 ? launch->threads - first : 32;
  int waiter = -1, absent = -1;
  bool released = false;
  for (unsigned lane = 0; lane < lanes; lane++) {
    if (warp[lane].state != AT_SHUFFLE) continue;
    unsigned mask = warp[lane].mask, other = 0;
    for (; other < lanes; other++)
      if (mask >> other & 1 &&
          (warp[other].state != AT_SHUFFLE || warp[other].site != warp[lane].site || warp[other].mask != mask)) break;
    if (other < lanes) {
      waiter = lane, absent = other;
      continue;
    }
    for (other = 0; other < lanes; other++)
      if (mask >> other & 1) warp[other].received = warp[warp[other].source].value, warp[other].state = READY;
    released = true;
  }
  if (!released && waiter >= 0)
    refuse(first + waiter, "shuffle with a missing lane: lane %d %s", absent, DOING[warp[absent].state]);
  return released;
}

bool release_barrier() {
  unsigned waiter = 0;
  while (waiter < launch->threads && threads[waiter].state != AT_BARRIER) waiter++;
  if (waiter == launch->threads) return false;
  for (unsigned i = 0; i < launch->threads; i++) {
    if (threads[i].state == DONE || threads[i].site != threads[waiter].site)
      refuse(waiter, "divergent barrier: thread %u %s",
          i, threads[i].state == DONE ? "has exited" : "is at another");
    threads[i].state = READY;
  }
  return true;
}

unsigned next_thread() {
  for (word warps = (launch->threads + 31) / 32;;) {
    unsigned first = in_order(warp_turn, warps) * 32;
    while (lane_turn < 32)
      if (unsigned i = first + in_order(lane_turn++, 32); i < launch->threads && threads[i].state <= READY)
        return i;
    lane_turn = 0;
    if (release_shuffles(first) || ++warp_turn < warps) continue;
    warp_turn = 0;
    if (release_barrier()) continue;
    count_sectors();
    if (++block_turn == launch->blocks) finish(OK);
    start_block();
  }
}

void fiber();

void resume(Context* from, unsigned i) {
  Thread& thread = threads[threadIdx.x = i];
  if (thread.state == NEW)
    thread.stack = free_stacks[--free_count], prepare(contexts[i], stacks[thread.stack], fiber);
  own_stack = word(stacks[thread.stack]);
  if (from != &contexts[i]) tf_switch(from, &contexts[i]);
}

// A thread that ends hands its stack to the next new one, so kernels that never wait never switch.
void fiber() {
  for (int stack = threads[threadIdx.x].stack;; threads[threadIdx.x].stack = stack) {
    launch->call(launch->function, launch->args);
    threads[threadIdx.x].state = DONE;
    unsigned next = threadIdx.x = next_thread();
    if (threads[next].state == NEW) continue;
    static Context ended;
    free_stacks[free_count++] = stack;
    resume(&ended, next);
  }
}

void wait(State state, int site) {
  unsigned self = threadIdx.x;
  threads[self].state = state, threads[self].site = site;
  resume(&contexts[self], next_thread());
}

void run_grid(bool backwards, bool with_counts) {
  reverse = backwards, counting = with_counts;
  block_turn = warp_turn = lane_turn = access_count = 0;
  for (free_count = 0; free_count < int(launch->threads); free_count++)
    free_stacks[free_count] = launch->threads - 1 - free_count;
  start_block();
  resume(&host, next_thread());
}

// Runs backwards, then forwards from the same contents, and compares everything that may be written.
void run_both_orders() {
  const Range *begin = launch->writable, *end = begin + launch->writable_count;
  word total = 0;
  for (const Range* r = begin; r < end; r++) total += r->bytes;
  char *initial = (char*)malloc(2 * total), *backwards = initial + total;
  auto each = [=](char* copy, auto action) {
    for (const Range* r = begin; r < end; copy += r++->bytes) action((char*)r->start, copy, r->bytes);
  };
  auto save = [](char* live, char* copy, word bytes) { memcpy(copy, live, bytes); };
  auto restore = [](char* live, char* copy, word bytes) { memcpy(live, copy, bytes); };
  each(initial, save), run_grid(true, false), each(backwards, save);
  if (status == OK) each(initial, restore), run_grid(false, true);
  word offset = 0;
  if (status == OK) each(backwards, [&](char* live, char* copy, word bytes) {
    if (watched || !memcmp(live, copy, bytes)) return;
    while (live[offset] == copy[offset]) offset++;
    watched = word(live + offset);
  });
  if (watched) {
    each(initial, restore), run_grid(true, false);
    each(initial, restore), run_grid(false, false);
    snprintf(launch->error, sizeof launch->error, "block %u, thread %u: the value written at offset %llu "
             "depends on the order of threads or blocks", writer.x, writer.y, offset);
    status = REFUSED;
  }
  free(initial);
}
}  // namespace

void barrier(int site) { wait(AT_BARRIER, site); }

word shuffle(int site, Shuffle kind, unsigned mask, word value, int operand, int width) {
  Thread& self = threads[threadIdx.x];
  int lane = threadIdx.x % 32, first = lane & -width;
  operand &= 31;
  int source = kind == XOR ? lane ^ operand : kind == UP ? lane - operand : kind == DOWN ? lane + operand :
      first + (operand & (width - 1));
  if (source >= first + width || (kind == UP && source < first)) source = lane;
  if (!(mask >> lane & mask >> source & 1) || threadIdx.x - lane + source >= launch->threads)
    refuse(threadIdx.x, "shuffle with a missing lane: lane %d or %d is outside the mask or the block",
        lane, source);
  self.mask = mask, self.source = source, self.value = value;
  wait(AT_SHUFFLE, site);
  return self.received;
}

void* dynamic_shared() { return (void*)arrays[0].range.start; }

void* static_shared(int site, word bytes, word alignment) {
  for (word i = 1; i < array_count; i++)
    if (arrays[i].site == site) return (void*)arrays[i].range.start;
  static_bytes += bytes;
  if (static_bytes > STATIC_SHARED || static_bytes + launch->shared_bytes > launch->shared_limit || array_count == SLOTS)
    refuse(threadIdx.x, "%llu static and %llu dynamic bytes of shared memory are past the limit",
        static_bytes, launch->shared_bytes);
  return add_shared(site, bytes, alignment);
}

#define CALLER __builtin_return_address(0)
void load(void* pack, const void* address, word bytes) {
  check_pack(address, bytes, false, CALLER), memcpy(pack, address, bytes);
}
void store(void* address, const void* pack, word bytes) {
  check_pack(address, bytes, true, CALLER), memcpy(address, pack, bytes);
}

void fault() {
  snprintf(launch->error, sizeof launch->error, "block %u, thread %u: index out of range",
      blockIdx.x, threadIdx.x);
  finish(FAULT);
}

extern "C" {
int tf_simulate(Launch* request) {
  launch = request, watched = 0;
  gridDim.x = launch->blocks, blockDim.x = launch->threads;
  touched = (unsigned char**)malloc(launch->readable_count * sizeof *touched);
  for (word i = 0; i < launch->readable_count; i++)
    touched[i] = (unsigned char*)calloc(launch->readable[i].bytes, 1);
  launch->any_order ? run_grid(false, true) : run_both_orders();
  for (word i = 0; i < launch->readable_count; i++) free(touched[i]);
  free(touched);
  return status;
}

// Kernels are compiled with sanitizer instrumentation and linked against these hooks in place of its runtime.
// ThreadSanitizer's report every access, whereas AddressSanitizer's skip a write that follows a read.
#define TF_HOOKS(name, write) \
  void __tsan_##name##_range(void* p, word bytes) { check(p, bytes, 1, write, CALLER); } \
  TF_HOOK(name, 1, write) TF_HOOK(name, 2, write) TF_HOOK(name, 4, write) \
  TF_HOOK(name, 8, write) TF_HOOK(name, 16, write)
#define TF_HOOK(name, bytes, write) \
  void __tsan_##name##bytes(void* p) { check(p, bytes, bytes, write, CALLER); } \
  void __tsan_unaligned_##name##bytes(void* p) { check(p, bytes, 1, write, CALLER); }
TF_HOOKS(read, false) TF_HOOKS(write, true)
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void* __tsan_memset(void* to, int value, word bytes) {
  return check(to, bytes, 1, true, CALLER), memset(to, value, bytes);
}
void* __tsan_memcpy(void* to, void* from, word bytes) {
  return check(from, bytes, 1, false, CALLER), check(to, bytes, 1, true, CALLER), memmove(to, from, bytes);
}
void __ubsan_handle_type_mismatch_v1(void*, word address) {
  refuse(threadIdx.x, "misaligned access at %#llx", address);
}
void __ubsan_handle_out_of_bounds(void*, word index) {
  refuse(threadIdx.x, "out-of-bounds index %lld of a local or shared array", index);
}
void __ubsan_handle_divrem_overflow(void*, word, word) { refuse(threadIdx.x, "integer division by zero"); }
}
}  // namespace sim

#endif
