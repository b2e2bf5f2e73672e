"""Writes the loop IR as C++ with SIMD and OpenMP."""
