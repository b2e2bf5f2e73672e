"""The notebooks run in a real Jupyter kernel, and are kept with their outputs."""

import json
import re
import runpy
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("nbclient")

RUNNER = runpy.run_path(str(Path(__file__).parents[2] / "notebooks" / "run.py"))
each_notebook = pytest.mark.parametrize("path", RUNNER["NOTEBOOKS"], ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.slow
@each_notebook
def test_runs_without_a_warning(cpu, path):
    shown = outputs(RUNNER["execute"](nbformat.read(path, as_version=4)))
    assert any("text/html" in output.get("data", ()) for output in shown)
    assert not any("TracefuseWarning" in output.get("text", "") for output in shown)


@each_notebook
def test_is_stored_with_modest_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and outputs(notebook)
    assert path.stat().st_size < 400_000
    assert not re.search(r"/(tmp|home|root|Users)/|site-packages", json.dumps(outputs(notebook)))


@pytest.mark.slow
def test_cells_may_redefine_what_a_compiled_function_calls(cpu):
    cells = [
        "import torch, tracefuse\nfrom tracefuse.runtime import progress\ndef helper(x):\n    return x.sin()",
        "@tracefuse.jit(on_error='raise', fullgraph=True)\ndef f(x):\n    return helper(x) + 1",
        "x = torch.ones(4)\nassert torch.allclose(f(x), x.sin() + 1)",
        "def helper(x):\n    return x.cos()",
        "progress.DELAY = 0\nassert torch.allclose(f(x), x.cos() + 1)\nprint(tracefuse.explain(f))",
        "import time\nwith progress.progress('compiling'):\n    time.sleep(1)",
    ]
    notebook = RUNNER["execute"](nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]))
    (report,) = (output.text for output in notebook.cells[4].outputs if output.name == "stdout")
    assert "In[4]:2  return x.cos()" in report and "In[2]:3  return helper(x) + 1" in report
    assert "helper" in report.partition("Last recompilation")[2].partition("Kernels")[0]
    assert "tracefuse: compiling, done" in notebook.cells[5].outputs[0].text
