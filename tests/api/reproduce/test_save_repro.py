"""Repro scripts hold the program and no data, and run on inputs that the program accepts."""

import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tests.support.harness import assert_same, run
from tracefuse.tracer import prims
from tracefuse.transforms.autodiff import vjp_rules

ON_TORCH = {"executors": ["torch"], "on_error": "raise"}


def outcome(script, capsys, *arguments):
    with mock.patch.object(sys, "argv", [str(script), *arguments]), pytest.raises(SystemExit) as end:
        runpy.run_path(str(script), run_name="__main__")
    return end.value.code, capsys.readouterr().out


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.saved_tensors[0]


def tricky(x, y, total):
    with torch.no_grad():
        scale = x.abs().amax()
        total += y.sum(0)
    y.sin_()
    z = Reversed.apply(x * y) / scale
    z[0, 1:] = y[1, :-1] * torch.tensor([1.0, 2.0])
    z.t()[1].mul_(3)
    return z, y.detach() + 1


def test_the_script_holds_the_same_function_with_its_gradients_and_writes(tmp_path, capsys):
    def called(fn):
        return lambda x, y, total: fn(x, y * 1, total)

    args = torch.randn(3, 4, requires_grad=True).t(), torch.randn(4, 3, requires_grad=True), torch.ones(3)
    compiled = tracefuse.jit(tricky, **ON_TORCH)
    run(called(compiled), args, "cpu")
    script = tracefuse.save_repro(compiled, tmp_path / "repro.py")
    written = runpy.run_path(str(script))
    assert_same(run(called(written["program"]), args, "cpu"), run(called(tricky), args, "cpu"))
    assert [(x.stride(), x.requires_grad) for x in written["inputs"]()] == [
        (x.stride(), x.requires_grad) for x in args
    ]
    assert f"torch {torch.__version__}" in script.read_text() and outcome(script, capsys)[0] == 0


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places, self.norm = nn.Embedding(3, 4), nn.Embedding(7, 4), nn.BatchNorm1d(4).eval()
        self.bags = nn.EmbeddingBag(5, 4)

    def forward(self, ids, places, mask, labels, bags, offsets, divisors, rows, values):
        h = self.tokens(ids) + self.places(places + 5) + self.bags(bags, offsets)[:, None]
        h = h.masked_fill(~mask[..., None], -torch.inf).softmax(1).sum(1)
        h = self.norm(h)
        h[rows] = values.log()
        return F.cross_entropy(h[:, :2], labels), ids // divisors, h.gather(1, labels[:, None] * 3)


def test_made_up_indices_and_masks_are_valid(tmp_path):
    zeros, rows = torch.zeros(6, 5, dtype=torch.int64), torch.arange(6) < 4
    args = (
        zeros,
        zeros + 1,
        zeros == 0,
        zeros[:, 0] + 1,
        torch.arange(15) % 5,
        torch.arange(6),
        zeros + 2,
        rows,
    )
    compiled = tracefuse.jit(Indexed(), **ON_TORCH)
    compiled(*args, torch.ones(4, 4))
    written = runpy.run_path(str(tracefuse.save_repro(compiled, tmp_path / "repro.py")))
    for _ in range(10):
        inputs = written["inputs"]()
        assert all(x.isfinite().all() for x in written["program"](*inputs))
        assert inputs[0].unique().tolist() == [0, 1, 2]


def test_data_is_saved_only_if_asked_and_no_more_than_the_arguments(tmp_path, capsys):
    dataset, compiled = torch.full((1000, 3), 0.123456), tracefuse.jit(nn.Linear(3, 2), **ON_TORCH)
    compiled(dataset[2:4])
    assert "12345" not in tracefuse.save_repro(compiled, tmp_path / "a.py").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["a.py"]
    with pytest.raises(ValueError, match="keeps no arguments"):
        tracefuse.save_repro(compiled, tmp_path / "a.py", with_data=True)
    script = tracefuse.save_repro(compiled, tmp_path / "a.py", dataset[2:4], with_data=True)
    assert torch.equal(torch.load(tmp_path / "a.data.pt")[0][0], dataset[2:4].flatten())
    assert (tmp_path / "a.data.pt").stat().st_size < 4000 and outcome(script, capsys)[0] == 0


def test_it_checks_and_times_each_executor(cpu, tmp_path, capsys):
    compiled = cpu.jit(lambda x: x.reshape(x.shape[0] * 2, -1).tanh(), dynamic=True)
    compiled(torch.randn(5, 6, requires_grad=True))
    script = tracefuse.save_repro(compiled, tmp_path / "repro.py")
    assert runpy.run_path(str(script))["program"](torch.ones(7, 6))[0].shape == (14, 3)
    code, text = outcome(script, capsys, "--benchmark", "--executors", "cpu", "torch")
    assert code == 0 and text.count("matches eager") == 2 and text.count(" ms ") == 3


def test_a_call_in_pieces_and_a_call_that_failed(tmp_path, capsys):
    split = tracefuse.jit(lambda x: x.cos() * 2 if (x.sin() + 2).sum() > 0 else x, **ON_TORCH)
    split(torch.ones(3))
    assert outcome(tracefuse.save_repro(split, tmp_path / "a.py"), capsys)[1].count("matches eager") == 2
    broken = tracefuse.jit(torch.sin, **ON_TORCH)
    with mock.patch.dict(vjp_rules.RULES, {prims.sin: None}):
        with pytest.raises(tracefuse.CompileError):
            broken(torch.ones(3, requires_grad=True))
        script = tracefuse.save_repro(broken, tmp_path / "a.py")
        assert outcome(script, capsys)[0] == 1
    assert outcome(script, capsys)[0] == 0


def test_other_files_are_kept_and_mistakes_are_named(tmp_path):
    compiled, mine = tracefuse.jit(torch.sin, **ON_TORCH), tmp_path / "train.py"
    with pytest.raises(ValueError, match="not been called"):
        tracefuse.save_repro(compiled, mine)
    compiled(torch.ones(3))
    mine.write_text("my work")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tracefuse.save_repro(compiled, mine)
    with pytest.raises(IsADirectoryError):
        tracefuse.save_repro(compiled, tmp_path)
    assert mine.read_text() == "my work"
