"""What lies between tensors and the compiler: values in memory, values in a trace, and running plans."""
