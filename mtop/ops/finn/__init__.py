"""FINN's hardware layers."""
