"""The CUDA back end: kernels as CUDA C, compiled and launched through CuPy."""
