"""Executes notebooks in a fresh Jupyter kernel each, and stores their outputs: `python notebooks/run.py`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(notebook):
    """Run every cell under this Python, whatever kernels the user has registered. An error in one raises."""
    client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    with tempfile.TemporaryDirectory() as private:
        if os.name == "posix":  # no port to open, or to race for
            client.km.transport, client.km.ip = "ipc", os.path.join(private, "kernel")
        # Importing transformers without ipywidgets would put a warning, with a local path, into the outputs.
        return client.execute(
            cleanup_kc=True, env={**os.environ, "PYTHONWARNINGS": "ignore:IProgress not found"}
        )


def without_import_logs(notebook):
    """What other libraries log in the first cell, as they are imported, is about this machine."""
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.outputs = [output for output in first.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or NOTEBOOKS:
        print(path, flush=True)
        nbformat.write(without_import_logs(execute(nbformat.read(path, as_version=4))), path)
