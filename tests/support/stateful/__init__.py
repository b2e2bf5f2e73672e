"""Random programs about what surrounds the tensors. `python -m tests.support.stateful --help` runs many.

A seed gives a function of 2 to 7 statements and a caller who calls it three or four times, both from
`grammar`. After each step of the caller, the type of its error and all state are compared with eager's:
values, types, identity and aliasing, gradients (None is not zeros), what each hook was called with, and the
generators. The order of hooks on different tensors is not compared. A program ends at a backward that raises,
and at a known difference.

By default the "torch" executor runs the programs, so one costs about 0.2 s of CPU time. Of the first 6,500
seeds two are known to fail, both at known differences: 4252 retains the gradient of a result across a graph
break and differentiates twice, and 5889 calls `autograd.grad` through a reentrant checkpoint.
"""
