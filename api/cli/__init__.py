"""The `tracefuse` command. Each command imports what it needs, so that `--help` does not wait for torch."""

import argparse
from collections.abc import Sequence

from tracefuse import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tracefuse", description="A tracing, fusing compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="compile a small transformer's training step and compare it with eager"
    )
    demo.add_argument("--device", choices=["cpu", "cuda"], help="by default a GPU if there is one")
    commands.add_parser("doctor", help="show versions, compilers and GPUs, and try every executor")
    cache = commands.add_parser(
        "cache",
        help="show the size of the kernel cache, or clear it",
        epilog="TRACEFUSE_CACHE_DIR sets the folder, and TRACEFUSE_CACHE_LIMIT its limit, such as 500M.",
    )
    cache.add_argument("action", nargs="?", choices=["size", "clear"], default="size")
    options = parser.parse_args(arguments)

    if options.command == "cache":
        from .cache import clear, status

        if options.action == "clear":
            return clear()
        print(status())
        return 0
    if options.command == "doctor":
        from .doctor import examine

        return examine()

    import torch

    from .demo import run

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    return run(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
