"""Write out the integer network that the analysis finds in a graph."""
