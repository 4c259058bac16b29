"""Label hierarchies, and the probabilities of their classes."""

from hcapsnet.hierarchy.tree import MISSING, Hierarchy, Node, path_end

__all__ = ["MISSING", "Hierarchy", "Node", "path_end"]
