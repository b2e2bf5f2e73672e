"""Generated C++ with SIMD and OpenMP threads.

Kernels use `torch.get_num_threads()` threads, and one where the work is small or, as in eager, the loop has
at most 32,768 elements. On x86, results of 64 MiB or more are written past the cache. Large buffers get huge
pages, and no memory is kept for reuse.
"""
