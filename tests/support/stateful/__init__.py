"""Random programs about what surrounds the tensors. `python -m tests.support.stateful --help` runs many."""
