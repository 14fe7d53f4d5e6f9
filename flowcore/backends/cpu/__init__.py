"""The CPU back end: vectorised native kernels through llvmlite, run by a small pool of threads."""
