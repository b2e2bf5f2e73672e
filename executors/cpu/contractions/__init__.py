"""Products, convolutions and attention on the CPU: main loops in C++, which call generated stages."""
