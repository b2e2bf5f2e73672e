// Host code: hands one kernel of a run (runs.py) to the driver. It needs no header of CUDA's.

typedef unsigned long long u64;
typedef long long i64;

struct Driver {
  int (*current)(void** context);  // cuCtxGetCurrent
  int (*push)(void* context);      // cuCtxPushCurrent
  int (*pop)(void** context);      // cuCtxPopCurrent
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                void* stream, void** parameters, void** extra);  // cuLaunchKernel
};

enum { DRIVER, CONTEXT, FUNCTION, STREAM, BLOCKS, THREADS, COUNT, ARGUMENTS };

// Every parameter of a kernel takes eight bytes. The driver copies them before it returns.
extern "C" int tf_enqueue(const u64* slots) {
  if (slots[BLOCKS] == 0) return 0;
  if (slots[BLOCKS] > 0x7FFFFFFF) return 1;  // CUDA_ERROR_INVALID_VALUE
  const Driver& driver = *(const Driver*)slots[DRIVER];
  void* parameters[slots[COUNT]];
  for (u64 n = 0; n < slots[COUNT]; ++n) parameters[n] = (void*)(slots + ARGUMENTS + n);
  // The thread may have another device's context, or none yet.
  void *own = (void*)slots[CONTEXT], *found = nullptr;
  if (const int status = driver.current(&found)) return status;
  const bool switches = found != own;
  if (const int status = switches ? driver.push(own) : 0) return status;
  const int status = driver.launch((void*)slots[FUNCTION], slots[BLOCKS], 1, 1, slots[THREADS], 1, 1, 0,
                                   (void*)slots[STREAM], parameters, nullptr);
  const int popped = switches ? driver.pop(&found) : 0;
  return status ? status : popped;
}
