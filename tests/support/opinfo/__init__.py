"""PyTorch's OpInfo database, run under `jit`. `python -m tests.opinfo --help` lists the options."""
