"""An index out of range raises eager's error, and no kernel follows it. The simulator would see that."""

import pytest
import torch
import torch.nn.functional as F

import tracefuse

USES = {
    "index": lambda x, i: x[i] * 2,
    "two indices": lambda x, i: x[i, i] + 1,
    "index_select": lambda x, i: x.index_select(1, i).sum(1),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(-1, 5)).softmax(-1),
    "embedding": lambda x, i: F.embedding(i, x).sum(0),
    "index_add": lambda x, i: x.index_add(0, i, x[:4]),
    "scatter": lambda x, i: x.scatter(1, i[None], 2.0),
    "setitem": lambda x, i: x.clone().index_put_((i,), x[0]),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:4], i),
    "unused": lambda x, i: (x[i], x + 1)[1],
    "unused scatter": lambda x, i: (x.index_add(0, i, x[:4]), x + 1)[1],
    "sliced away": lambda x, i: (x[i] + 1)[:2] * 2,
    "sliced away after a transpose": lambda x, i: x[i].T[:, 0] * 2,
    "cropped": lambda x, i: F.pad(x[i], (0, 0, 1, -2)),
    "masked by data": lambda x, i: torch.where(i[:, None] == 0, x[i], 0),
    "masked by position": lambda x, i: torch.where(torch.arange(4) < 2, x[0][i], 0),
    "overwritten": lambda x, i: x[0][i].slice_scatter(x[1, :2], 0, 2),
    "gathered again": lambda x, i: x[i][i[:2]],
}
GOOD = [0, 1, 4, 2]


def outcome(fn, *args):
    try:
        return fn(*args).tolist()
    except (IndexError, RuntimeError) as error:
        return type(error), str(error)


@pytest.fixture
def recoverable(executor):
    if executor.device == "cuda":
        pytest.skip("on a GPU a bad index is a device-side assert, which ends the process as in eager")
    return executor


@pytest.mark.parametrize("use", USES)
def test_eagers_error(recoverable, use):
    fn, x = USES[use], torch.randn(5, 5)
    compiled = recoverable.check(fn, x, torch.tensor(GOOD))
    for bad in (5, -6, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)):
        index = torch.tensor([0, 1, 4, bad])
        want = outcome(fn, x, index)
        if isinstance(want, tuple):  # torch itself lets a few of the largest overflow into range
            assert outcome(compiled, x, index) == want
        else:
            assert abs(bad) > 2**62
    torch.testing.assert_close(compiled(x, torch.tensor(GOOD)), fn(x, torch.tensor(GOOD)))
    assert tracefuse.cache_misses(compiled) == 1


@pytest.mark.parametrize("use", ["index", "embedding", "unused", "sliced away"])
def test_eagers_error_in_training(recoverable, use):
    x = torch.randn(5, 5, requires_grad=True)
    compiled, index = recoverable.check(USES[use], x, torch.tensor(GOOD)), torch.tensor([0, 1, 4, 5])
    assert outcome(compiled, x, index) == outcome(USES[use], x, index)


def test_unused_division_by_zero(recoverable):
    compiled = recoverable.jit(lambda a, b: (a // b)[:1] + 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.tensor([4, 4]), torch.tensor([2, 0]))


def test_inputs_end_as_in_eager_and_their_neighbours_are_untouched(recoverable):
    def fn(counter, x, index):
        counter += 1
        x.index_add_(0, index, torch.ones(1))
        counter += 1

    counter, buffer = torch.zeros(3), torch.zeros(12)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        recoverable.jit(fn)(counter, buffer[4:8], torch.tensor([4]))
    assert counter.tolist() == [1, 1, 1] and not buffer.any()


@pytest.mark.parametrize("use", [lambda x, i: x[i][:, :2] * 2, lambda x, i: x[x.argmax(1)][:2] * 2])
def test_a_gather_stays_unstored_if_no_bad_index_can_be_missed(fusing, use):
    compiled = fusing.check(use, torch.randn(5, 5), torch.tensor(GOOD))
    assert "checks.keep" not in str(tracefuse.last_traces(compiled)[-1])


def test_an_empty_product_of_mixed_types_raises_only_where_eager_does(executor):
    a, b = torch.ones(2, 0, 3, dtype=torch.int64), torch.ones(2, 3, 2, requires_grad=True)
    if executor.device == "cpu":
        executor.check(lambda a, b: (a @ b + 1, a.mT @ b[:, :0]), a, b, fused=False)
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        executor.jit(lambda a, b: a @ b + 1)(a[0].to(executor.device), b[0].detach().to(executor.device))
