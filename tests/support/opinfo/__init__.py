"""PyTorch's OpInfo database, run under `jit`. `python -m tests.support.opinfo --help` lists the options.

Calls. For each operator and each dtype that it supports on the CPU: `--samples` of its samples, drawn by the
seed; one with gaps; three with permuted or channels-last inputs; one through the in-place variant; and in
fp32 all its error inputs. Float dtypes get two more: small integers (ties and zeros), and NaN, infinities and
extremes (no gradients). Linear algebra, `special.*`, grid sampling and segment reductions are spared those
two, as torch itself may hang or crash on them.

Modules are called twice in each of train, eval and `no_grad` mode, also on a channels-last input. Optimizers
take three steps: compiled alone, with their forward and backward, and under `no_grad`. Buffers and state are
compared too.

A match. In every call the results, the inputs afterwards and the gradients have eager's values, dtypes and
shapes, and the results have eager's strides and `requires_grad`. Where eager raises, `jit` must raise the
same type. An operator that is not one graph can still match. Both runs start from one seed, and `empty` is
compared in all but its values.

Tolerance. A value outside it passes if it is within that tolerance of a float64 run, or within three times
eager's largest error against that run. Apart from unary and binary pointwise operators, NaN and infinity may
stand for each other: the order of a sum decides between them.

No computing torch op. Torch's profiler sees none in the forward of any call, the in-place one aside. Views,
allocations, matrix products, convolutions and fused attention do not count; copies and drawing a dropout mask
do. An operator that does not match, or is not one graph, never counts.
"""
