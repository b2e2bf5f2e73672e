"""Lazy tensors for programs with graph breaks: Python runs on every call, and its torch calls are queued.

Each queued call returns a pending tensor that knows its sizes and dtype; another thread that finds one waits
for its value. Pieces are cached by the calls in them, so a loop's body compiles once. A call that may raise
on its values, such as an index, ends its piece, and so does a `torch.library` operator. From torch 2.14 on,
such an operator runs eagerly if it takes a list of tensors and has a gradient.
"""
