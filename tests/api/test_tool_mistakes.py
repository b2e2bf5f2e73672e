"""What a first-time user gets wrong with the tools, and what they then say."""

import sys

import pytest
import torch

import tracefuse
from tracefuse.executors import OperatorExecutor
from tracefuse.executors.build import cache


def wave(x, target=None):
    return x.sin() * 2


@pytest.fixture
def called(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(cache.folder()))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    f = cpu.jit(wave)
    f(torch.randn(8, requires_grad=True))
    return f


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda f: tracefuse.explain(f, profil=True), TypeError, r"own options \(target, profile\)"),
        (lambda f: tracefuse.check(f), TypeError, "Give check the arguments too"),
        (lambda f: tracefuse.explain(torch.nn.GELU), TypeError, "the class GELU"),
        (lambda f: tracefuse.explain(f, torch.ones(2), target=torch.ones(2)), TypeError, "by position"),
        (lambda f: tracefuse.diff(f, f), TypeError, "a stage is"),
        (lambda f: tracefuse.diff(f, context=-1), ValueError, "number of lines"),
        (lambda f: tracefuse.export(f, torch.ones(2)), TypeError, "the path to write to"),
        (lambda f: tracefuse.export(f, "mine.svg"), FileExistsError, "is a file"),
        (lambda f: tracefuse.save_repro(f, "."), IsADirectoryError, "is a folder"),
        (lambda f: tracefuse.dataflow(f).save("flow.png"), ValueError, "saved as SVG"),
        (lambda f: tracefuse.dataflow(f).save("mine.svg"), FileExistsError, "overwrite=True"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(called, tmp_path, call, kind, words):
    (mine := tmp_path / "mine.svg").write_text("mine")
    with pytest.raises(kind, match=words):
        call(called)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"


def test_a_path_may_be_a_keyword_and_start_at_home(called, tmp_path):
    assert tracefuse.save_repro(called, path="~/repro.py") == tmp_path / "home/repro.py"
    assert tracefuse.export(called, folder="~/out").is_file() and (tmp_path / "home/out").is_dir()


def test_a_target_needs_no_arguments_after_a_call(called):
    kernels = tracefuse.explain(called, target="sm_90").kernels
    assert [(k.phase, "__global__" in k.body) for k in kernels] == [("forward", True), ("backward", True)]
    assert {k.executor for k in tracefuse.explain(called).kernels} == {"cpu"}


def test_completion_offers_the_public_names():
    assert {"jit", "explain", "testing"} <= set(dir(tracefuse)) and "importlib" not in dir(tracefuse)


def test_a_repro_does_not_import_the_script_that_wrote_it(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "mine", OperatorExecutor("mine"), raising=False)
    monkeypatch.setitem(sys.modules, "__mp_main__", sys.modules["__main__"])
    f = tracefuse.jit(wave, executors=[sys.modules["__main__"].mine])
    text = tracefuse.save_repro(f, tmp_path / "repro.py", torch.ones(2)).read_text()
    assert "__mp_main__" not in text and "also used mine, which cannot be imported" in text
