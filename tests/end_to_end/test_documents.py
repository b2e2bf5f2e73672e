"""The examples in the README and the docs run, and their links and file names lead somewhere."""

import json
import re
import runpy
from pathlib import Path

import pytest

import tracefuse

ROOT = Path(__file__).resolve().parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("api", "tracer", "transforms", "executors", "tests", "benchmarks", "examples", "notebooks")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [page for page in MANUAL if examples(page)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_as_one_script(cpu, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(examples(page)))
    runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")
    if page.name in ("README.md", "troubleshooting.md"):
        assert "backward" in capsys.readouterr().out


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.DOTALL | re.MULTILINE)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    pages = *MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")
    found = [(page, *link) for page in pages for link in links(page)]
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page, file, anchor in found
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert found and not broken
    assert set(MANUAL[1:]) <= {file for file, _ in links(MANUAL[0])}


def test_every_source_file_that_a_page_names_exists():
    files = [file.as_posix() for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    named = {name for page in MANUAL for name in re.findall(r"[` ]([\w/]+\.py)\b", page.read_text())}
    missing = {name for name in named if not any(file.endswith(f"/{name}") for file in files)}
    assert missing <= {"repro.py"} < named  # that one is written by an example


def test_every_page_that_the_code_names_exists():
    files = [
        file for folder in FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".h")
    ]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and not {name for name in named if not (ROOT / name).exists()}


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/api.md").read_text()))))
    assert {*tracefuse.__all__, *tracefuse.transforms.__all__} <= words
