"""tracefuse: a tracing, fusing compiler for PyTorch."""
