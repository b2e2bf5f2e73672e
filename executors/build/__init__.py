"""Compiles, caches and times generated code."""
