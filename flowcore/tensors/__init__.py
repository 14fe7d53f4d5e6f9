"""The Tensor class, its methods by topic, autograd, and composites that run as one plan."""
