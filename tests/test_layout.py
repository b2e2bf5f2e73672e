"""The rules of the tree: which module may import which, and where torch's private names may stand."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import networkx
import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["tracer", "transforms", "executors", "api"]


@functools.cache
def nodes(file):
    return list(ast.walk(ast.parse(file.read_text())))


def imports(file):
    folders = file.relative_to(ROOT).parts[:-1]
    package = ".".join(["tracefuse", *folders[folders[0] == "api" :]])
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports(layer):
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    for file in files:
        for name in imports(file):
            if name.startswith("tracefuse.") and layer != "api":
                assert name.split(".")[1] in LAYERS[: LAYERS.index(layer) + 1], f"{file} imports {name}"


def private_torch_names(file):
    dotted = [ast.unparse(node) for node in nodes(file) if type(node) is ast.Attribute]
    private = re.compile(r"torch\.(?!ops\.|Tensor\.)(\w+\.)*_[a-zA-Z]")
    return {name for name in [*imports(file), *dotted] if private.match(name)}


def test_private_torch_names_are_in_one_file():
    files = [file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]
    users = [file for file in files if private_torch_names(file)]
    assert users == [ROOT / "tracer/torch_private.py"]


def module_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(["tracefuse", *(part for part in parts if part not in ("api", "__init__"))])


def graph():
    """An edge for each import, be it at the top, in a function or only for type checking."""
    files = {module_of(file): file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")}
    found = networkx.DiGraph()
    for module, file in files.items():
        targets = (name if name in files else name.rpartition(".")[0] for name in imports(file))
        found.add_edges_from((module, target) for target in targets if target in files)
    return found


def test_no_import_cycle_has_more_than_three_modules():
    edges = graph()
    assert edges.has_edge("tracefuse.tracer.trace", "tracefuse.tracer.printing")  # made in a function
    assert [cycle for cycle in networkx.strongly_connected_components(edges) if len(cycle) > 3] == []


def test_the_ir_imports_none_of_its_subfolders():
    ir, edges = {module_of(file) for file in ROOT.glob("tracer/*.py")}, graph()
    assert edges.out_edges(ir) and [edge for edge in edges.out_edges(ir) if edge[1] not in ir] == []
