"""Writes the loop IR as CUDA C++.

A thread moves 16 bytes at a time wherever it can, and indices are 32-bit when that is provably enough. The
schedules, whose thresholds are in `choices`:
- Pointwise: one vector a thread, or up to four along a row when each loads little. Operands that lie across
  the output go through 64 x 64 tiles in shared memory (`pointwise`).
- Shifted, flipped or strided views: a thread loads the aligned vectors that cover its elements. Odd or
  varying row lengths get aligned vectors between a peeled head and tail (`lanes`).
- Odd short runs, such as 7 x 7 pixels: pointwise vectors run across them, and a reduction masks the other
  lanes. An axis of two to four is unrolled. Each part of a `cat` of three or more has its own blocks
  (`axes`).
- Softmax and norms: the row is read once and held in registers (32 KB) and shared memory (110 KB), so that
  two blocks fit on a multiprocessor; with 128 rows or fewer a block takes twice as much. What does not fit is
  read again. Short rows share a block, and a varying length is held up to the next power of two (`holding`,
  `rows`).
- Rows with an operand or a reduction in common, as in a product of few rows, share a thread (`axes`).
- Cross entropy and longer softmax: the maximum and the sum of exponentials in one pass (`online`).
- Statistics over 131072 elements or more: one pass, around the mean of a sixteenth of the data
  (tracer/composites.py).
- Few long rows, or long columns: blocks store partial results, and a second kernel adds them in a fixed
  order.
- Reductions with a transposed operand: a warp takes a few vectors of each of 8 or 16 rows.
- Column sums: neighbouring threads take neighbouring columns, and layers of them share out the rows
  (`columns`). In a norm's backward a block loops over rows and keeps its column sums in registers (`rows`).
- Scans: block-wide along rows, and otherwise one thread for each column (`columns`).
- Scatters: atomics; from sm_90 on, float32 sums of rows take 16 bytes each (`pointwise`).

Where they fall short:
- An input that is read in vectors and does not start on a 16-byte boundary is copied first.
- A softmax over columns, or over 132 rows or fewer of 32768 elements or more, reads them three times. So does
  a norm of that kind whose statistics are over fewer than 131072 elements, unless it is over columns of a
  large tensor.
- The backward of a group norm reads its operands a second time for the gradients of weight and bias.
- Accesses are not coalesced when an axis of two to four elements is the fastest of a column sum, or when a
  norm's backward has a transposed operand.
- The backward of an embedding in a half type clears a float32 row for every two indices, used or not.
- Scans of a few very long lines are left to torch.
"""
