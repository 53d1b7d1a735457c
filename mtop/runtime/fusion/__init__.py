"""Run each layer as one kernel, wherever that provably gives the bits of the graph as written."""
