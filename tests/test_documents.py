"""The examples in the README and the docs run."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


@pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_as_one_script(cpu, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(examples(page)))
    runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")
    if page.name in ("README.md", "api.md"):
        assert "backward" in capsys.readouterr().out
