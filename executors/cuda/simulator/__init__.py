"""The "cuda-sim" executor, and the simulator that it runs CUDA kernels in."""
