"""The examples in the README and the notebooks run."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_example_prints_its_kernels(cpu, page, capsys):
    exec(re.findall(r"```python\n(import .*?)```", (ROOT / page).read_text(), re.DOTALL)[0], {})
    assert "backward cpu" in capsys.readouterr().out


def test_the_tour_runs(cpu, capsys):
    cells = json.loads((ROOT / "notebooks" / "tour.ipynb").read_text())["cells"]
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
    assert "__global__" in capsys.readouterr().out
