"""The switches of `torch.compile` work on `jit` too, and `explain` says what keeps a program from compiling.

    python examples/switches.py

With TRACEFUSE_DISABLE=1 in the environment, nothing at all is compiled.
"""

import random

import torch

import tracefuse


def normalize(x):
    return x / x.square().mean(-1, keepdim=True).sqrt()


@torch.compiler.disable
def left_to_eager(x):
    return x.tanh()


def show(title, fn, *inputs):
    """Compare with eager, and print the beginning of the report."""
    fast = tracefuse.jit(fn)
    for x in inputs:
        torch.testing.assert_close(fast(x), fn(x))
    report = tracefuse.explain(fast)
    print(f"--- {title}", str(report).partition("\nKernels")[0], sep="\n")
    return report


if __name__ == "__main__":
    x, longer = torch.randn(4, 64), torch.randn(6, 64)

    marked = x.clone()
    torch._dynamo.mark_dynamic(marked, 0)
    assert show("mark_dynamic: one compilation for both sizes", normalize, marked, longer).compilations == 1

    with torch.compiler.set_stance("force_eager"):
        assert show("set_stance", normalize, x).graphs == 0

    report = show("torch.compiler.disable", lambda x: normalize(left_to_eager(x.exp() + 1)), x)
    assert report.graphs == 2 and "left_to_eager" in report.cause.reason

    report = show("a graph break", lambda x: normalize(x.roll(random.randrange(1), 0)), x)
    assert "randrange" in report.cause.line.text

    report = show("a size that cannot stay generic", lambda x: sum(x[i] for i in range(len(x))), x, longer)
    assert report.fixed_sizes
