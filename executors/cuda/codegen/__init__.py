"""Writes the loop IR as CUDA C++."""
