"""What a compiled function does when it is called.

A call runs the kernels of the whole forward, and then gives each segment a node in autograd's graph. With
`create_graph=True` a node's gradients are compiled as a new program of the inputs, so derivatives of any
order work.

Beside those in docs/differences.md, these corners of autograd differ from eager:
- Two things that eager refuses give the right gradient if the checkpoint is inside the function:
  `autograd.grad` through a reentrant one, and a write to the argument of a non-reentrant one before backward.
- A result that in eager is the only view of a temporary is a tensor of its own. A write to it keeps its
  hooks, and is allowed after a reentrant checkpoint.
- With `create_graph=True`, a batched or subclassed cotangent may not meet an `autograd.Function`.

A weight that is used both inside a reentrant checkpoint and outside it breaks the graph, since eager calls
its hooks once for each use.
"""
