"""The integer network inside a graph: scaled integers, step functions and layers."""
