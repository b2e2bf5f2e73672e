"""Compiles `native/` against the installed torch, without importing torch."""

import hashlib
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("native")


def unavailable():
    """Why the stand-in cannot run here, or None."""
    if sys.platform != "linux":
        return "the stand-in for a GPU needs Linux"
    version = runpy.run_path(str(_torch_folder() / "version.py"))
    if any(version.get(accelerator) for accelerator in ("cuda", "hip", "xpu")):
        return f"the stand-in for a GPU needs the CPU build of torch, and this is {version['__version__']}"
    if not shutil.which(_compiler()[0]):
        return "the stand-in for a GPU needs a C++ compiler: install g++, or set CXX"
    return None


def library():
    """The shared library, which is built once for each torch and each version of the sources."""
    torch = _torch_folder()
    command = [
        *_compiler(),
        *("-std=c++20", "-fPIC", "-shared", "-isystem", f"{torch}/include"),
        *(f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"),
    ]
    texts = [file.read_text() for file in (torch / "version.py", *sorted(SOURCES.iterdir()))]
    key = hashlib.sha256(repr([command, texts]).encode()).hexdigest()[:32]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tracefuse-hostgpu")
    built = folder / f"{key}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fresh = Path(scratch, built.name)
            subprocess.run(
                [*command, SOURCES / "hostgpu.cpp", "-ltorch_cpu", "-lc10", "-o", fresh], check=True
            )
            fresh.replace(built)
    return built


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _compiler():
    return shlex.split(os.environ.get("CXX", "").strip() or "g++")
