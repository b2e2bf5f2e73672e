"""Strategies for hypothesis, which is imported only when one is made."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .drawing import MEDIUM, SMALL
from .fuzzing import fair_program
from .program import Input, Program

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def tensors(
    shape: "Sequence[int] | SearchStrategy[Sequence[int]] | None" = None,
    dtype: "torch.dtype | SearchStrategy[torch.dtype]" = torch.float32,
    *,
    device: str = "cpu",
    requires_grad: bool = False,
    contiguous: bool = False,
    special: bool = False,
) -> "SearchStrategy[Tensor]":
    """Tensors of small multiples of 1/2, which are exact in every float dtype and often tie.

    shape: by default up to four dims, which may be empty.
    contiguous: if False they may be permuted, expanded, misaligned or have gaps.
    special: floats may also be infinite or NaN.
    """
    from hypothesis import currently_in_test_context, note
    from hypothesis import strategies as st

    def drawn(draw: Any, given: Any) -> Any:
        return draw(given) if isinstance(given, st.SearchStrategy) else given

    @st.composite
    def tensor(draw: Any) -> Tensor:
        any_shape = st.lists(st.sampled_from((*SMALL, 0, *MEDIUM[:7])), max_size=4)
        sizes, kind = tuple(drawn(draw, any_shape if shape is None else shape)), drawn(draw, dtype)
        layout: dict[str, Any] = {}
        if not contiguous:
            layout["order"] = tuple(draw(st.permutations(range(len(sizes)))))
            layout["steps"] = tuple(draw(st.sampled_from((1, 1, 1, 1, 2, 0))) for _ in sizes)
            layout["offset"] = draw(st.sampled_from((0, 0, 1, 3)))
        fill = "special" if special and kind.is_floating_point else "dyadic"
        grad = "leaf" if requires_grad and kind.is_floating_point else ""
        spec = Input(sizes, kind, draw(st.integers(0, 999)), fill=fill, grad=grad, **layout)
        if currently_in_test_context():
            note(f"tensor: {spec}.make()[0]")  # a tensor does not print its strides
        return spec.make(device)[0]

    return tensor()


def programs() -> "SearchStrategy[Program]":
    """Programs of up to 12 statements with their inputs, for `assert_matches_eager(program, executor=...)`.

    They hold views, writes, casts, gathers, scatters, scans, norms and reductions, over ten dtypes.
    """
    from hypothesis import strategies as st

    drawn: Any = st.randoms(use_true_random=False).map(lambda source: fair_program(source)[0])
    return drawn.filter(lambda program: program is not None)
