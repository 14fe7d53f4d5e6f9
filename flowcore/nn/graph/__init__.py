"""`nn.Graph`: traces a whole step once, compiles it, and from then on only launches the plan."""

from flowcore.nn.graph.graph import Graph

__all__ = ["Graph"]
