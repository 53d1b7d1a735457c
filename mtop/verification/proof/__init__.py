"""Prove that two graphs have the same layers."""
