"""What release 0.1.0 stored (format 1) still opens: pickled compiled modules, and repro scripts.

The files in `format1/` were written by that release, and are never written again.
"""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tracefuse
from tests.support.harness import assert_same

STORED = Path(__file__).with_name("format1")


@pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("name", ["plain", "options", "transformed"])
def test_a_pickled_module_gives_the_result_that_was_stored_with_it(cpu, name):
    saved = torch.load(STORED / f"{name}.pt", weights_only=False)
    for model in (saved["model"], copy.deepcopy(saved["model"])):
        assert_same(model(saved["x"]).detach(), saved["y"].detach())
        assert tracefuse.cache_misses(model) == 1 and tracefuse.explain(model).kernels


def test_a_repro_script_runs_and_agrees_with_eager(cpu, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["repro.py", "--executors", "cpu"])
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(STORED / "repro.txt"), run_name="__main__")
    assert not exit.value.code and "cpu" in capsys.readouterr().out
