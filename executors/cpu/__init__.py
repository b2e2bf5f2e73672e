"""Generated C++ with SIMD and OpenMP threads."""
