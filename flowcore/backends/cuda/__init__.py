"""The CUDA back end: kernels as CUDA C, compiled and launched through CuPy, with cuBLAS and cuDNN for products."""

from flowcore.backends.cuda.switches import matmul

__all__ = ["matmul"]
