"""Two GPUs for machines that have none. They stand in for CuPy, cuBLAS and cuDNN, beneath flowcore's own driver."""
