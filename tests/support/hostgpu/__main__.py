"""Builds the stand-in, then becomes a Python whose every descendant starts on it."""

import os
import sys
from pathlib import Path

from . import LIBRARY_VARIABLE, build

USAGE = "usage: python -m tests.support.hostgpu (SCRIPT | -m MODULE | -c CODE) [ARG ...]"


def main(arguments):
    if not arguments or arguments[0] in ("-h", "--help"):
        sys.exit(USAGE)
    if reason := build.unavailable():
        sys.exit(f"hostgpu: {reason}")
    here = Path(__file__).resolve().parent
    paths = [str(here / "startup"), str(here.parents[2]), os.environ.get("PYTHONPATH")]
    added = {LIBRARY_VARIABLE: str(build.library()), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | added)


main(sys.argv[1:])
