"""The operators that pad a jagged tensor's rows, and pack them again."""

import pytest
import torch

aten = torch.ops.aten


def round_trip(values, offsets, longest=5):
    padded = aten._jagged_to_padded_dense_forward(values, [offsets], [longest], -2.0)
    return padded, aten._padded_dense_to_jagged_forward(padded * 3, [offsets], values.shape[0])


@pytest.mark.parametrize("offsets", [[0, 2, 2, 7, 9], [0, 0, 4, 9, 9], [0, 5]], ids=str)
@pytest.mark.parametrize(("dtype", "index"), [(torch.float32, torch.int64), (torch.int16, torch.int32)])
def test_rows_are_padded_and_packed_by_kernels(executor, offsets, dtype, index):
    values = torch.randn(offsets[-1], 6).mul(9).to(dtype)
    executor.check(round_trip, values, torch.tensor(offsets, dtype=index))


def test_a_long_sequence_is_cut_short(executor):
    fn = lambda values, offsets: aten._jagged_to_padded_dense_forward(values, [offsets], [3], 1.0)  # noqa: E731
    executor.check(fn, torch.randn(9, 2, 4), torch.tensor([1, 7, 9]))


@pytest.mark.parametrize("offsets", [[0, 6, 9], [0, 4, 8], [0, 5, 10], [0, 5, 4, 9]], ids=str)
def test_offsets_that_do_not_fit_raise_as_in_eager(cpu, offsets):
    args = torch.randn(9, 6), torch.tensor(offsets)
    with pytest.raises(RuntimeError) as expected:
        round_trip(*args)
    with pytest.raises(RuntimeError) as found:
        cpu.jit(round_trip)(*args)
    assert str(found.value) == str(expected.value)
