"""Thresholds and quantizers."""
