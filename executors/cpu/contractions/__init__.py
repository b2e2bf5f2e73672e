"""Products, convolutions and attention on the CPU: main loops in C++, which call generated stages.

Products add up in float32. Casts and dequantisation happen as an operand is read; bias, activation, gating
and residual as the result is written. Up to three products of one input and one size are one kernel. With up
to eight rows the weights are streamed once, in the type in which they are stored. Weights are packed on every
call, because a write through `.data` would leave a kept copy stale.

Convolutions in one and two dims take in the bias, batch norm, activation and residual that follow. Torch
keeps their backward, transposed, 3-d and float64 ones, groups of two or three filters, types for which the
processor has a matrix unit, and a light convolution with no other before or after it. With
`torch.backends.mkldnn.enabled` off, it keeps them all.

Attention skips a tile if bounds on its scores prove that it adds nothing, unless an operand holds a NaN, an
infinity or a huge number, which then spreads as in eager. Its weights are not rounded to a half type, and
among finite operands those below 2e-35 count as zero.
"""
