"""A GPU for machines that have none: the generated CUDA C runs on the host, behind the driver's methods."""
