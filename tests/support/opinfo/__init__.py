"""PyTorch's OpInfo database, run under `jit`. `python -m tests.support.opinfo --help` lists the options."""
