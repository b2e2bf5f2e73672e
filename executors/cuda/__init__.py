"""Generated CUDA C++, on a GPU through CuPy or on the host in a simulator."""
