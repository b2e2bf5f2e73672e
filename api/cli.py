"""The `tracefuse` command."""

import argparse
from collections.abc import Sequence

from . import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tracefuse", description="A tracing, fusing compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="compile a small transformer's training step and compare it with eager"
    )
    demo.add_argument("--device", choices=["cpu", "cuda"], help="by default a GPU if there is one")
    options = parser.parse_args(arguments)

    import torch

    from .demo import run

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    return run(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
