"""Each folder imports only from those before it, and private torch modules are imported in one file."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["tracer", "transforms", "executors", "api"]


def imports(file):
    folders = file.relative_to(ROOT).parts[:-1]
    package = ".".join(["tracefuse", *folders[folders[0] == "api" :]])
    for node in ast.walk(ast.parse(file.read_text())):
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
    dotted = [
        ast.unparse(node) for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.Attribute
    ]
    private = re.compile(r"torch\.(?!ops\.|Tensor\.)(\w+\.)*_[a-zA-Z]")
    return {name for name in [*imports(file), *dotted] if private.match(name)}


def test_private_torch_names_are_in_one_file():
    files = [file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]
    users = [file for file in files if private_torch_names(file) or "torch._C" in file.read_text()]
    assert users == [ROOT / "tracer/torch_private.py"]
