"""Records a function by running it once on fake tensors. `capture` is the entry point.

A call then has four parts. The *prologue* checks the guards and collects the inputs, the *trace* computes,
the *effects* write changed inputs back and take the caller's views, and the *epilogue* replays writes to
Python objects and builds the result.

Some reads of a tensor's value need no graph break:
- An `assert` on a tensor, or an `if` whose branch only raises. The trace checks the condition, and if that
  fails the call runs again eagerly.
- `x[t]` and `x[t] = v` for a 0-d integer tensor `t`, unless the view is returned, or it or `x` is written
  later.

Beside the causes in docs/recording.md, the graph breaks at `id` of an argument or an intermediate, at an
object whose state is native (an iterator, a file), and from torch 2.14 on at an `autograd.Function` that is
called through an alias of its `apply`. A function runs wholly eagerly if it changes, through `.data`, a
tensor that its backward still needs.
"""
