"""An upper bound on the share of a copy's speed that a program's CUDA kernels could reach on an H100.

Each kernel takes at least the time of its bytes, and that of its busiest instruction pipe. Stalls, caches,
divergence and atomics are not seen, so a low share rules speed out and a high one proves nothing.
"""

import re
from dataclasses import dataclass

import instructions
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import tracefuse
from tracefuse.executors.cuda import nvrtc

MULTIPROCESSORS, CLOCK, BANDWIDTH = 132, 1.755e9, 3.0e12
# The opcodes that each pipe takes, and its lanes on one multiprocessor.
PIPES = {
    "issue": (r".", 128),
    "integer and logic": (r"IADD3|LOP3|SHF\b|PRMT|F?SEL|[IF]SETP|FMNMX|VI|LEA|F2FP|I2FP|IABS|PLOP3", 64),
    "special functions": (r"(MUFU|F2F|F2I|I2F|FRND)\b", 16),
}


@dataclass(frozen=True)
class Bound:
    share: float
    bytes_over_least: float
    limit: str  # of the longest kernel


def seconds(kernel):
    """The least time that memory and each pipe need for a kernel of a report."""
    blocks, threads = map(int, re.search(r"grid (\d+) x (\d+)", kernel.schedule).groups())
    times = {"memory": kernel.bytes / BANDWIDTH}
    code = instructions.disassemble(nvrtc.compile(kernel.source, "sm_90").path)
    try:
        counts = instructions.counts(code, blocks, threads)
    except instructions.Uncountable:
        return times
    for pipe, (opcodes, lanes) in PIPES.items():
        issued = blocks * threads * sum(n for opcode, n in counts.items() if re.match(opcodes, opcode))
        times[pipe] = issued / (lanes * min(MULTIPROCESSORS, blocks) * CLOCK)
    return times


def bound(fn, args, least=None):
    """By default, `least` has the inputs and outputs once in each phase, and a gradient for each leaf."""
    report = tracefuse.explain(fn, *args, target="sm_90")
    assert all(fallback.op == "prims.dropout_seed" for fallback in report.fallbacks), report
    if least is None:
        once = sum(x.nbytes for x in (*args, *tree_leaves(fn(*args))))
        gradients = sum(x.nbytes for x in args if x.requires_grad)
        least = 2 * once + gradients if gradients else once
    times = [seconds(kernel) for kernel in report.kernels]
    longest = max(times, key=lambda each: max(each.values()))
    return Bound(
        min(1.0, least / BANDWIDTH / sum(max(each.values()) for each in times)),
        sum(kernel.bytes for kernel in report.kernels) / least,
        max(longest, key=longest.get),
    )


def data(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def leaf(*shape, dtype=torch.bfloat16):
    return data(*shape, dtype=dtype).requires_grad_()


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


def images(*shape):
    return leaf(*shape), leaf(shape[1], dtype=torch.float32), leaf(shape[1], dtype=torch.float32)


def distillation(student, teacher):
    ours, theirs = ((x.float() / 2).log_softmax(-1) for x in (student, teacher))
    return F.kl_div(ours, theirs, log_target=True, reduction="batchmean")


# The arguments of `bound` for each program.
PROGRAMS = {
    # Channels too large for the chip are read twice in each phase: 3 + 5 passes.
    "batch_norm": (batch_norm, images(256, 64, 56, 56), 8 * data(256, 64, 56, 56).nbytes),
    "batch_norm_7x7": (batch_norm, images(512, 2048, 7, 7)),
    # The rows are read, written and read as a cotangent; the table's gradient is written.
    "embedding": (
        F.embedding,
        (data(8192, dtype=torch.int64), leaf(128256, 4096)),
        data(3 * 8192 + 128256, 4096).nbytes,
    ),
    "capped_loss": (
        lambda x, labels: F.cross_entropy((30 * (x / 30).tanh()).float(), labels),
        (leaf(4096, 256000), data(4096, dtype=torch.int64)),
    ),
    "distillation": (distillation, (leaf(2048, 50257), data(2048, 50257))),
    "written_gelu": (
        lambda x: 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh()),
        (leaf(16384, 4096),),
    ),
    "softmax_dropout": (
        lambda x: torch.native_dropout((x / 8).softmax(-1), 0.1, True)[0],
        (leaf(131072, 512),),
    ),
    "sixteen_parts": (lambda *parts: torch.cat(parts) * 2, [data(1000, 4096) for _ in range(16)]),
    "rotate_points": (
        lambda q, p: p + torch.linalg.cross(q, torch.linalg.cross(q, p)),
        [leaf(6000000, 3, dtype=torch.float32) for _ in range(2)],
    ),
    "pixels_to_planes": (
        lambda x: (x.permute(0, 3, 1, 2).float() / 255).contiguous(),
        (data(256, 300, 400, 3, dtype=torch.uint8),),
    ),
    "cosine": (lambda a, b: F.cosine_similarity(a, b, -1), (leaf(65536, 768), leaf(65536, 768))),
    # Backward reads only the cotangent, which is as large as the result.
    "upsample": (
        lambda x: F.interpolate(x, scale_factor=2.0),
        (leaf(32, 256, 64, 64),),
        10 * data(32, 256, 64, 64).nbytes,
    ),
    "group_norm": (
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias)),
        (leaf(32, 256, 64, 64), leaf(256), leaf(256)),
    ),
}
