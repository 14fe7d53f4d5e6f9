"""The closed set of primitives. Everything else is composed from them in ordinary Python."""
