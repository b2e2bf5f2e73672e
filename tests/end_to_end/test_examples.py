"""The examples run. Each compares its results with eager's, and fails if they differ."""

import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples"
OWN_TESTS = {"distributed.py", "smollm2_on_cuda.py"}  # in test_distributed.py and test_pretrained.py
MINUTES_LONG = {"finetune_distilgpt2.py"}
EXAMPLES = sorted({path.name for path in FOLDER.glob("*.py")} - OWN_TESTS - MINUTES_LONG)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(cpu, name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(FOLDER / name), run_name="__main__")
