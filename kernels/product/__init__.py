"""Windows and products."""
