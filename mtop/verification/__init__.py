"""Compare two graphs, and say where and why they differ."""
