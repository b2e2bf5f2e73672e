"""Random tensor programs, compared with eager. `python -m tests.support.fuzzer --help` runs many.

The programs are those of `tracefuse.testing.programs()`. Each is compiled with `fullgraph=True` and
`on_error="raise"`, and a failing one is made smaller and printed. Types, strides and aliasing must be
eager's. So must results and the whole buffer around each input: exactly where float64 gives the same number,
and else within 1e-4 of the largest entry (or of 1). Gradients have that tolerance too, or 1/32 if the program
holds a half type.

Half of the programs are compiled with very low thresholds, so that small reductions are split too, and one in
25 with `dynamic=True`. What is a graph break by design is left out: writes to tensors whose elements share
memory, and 0-d tensors as indices. A program costs about 0.1 s of CPU time for each executor.

The one known difference is seed 20665, whose result has eager's values with its dims in another order in
memory.
"""
